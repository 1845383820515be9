"""The shape columns that come from each cell's contour. Importing this module loads Numba."""

import numba
import numpy as np

from napari_fedcell.image.run_length import RunLengthEncoding
from napari_fedcell.measurement.contours import (
    compute_convex_hull,
    compute_extent,
    compute_feret_diameters,
    compute_perimeter,
    count_hull_pixels,
    scale_points,
    smooth_contour,
    trace_contour,
)
from napari_fedcell.measurement.midline import measure_midline
from napari_fedcell.measurement.shapes import Columns, project_runs


def measure_outlines(runs: RunLengthEncoding, orientation: np.ndarray, spacing: np.ndarray) -> Columns:
    """The `OUTLINE_MEASURES` of connected cells. `orientation` is that of each major axis, in degrees."""
    runs = project_runs(runs) if runs.z.any() else runs.select_runs(np.argsort(runs.value, kind="stable"))
    pixel_counts = np.bincount(runs.value, runs.length).astype(float)
    offsets = np.searchsorted(runs.value, np.arange(len(pixel_counts) + 1))
    major_axes = np.exp(-1j * np.radians(orientation))
    perimeter, hull_pixel_counts, feret_max, feret_min, length, width = _measure_contours(
        runs.y, runs.start, runs.stop, offsets, pixel_counts, major_axes, spacing[1], spacing[2]
    )
    # Smoothing shrinks a cell of a few pixels below the disc of its area, which no outline can be.
    disc_perimeter = np.sqrt(4 * np.pi * pixel_counts * spacing[1:].prod())
    perimeter = np.maximum(perimeter, disc_perimeter)
    return {
        "perimeter": perimeter,
        "circularity": (disc_perimeter / perimeter) ** 2,
        "solidity": pixel_counts / hull_pixel_counts,
        "feret_max": feret_max,
        "feret_min": feret_min,
        "length": length,
        "width": np.clip(width, spacing[1:].min(), length),
    }


@numba.njit(cache=True, nogil=True)
def _measure_contours(
    rows: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    offsets: np.ndarray,
    pixel_counts: np.ndarray,
    major_axes: np.ndarray,
    y_spacing: float,
    x_spacing: float,
) -> np.ndarray:
    values = np.empty((6, len(pixel_counts)), np.float64)
    for cell in range(len(pixel_counts)):
        first = offsets[cell]
        last = offsets[cell + 1]
        pixel_contour = trace_contour(rows[first:last], starts[first:last], stops[first:last])
        pixel_hull = compute_convex_hull(pixel_contour, rows[last - 1] - rows[first] + 1)
        contour = scale_points(pixel_contour, y_spacing, x_spacing)
        hull = scale_points(pixel_hull, y_spacing, x_spacing)
        smoothed = smooth_contour(contour, max(y_spacing / x_spacing, x_spacing / y_spacing))
        values[0, cell] = compute_perimeter(smoothed)
        values[1, cell] = count_hull_pixels(pixel_hull)
        values[2, cell], values[3, cell] = compute_feret_diameters(hull)
        length, values[5, cell] = measure_midline(
            contour, smoothed, pixel_counts[cell], max(y_spacing, x_spacing)
        )
        values[4, cell] = max(length, compute_extent(hull, major_axes[cell]))
    return values
