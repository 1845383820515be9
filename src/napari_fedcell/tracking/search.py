"""Nearest cells in a given frame, for all frames in one query."""

import numpy as np
from scipy.spatial import KDTree

from napari_fedcell.tracking.cells import Cells

_FRAME_DISTANCE = 1e8  # exceeds every distance within a frame


class CellIndex:
    """A spatial index of the cells in `rows`."""

    def __init__(self, cells: Cells, rows: np.ndarray) -> None:
        points = np.column_stack([cells.frames[rows] * _FRAME_DISTANCE, cells.centroids[rows]])
        self._tree = KDTree(points, balanced_tree=False)
        self._rows = np.append(rows, -1)

    def find_nearest(
        self, frames: np.ndarray, positions: np.ndarray, count: int, max_distance: float = _FRAME_DISTANCE / 2
    ) -> np.ndarray:
        """For each position, the rows of the `count` nearest cells of its frame, padded with -1."""
        points = np.column_stack([frames * _FRAME_DISTANCE, positions])
        return self._rows[
            self._tree.query(points, np.arange(count) + 1, distance_upper_bound=max_distance)[1]
        ]


def list_pairs(rows: np.ndarray, nearest: np.ndarray) -> np.ndarray:
    """An array (2, n) that pairs each of `rows` with each of its `nearest` cells."""
    return np.array([np.repeat(rows, nearest.shape[1]), nearest.ravel()])[:, nearest.ravel() >= 0]


def unite_pairs(*pair_arrays: np.ndarray) -> np.ndarray:
    """The sorted pairs without duplicates."""
    first, second = np.hstack(pair_arrays)
    keys = np.sort(first << 32 | second)
    keys = keys[np.diff(keys, prepend=-1) != 0]
    return np.array([keys >> 32, keys & 0xFFFFFFFF])
