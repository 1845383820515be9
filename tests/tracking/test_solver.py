import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from napari_fedcell.tracking.solver import compute_probabilities, select_hypotheses


def test_probabilities_of_exclusive_hypotheses_are_exact():
    probabilities = compute_probabilities(np.array([[0, 1], [0, 2], [3, -1]]), np.log([6.0, 3, 4]))
    np.testing.assert_allclose(probabilities, [0.6, 0.3, 0.8])


@pytest.mark.parametrize("seed", range(5))
def test_selection_equals_the_optimal_assignment(seed):
    gains = np.random.default_rng(seed).uniform(5, 20, (12, 10))
    slots = np.array([(row, 12 + column) for row, column in np.ndindex(gains.shape)])
    is_selected = select_hypotheses(slots, gains.ravel(), compute_probabilities(slots, gains.ravel()))
    assert gains.ravel()[is_selected].sum() == pytest.approx(gains[linear_sum_assignment(-gains)].sum())
