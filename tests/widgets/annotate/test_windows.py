"""Correcting a plane that is too large for an editable layer."""

import time

import numpy as np
import pytest
import tifffile
from viewer_driving import find_centre_pixel, wait_until

from napari_fedcell.annotation import windows
from napari_fedcell.annotation.project import Project
from napari_fedcell.annotation.records import AnnotationStatus, PlaneKey
from napari_fedcell.io.generated import generate_cells
from napari_fedcell.tasks.cells import loading as training_data
from napari_fedcell.widgets.annotate import loading
from napari_fedcell.widgets.annotate.layer_manager import OUTSIDE_LAYER_NAME, TILE_LAYER_NAME
from napari_fedcell.widgets.annotate.tools import Tool
from napari_fedcell.widgets.common import layer_data

PLANE_KEY = PlaneKey(file="slide.tif")


@pytest.fixture
def image_directory(tmp_path, monkeypatch):
    """One image of 3 x 3 tiles, with 0.5 µm pixels."""
    monkeypatch.setattr(layer_data, "MAX_SINGLE_SCALE_PIXELS", 200**2)
    monkeypatch.setattr(layer_data, "OVERVIEW_SIZE_PIXELS", 128)
    monkeypatch.setattr(training_data, "MAX_UNCROPPED_PLANE_PIXELS", 200**2)
    monkeypatch.setattr(windows, "MAX_TILE_SIZE_PIXELS", 100)
    monkeypatch.setattr(windows, "WINDOW_MARGIN_PIXELS", 40)
    directory = tmp_path / "images"
    directory.mkdir()
    pixels, _ = generate_cells(3, shape=(300, 300), diameter=24)
    tifffile.imwrite(directory / "slide.tif", pixels, imagej=True, resolution=(2, 2), metadata={"unit": "um"})
    return directory


def read_annotation(controller, directory):
    controller.writer.flush()
    project = Project(directory)
    return project.load_annotation(PLANE_KEY, project.open_image(PLANE_KEY))


def test_only_the_finished_tile_is_trained_on(controller, image_directory):
    assert controller.session.plane.label_shape == (180, 180)
    controller.session.cell_layer.labels[50:60, 50:60] = 1
    controller.mark_finished()
    assert controller.session.window.tile == windows.Box(100, 200, 200, 300)
    assert not controller.session.is_finished
    assert read_annotation(controller, image_directory).status == AnnotationStatus.REGIONS
    (sample,) = training_data.load_labelled_images(image_directory)
    np.testing.assert_array_equal(sample.region, np.pad(np.ones((100, 100), bool), 40))
    assert sample.labels[50:60, 50:60].all()
    np.testing.assert_array_equal(
        sample.plane[0], tifffile.imread(image_directory / "slide.tif")[60:240, 60:240]
    )


def test_each_finished_tile_is_a_training_image_of_one_file(controller, image_directory):
    for position in (0, 0), (299, 299):
        controller.open_window(position)
        controller.session.cell_layer.labels[50:60, 50:60] = 1
        controller.mark_finished()
    samples = training_data.load_labelled_images(image_directory)
    assert [sample.name for sample in samples] == ["slide.tif_window1", "slide.tif_window9"]
    for sample in samples:
        assert sample.file_name == "slide.tif"
        assert sample.plane.shape == (1, 140, 140)
        assert sample.region.sum() == 100**2
        assert sample.areas.tolist() == [100]


def test_cells_in_the_margin_do_not_let_an_empty_tile_finish(controller, jobs):
    controller.session.cell_layer.labels[5:15, 5:15] = 1
    controller.mark_finished()
    assert "No cell is labelled" in jobs.message
    assert not controller.session.regions


def test_an_empty_finished_tile_is_not_predicted_while_the_plane_is_a_draft(controller):
    controller.set_status(AnnotationStatus.FINISHED)
    controller.set_status(AnnotationStatus.DRAFT)
    assert not controller.can_auto_predict


def test_a_window_is_not_taken_for_the_result_of_its_image(controller):
    session = controller.session
    assert session.plane.name == "slide window 5"
    session.cell_layer.provenance = object()
    controller.close_session()
    assert session.cell_layer.provenance is None


