import os
import subprocess
import sys

import numpy as np
import psutil
import tifffile
from qtpy.QtCore import Qt
from qtpy.QtTest import QTest
from viewer_driving import find_centre_pixel, wait_until

from napari_fedcell.annotation.project import Project
from napari_fedcell.annotation.records import PlaneKey
from napari_fedcell.annotation.store import get_current_project_directory
from napari_fedcell.io.generated import write_site
from napari_fedcell.models import store
from napari_fedcell.tasks.cells.loading import load_labelled_images

SQUARE = [(10, 10), (10, 40), (40, 40), (40, 10)]
FIRST_PLANE = PlaneKey(file="cells0.tif")


def open_project(driver, image_directory, *, predict=False):
    panel = driver.open_panel("Annotate and train")
    panel.auto_predict.setChecked(predict)
    panel.open_directory(image_directory)
    driver.wait_until_idle()
    assert not panel.job_bar.has_failed, panel.job_bar.message
    return panel, panel.controller.session.cell_layer.layer


def load_saved_annotation(panel, plane_key=FIRST_PLANE):
    wait_until(lambda: panel.controller.writer.is_saved)
    project = Project(panel.controller.project.image_directory)
    return project.load_annotation(plane_key, project.open_image(plane_key))


def read_files(image_directory):
    return {path.name: path.read_bytes() for path in image_directory.iterdir() if path.is_file()}


def test_draw_split_merge_delete_and_undo_are_all_saved(driver, image_directory):
    original_files = read_files(image_directory)
    panel, layer = open_project(driver, image_directory)
    centre = driver.viewer.scene.camera.center
    driver.press_key("d")
    driver.drag_mouse(layer, SQUARE)
    drawn_mask = layer.data > 0
    assert drawn_mask[12:39, 12:39].all()
    assert drawn_mask.sum() < 33**2
    assert driver.viewer.scene.camera.center == centre

    driver.press_key("s")
    driver.drag_mouse(layer, [(5, 20), (45, 20)])
    assert layer.data[25, 12] != layer.data[25, 35]
    np.testing.assert_array_equal(layer.data > 0, drawn_mask)
    driver.click_button(panel.tools.buttons["Merge"])
    driver.click_canvas(layer, (25, 12))
    driver.click_canvas(layer, (25, 35))
    np.testing.assert_array_equal(layer.data, drawn_mask)
    driver.press_key("x")
    driver.click_canvas(layer, (25, 25))
    assert not load_saved_annotation(panel).labels.any()
    driver.click_canvas(layer, (25, 25))
    assert panel.job_bar.message == "There is no cell there."

    driver.press_key(Qt.Key.Key_Z, Qt.KeyboardModifier.ControlModifier)
    np.testing.assert_array_equal(load_saved_annotation(panel).labels, drawn_mask)
    driver.click_button(panel.tools.undo_button)
    assert load_saved_annotation(panel).labels.max() == 2
    assert load_saved_annotation(panel).status == "draft"

    QTest.keyPress(driver.canvas.native, Qt.Key.Key_Space)
    driver.drag_mouse(layer, [(25, 25), (60, 60)])
    QTest.keyRelease(driver.canvas.native, Qt.Key.Key_Space)
    assert driver.viewer.scene.camera.center != centre
    assert layer.data.max() == 2

    driver.press_key("n")
    driver.click_button(panel.tools.undo_button)
    assert panel.controller.session.plane_key.file == "cells1.tif"
    assert not layer.data.any()
    driver.press_key(Qt.Key.Key_N, Qt.KeyboardModifier.ShiftModifier)
    assert layer.data.max() == 2
    assert read_files(image_directory) == original_files


