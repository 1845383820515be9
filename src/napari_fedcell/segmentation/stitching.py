"""Joining the cells of neighbouring Z planes into 3D cells."""

from dataclasses import dataclass

import numpy as np

from napari_fedcell.image.lazy_array import iter_row_bands, read_bands
from napari_fedcell.image.overlap import compute_overlap
from napari_fedcell.image.run_length import find_connected_components
from napari_fedcell.segmentation.blocks import remap_labels

MIN_STITCH_IOU = 0.25
MIN_BRIDGE_IOU = 0.5
MAX_TIP_AREA_RATIO = 0.8  # of a cell's largest section
MAX_BRIDGED_DEPTH_DIAMETERS = 1.5


@dataclass(frozen=True)
class _CellExtents:
    """By label: the first and the last plane of a cell, and the area of its largest section."""

    first_planes: np.ndarray
    last_planes: np.ndarray
    max_areas: np.ndarray


def stitch_planes(volume: np.ndarray, plane_spacing: float = 0.0) -> None:
    """Renumber (Z, Y, X) labels in place, so that a cell has one label through its planes.

    A cell continues at most one cell of the plane before, so two cells of a plane never become one.
    A single plane in which a cell was missed is filled in. `plane_spacing` is in pixels, and 0 if unknown.
    """
    label_count = _link_planes(volume)
    if len(volume) < 3:
        return
    extents = _measure_extents(volume, label_count)
    bridges = [_bridge_plane(volume, z, extents, plane_spacing) for z in range(1, len(volume) - 1)]
    remap_labels(volume, find_connected_components(label_count + 1, *np.concatenate(bridges, axis=1)))


def _link_planes(volume: np.ndarray) -> int:
    """Give each cell the label of its match in the plane before, and return the number of labels."""
    label_count = int(volume[0].max())
    for z in range(1, len(volume)):
        overlap = compute_overlap(volume[z], volume[z - 1])
        pairs = overlap.solve_assignment()
        pairs = pairs[overlap.iou[pairs] >= MIN_STITCH_IOU]
        label_map = np.zeros(overlap.first_labels.max(initial=0) + 1, np.int32)
        label_map[overlap.first_labels[overlap.first_indices[pairs]]] = overlap.second_labels[
            overlap.second_indices[pairs]
        ]
        new_labels = overlap.first_labels[label_map[overlap.first_labels] == 0]
        label_map[new_labels] = label_count + 1 + np.arange(len(new_labels))
        label_count += len(new_labels)
        remap_labels(volume[z], label_map)
    return label_count


def _measure_extents(volume: np.ndarray, label_count: int) -> _CellExtents:
    extents = _CellExtents(*np.full((3, label_count + 1), -1))
    for z, plane in enumerate(volume):
        areas = sum(np.bincount(band.ravel(), minlength=label_count + 1) for band in read_bands(plane))
        extents.first_planes[(areas > 0) & (extents.first_planes < 0)] = z
        extents.last_planes[areas > 0] = z
        np.maximum(extents.max_areas, areas, out=extents.max_areas)
    return extents


def _bridge_plane(volume: np.ndarray, z: int, extents: _CellExtents, plane_spacing: float) -> np.ndarray:
    """Fill in the cells that were missed in plane `z`, and return the (2, N) labels that this joins."""
    pairs = _find_bridge_candidates(volume, z, extents, plane_spacing)
    if not pairs.size:
        return pairs
    successors = np.full(len(extents.max_areas), -1)
    successors[pairs[0]] = pairs[1]
    bands = [volume[z - 1 : z + 2, rows] for _, rows in iter_row_bands(volume.shape[1:])]
    background_excess = np.zeros(len(successors))
    for before, gap, after in bands:
        is_shared = successors[before] == after
        np.add.at(background_excess, before[is_shared], np.where(gap[is_shared] == 0, 1.0, -1.0))
    successors[background_excess <= 0] = -1  # another cell lies between the two
    for before, gap, after in bands:
        np.copyto(gap, before, where=(successors[before] == after) & (gap == 0))
    return pairs[:, successors[pairs[0]] > 0]


def _find_bridge_candidates(
    volume: np.ndarray, z: int, extents: _CellExtents, plane_spacing: float
) -> np.ndarray:
    """The (2, N) labels of cells that end before plane `z`, and of those that continue them after it.

    Two cells above each other both narrow towards the gap, or are together too deep for their width.
    """
    overlap = compute_overlap(volume[z - 1], volume[z + 1])
    pairs = np.stack(
        [overlap.first_labels[overlap.first_indices], overlap.second_labels[overlap.second_indices]]
    )
    areas = np.stack(
        [overlap.first_areas[overlap.first_indices], overlap.second_areas[overlap.second_indices]]
    )
    before, after = pairs
    is_gap = (extents.last_planes[before] == z - 1) & (extents.first_planes[after] == z + 1)
    are_tips = (areas < MAX_TIP_AREA_RATIO * extents.max_areas[pairs]).all(axis=0)
    depths = (extents.last_planes[after] - extents.first_planes[before]) * plane_spacing
    diameters = np.sqrt(4 / np.pi * extents.max_areas[pairs].max(axis=0))
    is_compact = depths <= MAX_BRIDGED_DEPTH_DIAMETERS * diameters
    return pairs[:, is_gap & (overlap.iou > MIN_BRIDGE_IOU) & is_compact & ~are_tips]
