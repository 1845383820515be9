import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from napari_fedcell.annotation import editing
from napari_fedcell.errors import FedcellError
from napari_fedcell.measurement.corrections import merge_corrections

strokes = st.lists(st.tuples(st.floats(-20, 80), st.floats(-20, 80)), min_size=1, max_size=6).map(np.array)


@pytest.fixture
def labels():
    labels = np.zeros((60, 60), np.uint16)
    labels[5:25, 5:25] = 1
    labels[5:25, 26:46] = 2
    labels[40:50, 10:50] = 7
    return labels


def apply_edits(labels, edits):
    labels = labels.copy()
    for edit in edits:
        labels[edit.indices] = edit.label
    return labels


def create_box_stroke(top, left, bottom, right):
    return np.array([(top, left), (top, right), (bottom, right), (bottom, left)], float)


def test_a_drawn_cell_replaces_covered_cells_and_is_clipped_by_neighbours(labels):
    edited = apply_edits(labels, editing.draw_cell(labels, create_box_stroke(-9, 7.5, 30.5, 30.5)))
    assert 1 not in edited
    assert (edited[0:31, 8:26] == 8).all()
    np.testing.assert_array_equal(edited == 2, labels == 2)


def test_a_cell_drawn_within_another_is_cut_out_of_it(labels):
    edited = apply_edits(labels, editing.draw_cell(labels, create_box_stroke(7.5, 7.5, 12.5, 12.5)))
    assert (edited == 8).sum() == 25
    assert (edited == 1).sum() == 375


def test_deleting_removes_every_cell_between_stroke_points(labels):
    edited = apply_edits(labels, editing.delete_cells(labels, np.array([(10, 0), (10, 59)])))
    assert set(np.unique(edited)) == {0, 7}


def test_merging_closes_the_gap_and_nothing_else(labels):
    expected = labels.copy()
    expected[5:25, 5:46] = 1
    edited = apply_edits(labels, editing.merge_cells(labels, np.array([2, 1])))
    assert (edited[7:23, 25] == 1).all()
    assert (edited != expected).sum() <= 4


def test_a_split_must_cross_the_cell(labels):
    edited = apply_edits(labels, editing.split_cells(labels, np.array([(35, 12), (55, 28)])))
    assert edited[45, 45] == 7
    assert edited[45, 11] == 8
    with pytest.raises(FedcellError, match="right across"):
        editing.split_cells(labels, np.array([(35, 20), (45, 20)]))


@given(strokes)
def test_any_stroke_gives_a_valid_edit_or_an_error(labels, stroke):
    def try_operation(operation):
        try:
            return apply_edits(labels, operation(labels, stroke))
        except FedcellError:
            return labels

    np.testing.assert_array_equal(try_operation(editing.split_cells) > 0, labels > 0)
    deleted = try_operation(editing.delete_cells)
    np.testing.assert_array_equal(deleted, np.where(np.isin(labels, deleted), labels, 0))
    drawn = try_operation(editing.draw_cell)
    assert set(drawn[drawn != labels]) <= {0, 8}


def test_corrections_persist_after_a_new_prediction(labels):
    corrected = np.where(labels == 1, 0, labels)
    corrected[52:58, 0:6] = 9
    new = np.roll(labels, 1, axis=0)
    merged = merge_corrections(new, corrected, editing.find_corrections(labels, corrected))
    assert not merged[:30, :25].any()
    assert len(np.unique(merged)) == 4
    np.testing.assert_array_equal(merged == merged[55, 3], corrected == 9)
    np.testing.assert_array_equal(merged == merged[45, 30], new == 7)


@pytest.mark.parametrize("normal_axis", range(3))
def test_a_split_continues_through_a_volume(normal_axis):
    volume = np.zeros((20, 20, 20), np.uint16)
    volume[2:10, 2:18, 4:12] = 1
    volume[5, 2:18, 12:14] = 1  # outside the section in which the stroke is drawn
    volume[15:, :, :] = 9  # in other planes only
    expected = np.where((volume == 1) & (np.arange(20) > 12)[:, None], 10, volume)
    stroke = np.insert([[12.0, 0.0], [12.0, 19.0]], normal_axis, 3, axis=1)
    rotated = np.moveaxis(volume, 0, normal_axis)
    for edit in editing.split_volume_cells(rotated, stroke, normal_axis):
        rotated[edit.indices] = edit.label
    np.testing.assert_array_equal(np.delete(volume, 12, axis=1), np.delete(expected, 12, axis=1))
