"""Numba kernels for a cell's midline: the longest path on the medial axis of its contour.

The medial axis is the tree of the circumcentres of the contour's Delaunay triangles. Points are complex.
"""

import math

import numba
import numpy as np

from napari_fedcell.measurement.contours import compute_cross, compute_dot, compute_norm

_MIN_VERTEX_COUNT = 48
_MAX_VERTEX_COUNT = 600  # the triangulation takes quadratic time
# A path scores its length plus this multiple of the radii at its ends. Above √2, it does not follow the
# medial axis into the right-angled corners of a blunt end.
_END_RADIUS_WEIGHT = 1.6
_MIN_STEP_PIXELS = 4.0  # shorter steps would add the pixel noise to the length


@numba.njit(cache=True, nogil=True)
def measure_midline(
    contour: np.ndarray, smoothed: np.ndarray, pixel_count: float, pixel_size: float
) -> tuple[float, float]:
    """The midline's length from outline to outline, and the diameter of the largest inscribed circle.

    The length is 0 for a cell so round that its midline has no direction.
    """
    stride = min(int(pixel_count / len(contour)), len(contour) // _MIN_VERTEX_COUNT)
    stride = max(stride, 1 + len(contour) // _MAX_VERTEX_COUNT)
    centres, radii, parents = _compute_medial_axis(smoothed[::stride].copy())
    widest = 0
    for node in range(len(radii)):
        if radii[node] > radii[widest]:
            widest = node
    width = 2 * _compute_signed_distance(smoothed, centres[widest])
    path = _find_longest_path(centres, radii, parents)
    step = max(_MIN_STEP_PIXELS * pixel_size, width / 2)
    length = 0.0
    anchor = centres[path[0]]
    for node in path:
        distance = compute_norm(centres[node] - anchor)
        if distance >= step or node == path[-1]:
            length += distance
            anchor = centres[node]
    if length < pixel_size:
        return 0.0, width
    length += _measure_end(contour, centres, path, step)
    path.reverse()
    return length + _measure_end(contour, centres, path, step), width


@numba.njit(cache=True, nogil=True)
def _compute_medial_axis(polygon: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each node's centre, distance to the outline and parent. A parent precedes its children."""
    node_count = len(polygon) - 2
    centres = np.empty(node_count, np.complex128)
    radii = np.empty(node_count, np.float64)
    parents = np.empty(node_count, np.int64)
    chords = [(0, len(polygon) - 1, -1)]
    for node in range(node_count):
        first, last, parents[node] = chords.pop()
        # The Delaunay apex sees the chord under the largest angle, which has the smallest cotangent.
        apex = (first + last) // 2
        cotangent = math.inf
        for index in range(first + 1, last):
            to_first = polygon[first] - polygon[index]
            to_last = polygon[last] - polygon[index]
            cross = compute_cross(to_last, to_first)
            if cross > 0 and compute_dot(to_first, to_last) < cotangent * cross:
                cotangent = compute_dot(to_first, to_last) / cross
                apex = index
        chord = polygon[last] - polygon[first]
        centres[node] = polygon[first] + chord * complex(0.5, -0.5 * cotangent)
        radii[node] = _compute_signed_distance(polygon, centres[node]) if math.isfinite(cotangent) else 0.0
        if radii[node] <= 0:  # where the cell is thinner than the vertex spacing
            centres[node] = polygon[first] + chord * 0.5
            radii[node] = 0.0
        if apex - first > 1:
            chords.append((first, apex, node))
        if last - apex > 1:
            chords.append((apex, last, node))
    return centres, radii, parents


@numba.njit(cache=True, nogil=True, error_model="numpy", fastmath=True)
def _compute_signed_distance(polygon: np.ndarray, point: complex) -> float:
    """The distance to the nearest edge; negative outside the polygon."""
    min_squared = 1e300
    is_inside = False
    start = polygon[-1] - point
    for vertex in polygon:
        stop = vertex - point
        edge = stop - start
        cross = compute_cross(start, stop)
        if (start.imag > 0) != (stop.imag > 0) and (cross > 0) == (edge.imag > 0):
            is_inside = not is_inside
        if compute_dot(start, edge) < 0 < compute_dot(stop, edge):
            min_squared = min(min_squared, cross * cross / compute_dot(edge, edge))
        min_squared = min(min_squared, compute_dot(stop, stop))
        start = stop
    return math.sqrt(min_squared) if is_inside else -math.sqrt(min_squared)


@numba.njit(cache=True, nogil=True)
def _find_longest_path(centres: np.ndarray, radii: np.ndarray, parents: np.ndarray) -> list[int]:
    """The nodes of the path with the highest score, in order."""
    scores = np.empty(len(radii), np.float64)  # of the best path from each node into its subtree
    ends = np.empty(len(radii), np.int64)
    for node in range(len(radii)):
        scores[node] = _END_RADIUS_WEIGHT * radii[node]
        ends[node] = node
    best_score = -1.0
    first = last = junction = 0
    for node in range(len(radii) - 1, 0, -1):
        parent = parents[node]
        score = scores[node] + compute_norm(centres[node] - centres[parent])
        if score + scores[parent] > best_score:
            best_score = score + scores[parent]
            first = ends[node]
            last = ends[parent]
            junction = parent
        if score > scores[parent]:
            scores[parent] = score
            ends[parent] = ends[node]
    path = [first]
    while path[-1] != junction:
        path.append(parents[path[-1]])
    junction_index = len(path)
    while last != junction:
        path.insert(junction_index, last)
        last = parents[last]
    return path


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _measure_end(contour: np.ndarray, centres: np.ndarray, path: list[int], step: float) -> float:
    """The distance from the first node of `path` to the contour, in the direction in which the path ends."""
    end = centres[path[0]]
    direction = 0j
    for node in path:
        direction = end - centres[node]
        if compute_norm(direction) >= step:
            break
    direction *= 1 / compute_norm(direction)
    distance = math.inf
    for index in range(len(contour)):
        start = contour[index - 1] - end
        stop = contour[index] - end
        if (compute_cross(direction, start) > 0) != (compute_cross(direction, stop) > 0):
            crossing = compute_cross(start, stop) / compute_cross(direction, stop - start)
            if crossing >= 0:
                distance = min(distance, crossing)
    return distance if _compute_signed_distance(contour, end) > 0 and math.isfinite(distance) else 0.0
