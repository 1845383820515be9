"""Convert mask arrays to labels: one positive integer for each cell, and 0 for the background."""

import numpy as np

from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import Pixels
from napari_fedcell.image.lazy_array import read_bands
from napari_fedcell.image.run_length import encode_runs, label_run_components

_MAX_CLASS_COUNT = 4
_MIN_HOLE_COUNT = 3


def convert_to_labels(masks: Pixels, axes: str | None = None, source: object = "The mask") -> Pixels:
    """Validate masks of any numeric dtype, and label each connected component of a binary mask.

    Instance labels are returned without a copy, and lazy arrays stay lazy.
    """
    masks = masks if hasattr(masks, "shape") else np.asarray(masks)
    shape = tuple(masks.shape)
    axes = axes or "TZYX"[-len(shape) :]
    if axes not in ("YX", "ZYX", "TYX", "TZYX") or len(axes) != len(shape) or 0 in shape:
        raise FedcellError(f"{source} has shape {shape}, which does not fit labels with axes {axes}.")
    labels = _convert_to_integers(masks, source)
    background = _find_nonzero_background(labels)
    if background is not None:
        labels = np.asarray(labels)
        labels = np.where(labels == background, 0, np.where(labels == 0, background, labels))
    is_class_map = background is not None and len(np.unique(labels)) <= _MAX_CLASS_COUNT
    if not (is_class_map or _is_binary(labels)):
        return labels
    frames = np.asarray(labels) if axes[0] == "T" else np.asarray(labels)[np.newaxis]
    component_labels = np.zeros(frames.shape, np.int32)
    max_component_count = 0
    for frame, target in zip(frames, component_labels, strict=True):
        runs = encode_runs(frame)
        components = label_run_components(runs) + 1
        target[frame != 0] = np.repeat(components.astype(np.int32), runs.length)
        max_component_count = max(max_component_count, components.max(initial=0))
    return component_labels.reshape(shape) if max_component_count > 1 else labels


def convert_colours_to_labels(colours: np.ndarray) -> np.ndarray:
    """Labels for a mask (..., 3) in which each cell has its own colour.

    The background is black, or white where white covers more pixels than black.
    """
    red, green, blue = np.moveaxis(colours[..., :3], -1, 0)
    if np.array_equal(red, green) and np.array_equal(red, blue):
        return red
    if colours.dtype.kind != "u":
        raise FedcellError(f"A colour mask must have 8 or 16 bits a colour, not {colours.dtype} values.")
    packed = red.astype(np.uint64) << 32 | green.astype(np.uint64) << 16 | blue
    is_white = (colours[..., :3] == np.iinfo(colours.dtype).max).all(axis=-1)
    is_black = packed == 0
    is_cell = ~(is_white if is_white.sum() > is_black.sum() else is_black)
    labels = np.zeros(packed.shape, np.int32)
    labels[is_cell] = np.unique(packed[is_cell], return_inverse=True)[1] + 1
    return split_repeated_colours(labels)


def split_repeated_colours(labels: np.ndarray) -> np.ndarray:
    """Relabel by connected component in place, since a palette repeats its colours."""
    for plane in labels.reshape(-1, *labels.shape[-2:]):
        runs = encode_runs(plane)
        plane[plane != 0] = np.repeat(label_run_components(runs) + 1, runs.length)
    return labels


def _find_nonzero_background(labels: Pixels) -> int | None:
    """The background of a class map without zeros, or of an inverted binary mask; None if it is 0.

    The background reaches all four edges of the middle plane, and covers most of them.
    """
    index = tuple(size // 2 for size in labels.shape[:-2])
    edges = []
    for window in (np.s_[0, :], np.s_[-1, :], np.s_[:, 0], np.s_[:, -1]):
        edges.append(np.asarray(labels[(*index, *window)]))
        if np.count_nonzero(edges[-1]) * 4 < len(edges[-1]):
            return None
    values, counts = np.unique(np.concatenate(edges), return_counts=True)
    value = values[np.argmax(counts)]
    if not value or counts.max() * 2 <= counts.sum() or not all(value in edge for edge in edges):
        return None
    if all(band.all() for band in read_bands(labels)):
        return None if _is_binary(labels) else int(value)
    if not _is_binary(labels):
        return None
    holes = encode_runs((np.asarray(labels[(*index, slice(None))]) == 0).view(np.uint8))
    return int(value) if len(np.unique(label_run_components(holes))) >= _MIN_HOLE_COUNT else None


def _convert_to_integers(masks: Pixels, source: object) -> Pixels:
    kind = np.dtype(masks.dtype).kind
    if kind == "u":
        return masks
    if kind not in "bif":
        raise FedcellError(f"{source} holds {masks.dtype} values, not labels.")
    for band in read_bands(masks):
        if kind == "f" and not ((np.abs(band) < 2.0**63) & (band == np.floor(band))).all():
            raise FedcellError(
                f"{source} has fractions or NaN, so it is not a mask. Labels must be integers."
            )
        if band.min() < 0:
            raise FedcellError(
                f"{source} has negative values. Labels are 0 for background and 1 up for cells."
            )
    if kind == "i":
        return masks
    return np.asarray(masks).astype(np.uint8 if kind == "b" else np.int64)


def _is_binary(labels: Pixels) -> bool:
    value = 0
    for band in read_bands(labels):
        value = value or band.max()
        if value and np.count_nonzero(band == value) != np.count_nonzero(band):
            return False
    return bool(value)
