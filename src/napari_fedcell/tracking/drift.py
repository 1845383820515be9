"""Estimate the translation of the whole field between frames."""

import numpy as np
from scipy.spatial import KDTree

from napari_fedcell.tracking.cells import Cells, compute_squared_norms

_SAMPLE_COUNT = 64
_SIMILAR_CELL_COUNT = 16
_VOTED_SHIFT_COUNT = 2
_REFINEMENT_COUNT = 2
_SHIFT_PENALTY = 1.3  # above 1, so that the motion of a single cell is never taken for a shift
_MIN_COLONY_COVERAGE = 0.55
_MIN_DRIFT_LINK_COUNT = 5


def estimate_shift(previous: Cells, current: Cells, previous_shift: np.ndarray) -> np.ndarray:
    """The translation that best superimposes the cells of two frames, before any is linked."""
    ndim = current.ndim
    if not len(previous) or not len(current):
        return np.zeros(ndim)
    mean_shift = np.average(current.centroids, 0, current.sizes) - np.average(
        previous.centroids, 0, previous.sizes
    )
    if len(current) > 1 and _is_colony(previous) and _is_colony(current):
        return mean_shift  # a colony's cells push each other, so no translation superimposes them
    radius = np.median(previous.radii)
    previous_points = _compute_half_cell_points(previous, radius)
    current_points = _compute_half_cell_points(current, radius)
    previous_tree = KDTree(previous_points.reshape(2 * len(previous), -1), balanced_tree=False)
    current_tree = KDTree(current_points.reshape(2 * len(current), -1), balanced_tree=False)
    previous_sample = np.concatenate(previous_points[_sample_rows(previous)])
    current_sample = np.concatenate(current_points[_sample_rows(current)])

    def match_points(shifts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each shift, the distances and steps between nearest points, in both directions."""
        offsets = np.pad(shifts, ((0, 0), (0, previous_tree.m - ndim)))[:, None]
        forward_distances, targets = current_tree.query(previous_sample + offsets)
        backward_distances, sources = previous_tree.query(current_sample - offsets)
        steps = np.hstack(
            [current_tree.data[targets] - previous_sample, current_sample - previous_tree.data[sources]]
        )
        return np.hstack([forward_distances, backward_distances]), steps[:, :, :ndim]

    def compute_costs(distances: np.ndarray) -> np.ndarray:
        return np.log1p((2 * distances / radius) ** 2)

    expected_shifts = np.array([np.zeros(ndim), previous_shift])
    shifts = np.vstack([expected_shifts, mean_shift, _vote_for_shifts(previous, current, radius)])
    for _ in range(_REFINEMENT_COUNT):
        shifts = np.median(match_points(shifts)[1], axis=1)
    shifts = np.vstack([np.zeros(ndim), shifts])
    costs = compute_costs(match_points(shifts)[0]).sum(axis=1) / 4  # 2 points a cell, in 2 frames
    deviations = np.linalg.norm(shifts[:, None] - expected_shifts, axis=2).min(axis=1)
    return shifts[np.argmin(costs + _SHIFT_PENALTY * compute_costs(deviations))]


def estimate_drift(steps: np.ndarray, frames: np.ndarray, frame_count: int) -> np.ndarray:
    """The cumulative drift of each frame, from the steps of the links that end in `frames`.

    The median step is shrunk by its sampling error, so that a steady stage adds no noise to the speeds.
    """
    medians = np.zeros((frame_count, steps.shape[1]))
    variances = np.zeros(frame_count)
    order = np.argsort(frames, kind="stable")
    for frame, frame_steps in enumerate(
        np.split(steps[order], np.searchsorted(frames[order], range(1, frame_count)))
    ):
        if len(frame_steps) >= _MIN_DRIFT_LINK_COUNT:
            medians[frame] = np.median(frame_steps, axis=0)
            variances[frame] = np.pi / 2 * frame_steps.var(axis=0, ddof=1).sum() / len(frame_steps)
    powers = compute_squared_norms(medians)
    if not powers.any():
        return medians
    is_jump = powers > 9 * variances
    signal_fraction = max(0, 1 - variances.sum() / powers.sum())
    return np.cumsum(medians * np.where(is_jump, 1, signal_fraction)[:, None], axis=0)


def _is_colony(cells: Cells) -> bool:
    """Whether the cells form one dense cluster that lies wholly inside the field."""
    covariance = np.cov(cells.centroids.T, aweights=cells.sizes, bias=True)
    covariance = covariance + np.average(cells.covariances, 0, cells.sizes)
    cluster_radius = np.sqrt((cells.ndim + 2) * np.linalg.det(covariance) ** (1 / cells.ndim))
    coverage = ((cells.radii / cluster_radius) ** cells.ndim).sum()
    return bool(coverage > _MIN_COLONY_COVERAGE and not cells.is_truncated.any())


def _sample_rows(cells: Cells) -> slice:
    return slice(None, None, len(cells) // _SAMPLE_COUNT + 1)


def _compute_half_cell_points(cells: Cells, radius: float) -> np.ndarray:
    """The position and shape for both halves of each cell, which still match after a division."""
    offsets = cells.major_axes * cells.major_radii[:, None] / 2
    halves = [np.hstack([cells.centroids + sign * offsets, radius / 2 * cells.shapes]) for sign in (-1, 1)]
    return np.stack(halves, axis=1)


def _vote_for_shifts(previous: Cells, current: Cells, radius: float) -> np.ndarray:
    """The most frequent offsets from a cell to the cells that resemble it most, wherever they are."""
    previous_features, current_features = (
        np.column_stack([2 * cells.log_sizes, cells.shapes]) for cells in (previous, current)
    )
    rows = _sample_rows(previous)
    ranks = np.arange(min(_SIMILAR_CELL_COUNT, len(current))) + 1
    similar = KDTree(current_features).query(previous_features[rows], ranks)[1]
    votes = np.vstack(current.centroids[similar] - previous.centroids[rows, None])
    counts = np.bincount(
        KDTree(votes).query_pairs(radius, output_type="ndarray").ravel(), minlength=len(votes)
    )
    return votes[np.argsort(-counts, kind="stable")[:_VOTED_SHIFT_COUNT]]
