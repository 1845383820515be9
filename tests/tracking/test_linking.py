import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from napari_fedcell.datasets.simulated_sequence import (
    Dynamics,
    corrupt_masks,
    extract_outlines,
    simulate_sequence,
)
from napari_fedcell.io.generated import generate_cells
from napari_fedcell.tracking.corrections import CellId, Cut, Division, Join
from napari_fedcell.tracking.detection import detect_cells
from napari_fedcell.tracking.linking import link_cells
from napari_fedcell.tracking.rendering import render_frame


def track_masks(masks, corrections=(), spacing=None):
    tracks = link_cells(detect_cells(masks, spacing), corrections)
    return tracks, np.array([render_frame(masks, tracks, frame) for frame in range(len(masks))])


def draw_sequence(frames, shape=(120, 160), spacing=(1, 1)):
    """Each frame maps labels to (centre..., radius), in the unit of `spacing`."""
    grid = np.moveaxis(np.indices(shape), 0, -1) * spacing
    masks = np.zeros((len(frames), *shape), np.uint16)
    for mask, cells in zip(masks, frames, strict=True):
        for label, (*centre, radius) in cells.items():
            mask[np.linalg.norm(grid - centre, axis=-1) <= radius] = label
    return masks


def draw_four_cells():
    """Cells 1 and 2 touch."""
    return draw_sequence(
        [{1: (30, 30 + t, 9), 2: (30, 48 + t, 9), 3: (80 - t, 40, 11), 4: (70 + t, 120, 8)} for t in range(8)]
    )


def list_links(masks, tracked, parent_track_ids):
    """Links as (frame, previous label, label), in the labels of `masks`."""
    labels = [
        dict(zip(ids[mask > 0], mask[mask > 0], strict=True))
        for mask, ids in zip(masks, tracked, strict=True)
    ]
    return {
        (frame, labels[frame - 1][source], label)
        for frame in range(1, len(masks))
        for track_id, label in labels[frame].items()
        for source in (track_id, parent_track_ids[track_id])
        if source in labels[frame - 1]
    }


def test_correct_masks_are_unchanged():
    masks = draw_four_cells()
    tracks, tracked = track_masks(masks)
    np.testing.assert_array_equal(tracked, masks)
    assert set(tracks.nodes["repair"]) == {""}


@pytest.mark.parametrize(
    ("repair", "frames", "track_ids"),
    [
        ("missed", [3], [3]),
        ("missed", [3, 4, 5], [3] * 3),
        ("split", [3], [3]),
        ("split", [3, 4, 5], [3] * 3),
        ("merged", [3], [1, 2]),
        ("merged", [3, 4], [1, 2] * 2),
    ],
)
def test_segmentation_error_is_repaired_and_flagged(repair, frames, track_ids):
    expected = draw_four_cells()
    masks = expected.copy()
    for frame in frames:
        mask = masks[frame]
        if repair == "missed":
            mask[mask == 3] = 0
        elif repair == "split":
            mask[:, 40:][mask[:, 40:] == 3] = 9
        else:
            mask[mask == 2] = 1
    tracks, tracked = track_masks(masks)
    repaired = tracks.nodes[tracks.nodes["repair"] != ""]
    assert set(repaired["repair"]) == {repair}
    assert set(repaired["frame"]) == set(frames)
    assert repaired["track_id"].tolist() == track_ids
    assert np.count_nonzero(tracked != expected) <= 5


@pytest.mark.parametrize("ndim", [2, 3])
def test_division_starts_two_tracks(ndim):
    depth = (20,) * (ndim - 2)
    daughter_radius = 12 / 2 ** (1 / ndim)
    before = {1: (*depth, 50, 50, 12), 2: (*depth, 90, 120, 11)}
    after = {1: before[2], 2: (*depth, 50, 39, daughter_radius), 3: (*depth, 50, 61, daughter_radius)}
    spacing = (4, 1, 1)[-ndim:]
    masks = draw_sequence([before] * 3 + [after] * 3, (11, 120, 160)[-ndim:], spacing)
    assert track_masks(masks, spacing=spacing)[0].parent_track_ids == {1: 0, 2: 0, 3: 1, 4: 1}


def test_distances_use_the_voxel_size():
    # Cell 2 is 5 planes away, which is 40 units; cell 1 is 9 pixels away.
    frames = [{1: (24, 30, 30, 9)}, {1: (24, 30, 39, 9), 2: (64, 30, 30, 9)}]
    masks = draw_sequence(frames, (12, 60, 70), (8, 1, 1))
    np.testing.assert_array_equal(track_masks(masks, spacing=(8, 1, 1))[1], masks)


