import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from napari_fedcell.training.model_selection import select_best, select_best_round


@settings(derandomize=True)
@given(st.lists(st.integers(0, 3)))
def test_the_last_of_the_highest_scores_is_selected(scores):
    expected = max(range(len(scores)), key=lambda index: (scores[index], index), default=None)
    assert select_best(enumerate(scores)) == expected


@pytest.mark.parametrize(("min_client_count", "expected"), [(2, 1), (3, 2)])
def test_rounds_are_compared_on_enough_shared_clients(min_client_count, expected):
    scores = {1: {"a": 0.9, "b": 0.9, "weak": 0.1}, 2: {"a": 0.8, "b": 0.8, "late": 0.9}}
    assert select_best_round(scores, min_client_count) == expected


@pytest.mark.parametrize(
    ("earlier_scores", "expected"), [([0.8, 0.8, 0.77, 0.93], 2), ([0.85, 0.87, 0.84, 0.9], 1)]
)
def test_an_earlier_round_wins_only_by_more_than_its_noise(earlier_scores, expected):
    scores = {1: dict(zip("abcd", earlier_scores, strict=True)), 2: dict.fromkeys("abcd", 0.8)}
    assert select_best_round(scores, 3) == expected


@pytest.mark.parametrize(("earlier_score", "expected"), [(0.63, 2), (0.7, 1)])
def test_a_single_clients_small_gain_does_not_select_an_earlier_round(earlier_score, expected):
    assert select_best_round({1: {"a": earlier_score}, 2: {"a": 0.61}}, 1) == expected
