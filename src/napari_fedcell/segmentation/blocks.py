"""A large plane or volume, in overlapping blocks whose cells are joined so that each counts once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np

from napari_fedcell.image.lazy_array import iter_row_bands
from napari_fedcell.image.overlap import compute_overlap
from napari_fedcell.image.run_length import find_connected_components

Window = tuple[slice, ...]

# A cell ten times as long as it is wide spans 3.2 diameters, so the margin holds it whole.
MARGIN_DIAMETERS = 3.5
MAX_MARGIN_PIXELS = 768
MAX_BLOCK_SIZE_PIXELS = 2560


@dataclass(frozen=True)
class Block:
    """`core` is this block's part of the image; `window` adds the margin that it reads around it."""

    core: Window
    window: Window


def split_into_blocks(shape: tuple[int, ...], max_size: int, margin: int = 0) -> list[Block]:
    """Blocks of nearly one size, row by row, whose cores cover the plane and are at most `max_size` wide."""
    return split_axes_into_blocks(shape, [max_size] * len(shape), [margin] * len(shape))


def split_axes_into_blocks(
    shape: tuple[int, ...], max_sizes: Sequence[int], margins: Sequence[int]
) -> list[Block]:
    """`split_into_blocks` with a size and a margin for each axis."""
    spans = (
        [
            (slice(start, stop), slice(max(start - margin, 0), min(stop + margin, length)))
            for start, stop in pairwise(
                np.linspace(0, length, math.ceil(length / max_size) + 1, dtype=int).tolist()
            )
        ]
        for length, max_size, margin in zip(shape, max_sizes, margins, strict=True)
    )
    return [Block(*zip(*block_spans, strict=True)) for block_spans in product(*spans)]


def plan_blocks(shape: tuple[int, ...], diameter: float) -> list[Block]:
    """Blocks of bounded size, with a margin that suits cells of `diameter`."""
    return split_into_blocks(
        shape, MAX_BLOCK_SIZE_PIXELS, min(MAX_MARGIN_PIXELS, math.ceil(MARGIN_DIAMETERS * diameter))
    )


class BlockStitcher:
    """Gathers the labels of blocks into `labels`, the zeroed labels of the whole plane or volume.

    The first block whose core a cell reaches writes all of it. Later blocks match that cell by its
    overlap, and add to it only if the first saw it cut off by the edge of its window.
    """

    def __init__(self, labels: np.ndarray) -> None:
        self.labels = labels
        self._count = 0
        self._truncated_labels: set[int] = set()
        self._merge_pairs: list[tuple[int, int]] = []

    def add_block(self, block: Block, block_labels: np.ndarray) -> None:
        """Add the labels of the block's window."""
        existing_labels = self.labels[block.window]
        core = tuple(
            slice(inner.start - outer.start, inner.stop - outer.start)
            for inner, outer in zip(block.core, block.window, strict=True)
        )
        label_map = np.zeros(block_labels.max() + 1, np.int32)
        is_new = np.zeros(len(label_map), bool)
        is_new[block_labels[core]] = True
        is_new[0] = False
        for cell, existing_label in _match_cells(block_labels, existing_labels):
            is_new[cell] = False
            if existing_label in self._truncated_labels:
                label_map[cell] = label_map[cell] or existing_label
                self._merge_pairs.append((label_map[cell], existing_label))
        label_map[is_new] = self._count + 1 + np.arange(is_new.sum())
        self._count += int(is_new.sum())
        np.copyto(existing_labels, label_map[block_labels], where=existing_labels == 0)
        self._truncated_labels.update(label_map[self._get_inner_edge_labels(block, block_labels)].tolist())

    def merge_split_labels(self) -> None:
        """Give one label to a cell whose ends were seen before its middle."""
        if merge_pairs := [pair for pair in self._merge_pairs if pair[0] != pair[1]]:
            remap_labels(self.labels, find_connected_components(self._count + 1, *np.array(merge_pairs).T))

    def _get_inner_edge_labels(self, block: Block, block_labels: np.ndarray) -> np.ndarray:
        """The labels along those edges of the window beyond which the image goes on."""
        edges = [np.zeros(0, block_labels.dtype)]
        for axis, span in enumerate(block.window):
            if span.start > 0:
                edges.append(block_labels.take(0, axis).ravel())
            if span.stop < self.labels.shape[axis]:
                edges.append(block_labels.take(-1, axis).ravel())
        return np.concatenate(edges)


def _match_cells(block_labels: np.ndarray, existing_labels: np.ndarray) -> list[tuple[int, int]]:
    """The pairs of a new and an existing label that are one cell: most of either lies within the other."""
    overlap = compute_overlap(block_labels, existing_labels)
    smaller = np.minimum(
        overlap.first_areas[overlap.first_indices], overlap.second_areas[overlap.second_indices]
    )
    is_match = 2 * overlap.intersection > smaller
    cells = overlap.first_labels[overlap.first_indices[is_match]]
    existing_label = overlap.second_labels[overlap.second_indices[is_match]]
    return list(zip(cells.tolist(), existing_label.tolist(), strict=True))


def remap_labels(labels: np.ndarray, label_map: np.ndarray) -> None:
    """Replace each label by `label_map[label]`, without a copy of the whole array."""
    for index, rows in iter_row_bands(labels.shape):
        band = labels[index][rows]
        band[:] = label_map[band]
