"""From labels to the flows that a network learns: the gradient of heat diffused from each cell's centre."""

import numba
import numpy as np


def compute_target_flows(labels: np.ndarray) -> np.ndarray:
    """Unit vectors (2, Y, X) towards each cell's centre, and 0 outside. Labels have no big gaps."""
    labels = np.ascontiguousarray(labels, np.int32)
    flows = np.zeros((2, *labels.shape), np.float32)
    _fill_flows(labels, compute_bounding_boxes(labels, labels.max(initial=0)), flows)
    return flows


@numba.njit(cache=True, nogil=True)
def compute_bounding_boxes(labels: np.ndarray, count: int) -> np.ndarray:
    """Top, bottom, left and right (exclusive ends) by label. An absent label has a bottom of 0."""
    boxes = np.zeros((count + 1, 4), np.int64)
    for y in range(labels.shape[0]):
        for x in range(labels.shape[1]):
            label = labels[y, x]
            if label:
                if boxes[label, 1] == 0:
                    boxes[label, 0] = y
                    boxes[label, 2] = x
                boxes[label, 1] = y + 1
                boxes[label, 2] = min(boxes[label, 2], x)
                boxes[label, 3] = max(boxes[label, 3], x + 1)
    return boxes


@numba.njit(cache=True, nogil=True)
def _fill_flows(labels: np.ndarray, boxes: np.ndarray, flows: np.ndarray) -> None:
    for label in range(1, len(boxes)):
        top = boxes[label, 0]
        bottom = boxes[label, 1]
        left = boxes[label, 2]
        right = boxes[label, 3]
        if bottom == 0:
            continue
        # The cell's box with a border of one pixel, flattened so that the loops vectorise.
        height = bottom - top + 2
        width = right - left + 2
        inside = np.zeros(height * width)
        for y in range(top, bottom):
            for x in range(left, right):
                if labels[y, x] == label:
                    inside[(y - top + 1) * width + x - left + 1] = 1
        heat = _diffuse_heat(inside, width, _find_centre(inside, width), 2 * (height + width))
        for y in range(top, bottom):
            for x in range(left, right):
                i = (y - top + 1) * width + x - left + 1
                if inside[i]:
                    gradient_y = heat[i + width] - heat[i - width]
                    gradient_x = heat[i + 1] - heat[i - 1]
                    length = abs(gradient_y) + abs(gradient_x)  # first by this, as the squares can underflow
                    if length > 0:
                        gradient_y = gradient_y / length
                        gradient_x = gradient_x / length
                        length = np.sqrt(gradient_y * gradient_y + gradient_x * gradient_x)
                        flows[0, y, x] = gradient_y / length
                        flows[1, y, x] = gradient_x / length


@numba.njit(cache=True, nogil=True)
def _find_centre(inside: np.ndarray, width: int) -> int:
    """The cell's pixel nearest to its centroid."""
    area = 0.0
    sum_y = 0.0
    sum_x = 0.0
    for y in range(len(inside) // width):
        for x in range(width):
            weight = inside[y * width + x]
            area = area + weight
            sum_y = sum_y + y * weight
            sum_x = sum_x + x * weight
    mean_y = sum_y / area
    mean_x = sum_x / area
    nearest = 0
    min_distance = np.inf
    for y in range(len(inside) // width):
        for x in range(width):
            distance = (y - mean_y) ** 2 + (x - mean_x) ** 2
            if inside[y * width + x] and distance < min_distance:
                nearest = y * width + x
                min_distance = distance
    return nearest


@numba.njit(cache=True, nogil=True, fastmath=True)
def _diffuse_heat(inside: np.ndarray, width: int, source: int, steps: int) -> np.ndarray:
    """Heat after `steps` 3 x 3 means, with a source at one pixel and 0 outside the cell."""
    heat = np.zeros(len(inside))
    columns = np.zeros(len(inside))
    count = len(inside) - 2 * width
    above = heat
    level = heat[width:]
    below = heat[2 * width :]
    mask = inside[width:]
    before = columns[width - 1 :]
    sums = columns[width:]
    after = columns[width + 1 :]
    for _ in range(steps):
        heat[source] += 1
        for i in range(count):
            sums[i] = above[i] + level[i] + below[i]
        for i in range(count):
            level[i] = (before[i] + sums[i] + after[i]) * mask[i] * (1 / 9)
    return heat
