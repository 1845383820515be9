import numpy as np
import pytest

from napari_fedcell import load_model
from napari_fedcell.datasets.labelled_images import LabelledImage
from napari_fedcell.io.generated import generate_cells
from napari_fedcell.measurement.metrics import compute_metrics
from napari_fedcell.segmentation.segmenter import Segmenter
from napari_fedcell.segmentation.settings import SegmentSettings


@pytest.fixture(scope="module")
def segmenter():
    return Segmenter(load_model("starter"))


def create_cells(diameter, seed=0):
    image, labels = generate_cells(seed, shape=(6 * diameter,) * 2, diameter=diameter)
    return LabelledImage("", image[None], labels)


@pytest.mark.parametrize("diameter", [10, 17, 30, 55, 100])
def test_auto_finds_cells_of_any_size(segmenter, diameter):
    image = create_cells(diameter)
    result = segmenter.segment_plane(image.plane, SegmentSettings())
    assert result.diameter == pytest.approx(image.diameter, rel=0.25)
    assert compute_metrics(image.labels, result.labels)["ap50"] > 0.75


@pytest.mark.parametrize("seed", range(1, 5))
def test_cells_cut_by_a_trials_edge_do_not_shrink_the_estimate(segmenter, seed):
    assert segmenter.estimate_diameter([create_cells(31, seed).plane]) == pytest.approx(31, rel=0.25)


def test_auto_does_not_depend_on_earlier_images(segmenter):
    expected = Segmenter(load_model("starter")).segment_plane(create_cells(31).plane, SegmentSettings())
    segmenter.segment_plane(create_cells(26).plane, SegmentSettings())
    result = segmenter.segment_plane(create_cells(31).plane, SegmentSettings())
    assert result.diameter == expected.diameter
    np.testing.assert_array_equal(result.labels, expected.labels)


@pytest.mark.parametrize("diameter", [31, 45])
@pytest.mark.slow
def test_auto_is_accurate_on_a_large_image(segmenter, diameter):
    pixels, _ = generate_cells(0, shape=(800, 800), diameter=diameter)
    assert segmenter.segment_plane(pixels[None], SegmentSettings()).diameter == pytest.approx(
        diameter, rel=0.15
    )


def test_no_mask_ends_one_pixel_before_an_edge(segmenter):
    pixels, _ = generate_cells(0, shape=(300, 300))
    labels = segmenter.segment_plane(pixels[None, 40:-40, 40:-40], SegmentSettings(diameter=30)).labels
    for view in (labels, labels[::-1], labels.T, labels.T[::-1]):
        assert view[0].any()
        assert set(view[1]) <= {0, *view[0]}


def test_a_few_cells_in_the_corner_of_a_large_image_are_found(segmenter):
    plane = np.random.default_rng(0).normal(15, 2, (1, 900, 900))
    plane[:, 700:, 700:] = generate_cells(0, shape=(200, 200), diameter=40)[0]
    assert segmenter.estimate_diameter([plane]) == pytest.approx(40, rel=0.25)


@pytest.mark.parametrize("size", [128, 400])
def test_an_empty_well_has_no_cells(segmenter, size):
    noise = np.random.default_rng(0).poisson(100, (1, size, size))
    assert not segmenter.segment_plane(noise, SegmentSettings()).labels.any()


@pytest.mark.parametrize("shape", [(1, 1), (3, 200), (9, 9)])
def test_an_image_too_small_for_a_cell_has_none(segmenter, shape):
    plane = np.random.default_rng(0).random((1, *shape))
    result = segmenter.segment_plane(plane, SegmentSettings(min_size=700))
    assert result.labels.shape == shape
    assert not result.labels.any()
