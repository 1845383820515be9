import numpy as np
import pytest

from napari_fedcell.annotation.project import Project
from napari_fedcell.annotation.records import AnnotationStatus, PlaneKey
from napari_fedcell.errors import FedcellError
from napari_fedcell.io.masks import read_masks

FIRST_PLANE = PlaneKey(file="cells0.tif")


def draw_square(controller):
    """Edit the layer without notifying the controller, as napari does until its next event."""
    controller.session.cell_layer.labels[10:20, 10:20] = 1


def load_saved_annotation(controller, plane_key=FIRST_PLANE):
    controller.writer.flush()
    project = Project(controller.project.image_directory)
    return project.load_annotation(plane_key, project.open_image(plane_key))


def test_an_unsaved_edit_is_saved_before_the_next_image_opens(controller):
    draw_square(controller)
    controller.open_adjacent_image(1)
    assert controller.writer.is_saved
    assert controller.session.plane_key.file == "cells1.tif"
    saved = load_saved_annotation(controller)
    assert saved.status == AnnotationStatus.DRAFT
    assert saved.labels.sum() == 100


def test_closing_the_session_saves_and_unlocks_the_layer(controller):
    cell_layer = controller.session.cell_layer
    draw_square(controller)
    controller.close_session()
    assert not cell_layer.is_locked
    assert load_saved_annotation(controller).labels.sum() == 100


def test_a_failed_save_blocks_navigation_until_it_succeeds(controller, jobs, image_directory, fedcell_home):
    obstacle = image_directory / "fedcell-project"
    obstacle.write_text("a file where the directory belongs")
    draw_square(controller)
    controller.open_adjacent_image(1)
    assert "not saved" in jobs.message
    assert controller.session.plane_key == FIRST_PLANE
    assert read_masks(next(fedcell_home.rglob("cells0.tif_masks.tif"))).sum() == 100

    obstacle.unlink()
    controller.open_plane(PlaneKey(file="cells1.tif"))
    assert controller.session.plane_key.file == "cells1.tif"
    assert load_saved_annotation(controller).labels.sum() == 100


def test_finishing_opens_the_next_unfinished_image_and_wraps_around(controller, jobs, image_directory):
    controller.mark_finished()
    assert "No cell is labelled" in jobs.message
    controller.open_adjacent_image(1)
    opened_files = []
    for _ in range(2):
        draw_square(controller)
        controller.mark_finished()
        opened_files.append(controller.session.plane_key.file)
    assert opened_files == ["cells2.tif", "cells0.tif"]
    assert list(controller.get_file_statuses().values()) == ["new", "finished", "finished"]


def test_a_project_opens_at_its_first_unfinished_image(controller, image_directory):
    controller.set_status(AnnotationStatus.FINISHED)
    with pytest.raises(FedcellError, match="This image is finished"):
        controller.predict_labels("starter", "auto")
    controller.open_directory(image_directory)
    assert controller.session.plane_key.file == "cells1.tif"


def test_navigation_skips_an_unreadable_image_and_stops_at_the_last(controller, jobs, image_directory):
    (image_directory / "cells1.tif").write_bytes(b"truncated")
    controller.open_adjacent_image(1)
    assert jobs.has_failed
    assert controller.session.plane_key == FIRST_PLANE
    controller.open_adjacent_image(1)
    controller.open_adjacent_image(1)
    assert controller.session.plane_key.file == "cells2.tif"
    assert jobs.message == "This is the last image."


def test_a_deleted_prediction_stays_protected_after_reopening(controller):
    controller.predict_labels("starter", 24)
    assert load_saved_annotation(controller).status == AnnotationStatus.PREDICTED
    assert controller.can_auto_predict
    labels = controller.session.cell_layer.labels
    deleted_mask = labels == 1
    assert deleted_mask.any()
    labels[deleted_mask] = 0
    controller.open_adjacent_image(1)
    controller.open_adjacent_image(-1)
    assert not controller.can_auto_predict
    assert controller.session.cell_layer.protected_mask[deleted_mask].all()


def test_imported_cells_never_replace_manual_labels(controller, jobs, create_cell_layer):
    draw_square(controller)
    image = controller.session.image
    controller.import_cell_layer(create_cell_layer(np.full(image.label_shape, 7, np.uint16), image))
    assert "has saved labels" in jobs.message
    assert controller.session.cell_layer.labels.sum() == 100
    assert load_saved_annotation(controller).labels.sum() == 100


@pytest.mark.parametrize(("is_corrected", "expected_status"), [(False, "predicted"), (True, "draft")])
def test_imported_cells_are_saved(controller, create_cell_layer, is_corrected, expected_status):
    image = controller.session.image
    cell_layer = create_cell_layer(np.full(image.label_shape, 7, np.uint16), image)
    cell_layer.is_corrected = is_corrected
    controller.import_cell_layer(cell_layer)
    assert controller.session.cell_layer is cell_layer
    saved = load_saved_annotation(controller)
    assert saved.status == expected_status
    np.testing.assert_array_equal(saved.labels, cell_layer.labels)
