import shutil

import numpy as np
import pandas as pd
import pytest
import tifffile

import napari_fedcell
from napari_fedcell.annotation.project import Project
from napari_fedcell.annotation.records import Annotation, PlaneKey
from napari_fedcell.batch.runner import segment_files
from napari_fedcell.errors import FedcellError
from napari_fedcell.io.generated import generate_cells
from napari_fedcell.io.masks import read_masks, write_masks
from napari_fedcell.measurement.mask_files import measure_files
from napari_fedcell.models.store import load_model
from napari_fedcell.segmentation.settings import SegmentSettings

STARTER = load_model("starter")
PIXELS = generate_cells(0, shape=(96, 96))[0]


def write_images(directory, names, pixels=PIXELS):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(directory / f"{name}.tif", pixels)
    return [directory / f"{name}.tif" for name in names]


def run_batch(inputs, output_directory, **options):
    return segment_files(inputs, output_directory, STARTER, SegmentSettings(diameter=30), **options)


def get_design(cells):
    return sorted(cells[["image", "condition", "replicate"]].drop_duplicates().to_numpy().tolist())


def test_equal_names_in_a_tree_stay_apart_and_measure_knows_the_design(tmp_path):
    data = tmp_path / "data"
    write_images(data, ["KO/r1/a", "KO/r2/a", "WT/r1/a", "WT/r2/a"])
    expected = [[f"{name}_{day}_a", name, day] for name in ("KO", "WT") for day in ("r1", "r2")]
    result = run_batch([data], data / "results", recursive=True, reference="ko", formats=["overlay"])
    assert get_design(result.cells) == expected
    repeated = run_batch([data], data / "results", recursive=True)
    assert [image.skipped for image in repeated.images] == [True] * 4
    assert get_design(run_batch([data / "KO/r1"], data / "results").cells) == expected
    shutil.move(data / "results", tmp_path / "moved")
    measurements = measure_files([tmp_path / "moved"])
    assert get_design(measurements.cells) == expected
    assert measurements.get_reference() == "KO"


def test_channel_files_are_one_image_with_a_digest_of_all(tmp_path):
    data = tmp_path / "data"
    write_images(data, ["ctrl_1_GFP", "drug_1_GFP"])
    write_images(data, ["ctrl_1_DAPI", "drug_1_DAPI", "drug_2_DAPI"], np.full_like(PIXELS, 7))
    result = run_batch([data], tmp_path / "out")
    assert [image.name for image in result.images] == ["ctrl_1", "drug_1"]
    assert "drug_2_DAPI.tif has no file for the channel GFP" in result.failures[0].message
    assert set(result.cells["mean_intensity_DAPI"]) == {7}
    files = {"GFP": data / "ctrl_1_GFP.tif", "DAPI": data / "ctrl_1_DAPI.tif"}
    assert (napari_fedcell.segment(files, STARTER, 30) == read_masks(tmp_path / "out/ctrl_1_masks.tif")).all()
    pd.testing.assert_frame_equal(measure_files([tmp_path / "out"]).cells, result.cells)
    cells = measure_files([tmp_path / "out"], pattern="{condition}_{replicate}").cells
    assert get_design(cells) == [["ctrl_1", "ctrl", "1"], ["drug_1", "drug", "1"]]

    write_images(data, ["drug_1_DAPI"], np.full_like(PIXELS, 9))
    assert "drug_1_DAPI.tif is not the file" in measure_files([tmp_path / "out"]).notes[0]
    (data / "drug_2_DAPI.tif").unlink()
    result = run_batch([data], tmp_path / "out")
    assert result.failures == []
    assert [image.skipped for image in result.images] == [True, False]


def test_project_labels_of_any_channel_file_count_once(tmp_path):
    write_images(tmp_path, ["a_w1", "a_w2"])
    labels = np.pad(np.ones((6, 6), np.int32), 45)
    Project(tmp_path).save_annotation(PlaneKey(file="a_w2.tif"), Annotation(labels, "finished"))
    assert run_batch([tmp_path], tmp_path / "out").cells["area"].tolist() == [36]
    assert measure_files([tmp_path], recursive=True).cells["area"].tolist() == [36]


def test_a_channel_named_nuclei_is_not_read_as_labels_beside_the_masks(tmp_path):
    write_images(tmp_path, ["a_cyto", "a_nuclei"])
    cells = run_batch([tmp_path], tmp_path).cells
    assert "mean_intensity_nuclei" in cells
    assert "nucleus_count" not in cells
    pd.testing.assert_frame_equal(run_batch([tmp_path], tmp_path).cells, cells)
    pd.testing.assert_frame_equal(measure_files([tmp_path]).cells, cells)


def test_channel_files_of_different_shapes_are_reported(tmp_path):
    write_images(tmp_path, ["a_w1"])
    write_images(tmp_path, ["a_w2"], PIXELS[:50])
    (failure,) = run_batch([tmp_path], tmp_path / "out").failures
    assert "a_w2.tif is named as one channel of an image, but it has shape (50, 96)" in failure.message


def test_masks_of_single_channels_resume_until_a_pattern_joins_them(tmp_path):
    output_directory = tmp_path / "out"
    for path in write_images(tmp_path, ["a_w1", "a_w2"]):
        run_batch([path], output_directory)
    resumed = run_batch([tmp_path], output_directory)
    assert [image.skipped for image in resumed.images] == [True, True]
    assert "count once for each channel" in "".join(resumed.format_summary())
    assert "count once for each channel" in measure_files([output_directory]).notes[0]

    masks_path = output_directory / "a_w2_masks.tif"
    original = masks_path.read_bytes()
    write_masks(masks_path, np.zeros(PIXELS.shape, np.int32))
    (failure,) = run_batch([tmp_path], output_directory, pattern="{name}_{channel}").failures
    assert "a_w2_masks.tif was corrected" in failure.message
    masks_path.write_bytes(original)
    assert set(run_batch([tmp_path], output_directory, pattern="{name}_{channel}").cells["image"]) == {"a"}
    assert (output_directory / "replaced/1/a_w2_masks.tif").read_bytes() == original


def test_a_design_that_fits_no_image_stops_the_batch_before_it_writes(tmp_path):
    write_images(tmp_path, ["a_1"])
    with pytest.raises(FedcellError, match="No image gets a condition"):
        run_batch([tmp_path], tmp_path / "out", pattern="{condition}_rep{replicate}")
    with pytest.raises(FedcellError, match="'b' is not a condition: a"):
        run_batch([tmp_path], tmp_path / "out", pattern="{condition}_{replicate}", reference="b")
    assert not (tmp_path / "out").exists()
