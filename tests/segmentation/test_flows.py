"""Labels to flows and back, tiles, and normalisation: no network is involved."""

import numpy as np
import pytest
from drawn_cells import create_ellipse_mask, create_labels_strategy
from hypothesis import given
from hypothesis import strategies as st

from napari_fedcell.io.generated import generate_cells
from napari_fedcell.measurement.metrics import compute_metrics
from napari_fedcell.segmentation import tiles
from napari_fedcell.segmentation.masks import FLOW_SCALE, Flows, compute_masks
from napari_fedcell.segmentation.normalisation import normalise_intensity
from napari_fedcell.segmentation.settings import SegmentSettings
from napari_fedcell.segmentation.targets import compute_target_flows


def create_exact_flows(labels, diameter):
    field = np.concatenate([FLOW_SCALE * compute_target_flows(labels), np.where(labels > 0, 5, -5)[None]])
    return Flows(field.astype(np.float32), diameter)


@given(st.integers(0, 10_000), st.sampled_from([14, 30, 60]))
def test_flows_lead_back_to_their_cells(seed, diameter):
    labels = generate_cells(seed, shape=(4 * diameter, 5 * diameter), diameter=diameter)[1]
    labels[np.bincount(labels.ravel())[labels] < diameter**2 / 4] = 0  # slivers at the border
    predicted = compute_masks(create_exact_flows(labels, diameter), SegmentSettings())
    assert compute_metrics(labels, predicted)["ap90"] == 1


@pytest.mark.parametrize("degrees", [0, 30, 45, 90])
def test_a_long_thin_cell_is_neither_split_nor_shortened(degrees):
    labels = create_ellipse_mask((260, 260), (130, 130), (3, 120), degrees).astype(np.int32)
    predicted = compute_masks(create_exact_flows(labels, 30), SegmentSettings())
    assert predicted.max() == 1
    assert compute_metrics(labels, predicted)["iou"] > 0.99


@given(create_labels_strategy())
def test_any_labels_give_finite_flows_of_at_most_unit_length(labels):
    lengths = np.hypot(*compute_target_flows(labels))
    assert (lengths <= 1 + 1e-6).all()
    assert not lengths[labels == 0].any()


def test_the_thresholds_drop_what_they_name():
    labels = create_ellipse_mask((80, 120), (40, 25), (15, 15)) + 2 * create_ellipse_mask(
        (80, 120), (40, 80), (6, 6)
    )
    flows = create_exact_flows(labels.astype(np.int32), 20)
    flows.field[:2, labels == 1] *= 3

    def measure_areas(**settings):
        return sorted(np.bincount(compute_masks(flows, SegmentSettings(**settings)).ravel())[1:])

    large, small = np.bincount(labels.ravel())[1:]
    assert measure_areas() == [small]
    assert measure_areas(flow_threshold=0) == [small, large]
    assert measure_areas(flow_threshold=0, min_size=200) == [large]
    assert measure_areas(cell_threshold=6) == []


@given(
    st.tuples(st.integers(1, 700), st.integers(1, 700)),
    st.sampled_from([tiles.compute_fitted_tiling, tiles.compute_fixed_tiling, tiles.compute_cellpose_tiling]),
)
def test_tiles_put_every_pixel_back_in_its_place(shape, tiling):
    plane = np.random.default_rng(0).random((2, *shape), np.float32)
    field = np.zeros((3, *shape), np.float32)
    for tile in tiles.plan_tiles(shape, 1, tiling):
        assert not np.any(np.mod(tile.shape, 8))
        tile.accumulate_output(tile.extract_input(plane)[[0, 1, 0]], field)
    np.testing.assert_allclose(field[:2], plane, atol=1e-5)


@given(st.tuples(st.integers(100, 500), st.integers(100, 500)), st.floats(0.25, 3))
def test_rescaled_tiles_are_not_shifted(shape, scale):
    plane = np.indices(shape, np.float32)
    field = np.zeros((3, *shape), np.float32)
    for tile in tiles.plan_tiles(shape, scale):
        tile.accumulate_output(tile.extract_input(plane)[[0, 1, 0]], field)
    inner = np.s_[:2, 12:-12, 12:-12]
    assert np.abs(field[inner] - plane[inner]).mean() < 0.1


@given(st.floats(1e-7, 1e3), st.floats(-100, 100))
def test_normalising_ignores_gain_and_offset(gain, offset):
    plane = generate_cells(0, shape=(64, 64))[0][None].astype(np.float64)
    np.testing.assert_allclose(
        normalise_intensity((plane + offset) * gain), normalise_intensity(plane), atol=1e-4
    )


def test_a_lone_cell_sets_the_upper_level_but_hot_pixels_do_not():
    noise = np.random.default_rng(0).normal(100, 1, (1, 400, 400))
    cell = noise + 500 * create_ellipse_mask((400, 400), (200, 200), (10, 10))
    hot = noise.copy()
    hot[0, ::40, ::40] = 60_000
    assert normalise_intensity(cell)[0, 200, 200] == pytest.approx(1, abs=0.05)
    assert normalise_intensity(hot)[0, 1:40, 1:40].std() == pytest.approx(
        normalise_intensity(noise).std(), rel=0.1
    )


@pytest.mark.parametrize("count", [3, 25])
def test_a_bright_speck_among_cells_does_not_dim_them(count):
    plane = generate_cells(0, count=count)[0][None].astype(np.uint16)
    dusty = plane.copy()
    dusty[0, :7, :7] = 65535
    np.testing.assert_allclose(
        normalise_intensity(dusty)[:, 7:], normalise_intensity(plane)[:, 7:], atol=0.05
    )


def test_missing_pixels_are_interpolated_and_flat_channels_become_zero():
    plane = np.stack([np.arange(100.0).reshape(10, 10), np.full((10, 10), 7.0)])
    plane[0, 5, 5] = np.nan
    plane[0, 6, 6] = np.inf
    result = normalise_intensity(plane)
    np.testing.assert_allclose(result[0, (5, 6), (5, 6)], (0.55, 0.67), atol=0.03)
    assert not result[1].any()
