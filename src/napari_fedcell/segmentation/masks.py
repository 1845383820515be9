"""From predicted flows to labels: pixels that flow to the same sink are one cell."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numba
import numpy as np

from napari_fedcell.models.architectures.base import BOUNDARY_CHANNEL, SIZE_CHANNEL
from napari_fedcell.segmentation.fragments import (
    compute_uncertainties,
    find_undersized_masks,
    merge_fragments,
)
from napari_fedcell.segmentation.resampling import resize_labels
from napari_fedcell.segmentation.settings import SegmentSettings
from napari_fedcell.segmentation.targets import compute_bounding_boxes, compute_target_flows

FLOW_SCALE = 5.0  # networks predict unit flows times this
STEPS_PER_DIAMETER = 200 / 30
MAX_AREA_FRACTION = 0.4

FlowIntegrator = Callable[[np.ndarray, np.ndarray, int], np.ndarray]


def integrate_flows(field: np.ndarray, inside: np.ndarray, doublings: int) -> np.ndarray:
    """Where each pixel of `inside`, in row-major order, is after 2 ** doublings steps: (N, 2).

    The single-step map is composed with itself, so that 256 steps cost 8 passes.
    """
    return _compose_flow_map(field, inside, np.count_nonzero(inside), doublings)


@dataclass(frozen=True, eq=False)
class Flows:
    """The network's output at the image's own size, after resampling to square pixels."""

    field: np.ndarray
    """Flow in y, flow in x, cell logit, and for some networks boundary logit and log size: (3 or 5, Y, X)."""
    diameter: float
    integrator: FlowIntegrator = integrate_flows
    """A GPU backend integrates flows on the device."""
    label_shape: tuple[int, ...] | None = None
    """The image's (Y, X) shape before resampling; None means that of `field`."""

    @property
    def has_boundary(self) -> bool:
        return len(self.field) > BOUNDARY_CHANNEL

    @property
    def max_cell_area(self) -> float:
        """The area above which a mask is the background. A lone cell may fill a crop as a disc does a box."""
        pixels = self.field[0].size
        return max(MAX_AREA_FRACTION * pixels, min(2 * self.diameter**2, 0.75 * pixels))


def compute_masks(flows: Flows, settings: SegmentSettings) -> np.ndarray:
    """Labels from 1 up, as int32 (Y, X). Fast enough to repeat whenever a threshold changes."""
    labels = cluster_flow_endpoints(flows, settings.cell_threshold)
    if flows.has_boundary:
        labels = merge_fragments(
            labels, flows.field[2] > settings.cell_threshold, flows.field[BOUNDARY_CHANNEL]
        )
    areas = np.bincount(labels.ravel())
    labels = select_labels(labels, (areas >= settings.min_size) & (areas <= flows.max_cell_area))
    if settings.flow_threshold > 0 and flows.has_boundary:
        uncertainties = compute_uncertainties(labels, flows.field[2] - settings.cell_threshold)
        is_undersized = find_undersized_masks(labels, flows.field[SIZE_CHANNEL], flows.diameter)
        labels = select_labels(labels, (uncertainties <= settings.flow_threshold) & ~is_undersized)
    elif settings.flow_threshold > 0:
        labels = select_labels(labels, compute_flow_errors(labels, flows) <= settings.flow_threshold)
    fill_holes(labels)
    if flows.label_shape and flows.label_shape != labels.shape:
        labels = resize_labels(labels, flows.label_shape)
        labels = select_labels(labels, np.bincount(labels.ravel()) >= max(settings.min_size, 1))
    extend_to_edges(labels)
    return labels


def fill_holes(labels: np.ndarray) -> None:
    _fill_holes(labels, compute_bounding_boxes(labels, labels.max(initial=0)))


def extend_to_edges(labels: np.ndarray) -> None:
    """Extend masks that end one pixel before an edge of the image.

    The network sees a margin of zeros there, and often takes the last pixel of a cut cell for its outline.
    """
    for view in (labels, labels[::-1], labels.T, labels.T[::-1]):
        if len(view) > 2:
            np.copyto(view[0], view[1], where=(view[0] == 0) & ~np.isin(view[1], view[0]))


def cluster_flow_endpoints(flows: Flows, cell_threshold: float) -> np.ndarray:
    """Label the pixels above the threshold by where their flows end, before any quality filter."""
    inside = flows.field[2] > cell_threshold
    ends = flows.integrator(flows.field, inside, math.ceil(math.log2(STEPS_PER_DIAMETER * flows.diameter)))
    padding = 5  # for a sink's window
    rows, columns = ends.T.astype(np.int32) + padding
    shape = (inside.shape[0] + 2 * padding, inside.shape[1] + 2 * padding)
    end_indices = rows * shape[1] + columns
    end_counts = np.bincount(end_indices, minlength=math.prod(shape))
    candidate_indices = np.flatnonzero(end_counts > 10)
    sinks = _label_sinks(
        end_counts.reshape(shape),
        candidate_indices[np.argsort(end_counts[candidate_indices], kind="stable")],
        padding,
    )
    labels = np.zeros(inside.shape, np.int32)
    labels[inside] = sinks.ravel()[end_indices]
    return labels


def compute_flow_errors(labels: np.ndarray, flows: Flows) -> np.ndarray:
    """By label, the mean squared difference between the predicted flows and those its outline implies."""
    return _compute_mean_errors(labels, compute_target_flows(labels), flows.field, labels.max(initial=0))


