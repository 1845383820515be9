import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from drawn_cells import create_ellipse_mask, create_five_cell_labels, create_labels_strategy
from hypothesis import given
from hypothesis import strategies as st
from skimage.measure import regionprops

from napari_fedcell.errors import FedcellError
from napari_fedcell.image import lazy_array as lazy
from napari_fedcell.image.image import Image
from napari_fedcell.measurement.morphology import (
    classify_phenotypes,
    concatenate_cell_tables,
    measure_cells,
    summarise_cells,
)
from napari_fedcell.measurement.regions import count_cells_in_regions

CELLS = create_five_cell_labels()


@pytest.mark.parametrize("spacing", [(1, 1), (0.5, 0.25)])
def test_shapes_are_those_of_scikit_image(spacing):
    labels = CELLS.copy()
    labels[create_ellipse_mask(labels.shape, (45, 68), (3, 11), 50)] = 300
    cells = measure_cells(labels, pixel_size=dict(zip("YX", spacing, strict=True)))
    expected = [
        (cell.label, cell.area, cell.axis_major_length, cell.axis_minor_length)
        for cell in regionprops(labels, spacing=spacing)
    ]
    np.testing.assert_allclose(cells[["label", "area", "major_axis", "minor_axis"]], expected)


def test_a_disc_in_anisotropic_pixels_has_spindle_index_two():
    disc = create_ellipse_mask((64, 64), (32, 32), (20, 20))
    cell = measure_cells(disc, pixel_size={"Y": 0.5, "X": 0.25}).iloc[0]
    assert (cell.spindle_index, cell.area, cell.orientation, cell.unit) == (2.0, disc.sum() / 8, 90, "um")
    assert measure_cells(disc).iloc[0].unit == "px"


@pytest.mark.parametrize("degrees", [0, 30, 90, 135])
def test_a_rotated_ellipse_keeps_its_spindle_index(degrees):
    cell = measure_cells(create_ellipse_mask((200, 200), (100, 100), (20, 80), degrees)).iloc[0]
    assert (cell.spindle_index, cell.major_axis) == pytest.approx((4, 160), rel=0.01)
    assert (cell.orientation, cell.phenotype) == (pytest.approx(degrees, abs=0.2), "elongated")


def test_single_pixels_and_lines_have_finite_shapes():
    labels = np.zeros((40, 40), int)
    labels[2, 2] = 1
    labels[5, 5:25] = 2
    labels[np.arange(10, 30), np.arange(10, 30)] = 3
    cells = measure_cells(labels)
    assert cells["spindle_index"].tolist() == pytest.approx([1, 20, 20 * 2**0.5], rel=0.01)
    assert cells["pieces"].tolist() == [1, 1, 1]


@given(st.one_of(create_labels_strategy(), create_labels_strategy(dimensions=3)))
def test_every_number_is_finite_for_any_labels(labels):
    cells = measure_cells(labels, axes="ZYX"[-labels.ndim :])
    assert np.isfinite(cells.select_dtypes("number")).all(axis=None)
    assert (cells["spindle_index"] >= 1).all()
    size = cells["volume" if labels.ndim == 3 else "area"]
    assert (size / (1 - cells["stray_fraction"])).sum() == pytest.approx(np.count_nonzero(labels))


def test_a_stray_pixel_is_flagged_and_does_not_change_the_shape():
    fragmented = CELLS.copy()
    fragmented[0, 79] = 1
    cells = measure_cells(fragmented)
    flags = ["fragmented", "pieces", "stray_fraction"]
    pd.testing.assert_frame_equal(cells.drop(columns=flags), measure_cells(CELLS).drop(columns=flags))
    assert cells["fragmented"].tolist() == [True, False, False, False, False]


def test_each_component_of_a_binary_mask_is_a_cell():
    assert sorted(measure_cells((CELLS > 0) * 255)["area"]) == sorted(measure_cells(CELLS)["area"])


def test_border_cells_are_counted_but_are_excluded_from_shape_summaries():
    cells = measure_cells(CELLS, name="a")
    row = summarise_cells(cells).iloc[0]
    assert (row.cells, row.border_cells, row.shape_cells, row.elongated_fraction) == (5, 1, 4, 0.25)
    assert row.mean_spindle_index == pytest.approx(cells["spindle_index"][:4].mean())
    assert summarise_cells(cells, include_border=True).iloc[0].elongated_fraction == 0.4


def test_the_threshold_can_be_changed_without_measuring_again():
    changed = classify_phenotypes(measure_cells(CELLS), 1.2)
    pd.testing.assert_frame_equal(changed, measure_cells(CELLS, elongation_threshold=1.2))
    assert changed["phenotype"].tolist().count("elongated") == 3
    with pytest.raises(FedcellError, match="threshold"):
        classify_phenotypes(changed, float("nan"))


