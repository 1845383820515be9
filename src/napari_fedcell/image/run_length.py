"""Run-length encoding of labels, whose size depends on the cells and not on the image."""

from dataclasses import dataclass

import numpy as np

from napari_fedcell.image.image import Pixels
from napari_fedcell.image.lazy_array import iter_row_bands, read_bands


@dataclass(frozen=True)
class RunLengthEncoding:
    """Pixels `start` to `stop - 1` of row `y` in plane `z` hold `value`."""

    z: np.ndarray
    y: np.ndarray
    start: np.ndarray
    stop: np.ndarray
    value: np.ndarray

    @property
    def length(self) -> np.ndarray:
        return self.stop - self.start

    def select_runs(self, selection: np.ndarray | slice) -> "RunLengthEncoding":
        return RunLengthEncoding(
            self.z[selection],
            self.y[selection],
            self.start[selection],
            self.stop[selection],
            self.value[selection],
        )

    def decode_pixels(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The row, column and value of every pixel."""
        run, x = expand_ranges(self.start, self.stop)
        return self.y[run], x, self.value[run]


def expand_ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every member of the ranges `starts[i]:stops[i]`, as (i, member)."""
    lengths = np.maximum(stops - starts, 0)
    range_index = np.repeat(np.arange(len(starts)), lengths)
    return range_index, np.arange(len(range_index)) + (starts - np.cumsum(lengths) + lengths)[range_index]


def encode_runs(labels: Pixels) -> RunLengthEncoding:
    """The non-zero runs of a (Y, X) or (Z, Y, X) array, in row-major order."""
    parts = []
    for (plane, rows), band in zip(iter_row_bands(labels.shape), read_bands(labels), strict=True):
        is_run_start = np.ones(band.shape, bool)
        np.not_equal(band[:, 1:], band[:, :-1], out=is_run_start[:, 1:])
        first = np.flatnonzero(is_run_start)
        length = np.diff(first, append=band.size)
        value = band.ravel()[first]
        nonzero_runs = np.flatnonzero(value)
        y, start = np.divmod(first[nonzero_runs], band.shape[1])
        parts.append(
            (
                np.full_like(y, sum(plane)),
                y + rows.start,
                start,
                start + length[nonzero_runs],
                value[nonzero_runs],
            )
        )
    return RunLengthEncoding(*map(np.concatenate, zip(*parts, strict=True)))


def label_run_components(runs: RunLengthEncoding) -> np.ndarray:
    """The index of each run's connected component of equal value, with diagonal connectivity."""
    height = runs.y.max(initial=0) + 2
    width = runs.stop.max(initial=0) + 2
    row = (runs.z * height + runs.y) * width
    starts = row + runs.start
    stops = row + runs.stop
    edges = []
    for rows_ahead in (1, height - 1, height, height + 1) if runs.z.any() else (1,):
        shift = rows_ahead * width
        run, neighbour = expand_ranges(
            np.searchsorted(stops, starts + shift), np.searchsorted(starts, stops + shift, side="right")
        )
        edges.append(np.stack([run, neighbour])[:, runs.value[run] == runs.value[neighbour]])
    return find_connected_components(len(row), *np.concatenate(edges, axis=1))


def find_connected_components(node_count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The component index of each node in the graph with the edges (`first[i]`, `second[i]`)."""
    # scipy.sparse.csgraph is no faster (20 ms for 500,000 nodes), and importing it would add 0.18 s
    # to commands that need no other part of SciPy, such as a 0.5 s `fedcell evaluate`.
    root = np.arange(node_count)
    while len(first):
        np.minimum.at(root, np.maximum(first, second), np.minimum(first, second))
        while not np.array_equal(grandparent := root[root], root):
            root = grandparent
        is_separate = root[first] != root[second]
        first = root[first[is_separate]]
        second = root[second[is_separate]]
    return (np.cumsum(root == np.arange(node_count)) - 1)[root]