def test_only_what_is_finished_trains(driver, image_directory):
    panel, layer = open_project(driver, image_directory, predict=True)
    predicted = layer.data.copy()
    assert load_saved_annotation(panel).status == "predicted"
    assert predicted.max() > 5
    driver.press_key("t")
    assert "No image is finished" in panel.training_section.job_bar.message

    driver.press_key("r")
    driver.drag_mouse(layer, [(20, 30), (70, 90)])
    driver.press_key("a")
    driver.press_key("x")
    driver.click_canvas(layer, find_centre_pixel(layer.data, 1))
    wait_until(lambda: "all saved" in panel.heading.text())
    assert not panel.training_section.job_bar.message
    assert panel.image_list.statuses == {"cells0.tif": "regions", "cells1.tif": "draft", "cells2.tif": "new"}
    (image,) = load_labelled_images(get_current_project_directory())
    assert image.region[22:69, 32:89].all()
    assert abs(image.region.sum() - 51 * 61) < 250
    assert (
        set(np.unique(image.labels)) == set(np.unique(predicted[image.region])) != set(np.unique(predicted))
    )

    driver.select_item(panel.status_box, "Regions finished")
    assert "First mark a region" in panel.job_bar.message
    assert panel.status_box.currentText() == "Draft"
    driver.press_key("u")
    assert panel.controller.session.plane_key.file == "cells2.tif"


def test_predicting_again_keeps_manual_edits(driver, image_directory):
    panel, layer = open_project(driver, image_directory)
    driver.press_key("a")
    assert "No cell is labelled" in panel.job_bar.message
    assert panel.controller.session.status == "new"
    driver.press_key("d")
    driver.drag_mouse(layer, SQUARE)
    drawn_mask = layer.data > 0
    driver.press_key("g")
    assert layer.data.max() > 5
    assert load_saved_annotation(panel).status == "draft"
    np.testing.assert_array_equal(layer.data == layer.data[25, 25], drawn_mask)


def test_existing_masks_are_loaded_and_never_written_to(driver, tmp_path):
    write_site(tmp_path, "fluorescence", 1, seed=0, shape=(96, 96))
    original_files = read_files(tmp_path)
    panel, layer = open_project(driver, tmp_path, predict=True)
    np.testing.assert_array_equal(layer.data, tifffile.imread(tmp_path / "generated_000_masks.tif"))
    driver.press_key("g")
    assert "This image is finished" in panel.job_bar.message
    driver.press_key("x")
    driver.click_canvas(layer, find_centre_pixel(layer.data, 1))
    wait_until(lambda: panel.controller.writer.is_saved)
    assert 1 not in load_labelled_images(tmp_path)[0].labels
    assert read_files(tmp_path) == original_files


def test_the_labels_follow_the_slider_of_a_stack(driver, tmp_path, generated_cells):
    tifffile.imwrite(
        tmp_path / "movie.tif", np.stack([generated_cells[0]] * 3), imagej=True, metadata={"axes": "TYX"}
    )
    panel, layer = open_project(driver, tmp_path)
    driver.viewer.dims.set_current_step(0, 2)
    wait_until(lambda: panel.controller.session.plane_key.t == 2)
    driver.press_key("g")
    driver.press_key("a")
    driver.viewer.dims.set_current_step(0, 1)
    wait_until(lambda: panel.controller.session.plane_key.t == 1)
    assert not layer.data.any()
    assert [image.name for image in load_labelled_images(tmp_path)] == ["movie.tif_t2"]


def test_an_image_without_a_file_is_kept_with_its_corrections(driver, generated_cells):
    driver.viewer.add_image(generated_cells[0], name="from/the console", scale=(2, 2))
    segment_panel = driver.open_panel("Segment")
    driver.click_button(segment_panel.segment_button)
    layer = segment_panel.cell_layer.layer
    layer.fill(find_centre_pixel(layer.data, 1), 0)
    driver.click_button(segment_panel.correct_button)
    panel = driver.open_panel("Annotate and train")
    assert panel.controller.session.status == "draft"
    driver.press_key("a")
    finished = layer.data.copy()

    driver.open_panel("Segment")
    segment_panel.cell_threshold.setValue(3)
    driver.wait_until_idle()
    driver.click_button(segment_panel.correct_button)
    assert "has saved labels" in panel.job_bar.message
    (image,) = load_labelled_images(get_current_project_directory())
    np.testing.assert_array_equal(image.labels, finished)
    np.testing.assert_array_equal(image.plane[0], generated_cells[0])


def test_the_tab_imports_the_segment_result_and_the_batch_suggests_its_directory(driver, image_directory):
    panel = driver.open_panel("Annotate and train")
    segment_panel = driver.open_panel("Segment")
    driver.viewer.open(image_directory / "cells1.tif")
    driver.wait_until_idle()
    driver.click_button(segment_panel.segment_button)
    assert panel.controller.session is None
    assert segment_panel.batch_section.input_directory_field.path == image_directory
    driver.open_panel("Annotate and train")
    driver.wait_until_idle()
    assert panel.controller.session.cell_layer is segment_panel.cell_layer
    assert panel.controller.session.status == "predicted"


