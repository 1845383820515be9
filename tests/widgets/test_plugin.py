import hashlib
import io
import json
import os
import subprocess
import sys
from importlib import metadata

import imagecodecs
import npe2
import numpy as np
import pytest
import tifffile
from file_host import serve_files
from qtpy.QtWidgets import QAbstractButton, QAbstractSpinBox, QComboBox, QHeaderView, QTableView

from napari_fedcell.datasets import samples
from napari_fedcell.widgets.launch import PANEL_NAMES

OPEN_PANELS_SCRIPT = """
import json, sys, napari
from napari_fedcell.widgets.launch import PANEL_NAMES, open_panel
viewer = napari.Viewer(show=False)
for name in PANEL_NAMES:
    open_panel(viewer, name)
print(json.dumps(sorted(sys.modules)))
"""


def test_the_manifest_is_valid_and_claims_no_tiff():
    manifest = npe2.PluginManifest.from_distribution("napari-fedcell")
    manifest.validate_imports()
    assert [widget.display_name for widget in manifest.contributions.widgets] == list(PANEL_NAMES)
    assert not [
        pattern
        for reader in manifest.contributions.readers
        for pattern in reader.filename_patterns
        if "tif" in pattern
    ]


def test_opening_the_panels_imports_no_slow_module(driver, tmp_path, monkeypatch):
    monkeypatch.setenv("NAPARI_CONFIG", str(tmp_path / "napari.yaml"))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))  # pytest may have added the Qt binding
    output = subprocess.run(
        [sys.executable, "-c", OPEN_PANELS_SCRIPT], capture_output=True, check=True
    ).stdout
    slow_modules = {"torch", "flwr", "cv2", "openvino", "cellpose", "napari_fedcell.segmentation.masks"}
    assert not slow_modules & set(json.loads(output))
    opencv = [
        requirement for requirement in metadata.requires("napari-fedcell") if requirement.startswith("opencv")
    ]
    assert all("headless" in requirement for requirement in opencv)


def find_controls(panel):
    """PySide6's findChildren takes no tuple of classes."""
    control_classes = (QAbstractButton, QComboBox, QAbstractSpinBox)
    return [control for control_class in control_classes for control in panel.findChildren(control_class)]


@pytest.mark.parametrize("theme", ["dark", "light"])
def test_the_panels_fit_a_small_screen_and_explain_every_control(driver, image_directory, theme):
    driver.viewer.theme = theme
    driver.open_panel("Annotate and train").open_directory(image_directory)
    driver.wait_until_idle()
    driver.click_button(driver.open_panel("Segment").segment_button)
    for name in PANEL_NAMES:
        panel = driver.open_panel(name)
        driver.wait_until_idle()
        assert driver.window.width() <= 1366
        assert driver.window.height() <= 768
        assert panel.verticalScrollBar().maximum() == 0, name
        driver.expand_sections(panel)
        assert panel.horizontalScrollBar().maximum() == 0, name
        for control in find_controls(panel):
            if control.isVisible() and not isinstance(control.parent(), QTableView | QHeaderView):
                assert control.toolTip() or control.parent().toolTip(), (name, control)


def test_the_three_samples_open(driver, block_labels, monkeypatch):
    raw = io.BytesIO()
    tifffile.imwrite(raw, block_labels * 9)
    files = {"raw.tif": raw.getvalue(), "instances_ids.png": imagecodecs.png_encode(block_labels)}
    with serve_files(files) as host:
        monkeypatch.setattr(samples, "LABELLED_CELLS_URL", host.url)
        hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        monkeypatch.setattr(samples, "LABELLED_CELLS_SHA256", hashes)
        opened = [
            driver.viewer.open_sample("napari-fedcell", key) for key in ("real", "generated", "labelled")
        ]
    assert [len(added) for added in opened] == [1, 2, 2]
    assert "generated" in opened[1][1].name
    np.testing.assert_array_equal(opened[2][1].data, block_labels)
