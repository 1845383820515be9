"""Adding an export format takes one file and one registration."""

import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from drawn_cells import create_five_cell_labels

from napari_fedcell.io.masks import write_masks
from napari_fedcell.measurement.export import EXPORT_FORMATS, export, register_format
from napari_fedcell.measurement.results import ImageLabels

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
REGISTRATION = ("centroids", "Centroids", "centroids:export_centroids")
CELLS = create_five_cell_labels()


@pytest.fixture
def registered_example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    register_format(*REGISTRATION)
    yield
    EXPORT_FORMATS.pop("centroids", None)


def run_command_with_example(*arguments):
    script = f"""
import runpy, sys
from napari_fedcell.measurement.export import register_format
assert "pandas" not in sys.modules
sys.path.append({str(EXAMPLES)!r})
register_format(*{REGISTRATION!r})
runpy.run_module("napari_fedcell", run_name="__main__")
"""
    return subprocess.check_output([sys.executable, "-c", script, *map(str, arguments)], encoding="utf-8")


@pytest.mark.process
def test_the_commands_list_and_write_a_registered_format(tmp_path):
    for command in ("measure", "segment"):
        assert "centroids" in run_command_with_example(command, "--help")
    write_masks(tmp_path / "a_masks.tif", CELLS)
    run_command_with_example("measure", tmp_path, "--out", tmp_path, "--export", "centroids")
    assert pd.read_csv(tmp_path / "centroids.csv")["label"].tolist() == [1, 2, 3, 4, 5]


def test_a_registered_format_is_rebuilt_when_stale_and_backed_up_once_unregistered(
    registered_example, tmp_path
):
    (path,) = export(ImageLabels("a", CELLS), tmp_path, ["centroids"])
    export(ImageLabels("a", CELLS * (CELLS < 3)), tmp_path, ["csv"])
    assert pd.read_csv(path)["label"].tolist() == [1, 2]
    del EXPORT_FORMATS["centroids"]
    export(ImageLabels("a", CELLS), tmp_path, ["csv"])
    assert not path.exists()
    assert len(list(tmp_path.glob("replaced/*/a_centroids.csv"))) == 2


def test_the_export_menu_lists_a_registered_format(registered_example, qtbot):
    from napari_fedcell.widgets.common.exports import ExportButton
    from napari_fedcell.widgets.common.jobs import JobBar

    qtbot.addWidget(widget := ExportButton(lambda: None, JobBar()))
    assert widget.button.menu().actions()[-1].text() == "Centroids"


def test_a_name_cannot_be_registered_twice():
    with pytest.raises(ValueError, match="'csv' is already registered"):
        register_format("csv", "Another table", "module:function")
