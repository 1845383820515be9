import numpy as np
import pytest
from drawn_volumes import draw_membranes, draw_nuclei
from hypothesis import given
from hypothesis import strategies as st

from napari_fedcell import segment
from napari_fedcell.errors import FedcellError
from napari_fedcell.image.lazy_array import get_box_shape
from napari_fedcell.measurement.metrics import compute_metrics
from napari_fedcell.segmentation import orthogonal
from napari_fedcell.segmentation.volume_method import compute_voxel_spacing, select_volume_method

PIXELS, TRUTH = draw_nuclei(shape=(18, 44, 96))


def segment_stack(pixels=PIXELS, model="starter", diameter=20, pixel_size=(2, 1, 1), **options):
    return segment(pixels, model, diameter, axes="ZYX", pixel_size=pixel_size, device="cpu", **options)


@pytest.mark.parametrize(
    ("plane_count", "pixel_size", "expected"),
    [
        (40, {"Z": 1.0, "Y": 0.5, "X": 0.5}, "orthogonal"),
        (40, {"Z": 5.0, "Y": 0.5, "X": 0.5}, "stitch"),
        (6, {"Z": 1.0, "Y": 0.5, "X": 0.5}, "stitch"),
        (40, {"Y": 0.5, "X": 0.5}, "stitch"),
    ],
)
def test_the_method_follows_the_spacing_and_the_depth(plane_count, pixel_size, expected):
    assert select_volume_method(plane_count, compute_voxel_spacing(pixel_size), 30) == expected


@pytest.mark.slow
def test_blocks_give_the_cells_of_the_whole_volume(monkeypatch):
    labels = segment_stack()
    assert compute_metrics(TRUTH, labels)["ap50"] == 1
    monkeypatch.setattr(orthogonal, "MAX_BLOCK_VOXELS", 0.85 * PIXELS.size)
    events = []
    block_labels = segment_stack(progress=events.append)
    assert events[-1].message == "Block 2 of 2"
    assert block_labels.max() == labels.max()
    assert compute_metrics(labels, block_labels)["paired_iou"] > 0.9


@pytest.mark.slow
def test_the_default_model_separates_confluent_cells_up_to_the_border():
    pixels, truth = draw_membranes(shape=(24, 52, 52))
    labels = segment_stack(pixels, "generalist", "auto", (1.6, 1, 1))
    assert compute_metrics(truth, labels)["ap50"] > 0.8
    assert np.count_nonzero(labels[:, 0]) > 0.8 * np.count_nonzero(labels[:, 1])


def test_3d_flows_without_a_spacing_warn_and_find_no_cells_in_noise():
    noise = np.random.default_rng(0).normal(100, 3, (3, 20, 20))
    with pytest.warns(UserWarning, match="voxel size is unknown"):
        assert not segment_stack(noise, "generalist", pixel_size=None, volume="orthogonal").any()


@given(st.tuples(*[st.integers(1, 2000)] * 3), st.floats(4, 1000), st.floats(0.3, 20))
def test_blocks_cover_a_volume_within_the_memory_limit(shape, diameter, plane_spacing):
    blocks = orthogonal.plan_volume_blocks(shape, diameter / np.array([plane_spacing, 1, 1]))
    assert sum(np.prod(get_box_shape(block.core)) for block in blocks) == np.prod(shape)
    assert max(np.prod(get_box_shape(block.window)) for block in blocks) <= orthogonal.MAX_BLOCK_VOXELS


def test_a_projection_is_segmented_as_a_plane():
    pixels = PIXELS.astype(float)
    pixels[0] = np.nan
    expected = segment(PIXELS[1:].max(axis=0), "starter", 20, device="cpu")
    np.testing.assert_array_equal(segment_stack(pixels, project="max"), expected)
    with pytest.raises(FedcellError, match="project"):
        segment_stack(project="mean")
