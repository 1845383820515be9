"""Windows of a plane that is too large to edit as a whole. The project stores the whole plane."""

import math
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np

from napari_fedcell.annotation.records import Annotation, AnnotationStatus, Polygon

MAX_TILE_SIZE_PIXELS = 1024
WINDOW_MARGIN_PIXELS = 256

Point = tuple[float, float]
"""(y, x) in pixels."""


@dataclass(frozen=True)
class Box:
    """A half-open range of rows and columns."""

    top: int
    bottom: int
    left: int
    right: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    @property
    def centre(self) -> Point:
        return (self.top + self.bottom - 1) / 2, (self.left + self.right - 1) / 2

    @property
    def polygon(self) -> Polygon:
        """The outline, along pixel edges."""
        top, bottom, left, right = (edge - 0.5 for edge in (self.top, self.bottom, self.left, self.right))
        return (top, left), (top, right), (bottom, right), (bottom, left)

    def add_margin(self, shape: tuple[int, ...]) -> "Box":
        """This box with `WINDOW_MARGIN_PIXELS` on each side, clipped to a plane of `shape`."""
        height, width = shape
        return Box(
            max(self.top - WINDOW_MARGIN_PIXELS, 0),
            min(self.bottom + WINDOW_MARGIN_PIXELS, height),
            max(self.left - WINDOW_MARGIN_PIXELS, 0),
            min(self.right + WINDOW_MARGIN_PIXELS, width),
        )

    def make_relative(self, outer: "Box") -> "Box":
        """This box in the coordinates of `outer`."""
        top, left = outer.top, outer.left
        return Box(self.top - top, self.bottom - top, self.left - left, self.right - left)

    def contains_point(self, point: Point) -> bool:
        y, x = point
        return self.top - 0.5 <= y < self.bottom - 0.5 and self.left - 0.5 <= x < self.right - 0.5


def list_tiles(shape: tuple[int, ...]) -> list[Box]:
    """Partition a plane of `shape` into tiles of nearly equal size, in row-major order."""
    edges = [
        np.linspace(0, size, math.ceil(size / MAX_TILE_SIZE_PIXELS) + 1).astype(int).tolist()
        for size in shape
    ]
    return [Box(*rows, *columns) for rows, columns in product(*map(pairwise, edges))]


def find_finished_tiles(
    shape: tuple[int, ...], status: AnnotationStatus, regions: tuple[Polygon, ...]
) -> set[Box]:
    """All tiles of a finished plane, or those that contain the centre of a finished region."""
    tiles = list_tiles(shape)
    if status != AnnotationStatus.REGIONS:
        return set(tiles) if status == AnnotationStatus.FINISHED else set()
    centres = [_compute_centre(region) for region in regions]
    return {tile for tile in tiles if any(map(tile.contains_point, centres))}


@dataclass(frozen=True, eq=False)
class _CrossingCell:
    """A cell with pixels on both sides of the window's border. All indices are flat."""

    outside_indices: np.ndarray  # in the plane
    inside_indices: np.ndarray  # in the window
    anchor_indices: np.ndarray  # in the window: the pixels on its border, or else `inside_indices`


