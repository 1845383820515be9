import numpy as np
import pytest
import tifffile

from napari_fedcell import load_model, train
from napari_fedcell.annotation.project import Project
from napari_fedcell.annotation.records import Annotation, PlaneKey
from napari_fedcell.datasets.labelled_images import LabelledImage, split_validation
from napari_fedcell.io.generated import generate_cells
from napari_fedcell.io.masks import write_masks
from napari_fedcell.io.rois import write_rois
from napari_fedcell.models.network import create_unet_model
from napari_fedcell.models.training_record import read_fingerprints
from napari_fedcell.tasks.cells.loading import CellDatasetLoader, load_labelled_images

IMAGE, LABELS = generate_cells(0, shape=(96, 96), diameter=24)
ONE_CELL = np.pad(np.ones((10, 10), np.int32), 43)
PLANE_KEY = PlaneKey(file="a.tif")


@pytest.fixture
def image_directory(tmp_path):
    (image_directory := tmp_path / "images").mkdir()
    tifffile.imwrite(image_directory / "a.tif", IMAGE)
    return image_directory


def test_frames_of_one_time_lapse_stay_in_one_split():
    frames = [LabelledImage(f"{series}_t{t}", IMAGE[None], LABELS) for series in "abc" for t in range(5)]
    training, held_out = split_validation(frames)
    assert len(training) == 10
    assert held_out
    assert not {image.file_name for image in training} & {image.file_name for image in held_out}
    assert [len(part) for part in split_validation(frames[:5])] == [4, 1]


def test_a_time_lapse_outlined_in_imagej_trains(tmp_path):
    tifffile.imwrite(tmp_path / "x.tif", np.stack([IMAGE] * 3), imagej=True, metadata={"axes": "TYX"})
    write_rois(tmp_path / "x_rois.zip", np.stack([ONE_CELL] * 3), "TYX")
    assert [list(image.areas) for image in load_labelled_images(tmp_path)] == [[100]] * 3
    assert len(list(Project(tmp_path).iter_finished_planes())) == 3


def test_reviewed_masks_take_precedence_over_a_prediction_in_the_project(image_directory):
    Project(image_directory).save_annotation(PLANE_KEY, Annotation(LABELS, "predicted"))
    write_masks(image_directory / "a_masks.tif", ONE_CELL)
    assert [list(image.areas) for image in load_labelled_images(image_directory)] == [[100]]


def test_a_finished_image_that_is_missing_is_reported_and_the_rest_train(image_directory):
    tifffile.imwrite(image_directory / "b.tif", IMAGE)
    for name in ("a.tif", "b.tif"):
        Project(image_directory).save_annotation(PlaneKey(file=name), Annotation(LABELS, "finished"))
    (image_directory / "b.tif").unlink()
    loader = CellDatasetLoader(image_directory)
    assert len(loader.load_images()) == 1
    assert "b.tif" in loader.warnings[0]


@pytest.mark.slow
def test_images_that_a_model_was_trained_on_are_not_held_out(tmp_path):
    def write_images(numbers):
        for number in numbers:
            image, labels = generate_cells(number, shape=(64, 64), diameter=24)
            tifffile.imwrite(tmp_path / f"{number}.tif", image)
            write_masks(tmp_path / f"{number}_masks.tif", labels)
        return load_labelled_images(tmp_path)

    images = write_images(range(5))
    (by_name,) = split_validation(images)[1]
    new = next(image.name for image in images if image is not by_name)
    (tmp_path / f"{new}.tif").unlink()
    train(tmp_path, tmp_path / "m.safetensors", create_unet_model((4, 4, 4, 4)), epochs=1)
    learned = read_fingerprints(load_model(tmp_path / "m.safetensors").info)
    assert [image.name for image in split_validation(write_images([int(new)]), learned)[1]] == [new]
