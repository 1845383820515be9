"""Conversion between labels and polygons.

Vertices are (x, y) with pixel corners at integers, as in ImageJ and QuPath, and a pixel belongs to
a polygon when its centre does. Tracing follows pixel edges, so the round trip is lossless.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import Pixels
from napari_fedcell.image.run_length import RunLengthEncoding, encode_runs, expand_ranges

MAX_FILE_BYTES = 2**30
MAX_RASTERISED_PIXELS = 2**31
_MIN_CELLS_PER_REGION = 3

Polygon = list[np.ndarray]
"""Rings of (x, y) vertices: the outer one, then its holes."""


@dataclass(frozen=True)
class Outline:
    """One cell in one plane. `label` is None unless the file gives one."""

    polygons: list[Polygon]
    label: int | None = None
    t: int = 0
    z: int = 0


def check_file_size(size: int, path: Path) -> None:
    if size > MAX_FILE_BYTES:
        raise FedcellError(
            f"{path} holds more than 1 GB of outlines, which is the limit. Export fewer objects."
        )


def rasterise_polygon(
    rings: Sequence[np.ndarray], shape: tuple[int, int], *, has_holes: bool = True
) -> RunLengthEncoding:
    """The (Y, X) grid's pixels in `rings`, by the even-odd rule or, without holes, the non-zero rule."""
    x0, y0 = np.concatenate(rings).T
    x1, y1 = np.concatenate([part for ring in rings for part in (ring[1:], ring[:1])]).T
    first, last = _find_next_pixel_centre(np.sort([y0, y1], axis=0), shape[0])
    edge, y = expand_ranges(first, last)
    crossing = x0[edge] + (y + 0.5 - y0[edge]) * (x1 - x0)[edge] / (y1 - y0)[edge]
    x = _find_next_pixel_centre(crossing, shape[1])
    order = np.lexsort((x, y))
    winding_numbers = np.cumsum(np.where(y1 > y0, 1, -1)[edge][order])
    inside = np.flatnonzero(winding_numbers % 2 if has_holes else winding_numbers)
    y = y[order[inside]]
    start = x[order[inside]]
    stop = x[order[inside + 1]]
    return RunLengthEncoding(np.zeros_like(y), y, start, stop, np.ones_like(y)).select_runs(start < stop)


def rasterise_region(vertices: ArrayLike, shape: tuple[int, ...]) -> RunLengthEncoding:
    """The pixels inside a polygon as napari gives it: (y, x) last, with pixel centres at integers."""
    ring = np.asarray(vertices, float)[:, :-3:-1] + 0.5
    # A freehand stroke may overlap its own start, which must not make a hole.
    return rasterise_polygon([ring], (shape[-2], shape[-1]), has_holes=False)


def fill_polygons(polygons: Iterable[ArrayLike], shape: tuple[int, ...]) -> np.ndarray:
    """A boolean mask of the pixels inside any of these polygons from napari."""
    mask = np.zeros(shape, bool)
    for polygon in polygons:
        runs = rasterise_region(polygon, shape)
        for y, start, stop in zip(runs.y, runs.start, runs.stop, strict=True):
            mask[y, start:stop] = True
    return mask


def _find_next_pixel_centre(position: np.ndarray, size: int) -> np.ndarray:
    # A centre exactly on an edge goes to the left or upper side, as in ImageJ.
    return np.floor(position + 0.5 + 1e-9).clip(0, size).astype(int)


def compute_bounding_shape(outlines: Sequence[Outline]) -> tuple[int, ...]:
    """The smallest label shape that holds the outlines."""
    width, height = np.ceil(
        np.max([_concatenate_vertices(outline).max(axis=0) for outline in outlines] or [(1, 1)], axis=0)
    )
    stack = [max((getattr(outline, axis) for outline in outlines), default=0) + 1 for axis in "tz"]
    return (*(size for size in stack if size > 1), max(int(height), 1), max(int(width), 1))


