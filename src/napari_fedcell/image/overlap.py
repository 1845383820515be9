"""The sparse table of overlaps between two label arrays, from which every metric follows."""

import itertools
from dataclasses import dataclass

import numpy as np

from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import Pixels
from napari_fedcell.image.lazy_array import read_bands
from napari_fedcell.image.run_length import find_connected_components

_PAIRS_PER_SOLVE = 2000


@dataclass(frozen=True)
class LabelOverlap:
    """Objects of two label arrays, and the pairs of them that share pixels.

    `first_labels` and `second_labels` are the sorted non-zero values, with parallel arrays of areas.
    Pair `i` joins objects `first_indices[i]` and `second_indices[i]`, which share `intersection[i]` pixels.
    """

    first_labels: np.ndarray
    first_areas: np.ndarray
    second_labels: np.ndarray
    second_areas: np.ndarray
    first_indices: np.ndarray
    second_indices: np.ndarray
    intersection: np.ndarray
    pixel_count: int

    @property
    def union(self) -> np.ndarray:
        return (
            self.first_areas[self.first_indices] + self.second_areas[self.second_indices] - self.intersection
        )

    @property
    def iou(self) -> np.ndarray:
        return self.intersection / self.union

    def find_best_pairs(self) -> np.ndarray:
        """For each first object that overlaps any, its pair of highest IoU."""
        order = np.lexsort((-self.iou, self.first_indices))
        return order[np.diff(self.first_indices[order], prepend=-1) != 0]

    def solve_assignment(self) -> np.ndarray:
        """The pairs of the one-to-one assignment with the highest total IoU."""
        iou = self.iou
        # A pair whose IoU exceeds the sum of both objects' best alternatives is in the optimal assignment.
        is_certain = iou > _compute_best_alternative(self.first_indices, iou) + _compute_best_alternative(
            self.second_indices, iou
        )
        is_resolved = np.isin(self.first_indices, self.first_indices[is_certain]) | np.isin(
            self.second_indices, self.second_indices[is_certain]
        )
        unresolved_pairs = np.flatnonzero(~is_resolved)
        # The solver is quadratic, so clusters of overlapping objects are solved in batches.
        count = len(self.first_labels)
        first = self.first_indices[unresolved_pairs]
        second = self.second_indices[unresolved_pairs] + count
        cluster = find_connected_components(count + len(self.second_labels), first, second)[first]
        order = np.argsort(cluster, kind="stable")
        batch_starts = np.unique(np.searchsorted(cluster[order], cluster[order][::_PAIRS_PER_SOLVE]))
        batches = [
            unresolved_pairs[order[start:stop]]
            for start, stop in itertools.pairwise([*batch_starts, len(order)])
        ]
        solved = [
            pairs[_solve_matching(self.first_indices[pairs], self.second_indices[pairs], iou[pairs])]
            for pairs in batches
        ]
        return np.concatenate([np.flatnonzero(is_certain), *solved])


def compute_overlap(first: Pixels, second: Pixels) -> LabelOverlap:
    """Count shared pixels in one pass. Label values may be huge and need not be consecutive."""
    if tuple(first.shape) != tuple(second.shape):
        raise FedcellError(f"The masks differ in size: {tuple(first.shape)} and {tuple(second.shape)}.")
    parts = []
    for bands in zip(read_bands(first), read_bands(second), strict=True):
        first_values = bands[0].ravel()
        second_values = bands[1].ravel()
        run_starts = np.flatnonzero(
            np.append(
                True, (first_values[1:] != first_values[:-1]) | (second_values[1:] != second_values[:-1])
            )
        )
        parts.append(
            (
                first_values[run_starts],
                second_values[run_starts],
                np.diff(run_starts, append=len(first_values)),
            )
        )
    first_values, second_values, length = map(np.concatenate, zip(*parts, strict=True))
    first_labels, first_areas, row = _index_labels(first_values, length)
    second_labels, second_areas, column = _index_labels(second_values, length)
    is_overlap = (first_values != 0) & (second_values != 0)
    column_count = max(len(second_labels), 1)
    pairs, pair = np.unique(row[is_overlap] * column_count + column[is_overlap], return_inverse=True)
    intersection = np.bincount(pair, length[is_overlap]).astype(np.int64)
    row, column = np.divmod(pairs, column_count)
    return LabelOverlap(
        first_labels, first_areas, second_labels, second_areas, row, column, intersection, int(length.sum())
    )


def _index_labels(values: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The labels, their areas, and each run's index into the labels."""
    labels, position = np.unique(values, return_inverse=True)
    background = int(labels[0] == 0)
    areas = np.bincount(position, lengths).astype(np.int64)
    return labels[background:], areas[background:], position - background


def _compute_best_alternative(object_indices: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """For each pair, the highest weight among the other pairs of its object."""
    order = np.lexsort((-weight, object_indices))
    object_indices = object_indices[order]
    weight = weight[order]
    best_index = np.searchsorted(object_indices, object_indices)
    second_best = np.where(np.diff(object_indices, append=-1) == 0, np.roll(weight, -1), 0)
    alternative = np.empty_like(weight)
    alternative[order] = np.where(
        best_index == np.arange(len(object_indices)), second_best, weight[best_index]
    )
    return alternative


def _solve_matching(first: np.ndarray, second: np.ndarray, iou: np.ndarray) -> np.ndarray:
    """A boolean mask of the pairs in the optimal one-to-one assignment."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import min_weight_full_bipartite_matching

    row = np.unique(first, return_inverse=True)[1]
    column = np.unique(second, return_inverse=True)[1]
    rows = np.arange(row.max() + 1)
    # Each row gets a dummy column that means "unmatched". Integer costs prevent the
    # solver from cycling on rounding errors.
    cost = np.append(np.round((2 - iou) * 2**30), np.full(len(rows), 2.0**31))
    ends = np.append(row, rows).astype(np.int32), np.append(column, column.max() + 1 + rows).astype(np.int32)
    return min_weight_full_bipartite_matching(csr_array((cost, ends)))[1][row] == column
