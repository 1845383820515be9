"""Set operations on row-major run-length encodings, whose cost does not depend on the image's size."""

from dataclasses import replace

import numpy as np

from napari_fedcell.image.run_length import RunLengthEncoding, expand_ranges


def intersect_runs(
    first: RunLengthEncoding, second: RunLengthEncoding
) -> tuple[RunLengthEncoding, np.ndarray]:
    """The common pixels with their values in `first`, and each resulting run's value in `second`."""
    height = max(first.y.max(initial=0), second.y.max(initial=0)) + 1
    width = max(first.stop.max(initial=0), second.stop.max(initial=0)) + 1
    first_rows, second_rows = ((runs.z * height + runs.y) * width for runs in (first, second))
    first_indices, second_indices = expand_ranges(
        np.searchsorted(second_rows + second.stop, first_rows + first.start, side="right"),
        np.searchsorted(second_rows + second.start, first_rows + first.stop),
    )
    common = first.select_runs(first_indices)
    start = np.maximum(common.start, second.start[second_indices])
    stop = np.minimum(common.stop, second.stop[second_indices])
    return replace(common, start=start, stop=stop), second.value[second_indices]


def invert_runs(runs: RunLengthEncoding, shape: tuple[int, ...]) -> RunLengthEncoding:
    """The other pixels of a (Y, X) or (Z, Y, X) `shape`, with the value 0."""
    plane_count, height, width = (1, *shape)[-3:]
    rows = runs.z * height + runs.y
    # Every row has one more gap than runs: one before each run, and one at its end.
    gap_rows = np.repeat(
        np.arange(plane_count * height), np.bincount(rows, minlength=plane_count * height) + 1
    )
    preceding_gaps = rows + np.arange(len(rows))
    start = np.zeros_like(gap_rows)
    start[preceding_gaps + 1] = runs.stop
    stop = np.full_like(gap_rows, width)
    stop[preceding_gaps] = runs.start
    z, y = np.divmod(gap_rows, height)
    return RunLengthEncoding(z, y, start, stop, np.zeros_like(z)).select_runs(start < stop)


def erode_runs(runs: RunLengthEncoding, radius: int) -> RunLengthEncoding:
    """The pixels whose disc of `radius` pixels, within their plane, has a single value."""
    eroded = _shrink_runs(runs, radius)
    for distance in range(1, radius + 1):
        shrunk = _shrink_runs(runs, int(np.sqrt((radius + 0.5) ** 2 - distance**2)))
        for shift in (-distance, distance):
            shifted = replace(shrunk, y=shrunk.y + shift)
            eroded, values = intersect_runs(eroded, shifted.select_runs(shifted.y >= 0))
            eroded = eroded.select_runs(eroded.value == values)
    return eroded


def sample_pixels(runs: RunLengthEncoding, max_count: int) -> RunLengthEncoding:
    """Evenly spaced pixels, as runs of length 1 whose values count from 0."""
    ends = np.cumsum(runs.length)
    pixel_count = int(runs.length.sum())
    positions = np.linspace(0, pixel_count - 1, min(pixel_count, max_count)).round().astype(np.int64)
    indices = np.searchsorted(ends, positions, side="right")
    x = runs.stop[indices] - ends[indices] + positions
    return RunLengthEncoding(runs.z[indices], runs.y[indices], x, x + 1, np.arange(len(x)))


def _shrink_runs(runs: RunLengthEncoding, margin: int) -> RunLengthEncoding:
    shrunk = replace(runs, start=runs.start + margin, stop=runs.stop - margin)
    return shrunk.select_runs(shrunk.length > 0)