def rasterise_outlines(outlines: Sequence[Outline], shape: tuple[int, ...], path: Path) -> np.ndarray:
    """Labels of `shape`. The smaller outline has priority, and one that encloses several is dropped."""
    if np.prod(shape, dtype=float) > MAX_RASTERISED_PIXELS:
        raise FedcellError(f"{path} would give labels of shape {shape}, above the limit of 2 gigapixels.")
    _check_bounds(outlines, shape, path)
    labels = np.zeros(shape, np.int32)
    is_numbered = all(outline.label and 0 < outline.label < 2**31 for outline in outlines)
    outline_runs = [
        [rasterise_polygon(rings, (shape[-2], shape[-1])) for rings in outline.polygons]
        for outline in outlines
    ]
    enclosed_counts: Counter[int] = Counter()
    for index in np.argsort(
        [-sum(runs.length.sum() for runs in parts) for parts in outline_runs], kind="stable"
    ):
        outline = outlines[index]
        plane = labels[
            (outline.t, outline.z) if len(shape) == 4 else (outline.t or outline.z,) * (len(shape) - 2)
        ]
        y, x, _ = np.concatenate([runs.decode_pixels() for runs in outline_runs[index]], axis=1)
        previous_labels = plane[y, x]
        if len(previous_labels) and previous_labels[0] and (previous_labels == previous_labels[0]).all():
            enclosed_counts[previous_labels[0]] += 1
        plane[y, x] = outline.label if is_numbered else index + 1
    regions = [label for label, count in enclosed_counts.items() if count >= _MIN_CELLS_PER_REGION]
    if regions and not is_numbered:
        labels[np.isin(labels, regions)] = 0
    return labels


def trace_outlines(labels: Pixels, axes: str = "YX") -> Iterator[Outline]:
    """An outline for each label in each plane."""
    for index in np.ndindex(tuple(labels.shape[:-2])):
        runs = encode_runs(labels[index] if index else labels)
        runs = runs.select_runs(np.argsort(runs.value, kind="stable"))
        values, run_starts, counts = np.unique(runs.value, return_index=True, return_counts=True)
        position = dict(zip(axes, index, strict=False))
        for value, first, count in zip(values, run_starts, counts, strict=True):
            polygons = _trace_polygons(runs.select_runs(slice(first, first + count)))
            yield Outline(polygons, int(value), position.get("T", 0), position.get("Z", 0))


def _trace_polygons(runs: RunLengthEncoding) -> list[Polygon]:
    import cv2

    y, x, _ = runs.decode_pixels()
    corner = np.array([x.min(), y[0]])
    mask = np.zeros((y[-1] - y[0] + 1, x.max() - corner[0] + 1), np.uint8)
    mask[y - corner[1], x - corner[0]] = 1
    # Parts that meet only at a corner become separate polygons, or the ring would touch itself.
    count, parts, boxes, _ = cv2.connectedComponentsWithStats(mask, connectivity=4)
    polygons = []
    for part in range(1, count):
        left, top, width, height, _ = boxes[part]
        component_mask = (parts[top : top + height, left : left + width] == part).view(np.uint8)
        # OpenCV traces pixel centres; at twice the size these round to the corners.
        doubled = component_mask.repeat(2, axis=0).repeat(2, axis=1)
        contours, tree = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
        rings = [(contours[i][:, 0] + 1) // 2 + corner + (left, top) for i in np.argsort(tree[0, :, 3])]
        polygons.append([ring[(ring != np.roll(ring, 1, axis=0)).any(axis=1)] for ring in rings])
    return polygons


def _concatenate_vertices(outline: Outline) -> np.ndarray:
    return np.concatenate([ring for rings in outline.polygons for ring in rings])


def _check_bounds(outlines: Sequence[Outline], shape: tuple[int, ...], path: Path) -> None:
    planes = {(outline.t, outline.z) for outline in outlines}
    if len(shape) == 2 and len(planes) > 1:
        raise FedcellError(f"{path} has outlines on {len(planes)} planes of a stack, and the image has one.")
    size = shape[-1], shape[-2]
    outside_count = 0
    for vertices in map(_concatenate_vertices, outlines):
        if not np.isfinite(vertices).all():
            raise FedcellError(f"{path} has an outline whose coordinates are not numbers.")
        outside_count += (vertices.min(axis=0) >= size).any() or (vertices.max(axis=0) <= 0).any()
    if outside_count:
        raise FedcellError(
            f"{outside_count} of the {len(outlines)} outlines in {path} lie outside the image of {size[0]} × "
            f"{size[1]} pixels. They were drawn on another image, or before it was cropped."
        )