def test_labels_that_cannot_be_saved_stay_until_they_are(driver, image_directory, fedcell_home):
    panel, layer = open_project(driver, image_directory)
    (image_directory / "fedcell-project").write_text("a file where the directory belongs")
    layer.paint((20, 20), 1)
    driver.press_key("n")
    assert "not saved" in panel.job_bar.message
    assert layer.data.any()
    np.testing.assert_array_equal(
        tifffile.imread(next(fedcell_home.rglob("cells0.tif_masks.tif"))), layer.data
    )
    (image_directory / "fedcell-project").unlink()
    driver.press_key("n")
    assert load_saved_annotation(panel).labels.any()
    assert panel.controller.session.plane_key.file == "cells1.tif"


def test_a_broken_image_is_named_and_can_be_skipped(driver, image_directory):
    (image_directory / "cells1.tif").write_bytes(b"truncated")
    panel, _ = open_project(driver, image_directory)
    driver.press_key("n")
    assert panel.job_bar.has_failed
    assert "cells1.tif" in panel.job_bar.message
    driver.press_key("n")
    assert panel.controller.session.plane_key.file == "cells2.tif"


PAINT_LOOP_SCRIPT = """
import itertools, sys
from pathlib import Path
import napari, numpy as np
from viewer_driving import ViewerDriver, run_event_loop, wait_until

driver = ViewerDriver(napari.Viewer())
panel = driver.open_panel("Annotate and train")
panel.auto_predict.setChecked(False)
panel.open_directory(Path(sys.argv[1]))
driver.wait_until_idle()
layer = panel.controller.session.cell_layer.layer
for label in itertools.count(1):
    layer.data_setitem(np.divmod([label], 160), label)
    run_event_loop(1)
    if label == 20:
        wait_until(lambda: panel.controller.writer.is_saved)
    if label == 30:
        print("painting", flush=True)
"""


def test_the_project_survives_a_killed_napari(driver, image_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.setenv("NAPARI_CONFIG", str(tmp_path / "napari.yaml"))
    with subprocess.Popen(
        [sys.executable, "-c", PAINT_LOOP_SCRIPT, image_directory], stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout.readline() == "painting\n"
        process.kill()
    panel = driver.open_panel("Annotate and train")
    driver.click_button(panel.resume_button)
    labels = panel.controller.session.cell_layer.labels
    assert labels.max() >= 20
    assert panel.controller.session.status == "draft"
    np.testing.assert_array_equal(np.unique(labels), np.arange(labels.max() + 1))


def test_training_is_described_plotted_compared_and_can_be_cancelled_or_stopped(driver, tmp_path):
    write_site(tmp_path / "dic", "dic", 5, seed=0, shape=(96, 96))
    panel, _ = open_project(driver, tmp_path / "dic")
    training = panel.training_section
    driver.click_button(panel.finish_button)
    assert not training.plot.losses
    training.auto_train.setChecked(True)
    driver.click_button(panel.finish_button, wait=False)
    wait_until(
        lambda: (
            "5 images" in training.data_summary_label.text() and training.job_bar.cancel_button.isVisible()
        )
    )
    (child,) = [
        process for process in psutil.Process().children() if "child_process" in " ".join(process.cmdline())
    ]
    driver.click_button(training.job_bar.cancel_button)
    assert not child.is_running()
    assert store.find_model("dic") is None

    training.epochs.setValue(100_000)
    driver.click_button(panel.train_button, wait=False)
    wait_until(lambda: len(training.plot.losses) >= 4)
    driver.click_button(training.stop_button)
    assert not training.stop_button.isVisible()
    assert "on request" in training.job_bar.message
    assert "AP50 went from" in training.job_bar.message
    _, (end_fraction, final_ap50) = training.plot.scores
    assert end_fraction < 0.5
    assert final_ap50 == store.find_model("dic").scores["ap50"]
    assert store.get_default_model_name() == ("dic" if "is better" in training.job_bar.message else "starter")
