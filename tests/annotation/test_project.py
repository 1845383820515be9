import shutil

import numpy as np
import pytest
import tifffile

from napari_fedcell.annotation import project as project_module
from napari_fedcell.annotation import store
from napari_fedcell.annotation.project import Project
from napari_fedcell.annotation.records import Annotation, PlaneKey
from napari_fedcell.annotation.store import get_current_project_directory, is_project, save_in_memory_image
from napari_fedcell.batch.runner import segment_files
from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import Image
from napari_fedcell.io.generated import generate_cells
from napari_fedcell.io.masks import read_masks, write_masks
from napari_fedcell.io.readers import read_image
from napari_fedcell.models.store import load_model
from napari_fedcell.segmentation.settings import SegmentSettings
from napari_fedcell.tasks.cells.loading import load_labelled_images

KEY_A = PlaneKey(file="a.tif")
LABELS = np.kron(np.arange(40).reshape(5, 8) + 1, np.pad(np.ones((6, 6), int), 1))  # 40 cells, 8 px apart


@pytest.fixture
def directory(tmp_path):
    (directory := tmp_path / "images").mkdir()
    for name in ("a.tif", "b.tif"):
        tifffile.imwrite(directory / name, LABELS.astype(np.uint8))
    return directory


def load_finished_planes(directory):
    return {
        name: (labels, region) for name, _, _, _, labels, region in Project(directory).iter_finished_planes()
    }


def test_only_the_cells_of_a_finished_region_are_trainable(directory):
    project = Project(directory)
    assert not is_project(directory)
    project.save_annotation(
        KEY_A, Annotation(LABELS, "regions", (((-0.5, -0.5), (-0.5, 39.5), (15.5, 39.5), (15.5, -0.5)),))
    )
    for status in ("predicted", "draft"):
        project.save_annotation(PlaneKey(file="b.tif"), Annotation(LABELS, status))
        assert list(load_finished_planes(directory)) == ["a.tif"]
    labels, region = load_finished_planes(project.directory)["a.tif"]
    assert region.sum() == region[:16, :40].sum() == 16 * 40
    assert len(np.unique(labels)) == 11


def test_a_project_moves_with_its_images_and_keeps_labels_as_painted(directory, tmp_path):
    disconnected_cell = (LABELS > 38).astype(int)
    Project(directory).save_annotation(KEY_A, Annotation(disconnected_cell, "finished"))
    moved = shutil.move(directory, tmp_path / "moved")
    np.testing.assert_array_equal(load_finished_planes(moved)["a.tif"][0], disconnected_cell)


def test_a_read_only_directory_has_its_project_in_the_data_directory(directory, fedcell_home, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(store, "is_writable", lambda _: False)  # chmod does not restrict root
        Project(directory).save_annotation(KEY_A, Annotation(LABELS, "finished"))
    assert Project(directory).directory.is_relative_to(fedcell_home)
    assert list(load_finished_planes(directory)) == ["a.tif"]
    assert len(list(directory.iterdir())) == 2


def test_a_crash_while_saving_never_marks_a_prediction_as_finished(directory, monkeypatch):
    Project(directory).save_annotation(KEY_A, Annotation(LABELS, "predicted"))
    monkeypatch.setattr(project_module, "write_masks", None)
    with pytest.raises(TypeError):
        Project(directory).save_annotation(KEY_A, Annotation(LABELS * (LABELS > 1), "finished"))
    assert not load_finished_planes(directory)


def test_masks_beside_the_images_count_unless_a_program_wrote_them(directory):
    write_masks(directory / "a_masks.tif", LABELS)
    write_masks(directory / "b_cp_masks.tif", LABELS)
    tifffile.imwrite(
        directory / "c.tif", np.zeros((2, *LABELS.shape), np.uint8), imagej=True, metadata={"axes": "ZYX"}
    )
    write_masks(directory / "c_masks.tif", np.stack([LABELS] * 2), axes="ZYX")
    assert list(load_finished_planes(directory)) == ["a.tif", "c.tif", "c.tif_z1"]


def test_a_batch_into_the_image_directory_marks_only_its_masks_as_predicted(directory):
    write_masks(directory / "a_masks.tif", LABELS)
    segment_files([directory / "b.tif"], directory, load_model(), SegmentSettings(diameter=30))
    assert Project(directory).get_statuses() == {KEY_A: "finished", PlaneKey(file="b.tif"): "predicted"}


def test_an_unedited_project_does_not_train_on_predictions(directory):
    write_masks(directory / "a_masks.tif", LABELS)
    write_masks(directory / "b_cp_masks.tif", LABELS)
    Project(directory).set_as_current()
    assert [image.name for image in load_labelled_images(get_current_project_directory())] == ["a"]


def test_mismatched_or_missing_labels_raise_an_error(directory):
    project = Project(directory)
    project.save_annotation(KEY_A, Annotation(LABELS, "finished"))
    with pytest.raises(FedcellError, match="corrected labels"):
        project.set_axes(KEY_A, "XY")
    write_masks(project.directory / "annotations" / "a.tif_masks.tif", np.zeros((9, 9), np.uint8))
    with pytest.raises(FedcellError, match=r"has shape \(9, 9\)"):
        load_finished_planes(directory)
    (project.directory / "annotations" / "a.tif_masks.tif").unlink()
    with pytest.raises(FedcellError, match="is missing"):
        load_finished_planes(directory)


@pytest.mark.parametrize(
    ("axes", "shape"), [("YX", (8, 9)), ("YXS", (8, 9, 3)), ("YXC", (8, 9, 2)), ("CTYX", (2, 3, 8, 9))]
)
def test_an_in_memory_image_is_saved_unchanged(axes, shape):
    pixels = np.random.default_rng(0).integers(255, size=shape)
    image = Image.from_array(pixels, axes, name="../a: b", pixel_size={"Y": 0.5, "X": 0.25})
    restored = read_image(save_in_memory_image(image))
    assert (restored.label_axes, restored.pixel_size) == (image.label_axes, image.pixel_size)
    last_plane = (len(image.channel_labels) - 1,), image.get_axis_size("T") - 1
    np.testing.assert_array_equal(restored.plane(*last_plane), image.plane(*last_plane))


def test_two_windows_on_one_image_keep_both_versions(tmp_path):
    image, labels = generate_cells(0, shape=(96, 96), diameter=24)
    tifffile.imwrite(tmp_path / "a.tif", image)
    key = PlaneKey(file="a.tif")
    first_project = Project(tmp_path)
    second_project = Project(tmp_path)
    for project in (first_project, second_project):
        project.load_annotation(key, project.open_image(key))
    first_project.save_annotation(key, Annotation(labels, "draft"))
    for _ in range(2):
        second_project.save_annotation(key, Annotation(labels * (labels == 1), "draft"))
    (backup_path,) = tmp_path.rglob("replaced/*/a.tif_masks.tif")
    assert np.array_equal(read_masks(backup_path), labels)
