import gc
import sys

import numpy as np
import pytest
import tifffile

from napari_fedcell.io.generated import generate_cells
from napari_fedcell.models.store import set_default_model


def pytest_runtest_logstart():
    # PySide6 can crash if an earlier test's widgets are collected while the event loop runs.
    if "PySide6" in sys.modules:
        gc.collect()


@pytest.fixture(autouse=True)
def use_starter(fedcell_home):
    """The small model keeps these tests fast. `test_story.py` drives the panels with the default one."""
    set_default_model("starter")


@pytest.fixture
def driver(qtbot, monkeypatch):
    from viewer_driving import open_viewer_driver

    with open_viewer_driver(monkeypatch) as driver:
        yield driver


@pytest.fixture(scope="session")
def generated_cells():
    """A small image that the starter model segments well, and its ground-truth labels."""
    return generate_cells(3, shape=(128, 160), diameter=24)


@pytest.fixture
def image_directory(tmp_path):
    """Three images without masks."""
    directory = tmp_path / "images"
    directory.mkdir()
    for seed in range(3):
        tifffile.imwrite(
            directory / f"cells{seed}.tif", generate_cells(seed, shape=(128, 160), diameter=24)[0]
        )
    return directory


@pytest.fixture
def block_labels():
    """Labels of a 20 x 20 square (1), a 10 x 60 bar (2), and a square at the image's edge (3)."""
    labels = np.zeros((100, 120), np.uint16)
    labels[10:30, 10:30] = 1
    labels[50:60, 30:90] = 2
    labels[80:, 100:] = 3
    return labels
