import tracemalloc

import numpy as np
import pytest
from drawn_cells import create_five_cell_labels, create_labels_strategy
from hypothesis import given
from scipy.optimize import linear_sum_assignment

from napari_fedcell.image import overlap as overlap_module
from napari_fedcell.image.overlap import compute_overlap
from napari_fedcell.measurement.metrics import METRIC_NAMES, compute_metrics

CELLS = create_five_cell_labels()
PERFECT = dict.fromkeys(METRIC_NAMES, 1.0) | {"count_error": 0.0}


def test_empty_masks_have_defined_scores():
    empty = CELLS * 0
    assert compute_metrics(empty, empty) == PERFECT
    expected = dict.fromkeys(METRIC_NAMES, 0.0) | {"accuracy": (CELLS == 0).mean(), "count_error": 5}
    assert compute_metrics(CELLS, empty) == compute_metrics(empty, CELLS) == pytest.approx(expected)


def test_label_values_do_not_matter():
    assert compute_metrics(CELLS, CELLS.astype(np.uint64) * 2**61) == PERFECT
    assert compute_metrics(CELLS > 0, CELLS.astype(float)) == PERFECT


def test_a_cell_split_exactly_in_half_is_one_match_for_ap_and_none_for_pq():
    scores = compute_metrics([[1, 1, 1, 1]], [[1, 1, 2, 2]])
    assert (scores["ap50"], scores["dq"], scores["paired_iou"]) == (0.5, 0, 0.5)


@given(create_labels_strategy((5, 7)), create_labels_strategy((5, 7)))
def test_the_table_counts_every_shared_pixel(first, second):
    table = compute_overlap(first, second)
    for first_index, second_index, intersection in zip(
        table.first_indices, table.second_indices, table.intersection, strict=True
    ):
        assert (
            intersection
            == (
                (first == table.first_labels[first_index]) & (second == table.second_labels[second_index])
            ).sum()
        )
    assert table.intersection.sum() == ((first > 0) & (second > 0)).sum()


@pytest.mark.parametrize("seed", range(10))
def test_the_sparse_assignment_is_as_good_as_the_dense_one(monkeypatch, seed):
    monkeypatch.setattr(overlap_module, "_PAIRS_PER_SOLVE", 7)
    random = np.random.default_rng(seed)
    table = compute_overlap(
        *np.cumsum(random.random((2, 1, 900)) < 0.2, axis=-1) * (random.random(900) < 0.9)
    )
    dense = np.zeros((len(table.first_labels), len(table.second_labels)))
    dense[table.first_indices, table.second_indices] = table.iou
    pairs = table.solve_assignment()
    assert len(pairs) == len(set(table.first_indices[pairs])) == len(set(table.second_indices[pairs]))
    assert table.iou[pairs].sum() == pytest.approx(dense[linear_sum_assignment(dense, maximize=True)].sum())


def test_fifty_thousand_cells_need_no_dense_table():
    truth = np.kron(np.arange(1, 50_001).reshape(200, 250) * 9973, np.ones((4, 4), int))
    tracemalloc.start()
    scores = compute_metrics(truth, np.roll(truth, 1, axis=1))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (scores["ap50"], scores["sq"], scores["paired_iou"]) == pytest.approx((1, 0.6, 0.6))
    assert peak < 100e6
