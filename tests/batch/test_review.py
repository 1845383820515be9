"""A batch applies the exclusions and corrections of its review."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tifffile

from napari_fedcell.batch.review import list_review_images, save_corrected_masks, update_results
from napari_fedcell.batch.runner import segment_files
from napari_fedcell.errors import FedcellError
from napari_fedcell.io.backup import Backup
from napari_fedcell.io.generated import generate_cells
from napari_fedcell.io.provenance import compute_file_digest
from napari_fedcell.models.store import load_model
from napari_fedcell.segmentation.settings import SegmentSettings


def write_image(path, seed):
    tifffile.imwrite(path, generate_cells(seed, shape=(96, 96), diameter=24)[0])


def run_batch(directory):
    return segment_files([directory], directory / "out", load_model("starter"), SegmentSettings(diameter=24))


def read_image_names(directory):
    return list(pd.read_csv(directory / "out" / "summary.csv")["image"])


@pytest.fixture
def image(tmp_path):
    write_image(tmp_path / "a.tif", 1)
    write_image(tmp_path / "b.tif", 2)
    run_batch(tmp_path)
    return next(image for image in list_review_images(tmp_path / "out") if image.file.name == "a")


def test_an_exclusion_follows_a_renamed_image_but_not_a_replaced_one(image, tmp_path):
    image.set_exclusion("debris")
    assert not run_batch(tmp_path).segmented_images
    assert read_image_names(tmp_path) == ["b"]
    (tmp_path / "a.tif").rename(tmp_path / "c.tif")
    run_batch(tmp_path)
    assert read_image_names(tmp_path) == ["b"]
    write_image(tmp_path / "c.tif", 3)
    summary = run_batch(tmp_path).format_summary()
    assert read_image_names(tmp_path) == ["b", "c"]
    assert "c was excluded (debris), but its image file has changed, so it counts." in summary


def test_a_corrected_mask_is_measured_backed_up_and_never_segmented_again(image, tmp_path):
    path = image.file.path
    digest = compute_file_digest(path)
    result = image.read_labels()
    corrected = replace(result, labels=np.where(np.asarray(result.labels) == 1, 1, 0))
    backup = Backup(path.parent)
    save_corrected_masks(corrected, path, digest, backup)
    assert compute_file_digest(backup.directory / path.name) == digest
    update_results(path.parent)
    assert pd.read_csv(path.parent / "cells.csv")["image"].value_counts()["a"] == 1
    assert run_batch(tmp_path).cells["image"].value_counts()["a"] == 1
    with pytest.raises(FedcellError, match="changed after it was opened"):
        save_corrected_masks(result, path, digest, backup)
