"""The main job from end to end, through a real viewer and real Flower processes."""

import shutil
import subprocess
from contextlib import ExitStack

import numpy as np
import pytest
import tifffile

from napari_fedcell.annotation.store import get_current_project_directory
from napari_fedcell.federation.server.process import ServerProcess
from napari_fedcell.io.generated import generate_cells, write_site
from napari_fedcell.io.masks import read_masks
from napari_fedcell.models.store import load_model
from napari_fedcell.tasks.cells.loading import load_labelled_images
from napari_fedcell.utils.processes import start_child_process, terminate_child_process

driving = pytest.importorskip("viewer_driving")


@pytest.fixture
def driver(qtbot, monkeypatch):
    with driving.open_viewer_driver(monkeypatch) as driver:
        yield driver


@pytest.fixture
def processes():
    with ExitStack() as stack:
        yield stack


def test_a_biologist_segments_corrects_federates_and_segments_again(driver, processes, fedcell, tmp_path):
    # An analyst runs the server and sends two invites.
    state_directory = tmp_path / "server"
    plan = ("--rounds", 2, "--min-labs", 2, "--local-epochs", 2)
    processes.enter_context(ServerProcess(state_directory, "--port", 0, *plan, log=tmp_path / "server.log"))
    first_invite, second_invite = (
        fedcell("invite", state_directory, lab).stdout for lab in ("Bench", "Terminal")
    )

    # A biologist opens an image, presses Segment, and sees the cells coloured by spindle index.
    image_path = tmp_path / "dishes" / "dish.tif"
    image_path.parent.mkdir()
    tifffile.imwrite(image_path, generate_cells(1, shape=(128, 128), diameter=24)[0])
    original = image_path.read_bytes()
    driver.viewer.open(image_path)
    segment_panel = driver.open_panel("Segment")
    driver.click_button(segment_panel.segment_button)
    layer = segment_panel.cell_layer.layer
    assert segment_panel.cell_layer.colour_scale.column == "spindle_index"
    assert len(layer.features) > 3

    # They correct the masks and save them.
    predicted = layer.data.copy()
    driver.click_button(segment_panel.correct_button)
    annotate_panel = driver.open_panel("Annotate and train")
    driver.press_key("x")
    driver.click_canvas(layer, driving.find_centre_pixel(predicted, 2))
    driver.press_key("d")
    driver.drag_mouse(layer, [(3, 3), (3, 24), (24, 24), (24, 3)])
    driver.click_button(annotate_panel.finish_button)
    driving.wait_until(lambda: "1 of 1 finished, all saved" in annotate_panel.heading.text())
    (saved,) = load_labelled_images(get_current_project_directory())
    np.testing.assert_array_equal(saved.labels, layer.data)
    assert 2 not in saved.labels
    assert saved.labels.max() == predicted.max() + 1

    # They paste the invite and press Join. A second lab joins from a terminal.
    federation_panel = driver.open_panel("Federation")
    federation_panel.form.invite_field.insert(first_invite)
    driver.click_button(federation_panel.join_button, wait=False)
    write_site(tmp_path / "other", "brightfield", 2, seed=0, shape=(128, 128), diameter=24)
    other_environment = {"FEDCELL_HOME": str(tmp_path / "other-home")}
    join_arguments = ("join", second_invite.strip(), "--data", tmp_path / "other", "--yes")
    log = processes.enter_context((tmp_path / "other.log").open("w"))
    other_client = start_child_process(
        "napari_fedcell",
        *join_arguments,
        environment=other_environment,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
    )
    processes.callback(terminate_child_process, other_client)
    driving.wait_until(
        lambda: federation_panel.agree_button.isVisible() or not federation_panel.job_bar.is_busy
    )
    assert "1 image" in federation_panel.consent_view.toPlainText(), federation_panel.job_bar.message
    driver.click_button(federation_panel.agree_button)
    assert not federation_panel.job_bar.has_failed, federation_panel.job_bar.message
    assert other_client.wait(60) == 0, (tmp_path / "other.log").read_text()

    # The new global model has arrived, the same for both labs. They segment with their fine-tuned copy of it.
    driver.click_button(federation_panel.use_button)
    assert fedcell("pull", "--out", tmp_path / "global.safetensors", **other_environment).returncode == 0
    global_model = load_model(tmp_path / "global.safetensors")
    driver.open_panel("Segment")
    driver.click_button(segment_panel.segment_button)
    personalised = load_model()
    assert segment_panel.cell_layer.provenance.digest == personalised.digest != global_model.digest
    assert personalised.info.lineage[-1].parent == global_model.digest != load_model("starter").digest
    assert global_model.info.lineage[-1].kind == "federated"
    image_copy = shutil.copy(image_path, tmp_path)  # beside its project, the finished labels would count
    assert fedcell("segment", image_copy, "--out", tmp_path / "out").returncode == 0
    np.testing.assert_array_equal(
        segment_panel.cell_layer.labels, read_masks(tmp_path / "out" / "dish_masks.tif")
    )
    assert segment_panel.cell_layer.labels.any()

    # Their image and their corrections are as they left them.
    np.testing.assert_array_equal(load_labelled_images(image_path.parent)[0].labels, saved.labels)
    assert image_path.read_bytes() == original