def test_images_and_frames_without_cells_keep_their_summary_rows():
    time_lapse = measure_cells(np.stack([CELLS, CELLS * 0, CELLS * (CELLS < 3)]), name="film", axes="TYX")
    blank = measure_cells(CELLS * 0, name="blank")
    summary = summarise_cells(concatenate_cell_tables([blank, time_lapse]), {"blank": 1, "film": 3})
    assert summary[["frame", "cells"]].to_numpy().tolist() == [[0, 0], [0, 5], [1, 0], [2, 2]]
    assert summary["mean_area"].isna().tolist() == [True, False, True, False]
    assert list(blank) == list(time_lapse) == list(concatenate_cell_tables([]))


def test_a_volume_has_the_shape_of_its_footprint_and_a_volume_if_the_spacing_is_known():
    volume = np.stack([CELLS * 0, CELLS, np.roll(CELLS, 1, axis=1) * (CELLS < 3), CELLS * 0])
    sizes = {"Y": 0.5, "X": 0.5}
    cells = measure_cells(volume, axes="ZYX", pixel_size=sizes | {"Z": 2})
    projected = measure_cells(volume.max(axis=0), pixel_size=sizes)
    np.testing.assert_allclose(cells[["area", "spindle_index"]], projected[["area", "spindle_index"]])
    assert cells["volume"].tolist() == (np.bincount(volume.ravel())[1:] * 0.5).tolist()
    assert not cells["touches_z_border"].any()
    assert measure_cells(volume, axes="ZYX", pixel_size=sizes)["volume"].isna().all()


def test_intensity_of_each_channel_skips_nan(monkeypatch):
    monkeypatch.setattr(lazy, "PIXELS_PER_BAND", 500)
    labels = np.broadcast_to(CELLS, (2, 3, 64, 80))
    data = np.random.default_rng(0).random((2, 3, 2, 64, 80), np.float32)
    data[1, 1, 1, 12, 12] = np.nan
    image = Image.from_array(data, "TZCYX", channel_names=("GFP", "DAPI"))
    cell = measure_cells(labels, axes="TZYX", image=image).query("frame == 1 and label == 1").iloc[0]
    assert cell.mean_intensity_DAPI == pytest.approx(np.nanmean(data[1, :, 1][labels[1] == 1]))
    assert cell.total_intensity_GFP == pytest.approx(data[1, :, 0][labels[1] == 1].sum())
    with pytest.raises(FedcellError, match="but the image"):
        measure_cells(CELLS, image=image)


def test_regions_count_cells_by_their_centre():
    def create_box(top, left, bottom, right):
        return np.array([(top, left), (top, right), (bottom, right), (bottom, left)])

    sizes = {"Y": 2.0, "X": 2.0}
    regions = {
        "left": create_box(-9, -9, 99, 34),
        "right": create_box(-9, 34, 99, 99),
        "outside": create_box(70, 0, 90, 20),
    }
    counts = count_cells_in_regions(measure_cells(CELLS, pixel_size=sizes), regions, CELLS.shape, sizes)
    assert counts["cells"].tolist() == [2, 3, 0]
    assert counts["elongated_cells"].tolist() == [0, 1, 0]
    assert counts["region_area"].tolist() == [64 * 35 * 4, 64 * 45 * 4, 0]
    assert counts["cells_per_mm2"][0] == pytest.approx(2e6 / (64 * 35 * 4))


def test_fifty_thousand_cells_with_huge_labels():
    labels = np.kron(np.arange(1, 50_001).reshape(200, 250) * 2**40, np.ones((2, 8), np.int64))
    cells = measure_cells(labels)
    assert (len(cells), set(cells["area"]), cells["label"].max()) == (50_000, {16}, 50_000 * 2**40)


@pytest.mark.process
def test_reading_measuring_and_writing_import_nothing_heavy(tmp_path):
    script = """
import sys, numpy
from napari_fedcell.io.masks import read_masks, write_masks
from napari_fedcell.measurement.results import ImageLabels, Measurements
write_masks("a_masks.tif", numpy.eye(9, dtype=int))
Measurements.from_image_labels(ImageLabels("a", read_masks("a_masks.tif"))).write_tables(".")
# Numba imports SciPy's base package and its BLAS bindings.
print({"scipy.ndimage", "scipy.stats", "skimage", "matplotlib", "zarr", "dask", "torch", "cv2"}
      & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).strip() == "set()"
