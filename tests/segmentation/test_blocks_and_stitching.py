import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from napari_fedcell.io.generated import generate_cells
from napari_fedcell.segmentation.blocks import BlockStitcher, split_into_blocks
from napari_fedcell.segmentation.stitching import stitch_planes


def has_same_cells(first, second):
    """Whether two label arrays differ in nothing but their numbers."""
    pairs = np.unique(np.stack([first.ravel(), second.ravel()]), axis=1)
    return np.array_equal(first > 0, second > 0) and all(len(set(row)) == len(row) for row in pairs)


def stitch_blocks(labels, size, margin, disturb=lambda stitched, index: stitched):
    mosaic = BlockStitcher(np.zeros_like(labels))
    for index, block in enumerate(split_into_blocks(labels.shape, size, margin)):
        mosaic.add_block(block, disturb(labels[block.window], index))
    mosaic.merge_split_labels()
    return mosaic.labels


@given(st.integers(1, 90), st.integers(1, 90), st.integers(1, 100))
def test_cores_cover_the_plane_once(height, width, size):
    covered = np.zeros((height, width), int)
    for block in split_into_blocks(covered.shape, size, margin=5):
        covered[block.core] += 1
        assert max(covered[block.core].shape) <= size
    assert (covered == 1).all()


@given(st.integers(0, 1000), st.integers(20, 90), st.integers(2, 40))
def test_blocks_give_back_the_very_cells_even_those_longer_than_the_margin(seed, size, margin):
    _, labels = generate_cells(seed, shape=(130, 150), diameter=18)
    rebuilt = stitch_blocks(labels, size, margin)
    assert has_same_cells(rebuilt, labels)
    assert rebuilt.max() == labels.max()


def test_a_cell_whose_ends_are_seen_before_its_middle_is_one():
    rows, columns = np.indices((200, 200))
    diagonal = (abs(rows + columns - 240) < 4).astype(np.int32)
    assert np.array_equal(stitch_blocks(diagonal, 100, 5), diagonal)


@given(st.integers(0, 1000))
def test_blocks_that_disagree_by_a_pixel_count_each_cell_once(seed):
    labels = np.pad(generate_cells(seed, shape=(150, 150), diameter=18)[1], 2)

    def shift_labels(stitched, index):
        return ndimage.shift(stitched, (index % 2, index % 3 - 1), order=0, mode="nearest")

    rebuilt = stitch_blocks(labels, 40, 60, shift_labels)
    assert len(np.unique(rebuilt)) == len(np.unique(labels))


def test_stitching_follows_cells_through_planes():
    volume = np.zeros((5, 20, 40), np.int32)
    volume[0, 2:10, 2:10] = 1
    volume[1, 3:11, 3:11] = 2
    volume[2, 4:12, 4:12] = 1
    volume[1, 2:10, 20:28] = 1
    volume[2, 9:17, 27:35] = 2  # touches the cell below with one pixel
    volume[4, 8:16, 8:16] = 1  # beyond a gap, and elsewhere
    stitch_planes(volume)
    assert [sorted(set(plane.flat) - {0}) for plane in volume] == [[1], [1, 2], [1, 3], [], [4]]


def draw_spheres(centre_planes, radius=10, plane_spacing=2):
    z, y, x = np.ogrid[:24, -16:16, -16:16]
    spheres = [(plane_spacing * (z - centre)) ** 2 + y**2 + x**2 < radius**2 for centre in centre_planes]
    return np.any(spheres, axis=0).astype(np.int32)


@pytest.mark.parametrize("plane_spacing", [0, 2])
@pytest.mark.parametrize("missed_planes", [[10], [8], [9, 11]])
def test_stitching_fills_in_a_missed_plane(missed_planes, plane_spacing):
    expected = draw_spheres([10])
    volume = expected.copy()
    volume[missed_planes] = 0
    stitch_planes(volume, plane_spacing)
    assert volume.max() == 1
    assert volume[missed_planes].any(axis=(1, 2)).all()
    assert (volume <= expected).all()


def test_stitching_does_not_bridge_two_cells_above_each_other():
    volume = draw_spheres([6, 16])
    stitch_planes(volume)
    assert volume.max() == 2
    assert not volume[11].any()

    coarse_volume = draw_spheres([6, 8], plane_spacing=20)
    stitch_planes(coarse_volume, 20)
    assert coarse_volume.max() == 2


@given(st.integers(0, 1000))
def test_stitching_keeps_the_cells_of_each_plane(seed):
    planes = np.stack([generate_cells(seed + z, shape=(64, 64), diameter=14)[1] for z in range(3)])
    volume = planes.copy()
    stitch_planes(volume)
    assert all(map(has_same_cells, volume * (planes > 0), planes))
    assert volume.max() == len(np.unique(volume)) - 1
