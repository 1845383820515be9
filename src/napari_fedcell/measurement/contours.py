"""Numba kernels for one cell's outer contour and convex hull. A point is the complex number x + iy."""

import math

import numba
import numpy as np

_SMOOTHING_PASSES = 2  # enough to remove the staircase of square pixels; more would round the corners
_MAX_SMOOTHING_PASSES = 32
_TOLERANCE = 1e-9


@numba.njit(cache=True, nogil=True)
def compute_cross(first: complex, second: complex) -> float:
    return first.real * second.imag - first.imag * second.real


@numba.njit(cache=True, nogil=True)
def compute_dot(first: complex, second: complex) -> float:
    return first.real * second.real + first.imag * second.imag


@numba.njit(cache=True, nogil=True)
def compute_norm(vector: complex) -> float:
    """Like `abs`, without its slow guard against overflow."""
    return math.sqrt(compute_dot(vector, vector))


@numba.njit(cache=True, nogil=True)
def trace_contour(rows: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """The midpoints of the outer pixel edges of one 8-connected component, given as row-major runs.

    The top edge of the bounding box is at y = 0, and pixel corners have integer coordinates.
    """
    left = starts[0]
    right = stops[0]
    for run in range(len(rows)):
        left = min(left, starts[run])
        right = max(right, stops[run])
    mask = np.zeros((rows[-1] - rows[0] + 3, right - left + 2), np.uint8)  # padded by one pixel
    for run in range(len(rows)):
        for column in range(starts[run], stops[run]):
            mask[rows[run] - rows[0] + 1, column - left + 1] = 1
    origin = complex(starts[0] - left, 0)
    corner = origin
    step = 1 + 0j
    points = [corner + step * 0.5]
    corner += step
    while corner != origin:
        outer = corner + step * (0.5 - 0.5j)
        inner = corner + step * (0.5 + 0.5j)
        if mask[int(outer.imag + 1), int(outer.real + 1)]:
            step *= -1j
        elif not mask[int(inner.imag + 1), int(inner.real + 1)]:
            step *= 1j
        points.append(corner + step * 0.5)
        corner += step
    return np.array(points)


@numba.njit(cache=True, nogil=True)
def scale_points(points: np.ndarray, y_spacing: float, x_spacing: float) -> np.ndarray:
    scaled = np.empty(len(points), np.complex128)
    for index in range(len(points)):
        scaled[index] = complex(points[index].real * x_spacing, points[index].imag * y_spacing)
    return scaled


@numba.njit(cache=True, nogil=True)
def smooth_contour(contour: np.ndarray, aspect_ratio: float) -> np.ndarray:
    """Apply a binomial filter along a closed contour. Non-square pixels need a wider filter."""
    smoothed = contour.copy()
    for _ in range(round(min(_SMOOTHING_PASSES * aspect_ratio * aspect_ratio, _MAX_SMOOTHING_PASSES))):
        first = smoothed[0]
        previous = smoothed[-1]
        for index in range(len(smoothed)):
            current = smoothed[index]
            following = smoothed[index + 1] if index + 1 < len(smoothed) else first
            smoothed[index] = 0.25 * (previous + following) + 0.5 * current
            previous = current
    return smoothed


@numba.njit(cache=True, nogil=True)
def compute_perimeter(polygon: np.ndarray) -> float:
    perimeter = 0.0
    for index in range(len(polygon)):
        perimeter += compute_norm(polygon[index] - polygon[index - 1])
    return perimeter


@numba.njit(cache=True, nogil=True)
def compute_convex_hull(contour: np.ndarray, row_count: int) -> np.ndarray:
    """The hull of a `trace_contour` result, by a monotone chain over the extremes of each half row."""
    level_count = 2 * row_count + 1
    # The right extremes downwards, then the left extremes upwards.
    extremes = np.empty(2 * level_count, np.complex128)
    for level in range(level_count):
        extremes[level] = complex(-math.inf, level / 2)
        extremes[-1 - level] = complex(math.inf, level / 2)
    for point in contour:
        level = int(2 * point.imag)
        if point.real > extremes[level].real:
            extremes[level] = point
        if point.real < extremes[-1 - level].real:
            extremes[-1 - level] = point
    hull = np.empty(len(extremes), np.complex128)
    count = 0
    for point in extremes:
        if math.isinf(point.real) or (count and point == hull[count - 1]):
            continue
        while count > 1 and compute_cross(hull[count - 1] - hull[count - 2], point - hull[count - 1]) <= 0:
            count -= 1
        hull[count] = point
        count += 1
    return hull[: count - 1 if hull[count - 1] == hull[0] else count]


@numba.njit(cache=True, nogil=True)
def count_hull_pixels(hull: np.ndarray) -> int:
    """The number of pixel centres inside or on a hull in pixel coordinates."""
    count = 0
    for index in range(len(hull)):
        start = hull[index - 1]
        edge = hull[index] - start
        top = min(start.imag, hull[index].imag)
        for row in range(math.ceil(top - 0.5), math.ceil(top + abs(edge.imag) - 0.5)):
            x = start.real + edge.real * (row + 0.5 - start.imag) / edge.imag
            if edge.imag > 0:
                count += math.floor(x + 0.5 + _TOLERANCE)
            else:
                count -= math.floor(x + 0.5 - _TOLERANCE)
    return count


@numba.njit(cache=True, nogil=True)
def compute_extent(points: np.ndarray, direction: complex) -> float:
    """The length of the projection of `points` on a unit vector."""
    lowest = math.inf
    highest = -math.inf
    for point in points:
        lowest = min(lowest, compute_dot(point, direction))
        highest = max(highest, compute_dot(point, direction))
    return highest - lowest


@numba.njit(cache=True, nogil=True)
def compute_feret_diameters(hull: np.ndarray) -> tuple[float, float]:
    """The maximum and the minimum caliper diameter."""
    max_squared = 0.0
    minimum = math.inf
    for index in range(len(hull)):
        edge = hull[index] - hull[index - 1]
        minimum = min(minimum, compute_extent(hull, edge * 1j) / compute_norm(edge))
        for other in range(index):
            chord = hull[index] - hull[other]
            max_squared = max(max_squared, compute_dot(chord, chord))
    return math.sqrt(max_squared), minimum
