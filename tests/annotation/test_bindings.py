import json
import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image

from napari_fedcell.annotation.project import Project
from napari_fedcell.annotation.records import Annotation, PlaneKey
from napari_fedcell.annotation.store import BACKUP_NAME, PROJECT_FILE_NAME
from napari_fedcell.errors import FedcellError
from napari_fedcell.tasks.cells.loading import CellDatasetLoader, load_labelled_images

LABELS = np.kron(np.arange(4).reshape(2, 2) + 1, np.pad(np.ones((6, 6), np.int32), 1))


def write_image(path, seed, shape=LABELS.shape, **options):
    tifffile.imwrite(path, np.random.default_rng(seed).integers(255, size=shape, dtype=np.uint8), **options)


def count_cells(directory):
    return {image.name: image.areas.size for image in load_labelled_images(directory)}


def downgrade_project(directory):
    """Remove what release 0.1.0 did not write."""
    shutil.rmtree(directory / "fedcell-project" / "sources")
    (directory / "fedcell-project" / BACKUP_NAME).unlink()


@pytest.fixture
def directory(tmp_path):
    """a.tif with 4 finished cells, and b.tif with 2."""
    (directory := tmp_path / "images").mkdir()
    write_image(directory / "a.tif", 0)
    write_image(directory / "b.tif", 1)
    project = Project(directory)
    project.save_annotation(PlaneKey(file="a.tif"), Annotation(LABELS, "finished"))
    project.save_annotation(PlaneKey(file="b.tif"), Annotation(LABELS * (LABELS < 3), "finished"))
    return directory


def test_swapped_file_names_keep_their_labels(directory):
    for old, new in ("ac", "ba", "cb"):
        (directory / f"{old}.tif").rename(directory / f"{new}.tif")
    assert count_cells(directory) == {"a.tif": 2, "b.tif": 4}
    Project(directory).save_annotation(PlaneKey(file="a.tif"), Annotation(LABELS * (LABELS < 2), "finished"))
    assert count_cells(directory) == {"a.tif": 1, "b.tif": 4}
    assert Project(directory).list_warnings() == []


def test_the_same_pixels_in_another_encoding_keep_their_labels(directory):
    write_image(directory / "a.tif", 0, compression="zlib", resolution=(2, 2))
    assert count_cells(directory) == {"a.tif": 4, "b.tif": 2}


def test_a_moved_image_retains_its_labels(directory, tmp_path):
    (target := tmp_path / "other" / "treated").mkdir(parents=True)
    (directory / "a.tif").rename(target / "renamed.tif")
    assert count_cells(target) == {"renamed.tif": 4}
    assert "moved or deleted: a.tif" in CellDatasetLoader(directory).warnings[0]
    shutil.rmtree(directory)
    assert count_cells(target) == {"renamed.tif": 4}


@pytest.mark.parametrize("is_open", [False, True])
def test_a_replaced_image_gets_no_labels_and_none_are_lost(directory, is_open):
    project = Project(directory)
    write_image(directory / "a.tif", 2)
    project = project if is_open else Project(directory)
    key = PlaneKey(file="a.tif")
    assert project.load_annotation(key, project.open_image(key)).status == "new"
    assert "replaced: a.tif" in project.list_warnings()[0]
    project.save_annotation(key, Annotation(LABELS * (LABELS < 2), "finished"))
    write_image(directory / "original.tif", 0)
    assert count_cells(directory) == {"a.tif": 1, "b.tif": 2, "original.tif": 4}


def test_labels_that_another_window_saved_are_backed_up_and_reported(directory):
    project = Project(directory)
    key = PlaneKey(file="a.tif")
    annotation = project.load_annotation(key, project.open_image(key))
    Project(directory).save_annotation(key, Annotation(LABELS * (LABELS < 2), "finished"))
    project.save_annotation(key, annotation)
    assert "Another window also saved labels of a.tif" in project.list_warnings()[0]
    assert (
        tifffile.imread(project.directory / "annotations" / "replaced" / "1" / "a.tif_masks.tif").max() == 1
    )


def test_a_project_without_digests_gets_them_when_it_opens(directory):
    downgrade_project(directory)
    assert count_cells(directory) == {"a.tif": 4, "b.tif": 2}
    (directory / "a.tif").rename(directory / "c.tif")
    assert count_cells(directory) == {"b.tif": 2, "c.tif": 4}


@pytest.mark.parametrize("orientation", range(1, 9))
def test_version_1_labels_are_oriented_with_their_image(tmp_path, orientation):
    labels = np.pad(LABELS, ((0, 0), (0, 5)))
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(labels.astype(np.uint8)).save(tmp_path / "a.png", exif=exif)
    first_cell = (((0.5, 0.5), (0.5, 6.5), (6.5, 6.5), (6.5, 0.5)),)
    Project(tmp_path).save_annotation(PlaneKey(file="a.png"), Annotation(labels, "regions", first_cell))
    path = tmp_path / "fedcell-project" / "annotations" / "a.png.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 1}))
    (image,) = load_labelled_images(tmp_path)
    np.testing.assert_array_equal(image.labels, image.plane[0] == 1)
    np.testing.assert_array_equal(image.region, image.plane[0] == 1)


def test_stated_axes_follow_a_renamed_image(directory):
    write_image(directory / "stack.tif", 3, (5, *LABELS.shape))
    project = Project(directory)
    project.set_axes(PlaneKey(file="stack.tif"), "TYX")
    project.save_annotation(PlaneKey(file="stack.tif", t=3), Annotation(LABELS, "finished"))
    (directory / "stack.tif").rename(directory / "movie.tif")
    for _ in range(2):
        assert count_cells(directory)["movie.tif_t3"] == 4


def test_a_missing_description_is_rebuilt_or_refused(directory):
    path = directory / "fedcell-project" / PROJECT_FILE_NAME
    Project(directory).set_channels((0,))
    path.unlink()
    assert PROJECT_FILE_NAME in CellDatasetLoader(directory).warnings[0]
    assert Project(directory).channels == (0,)

    downgrade_project(directory)
    path.unlink()
    assert count_cells(directory) == {"a.tif": 4, "b.tif": 2}

    downgrade_project(directory)
    path.unlink()
    write_image(directory / "a.tif", 0, (2, *LABELS.shape), imagej=True, metadata={"axes": "CYX"})
    with pytest.raises(FedcellError, match=f"{PROJECT_FILE_NAME} is missing"):
        load_labelled_images(directory)
    assert not path.exists()
