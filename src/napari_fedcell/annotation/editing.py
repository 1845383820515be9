"""Corrections to labels, each made with one stroke of the mouse.

A stroke is an (N, 2) array of (y, x) points in pixels, or (N, 3) in a volume. An operation does not modify
`labels`: it returns edits, so that the caller can make them undoable.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import ndimage

from napari_fedcell.errors import FedcellError
from napari_fedcell.image.outlines import rasterise_region

MIN_CELL_AREA_PIXELS = 4  # a smaller outline is treated as accidental
MAX_MERGE_GAP_PIXELS = 2  # pixels of background that a merge closes on each side

PixelIndices = tuple[np.ndarray, ...]


@dataclass(frozen=True)
class LabelEdit:
    """Assigns `label` to the pixels at `indices`, which have one array for each axis."""

    indices: PixelIndices
    label: int


def draw_cell(labels: np.ndarray, stroke: np.ndarray) -> list[LabelEdit]:
    """A new cell inside an outline. It replaces cells that it mostly covers, and is clipped by the others."""
    if len(stroke) < 3 or np.ptp(stroke, axis=0).min() < 1:
        raise FedcellError("Hold the mouse button and draw around the cell.")
    interior = np.column_stack(rasterise_region(stroke, labels.shape).decode_pixels()[:2])
    covered_labels = labels[tuple(interior.T)]
    areas = np.bincount(
        labels[np.isin(labels, np.unique(covered_labels[covered_labels > 0]))],
        minlength=covered_labels.max(initial=0) + 1,
    )
    covered, overlaps = np.unique(covered_labels[covered_labels > 0], return_counts=True)
    replaced = covered[2 * overlaps > areas[covered]]
    is_free = (covered_labels == 0) | np.isin(covered_labels, replaced)
    # An outline without free pixels lies within other cells, and is subtracted from them.
    if is_free.sum() >= MIN_CELL_AREA_PIXELS:
        interior = interior[is_free]
    if len(interior) < MIN_CELL_AREA_PIXELS:
        raise FedcellError("That outline is too small to be a cell.")
    removal = [LabelEdit(find_cell_pixels(labels, replaced), 0)] if len(replaced) else []
    return [*removal, LabelEdit((interior[:, 0], interior[:, 1]), int(labels.max()) + 1)]


def delete_cells(labels: np.ndarray, stroke: np.ndarray) -> list[LabelEdit]:
    """Remove every cell that the stroke touches."""
    cells = find_labels_under_stroke(labels, stroke)
    if not len(cells):
        raise FedcellError("There is no cell there.")
    return [LabelEdit(find_cell_pixels(labels, cells), 0)]


def merge_cells(labels: np.ndarray, cells: np.ndarray) -> list[LabelEdit]:
    """Join cells under the lowest of their labels, and close the thin gaps between them."""
    cells = np.unique(cells)
    if len(cells) < 2:
        raise FedcellError("Click two cells, or drag from one into the other.")
    origin, window = _crop_window(labels, find_cell_pixels(labels, cells), MAX_MERGE_GAP_PIXELS)
    neighbour_count = sum(
        ndimage.binary_dilation(window == cell, iterations=MAX_MERGE_GAP_PIXELS).astype(int) for cell in cells
    )
    merged = np.isin(window, cells)
    gaps = (
        ndimage.binary_closing(merged, iterations=MAX_MERGE_GAP_PIXELS)
        & (neighbour_count > 1)
        & (window == 0)
    )
    return [_create_edit(merged | gaps, origin, int(cells[0]))]


def split_cells(labels: np.ndarray, stroke: np.ndarray) -> list[LabelEdit]:
    """Split every cell that the stroke crosses completely. Its largest component keeps the label."""
    line = np.column_stack(rasterise_stroke(stroke, labels.shape))
    edits: list[LabelEdit] = []
    max_label = int(labels.max())
    for cell in find_labels_under_stroke(labels, stroke):
        origin, window = _crop_window(labels, find_cell_pixels(labels, cell), 0)
        cell_mask = window == cell
        for component in _find_split_components(cell_mask, line[labels[tuple(line.T)] == cell] - origin):
            edits.append(_create_edit(component, origin, max_label + len(edits) + 1))
    if not edits:
        raise FedcellError("Draw the line right across the cell, from outside to outside.")
    return edits


def split_volume_cells(labels: np.ndarray, stroke: np.ndarray, normal_axis: int) -> list[LabelEdit]:
    """Split cells as `split_cells` does in the stroke's plane, and continue each cut along `normal_axis`."""
    index = round(stroke[0, normal_axis])
    if not 0 <= index < labels.shape[normal_axis]:
        raise FedcellError("There is no cell there.")
    plane = labels.take(index, normal_axis)
    plane_edits = split_cells(plane, np.delete(stroke, normal_axis, axis=1))
    parts = plane.astype(np.int64)
    label_offset = int(labels.max()) - int(plane.max())
    for edit in plane_edits:
        parts[edit.indices] = edit.label + label_offset
    edits = []
    for cell in np.unique(plane[parts != plane]):
        voxels = np.array(find_cell_pixels(labels, cell))
        nearest = ndimage.distance_transform_edt(plane != cell, return_distances=False, return_indices=True)
        voxel_parts = parts[tuple(nearest[:, *np.delete(voxels, normal_axis, axis=0)])]
        for part in np.setdiff1d(voxel_parts, cell).tolist():
            edits.append(LabelEdit(tuple(voxels[:, voxel_parts == part]), part))
    return edits