def test_leaving_cell_is_not_linked_to_an_entering_cell():
    frames = [{1: (60, 80, 9), 2: (30, 14 - 5 * t, 9), 3: (90, 190 - 5 * t, 9)} for t in range(9)]
    masks = draw_sequence(frames)
    np.testing.assert_array_equal(track_masks(masks)[1], masks)


def test_stage_jump_beyond_the_cell_spacing_is_corrected():
    rng = np.random.default_rng(0)
    centres = np.argwhere(np.ones((4, 4))) * 26 + 20 + rng.integers(-4, 5, (16, 2))
    drift = np.array([[0, 0], [1, 2], [8, 45], [9, 44]])
    masks = draw_sequence(
        [{label: (*centre, 7) for label, centre in enumerate(centres + offset, 1)} for offset in drift]
    )
    tracks, tracked = track_masks(masks)
    np.testing.assert_array_equal(tracked, masks)
    np.testing.assert_allclose(tracks.drift, drift, atol=0.1)


def test_motion_of_a_single_cell_is_not_drift():
    tracks, _ = track_masks(draw_sequence([{1: (60, 20 + 20 * t, 8)} for t in range(6)]))
    assert tracks.parent_track_ids == {1: 0}
    assert not tracks.drift.any()


@pytest.mark.parametrize(("frame_step", "min_f1"), [(1, 0.995), (4, 0.95)])
def test_simulated_lineages_are_recovered(frame_step, min_f1):
    outlines = extract_outlines(generate_cells(seed=seed)[1] for seed in range(2))
    reference = simulate_sequence(outlines, Dynamics(cycle_length=40), 30, 21, frame_step=frame_step)
    masks = corrupt_masks(reference.masks, 0)
    tracks, tracked = track_masks(masks)
    expected = list_links(masks, reference.masks, reference.parent_track_ids)
    actual = list_links(masks, tracked, tracks.parent_track_ids)
    assert any(reference.parent_track_ids.values())
    assert 2 * len(expected & actual) / (len(expected) + len(actual)) >= min_f1


def test_cut_starts_a_track_at_the_cell():
    tracks, tracked = track_masks(draw_four_cells(), [Cut(CellId(4, 3))])
    assert tracked[:, 77, 40].tolist() == [3] * 4 + [5] * 4
    assert tracks.parent_track_ids[5] == 0


def test_join_overrides_the_best_link():
    masks = draw_four_cells()
    _, tracked = track_masks(masks, [Join(CellId(3, 1), CellId(4, 2))])
    assert set(tracked[4:][masks[4:] == 2]) == {1}


def test_join_spans_any_gap():
    masks = draw_four_cells()
    masks[1:7][masks[1:7] == 4] = 0
    np.testing.assert_array_equal(
        track_masks(masks, [Join(CellId(0, 4), CellId(7, 4))])[1], draw_four_cells()
    )


def test_marked_division_is_not_repaired_as_a_split():
    masks = draw_four_cells()
    masks[3, :, 40:][masks[3, :, 40:] == 3] = 9
    tracks, tracked = track_masks(masks, [Division(CellId(2, 3), (CellId(3, 3), CellId(3, 9)))])
    assert [tracks.parent_track_ids[tracked[3, 77, x]] for x in (35, 45)] == [3, 3]


def test_inapplicable_corrections_are_reported():
    rejected = [Join(CellId(3, 1), CellId(4, 2)), Cut(CellId(2, 77)), Join(CellId(5, 3), CellId(5, 4))]
    tracks, _ = track_masks(draw_four_cells(), [*rejected, Join(CellId(3, 1), CellId(4, 1))])
    assert [correction for correction, _ in tracks.rejected_corrections] == rejected
    assert len(tracks.parent_track_ids) == 4


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    arrays(
        np.uint8,
        array_shapes(min_dims=3, max_dims=4, max_side=6),
        elements=st.integers(0, 5),
        fill=st.just(0),
    )
)
def test_any_masks_give_continuous_tracks_that_keep_every_pixel(masks):
    tracks, tracked = track_masks(masks)
    assert tracked[masks > 0].all()
    frames = {track_id: np.unique(np.nonzero(tracked == track_id)[0]) for track_id in tracks.parent_track_ids}
    for track_id, parent in tracks.parent_track_ids.items():
        assert frames[track_id].tolist() == tracks.nodes.query(f"track_id == {track_id}")["frame"].tolist()
        assert (np.diff(frames[track_id]) == 1).all()
        if parent:
            assert frames[parent][-1] + 1 == frames[track_id][0]
            assert list(tracks.parent_track_ids.values()).count(parent) == 2


def test_real_colony_descends_from_its_two_founders(shared):
    tracks, _ = track_masks(tifffile.imread(shared / "data/timelapse/ecoli_colony_masks.tif"))
    assert len(tracks.parent_track_ids) == 32
    assert list(tracks.parent_track_ids.values()).count(0) == 2