class PlaneWindow:
    """A tile of a plane with a margin around it, in which the cells of the tile are visible as a whole.

    The part of a cell that is outside the window takes the label of the part on the window's border, so
    deleting, merging or renumbering a cell applies to all of it. No other pixel outside the window changes.

    Parameters
    ----------
    annotation : Annotation
        The annotation of the whole plane.
    position : (float, float), optional
        A (y, x) pixel of the tile, clipped to the plane. By default, the centre of the plane.

    Attributes
    ----------
    tile, bounds : Box
        The tile, and the tile with its margin, in the plane's coordinates.
    annotation : Annotation
        The initial annotation within `bounds`, in the window's coordinates and with labels from 1.
    outside_labels : ndarray, shape (Y, X)
        The plane's labels, with 0 within `bounds`. It is never modified, so any thread may read it.
    """

    def __init__(self, annotation: Annotation, position: Point | None = None) -> None:
        labels = annotation.labels
        height, width = labels.shape
        y, x = np.clip((height / 2, width / 2) if position is None else position, 0, (height - 1, width - 1))
        self.tiles = list_tiles(labels.shape)
        self.tile = next(tile for tile in self.tiles if tile.contains_point((y, x)))
        self.bounds = self.tile.add_margin(labels.shape)
        self._max_label = int(labels.max())
        self._plane_labels = np.union1d(labels[self.bounds.slices], [0])  # indexed by the window's label
        self._erased = annotation.erased
        self.outside_labels = labels.astype(np.min_scalar_type(max(self._max_label, 2**16 - 1)))
        self.outside_labels[self.bounds.slices] = 0
        self.annotation = Annotation(
            np.searchsorted(self._plane_labels, labels[self.bounds.slices]).astype(np.int32),
            annotation.status,
            _translate_polygons(annotation.regions, -self.bounds.top, -self.bounds.left),
            None if annotation.erased is None else annotation.erased[self.bounds.slices].copy(),
        )
        self._border_mask = self._create_border_mask()
        self._crossing_cells = self._find_crossing_cells()

    @property
    def local_tile(self) -> Box:
        """The tile in the window's coordinates."""
        return self.tile.make_relative(self.bounds)

    @property
    def tile_number(self) -> int:
        """The 1-based index of the tile in `tiles`."""
        return self.tiles.index(self.tile) + 1

    def has_region_in_tile(self, regions: tuple[Polygon, ...]) -> bool:
        """Whether the tile contains the centre of any of `regions`, which are in the window's coordinates."""
        return any(self.local_tile.contains_point(_compute_centre(region)) for region in regions)

    def find_finished_tiles(self, status: AnnotationStatus, regions: tuple[Polygon, ...]) -> set[Box]:
        """The plane's finished tiles, for `regions` in the window's coordinates."""
        regions = _translate_polygons(regions, self.bounds.top, self.bounds.left)
        return find_finished_tiles(self.outside_labels.shape, status, regions)

    def compute_tile_cell_mask(self, labels: np.ndarray) -> np.ndarray:
        """The pixels of the cells in the window's `labels` that overlap the tile and not the border."""
        cells = np.setdiff1d(labels[self.local_tile.slices], np.append(labels[self._border_mask], 0))
        return np.isin(labels, cells)

    def merge_annotation(self, edited: Annotation) -> Annotation:
        """The annotation of the whole plane, with `edited` in the window."""
        added_count = max(int(edited.labels.max()) + 1 - len(self._plane_labels), 0)
        lookup = np.append(self._plane_labels, self._max_label + 1 + np.arange(added_count))
        unused_label = self._max_label + added_count + 1
        dtype = np.min_scalar_type(unused_label + len(self._crossing_cells))
        labels = self.outside_labels.astype(np.promote_types(dtype, self.outside_labels.dtype))
        labels[self.bounds.slices] = lookup[edited.labels]
        erased = np.zeros(labels.shape, bool) if self._erased is None else self._erased.copy()
        erased[self.bounds.slices] = False if edited.erased is None else edited.erased
        for cell in self._crossing_cells:
            anchor_labels = edited.labels.flat[cell.anchor_indices]
            if anchor_labels.any():
                values, counts = np.unique(anchor_labels[anchor_labels > 0], return_counts=True)
                labels.flat[cell.outside_indices] = lookup[values[counts.argmax()]]
            elif edited.labels.flat[cell.inside_indices].any():  # the user has cut it at the border
                labels.flat[cell.outside_indices] = unused_label
                unused_label += 1
            else:
                labels.flat[cell.outside_indices] = 0
                erased.flat[cell.outside_indices] = True
        regions = _translate_polygons(edited.regions, self.bounds.top, self.bounds.left)
        return Annotation(labels, edited.status, regions, erased)

    def _create_border_mask(self) -> np.ndarray:
        """The window's outermost pixels, except on the sides where the plane ends."""
        height, width = self.outside_labels.shape
        mask = np.zeros(self.annotation.labels.shape, bool)
        mask[0] |= self.bounds.top > 0
        mask[-1] |= self.bounds.bottom < height
        mask[:, 0] |= self.bounds.left > 0
        mask[:, -1] |= self.bounds.right < width
        return mask

    def _find_crossing_cells(self) -> list[_CrossingCell]:
        outside = self.outside_labels.ravel()
        indices = np.flatnonzero(np.isin(outside, self._plane_labels[1:]))
        outside_values = outside[indices]
        cells = []
        for label in np.unique(outside_values):
            inside = np.flatnonzero(self.annotation.labels == np.searchsorted(self._plane_labels, label))
            anchor = inside[self._border_mask.flat[inside]]
            cells.append(
                _CrossingCell(indices[outside_values == label], inside, anchor if len(anchor) else inside)
            )
        return cells


def _compute_centre(polygon: Polygon) -> Point:
    rows, columns = zip(*polygon, strict=True)
    return sum(rows) / len(rows), sum(columns) / len(columns)


def _translate_polygons(polygons: tuple[Polygon, ...], dy: int, dx: int) -> tuple[Polygon, ...]:
    return tuple(tuple((y + dy, x + dx) for y, x in polygon) for polygon in polygons)
