import shutil

import numpy as np
import pytest
import tifffile

from napari_fedcell.annotation.project import Project
from napari_fedcell.annotation.records import Annotation, PlaneKey
from napari_fedcell.datasets.pairing import find_masks
from napari_fedcell.errors import FedcellError
from napari_fedcell.io.geojson import write_geojson
from napari_fedcell.io.masks import read_masks, write_masks
from napari_fedcell.io.provenance import is_unreviewed
from napari_fedcell.io.rois import write_rois
from napari_fedcell.tasks.cells.loading import load_labelled_images

LABELS = np.kron(np.arange(4).reshape(2, 2) + 1, np.pad(np.ones((6, 6), np.int32), 1))
CORRECTED = LABELS * (LABELS < 3)
WRITERS = {"a_masks.tif": write_masks, "a_rois.zip": write_rois, "a.geojson": write_geojson}


@pytest.mark.parametrize("name", WRITERS)
def test_a_copied_prediction_is_not_trained_on(tmp_path, name):
    (directory := tmp_path / "images").mkdir()
    tifffile.imwrite(directory / "a.tif", LABELS.astype(np.uint8))
    WRITERS[name](tmp_path / name, LABELS, is_prediction=True)
    shutil.copyfile(tmp_path / name, directory / name)
    np.testing.assert_array_equal(read_masks(directory / name, LABELS.shape), LABELS)
    with pytest.raises(FedcellError, match="nobody has reviewed"):
        load_labelled_images(directory)


@pytest.mark.parametrize("labels", [LABELS, LABELS * 2**16, np.stack([LABELS] * 3)])
def test_an_edit_voids_the_mark_although_the_tag_stays(tmp_path, labels):
    path = tmp_path / "a_masks.tif"
    write_masks(path, labels, axes="ZYX"[-labels.ndim :], is_prediction=True)
    assert is_unreviewed(path)
    with tifffile.TiffFile(path) as file:
        mark = file.pages.first.software
    tifffile.imwrite(path, labels * (labels < labels.max()), software=mark, photometric="minisblack")
    assert not is_unreviewed(path)


@pytest.mark.parametrize(
    ("changes", "expected"), [({}, True), ({"colors": np.ones((4, 3))}, False), ({"masks": CORRECTED}, False)]
)
def test_a_seg_file_of_cellposes_command_line_is_unreviewed(tmp_path, changes, expected):
    outlines = LABELS * (np.roll(LABELS, 1, axis=0) == 0)
    content = {"masks": LABELS, "outlines": outlines, "ismanual": np.zeros(4, bool), "flows": []}
    np.save(tmp_path / "a_seg.npy", content | changes)
    assert is_unreviewed(tmp_path / "a_seg.npy") == expected


def test_a_projects_labels_are_marked_until_they_are_reviewed(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", LABELS.astype(np.uint8))
    project = Project(tmp_path)
    for status in ("predicted", "finished"):
        project.save_annotation(PlaneKey(file="a.tif"), Annotation(LABELS, status))
        assert is_unreviewed(project.directory / "annotations" / "a.tif_masks.tif") == (status == "predicted")


@pytest.mark.parametrize("name", ["a_seg.npy", "a_mask.tif", "a_rois.zip", "a.geojson"])
def test_a_manual_annotation_outranks_a_prediction(tmp_path, name):
    write_masks(tmp_path / "a_masks.tif", LABELS, is_prediction=True)
    if name.endswith(".npy"):
        np.save(tmp_path / name, {"masks": CORRECTED})
    else:
        WRITERS.get(name, write_masks)(tmp_path / name, CORRECTED)
    assert find_masks(tmp_path) == {"a": [tmp_path / name]}


@pytest.mark.parametrize("name", ["a_rois.zip", "a.geojson"])
def test_an_unmarked_export_of_a_prediction_is_not_manual(tmp_path, name):
    write_masks(tmp_path / "a_masks.tif", LABELS, is_prediction=True)
    WRITERS[name](tmp_path / name, LABELS)
    assert find_masks(tmp_path) == {"a": [tmp_path / "a_masks.tif"]}
