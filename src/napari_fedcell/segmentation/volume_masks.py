"""From 3D flows to labels: voxels that flow to the same sink are one cell."""

import math
from dataclasses import dataclass

import numba
import numpy as np
from scipy import ndimage

from napari_fedcell.segmentation.fragments import compute_uncertainties, merge_adjacent_labels
from napari_fedcell.segmentation.masks import (
    FLOW_SCALE,
    MAX_AREA_FRACTION,
    extend_to_edges,
    fill_holes,
    select_labels,
)
from napari_fedcell.segmentation.settings import SegmentSettings

STEP_DIAMETERS = 1 / 24
STEP_DOUBLINGS = 7
MIN_SINK_ENDPOINTS = 3
MIN_VOLUME_RATIO = 0.03  # of the typical cell; smaller masks are stray fragments
MAX_VOLUME_RATIO = 8.0  # above it, a mask that also fills much of the block is the background


@dataclass(frozen=True, eq=False)
class VolumeFlows:
    """The combined outputs of the network, on a (Z, Y, X) grid that may be coarser than the image."""

    vectors: np.ndarray
    """The flow in z, y and x, as directions in physical space: (3, Z, Y, X)."""
    cell_logits: np.ndarray
    boundary_logits: np.ndarray | None
    cell_extents: np.ndarray
    """The typical cell's diameter in voxels of the grid, along each axis."""


def compute_volume_masks(flows: VolumeFlows, shape: tuple[int, ...], settings: SegmentSettings) -> np.ndarray:
    """Labels from 1 up, as int32 of the image's (Z, Y, X) `shape`."""
    logits = flows.cell_logits - np.float32(settings.cell_threshold)
    grid_labels = _cluster_endpoints(flows, logits > 0)
    if flows.boundary_logits is not None:
        grid_labels = merge_adjacent_labels(grid_labels, grid_labels > 0, flows.boundary_logits)
    volumes = np.bincount(grid_labels.ravel())
    cell_volume = math.pi / 6 * flows.cell_extents.clip(max=logits.shape).prod()
    max_volume = max(MAX_VOLUME_RATIO * cell_volume, MAX_AREA_FRACTION * logits.size)
    is_selected = (volumes >= MIN_VOLUME_RATIO * cell_volume) & (volumes <= max_volume)
    if settings.flow_threshold > 0:
        is_selected &= compute_uncertainties(grid_labels, logits) <= settings.flow_threshold
    labels = np.zeros(shape, np.int32)
    _upsample_labels(select_labels(grid_labels, is_selected), logits, labels)
    max_areas = np.zeros(len(volumes), np.int64)
    for plane in labels:
        fill_holes(plane)
        extend_to_edges(plane)
        np.maximum(max_areas, np.bincount(plane.ravel(), minlength=len(volumes)), out=max_areas)
    for plane in labels:
        plane[:] = select_labels(plane, max_areas >= max(settings.min_size, 1))
    return labels


def _cluster_endpoints(flows: VolumeFlows, inside: np.ndarray) -> np.ndarray:
    """Label the voxels of `inside` by the connected component of endpoints that their flow reaches."""
    starts = np.argwhere(inside).astype(np.int32)
    step_sizes = (STEP_DIAMETERS / FLOW_SCALE * flows.cell_extents).astype(np.float32)
    ends = starts.astype(np.float32) + flows.vectors[:, inside].T * step_sizes
    _compose_flow_map(inside.shape, starts, ends.clip(0, np.subtract(inside.shape, 1), out=ends))
    end_indices = np.ravel_multi_index(tuple(np.rint(ends).astype(np.int32).T), inside.shape)
    is_sink = np.bincount(end_indices, minlength=inside.size) >= MIN_SINK_ENDPOINTS
    sinks = ndimage.label(is_sink.reshape(inside.shape), np.ones((3, 3, 3)))[0]
    labels = np.zeros(inside.shape, np.int32)
    labels[inside] = sinks.ravel()[end_indices]
    return labels


@numba.njit(cache=True, nogil=True, fastmath=True, inline="always")
def _get_corner(
    point: tuple[float, float, float], corner: int, shape: tuple[int, ...]
) -> tuple[int, int, int, float]:
    """The indices and the trilinear weight of corner 0 to 7 around a (z, y, x) `point` within `shape`."""
    z = int(point[0]) + (corner >> 2)
    y = int(point[1]) + (corner >> 1 & 1)
    x = int(point[2]) + (corner & 1)
    weight = (1 - abs(point[0] - z)) * (1 - abs(point[1] - y)) * (1 - abs(point[2] - x))
    return min(z, shape[0] - 1), min(y, shape[1] - 1), min(x, shape[2] - 1), weight


@numba.njit(cache=True, nogil=True, fastmath=True)
def _compose_flow_map(shape: tuple[int, ...], starts: np.ndarray, ends: np.ndarray) -> None:
    """Advance `ends`, the (N, 3) positions of `starts` after one step, to 2 ** STEP_DOUBLINGS steps."""
    offsets = np.zeros((shape[0], shape[1], shape[2], 3), np.float32)
    for _ in range(STEP_DOUBLINGS):
        for n in range(len(starts)):
            for axis in range(3):
                offsets[starts[n, 0], starts[n, 1], starts[n, 2], axis] = ends[n, axis] - starts[n, axis]
        for n in range(len(starts)):
            point = (ends[n, 0], ends[n, 1], ends[n, 2])
            for corner in range(8):
                z, y, x, weight = _get_corner(point, corner, shape)
                for axis in range(3):
                    ends[n, axis] += weight * offsets[z, y, x, axis]
            for axis in range(3):
                ends[n, axis] = min(max(ends[n, axis], 0), shape[axis] - 1)


@numba.njit(cache=True, nogil=True, fastmath=True)
def _upsample_labels(grid_labels: np.ndarray, logits: np.ndarray, labels: np.ndarray) -> None:
    """Where the interpolated logit is positive, write the label whose interpolated mask is highest."""
    shape = grid_labels.shape
    z_positions = _compute_grid_positions(labels.shape[0], shape[0])
    y_positions = _compute_grid_positions(labels.shape[1], shape[1])
    x_positions = _compute_grid_positions(labels.shape[2], shape[2])
    corner_labels = np.zeros(8, np.int32)
    corner_weights = np.zeros(8)
    for index in np.ndindex(labels.shape):
        point = (z_positions[index[0]], y_positions[index[1]], x_positions[index[2]])
        logit = 0.0
        for corner in range(8):
            z, y, x, weight = _get_corner(point, corner, shape)
            logit += weight * logits[z, y, x]
            corner_labels[corner] = grid_labels[z, y, x]
            corner_weights[corner] = weight if logits[z, y, x] > 0 else 0.0
        if logit > 0:
            labels[index] = _find_weighted_mode(corner_labels, corner_weights)


@numba.njit(cache=True, nogil=True, fastmath=True, inline="always")
def _find_weighted_mode(values: np.ndarray, weights: np.ndarray) -> int:
    mode = 0
    max_total = 0.0
    for value in values:
        total = 0.0
        for index in range(len(values)):
            total += weights[index] * (values[index] == value)
        if total > max_total:
            max_total = total
            mode = value
    return mode


@numba.njit(cache=True, nogil=True)
def _compute_grid_positions(length: int, grid_length: int) -> np.ndarray:
    return np.clip((np.arange(length) + 0.5) * grid_length / length - 0.5, 0, grid_length - 1)