def find_labels_under_stroke(labels: np.ndarray, stroke: np.ndarray) -> np.ndarray:
    touched_labels = np.unique(labels[rasterise_stroke(stroke, labels.shape)])
    return touched_labels[touched_labels > 0]


def find_corrections(predicted: np.ndarray, corrected: np.ndarray) -> np.ndarray:
    """A mask of every cell that was added, removed or changed, in its old and its new shape."""
    differs = predicted != corrected
    touched = np.union1d(predicted[differs], corrected[differs])
    touched = touched[touched > 0]
    return np.isin(predicted, touched) | np.isin(corrected, touched)


def _find_split_components(cell_mask: np.ndarray, cut: np.ndarray) -> list[np.ndarray]:
    """Masks of all components but the largest. The cut and tiny components join the nearest one."""
    remainder = cell_mask.copy()
    remainder[tuple(cut.T)] = False
    components, _ = ndimage.label(remainder)
    sizes = np.bincount(components.ravel())
    # Ignore components of the label that are not adjacent to the cut.
    adjacent_components = np.unique(components[ndimage.binary_dilation(cell_mask & ~remainder)])
    large_components = [
        component
        for component in adjacent_components
        if component and sizes[component] >= MIN_CELL_AREA_PIXELS
    ]
    if len(large_components) < 2:
        return []
    _, nearest = ndimage.distance_transform_edt(~np.isin(components, large_components), return_indices=True)
    nearest_component = components[tuple(nearest)]
    return [
        cell_mask & (nearest_component == component)
        for component in sorted(large_components, key=sizes.__getitem__)[:-1]
    ]


def rasterise_stroke(stroke: np.ndarray, shape: tuple[int, ...]) -> PixelIndices:
    """The pixels of the image along a stroke, without gaps however fast the mouse moved."""
    vertices = np.round(stroke)
    steps = [np.linspace(start, end, int(np.abs(end - start).max()) + 1) for start, end in pairwise(vertices)]
    points = np.round(np.concatenate([vertices, *steps])).astype(int)
    points = points[((points >= 0) & (points < shape)).all(axis=1)]
    return tuple(points.T)


def find_cell_pixels(labels: np.ndarray, cells: np.ndarray) -> PixelIndices:
    return np.unravel_index(np.flatnonzero(np.isin(labels, cells, kind="sort")), labels.shape)


def _crop_window(labels: np.ndarray, pixels: PixelIndices, margin: int) -> tuple[np.ndarray, np.ndarray]:
    """The origin and the contents of the bounding box of `pixels`."""
    origin = (np.min(pixels, axis=1) - margin).clip(0)
    return origin, labels[tuple(map(slice, origin, np.max(pixels, axis=1) + margin + 1))]


def _create_edit(mask: np.ndarray, origin: np.ndarray, label: int) -> LabelEdit:
    return LabelEdit(tuple((np.argwhere(mask) + origin).T), label)