def test_an_edit_made_while_the_window_moves_is_saved(controller, image_directory, monkeypatch):
    previous = controller.session
    load_annotation = previous.project.load_annotation

    def load_and_edit(*arguments):
        annotation = load_annotation(*arguments)
        previous.cell_layer.labels[50:60, 50:60] = 1
        return annotation

    monkeypatch.setattr(previous.project, "load_annotation", load_and_edit)
    controller.open_window((299, 299))
    controller.session.cell_layer.labels[-5:, -5:] = 1
    controller.save_edits()
    labels = read_annotation(controller, image_directory).labels
    assert (labels[110:120, 110:120] == 1).all()
    assert (labels[-5:, -5:] == 2).all()


def test_a_segmented_plane_is_corrected_window_by_window(driver, image_directory):
    segment_panel = driver.open_panel("Segment")
    segment_panel.file_opener.open_file(image_directory / "slide.tif")
    driver.wait_until_idle()
    segment_panel.diameter_box.setValue(24)
    driver.click_button(segment_panel.segment_button)
    predicted = np.asarray(segment_panel.cell_layer.labels)
    driver.click_button(segment_panel.correct_button)
    panel = driver.open_panel("Annotate and train")
    assert panel.window_label.text() == "Window 5 of 9, 0 finished"
    layer = panel.controller.session.cell_layer.layer
    np.testing.assert_allclose(layer.data_to_world((0, 0)), (30, 30))
    wait_until(lambda: TILE_LAYER_NAME in driver.viewer.layers)
    assert driver.viewer.layers[OUTSIDE_LAYER_NAME].data_to_world((60, 60)) == (30, 30)
    assert driver.viewer.layers.selection.active is layer

    crossing_label = np.intersect1d(predicted[60, 60:240], predicted[59, 60:240]).max()
    assert crossing_label > 0
    panel.tools.select_tool(Tool.DELETE)
    driver.click_canvas(layer, find_centre_pixel(predicted[60:240, 60:240], crossing_label))
    expected = predicted * (predicted != crossing_label)
    np.testing.assert_array_equal(read_annotation(panel.controller, image_directory).labels, expected)

    driver.viewer.scene.camera.center = (140, 5)
    driver.click_button(panel.move_window_button)
    assert panel.window_label.text() == "Window 7 of 9, 0 finished"
    driver.click_button(panel.finish_button)
    assert panel.window_label.text() == "Window 8 of 9, 1 finished"
    np.testing.assert_array_equal(read_annotation(panel.controller, image_directory).labels, expected)


def test_a_prediction_changes_no_cell_of_another_window(driver, image_directory):
    panel = driver.open_panel("Annotate and train")
    panel.diameter_box.setValue(24)
    panel.open_directory(image_directory)
    driver.wait_until_idle()
    first = read_annotation(panel.controller, image_directory).labels
    assert set(np.unique(first)) == set(np.unique(first[100:200, 100:200])) != {0}
    driver.click_button(panel.finish_button)
    second = read_annotation(panel.controller, image_directory).labels
    assert second[100:200, 250:].any()
    for label in np.unique(first)[1:]:
        np.testing.assert_array_equal(second == second[first == label][0], first == label)


def test_a_superseded_import_never_overlaps_the_next(driver, image_directory, monkeypatch):
    """Two concurrent imports would each read the other's half-written annotation."""
    segment_panel = driver.open_panel("Segment")
    segment_panel.file_opener.open_file(image_directory / "slide.tif")
    driver.wait_until_idle()
    segment_panel.diameter_box.setValue(24)
    driver.click_button(segment_panel.segment_button)
    events = []
    import_image = loading.import_image

    def import_slowly(*arguments):
        events.append("start")
        time.sleep(0.3)
        loaded = import_image(*arguments)
        events.append("end")
        return loaded

    monkeypatch.setattr(loading, "import_image", import_slowly)
    segment_panel.open_annotation_panel()
    panel = driver.open_panel("Annotate and train")
    wait_until(lambda: events)
    panel.import_cell_layer(segment_panel.cell_layer)
    driver.wait_until_idle()
    assert events == ["start", "end", "start", "end"]
    assert panel.controller.session.status == AnnotationStatus.PREDICTED
    assert not panel.controller.project.list_warnings()
