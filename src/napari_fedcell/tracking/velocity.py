"""Predict each cell's step from those of its neighbours, and from its own previous and next step."""

import numpy as np

from napari_fedcell.tracking.cells import Cells, compute_squared_norms
from napari_fedcell.tracking.distributions import fit_coefficients

_MAX_COEFFICIENT = 1.2


def fit_velocities(
    cells: Cells,
    neighbours: np.ndarray,
    sources: np.ndarray,
    targets: np.ndarray,
    steps: np.ndarray,
    weights: np.ndarray,
    step_variance: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Two terms for each cell. A link's expected step is its source's first plus its target's second.

    `steps` lead from `sources` to `targets` with the probabilities `weights`. A division's target is -1.
    """

    def sum_rows(rows: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """The sum for each cell, and a last row of zeros, which the index -1 selects."""
        sums = [np.bincount(rows[rows >= 0], values[rows >= 0], len(cells) + 1) for values in vectors.T]
        return np.column_stack(sums)

    # The last column sums the weights. No cell's own step enters its prediction.
    sums = sum_rows(sources, np.column_stack([steps * weights[:, None], weights]))
    frame_sums = np.zeros((cells.frames[-1] + 1, sums.shape[1]))
    np.add.at(frame_sums, cells.frames, sums[:-1])
    other_sums = frame_sums[cells.frames] - sums[:-1]
    frame_flows = other_sums[:, :-1] / (other_sums[:, -1:] + 3)
    local_sums = sums[neighbours].sum(axis=1)
    local_flows = (local_sums[:, :-1] - local_sums[:, -1:] * frame_flows) / (local_sums[:, -1:] + 1)

    residuals = steps - frame_flows[sources]
    link_weights = weights * (targets >= 0)
    previous_steps = sum_rows(targets, residuals * link_weights[:, None])[:-1]
    next_steps = sum_rows(sources, residuals * link_weights[:, None])[:-1]
    predictors = np.array([local_flows[sources], previous_steps[sources], next_steps[targets]])
    robust_weights = link_weights / (1 + compute_squared_norms(residuals) / (8 * step_variance))
    coefficients = fit_coefficients(predictors, residuals, robust_weights, 10 * step_variance)
    local, previous, following = np.clip(coefficients, 0, _MAX_COEFFICIENT)
    return frame_flows + local * local_flows + previous * previous_steps, following * next_steps
