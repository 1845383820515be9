"""Weighted set packing: select hypotheses of the highest total gain, of which no two use the same slot.

`slots` has a row for each hypothesis, padded with -1. A gain is a log likelihood ratio.
"""

import numba
import numpy as np
from scipy.optimize import LinearConstraint, milp
from scipy.sparse import csr_array

_MAX_SWEEP_COUNT = 60
_MESSAGE_TOLERANCE = 0.05
_CERTAIN_PROBABILITY = 0.999

_MAX_GAIN = 200  # keeps the weights and their sums finite


def compute_probabilities(slots: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """The marginal probability of each hypothesis, by loopy belief propagation."""
    matrix = _build_incidence_matrix(slots)
    weights = np.exp(np.minimum(gains, _MAX_GAIN))
    return _propagate_beliefs(slots, weights, matrix.indptr.astype(int), matrix.indices.astype(int))


def select_hypotheses(slots: np.ndarray, gains: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """A boolean mask of the selection. A linear program decides whatever `probabilities` leaves uncertain."""

    def find_rivals(is_member: np.ndarray) -> np.ndarray:
        is_used = np.zeros(slots.max(initial=0) + 2, bool)
        is_used[slots[is_member]] = True
        is_used[-1] = False
        return is_used[slots].any(axis=1)

    # Belief propagation is overconfident where hypotheses share several slots, as divisions and repairs do.
    is_compound = ((slots >= 0).sum(axis=1) > 2) & (gains > 0)
    is_certain = (probabilities > _CERTAIN_PROBABILITY) & ~find_rivals(is_compound)
    is_uncertain = ~find_rivals(is_certain) & (gains > 0)
    priorities = probabilities + 2 * is_certain
    if is_uncertain.any():
        matrix = _build_incidence_matrix(slots[is_uncertain])
        constraint = LinearConstraint(matrix[np.diff(matrix.indptr) > 0], ub=1)
        # The relaxation is almost always integral, and unlike branching it takes a predictable time.
        priorities[is_uncertain] += 2 * milp(-gains[is_uncertain], constraints=constraint).x
    order = np.argsort(-priorities, kind="stable")
    return _select_greedily(slots, order[gains[order] > 0])


def _build_incidence_matrix(slots: np.ndarray) -> csr_array:
    hypotheses, columns = np.nonzero(slots >= 0)
    shape = (slots.max(initial=0) + 1, len(slots))
    return csr_array((np.ones(len(hypotheses)), (slots[hypotheses, columns], hypotheses)), shape)


@numba.njit(cache=True, nogil=True)
def _propagate_beliefs(
    slots: np.ndarray, weights: np.ndarray, starts: np.ndarray, users: np.ndarray
) -> np.ndarray:
    """Slot s has the hypotheses `users[starts[s]:starts[s + 1]]`, and tells each how probably it is free."""
    messages = np.ones(slots.shape)
    odds = weights.copy()
    is_stale = np.ones(len(starts) - 1, np.bool_)
    incoming = np.empty(len(users))
    preceding_sums = np.empty(len(users))
    columns = np.zeros(len(users), np.int64)
    for index in range(len(is_stale)):
        for edge in range(starts[index], starts[index + 1]):
            while slots[users[edge], columns[edge]] != index:
                columns[edge] += 1
    for _ in range(_MAX_SWEEP_COUNT):
        for slot in np.flatnonzero(is_stale):
            is_stale[slot] = False
            # Sums from both ends, because subtracting a dominant term from the total loses all precision.
            total = 1.0
            for edge in range(starts[slot], starts[slot + 1]):
                incoming[edge] = odds[users[edge]] / messages[users[edge], columns[edge]]
                preceding_sums[edge] = total
                total += incoming[edge]
            following_sum = 0.0
            for edge in range(starts[slot + 1] - 1, starts[slot] - 1, -1):
                user = users[edge]
                message = 1 / (preceding_sums[edge] + following_sum)
                following_sum += incoming[edge]
                if abs(message - messages[user, columns[edge]]) > _MESSAGE_TOLERANCE * message:
                    messages[user, columns[edge]] = message
                    odds[user] = incoming[edge] * message
                    for other_slot in slots[user]:
                        if other_slot >= 0 and other_slot != slot:
                            is_stale[other_slot] = True
    return odds / (1 + odds)


@numba.njit(cache=True, nogil=True)
def _select_greedily(slots: np.ndarray, order: np.ndarray) -> np.ndarray:
    is_selected = np.zeros(len(slots), np.bool_)
    is_used = np.zeros(slots.max() + 2 if slots.size else 0, np.bool_)
    for hypothesis in order:
        is_free = True
        for slot in slots[hypothesis]:
            is_free &= slot < 0 or not is_used[slot]
        if is_free:
            is_selected[hypothesis] = True
            for slot in slots[hypothesis]:
                is_used[slot] = True
    return is_selected