def select_labels(labels: np.ndarray, is_selected: np.ndarray) -> np.ndarray:
    is_selected[0] = False
    return (np.cumsum(is_selected) * is_selected).astype(np.int32).take(labels)


@numba.njit(cache=True, nogil=True, fastmath=True)
def _compose_flow_map(field: np.ndarray, inside: np.ndarray, count: int, doublings: int) -> np.ndarray:
    height, width = inside.shape
    target = np.zeros((height + 1, width + 1, 2), np.float32)
    starts = np.zeros((count, 2), np.uint32)
    ends = np.zeros((count, 2), np.float32)
    n = 0
    for y in range(height):
        for x in range(width):
            target[y, x, 0] = y
            target[y, x, 1] = x
            if inside[y, x]:
                starts[n, 0] = y
                starts[n, 1] = x
                ends[n, 0] = min(max(y + field[0, y, x] / FLOW_SCALE, 0), height - 1)
                ends[n, 1] = min(max(x + field[1, y, x] / FLOW_SCALE, 0), width - 1)
                n += 1
    unsigned_one = np.uint32(1)
    for _ in range(doublings):
        for n in range(count):
            target[starts[n, 0], starts[n, 1], 0] = ends[n, 0]
            target[starts[n, 0], starts[n, 1], 1] = ends[n, 1]
        for n in range(count):
            row = np.uint32(ends[n, 0])
            column = np.uint32(ends[n, 1])
            row_fraction = ends[n, 0] - np.float32(row)
            column_fraction = ends[n, 1] - np.float32(column)
            for axis in range(2):
                upper = target[row, column, axis]
                lower = target[row + unsigned_one, column, axis]
                upper += column_fraction * (target[row, column + unsigned_one, axis] - upper)
                lower += column_fraction * (target[row + unsigned_one, column + unsigned_one, axis] - lower)
                ends[n, axis] = upper + row_fraction * (lower - upper)
    return ends


@numba.njit(cache=True, nogil=True)
def _label_sinks(end_counts: np.ndarray, candidate_indices: np.ndarray, radius: int) -> np.ndarray:
    """Label each local maximum of `end_counts` and its connected pixels above 2. Later labels overwrite."""
    sinks = np.zeros(end_counts.shape, np.int32)
    queue = np.zeros(((2 * radius + 1) ** 2, 3), np.int64)
    label = 0
    for index in candidate_indices:
        y = index // end_counts.shape[1]
        x = index % end_counts.shape[1]
        highest = 0
        for row in range(y - 2, y + 3):
            for column in range(x - 2, x + 3):
                highest = max(highest, end_counts[row, column])
        if end_counts[y, x] < highest:
            continue
        label += 1
        sinks[y, x] = label
        queue[0, 0] = y
        queue[0, 1] = x
        queue[0, 2] = 0
        queue_start = 0
        queue_end = 1
        while queue_start < queue_end and queue[queue_start, 2] < radius:
            for row in range(queue[queue_start, 0] - 1, queue[queue_start, 0] + 2):
                for column in range(queue[queue_start, 1] - 1, queue[queue_start, 1] + 2):
                    if end_counts[row, column] > 2 and sinks[row, column] != label:
                        sinks[row, column] = label
                        queue[queue_end, 0] = row
                        queue[queue_end, 1] = column
                        queue[queue_end, 2] = queue[queue_start, 2] + 1
                        queue_end += 1
            queue_start += 1
    return sinks


@numba.njit(cache=True, nogil=True)
def _compute_mean_errors(
    labels: np.ndarray, target_flows: np.ndarray, field: np.ndarray, count: int
) -> np.ndarray:
    errors = np.zeros(count + 1)
    areas = np.zeros(count + 1)
    for y in range(labels.shape[0]):
        for x in range(labels.shape[1]):
            label = labels[y, x]
            if label:
                areas[label] += 1
                for axis in range(2):
                    errors[label] += (target_flows[axis, y, x] - field[axis, y, x] / FLOW_SCALE) ** 2
    for label in range(count + 1):
        errors[label] = errors[label] / areas[label] if areas[label] else np.inf
    return errors


@numba.njit(cache=True, nogil=True)
def _fill_holes(labels: np.ndarray, boxes: np.ndarray) -> None:
    """Give each cell the background that it encloses."""
    for label in range(1, len(boxes)):
        top = boxes[label, 0]
        bottom = boxes[label, 1]
        left = boxes[label, 2]
        right = boxes[label, 3]
        # Flood the outside from an open border around the box; a second, closed border avoids bounds checks.
        height = bottom - top + 4
        width = right - left + 4
        is_unvisited = np.zeros(height * width, np.bool_)
        for y in range(top - 1, bottom + 1):
            for x in range(left - 1, right + 1):
                in_box = top <= y < bottom and left <= x < right
                is_unvisited[(y - top + 2) * width + x - left + 2] = not in_box or labels[y, x] != label
        stack = np.zeros(height * width, np.int64)
        size = 1
        stack[0] = width + 1
        while size:
            size -= 1
            index = stack[size]
            for neighbour in (index - width, index - 1, index + 1, index + width):
                if is_unvisited[neighbour]:
                    is_unvisited[neighbour] = False
                    stack[size] = neighbour
                    size += 1
        for y in range(top, bottom):
            for x in range(left, right):
                if is_unvisited[(y - top + 2) * width + x - left + 2] and labels[y, x] == 0:
                    labels[y, x] = label
