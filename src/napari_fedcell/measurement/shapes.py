"""Geometry of all cells at once, from their runs. Here a run's value is its cell's row index in the table."""

from collections.abc import Mapping

import numpy as np

from napari_fedcell.image.run_length import RunLengthEncoding, label_run_components

_PIXEL_VARIANCE = 1 / 12  # of a uniform unit square

Columns = dict[str, np.ndarray]


def is_calibrated(pixel_size: Mapping[str, float]) -> bool:
    return {"Y", "X"} <= pixel_size.keys()


def get_spacing(pixel_size: Mapping[str, float]) -> np.ndarray:
    """The (Z, Y, X) spacing in µm, with NaN for an unknown Z; all 1 if `pixel_size` lacks Y or X."""
    if not is_calibrated(pixel_size):
        return np.ones(3)
    return np.array([pixel_size.get(axis, np.nan) for axis in "ZYX"])


def select_largest_components(runs: RunLengthEncoding) -> tuple[RunLengthEncoding, Columns]:
    """The runs of each label's largest component, and its `label`, `pieces` and `stray_fraction` columns."""
    run_components = label_run_components(runs)
    sizes = np.bincount(run_components, runs.length)
    component_labels = np.empty(len(sizes), runs.value.dtype)
    component_labels[run_components] = runs.value
    order = np.lexsort((-sizes, component_labels))
    labels, first_indices, counts = np.unique(component_labels[order], return_index=True, return_counts=True)
    largest = order[first_indices]
    row_indices = np.full(len(sizes), -1)
    row_indices[largest] = np.arange(len(labels))
    stray_fraction = 1 - sizes[largest] / np.bincount(np.searchsorted(labels, component_labels), sizes)
    indexed = RunLengthEncoding(runs.z, runs.y, runs.start, runs.stop, row_indices[run_components])
    columns = {"label": labels, "pieces": counts, "stray_fraction": stray_fraction}
    return indexed.select_runs(indexed.value >= 0), columns


def measure_footprints(runs: RunLengthEncoding, shape: tuple[int, ...], spacing: np.ndarray) -> Columns:
    """The 2D shape columns of labels with a (Y, X) or (Z, Y, X) `shape`. Volumes are projected along Z."""
    height, width = shape[-2:]
    is_at_border = (runs.y == 0) | (runs.y == height - 1) | (runs.start == 0) | (runs.stop == width)
    pixel_counts, centroids, covariance = _compute_moments(project_runs(runs) if len(shape) > 2 else runs, 2)
    deviations, direction = _compute_principal_axes(covariance, spacing[1:])
    return {
        "area": pixel_counts * spacing[1:].prod(),
        "major_axis": 4 * deviations[:, 1],
        "minor_axis": 4 * deviations[:, 0],
        # Rounding error would put a ratio of exactly 3 above the threshold.
        "spindle_index": (deviations[:, 1] / deviations[:, 0]).round(9),
        "orientation": np.degrees(np.arctan2(-direction[:, 0], direction[:, 1])).round(6) % 180,
        "centroid_y": centroids[:, 0],
        "centroid_x": centroids[:, 1],
        "touches_border": _flag_cells(runs, is_at_border),
    }


def measure_volumes(runs: RunLengthEncoding, plane_count: int, spacing: np.ndarray) -> Columns:
    """The additional columns of 3D labels."""
    voxel_counts, centroids, covariance = _compute_moments(runs, 3)
    spindle_indices = np.full(len(voxel_counts), np.nan)
    if np.isfinite(spacing).all():
        deviations, _ = _compute_principal_axes(covariance, spacing)
        spindle_indices = deviations[:, 2] / deviations[:, 0]
    return {
        "centroid_z": centroids[:, 0],
        "volume": voxel_counts * spacing.prod(),
        "spindle_index_3d": spindle_indices,
        "touches_z_border": _flag_cells(runs, (runs.z == 0) | (runs.z == plane_count - 1)),
    }


def project_runs(runs: RunLengthEncoding) -> RunLengthEncoding:
    """Project each cell of a volume along Z, without overlapping runs."""
    runs = runs.select_runs(np.lexsort((runs.start, runs.y, runs.value)))
    line = np.cumsum((np.diff(runs.value, prepend=-1) != 0) | (np.diff(runs.y, prepend=-1) != 0))
    offset = line * (runs.stop.max(initial=0) + 1)
    covered = np.roll(np.maximum.accumulate(offset + runs.stop), 1) - offset
    covered[:1] = 0
    start = np.maximum(runs.start, covered)
    projected = RunLengthEncoding(np.zeros_like(runs.z), runs.y, start, runs.stop, runs.value)
    return projected.select_runs(start < runs.stop)


def _compute_moments(runs: RunLengthEncoding, axis_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each cell's pixel count, centroid and covariance, over the last `axis_count` of Z, Y, X."""
    cell = runs.value
    length = runs.length.astype(float)
    count = np.bincount(cell, length).astype(float)
    midpoints = [runs.z, runs.y, (runs.start + runs.stop - 1) / 2][-axis_count:]
    centroids = np.stack([np.bincount(cell, length * midpoint) / count for midpoint in midpoints], axis=1)
    offsets = [midpoint - centroids[cell, axis] for axis, midpoint in enumerate(midpoints)]
    covariance = np.empty((len(count), axis_count, axis_count))
    for i, j in zip(*np.triu_indices(axis_count), strict=True):
        covariance[:, i, j] = np.bincount(cell, length * offsets[i] * offsets[j]) / count
        covariance[:, j, i] = covariance[:, i, j]
    covariance[:, -1, -1] += np.bincount(cell, length * (length**2 - 1) / 12) / count
    return count, centroids, covariance


def _compute_principal_axes(covariance: np.ndarray, spacing: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Standard deviations along each cell's axes in ascending order, and the direction of the major axis.

    Variances are clamped to that of one pixel, which keeps the ratios of lines and single pixels finite.
    """
    variance, directions = np.linalg.eigh(covariance)
    clamped = directions * np.maximum(variance, _PIXEL_VARIANCE)[:, np.newaxis] @ directions.mT
    variance, directions = np.linalg.eigh(clamped * np.outer(spacing, spacing))
    return np.sqrt(np.maximum(variance, np.finfo(float).tiny)), directions[..., -1]


def _flag_cells(runs: RunLengthEncoding, run_flags: np.ndarray) -> np.ndarray:
    """For each cell, whether any of its runs is flagged."""
    return np.bincount(runs.value, run_flags) > 0
