"""A batch's nuclei follow their image, and manual ones are never replaced."""

import json

import numpy as np
import pandas as pd
import pytest
from translocation_assay import create_assay, write_assay_image

from napari_fedcell.batch.runner import segment_files
from napari_fedcell.datasets.pairing import find_images, find_masks
from napari_fedcell.io.masks import read_masks, write_masks
from napari_fedcell.measurement.mask_files import measure_files
from napari_fedcell.models.store import load_model
from napari_fedcell.segmentation.settings import SegmentSettings

MODEL = load_model("starter")
RATIO = "nuclear_cytoplasmic_ratio_GFP"


@pytest.fixture
def image_path(tmp_path):
    return write_assay_image(tmp_path / "images" / "a.tif", 3)


@pytest.fixture
def results(tmp_path):
    return tmp_path / "results"


def run_batch(image_path, results, channels=("actin", "DAPI"), **options):
    settings = SegmentSettings(diameter=44, channels=channels)
    return segment_files([image_path.parent], results, MODEL, settings, **options)


def test_translocation_is_recovered_from_images(image_path, results):
    assert "nucleus_count" not in run_batch(image_path, results).cells
    result = run_batch(image_path, results, nuclei=True, filters=["nucleus_count=1"])
    assert not result.segmented_images
    assert len(result.cells) == 9
    np.testing.assert_allclose(result.cells[RATIO], 3, rtol=0.03)
    assert json.loads((results / "run.json").read_text())["options"]["filters"] == ["nucleus_count=1"]
    pd.testing.assert_frame_equal(measure_files([results]).cells, result.cells)
    modified = (results / "a_nuclei.tif").stat().st_mtime_ns
    run_batch(image_path, results, nuclei=True)
    assert (results / "a_nuclei.tif").stat().st_mtime_ns == modified
    (results / "a_masks.tif").unlink()
    assert not find_masks(results)
    assert not find_images([results])


def test_nuclei_follow_a_changed_or_renamed_image(image_path, results):
    run_batch(image_path, results, channels=(), nuclei=True)
    write_assay_image(image_path, 0.5, seed=1)
    np.testing.assert_allclose(run_batch(image_path, results, channels=()).cells[RATIO], 0.5, rtol=0.03)
    image_path.rename(image_path.with_name("b.tif"))
    assert RATIO in run_batch(image_path, results, channels=()).cells
    assert [path.name for path in results.glob("*_nuclei.tif")] == ["b_nuclei.tif"]


def test_edited_nuclei_are_retained(image_path, results):
    run_batch(image_path, results, nuclei=True)
    nuclei = create_assay(3)[2]
    nuclei[:64] = 0
    write_masks(results / "a_nuclei.tif", nuclei)
    assert run_batch(image_path, results, nuclei=True).cells["nucleus_count"].sum() == 6
    write_assay_image(image_path, 3, seed=1)
    result = run_batch(image_path, results, nuclei=True)
    assert "was corrected for an earlier version" in result.failures[0].message
    assert "nucleus_count" not in result.cells
    assert (read_masks(results / "a_nuclei.tif") == nuclei).all()


def test_missing_nuclear_channel_fails_before_segmenting(image_path, results):
    (failure,) = run_batch(image_path, results, channels=("DAPI",), nuclei=True).failures
    assert "--channels CELL,NUCLEUS" in failure.message
    assert not list(results.glob("*.tif"))
