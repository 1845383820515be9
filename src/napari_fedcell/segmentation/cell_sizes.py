"""A measure of cell size that keeps thin cells resolved: the target of a network's size output."""

import cv2
import numpy as np

WORKING_SIZE = 22.0
"""The cell size in network pixels at which the size output is 0."""
MIN_CELL_SIZE = 3.0


def compute_outline_distances(labels: np.ndarray) -> np.ndarray:
    """Each cell pixel's distance from its cell's outline, and 0 in the background: (Y, X)."""
    values = labels.astype(np.float32)
    cross = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
    is_interior = (cv2.dilate(values, cross) == cv2.erode(values, cross)) & (labels > 0)
    is_interior[0, 0] = False  # the transform needs one zero
    return (cv2.distanceTransform(is_interior.astype(np.uint8), cv2.DIST_L2, 5) + 0.5) * (labels > 0)


def measure_cell_sizes(labels: np.ndarray) -> np.ndarray:
    """By label, 6 times the mean distance from the outline: a disc's diameter, 1.5 widths of a filament."""
    areas = np.bincount(labels.ravel())
    distance_sums = np.bincount(labels.ravel(), compute_outline_distances(labels).ravel())
    return (6 * distance_sums / areas.clip(1)).clip(MIN_CELL_SIZE)


def measure_typical_size(labels: np.ndarray) -> float:
    """The geometric mean of the cell sizes, each weighted by the square root of its area."""
    if not labels.any():
        return WORKING_SIZE
    weights = np.sqrt(np.bincount(labels.ravel())[1:])
    return float(np.exp(np.average(np.log(measure_cell_sizes(labels)[1:]), weights=weights)))
