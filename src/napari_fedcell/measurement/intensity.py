"""Sums of an image's channels over regions. Importing this module loads Numba."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numba
import numpy as np

from napari_fedcell.image.image import Image
from napari_fedcell.image.lazy_array import iter_row_bands
from napari_fedcell.image.run_length import RunLengthEncoding


@dataclass(frozen=True)
class RegionSums:
    """Sums over the finite pixels, of shape (channel, region). A run's value is its region's index."""

    totals: np.ndarray
    pixel_counts: np.ndarray

    @property
    def means(self) -> np.ndarray:
        """NaN for a region without finite pixels."""
        return np.where(self.pixel_counts > 0, self.totals / np.maximum(self.pixel_counts, 1), np.nan)


def sum_intensities(
    image: Image, t: int, region_sets: Sequence[tuple[RunLengthEncoding, int]]
) -> list[RegionSums]:
    """The sums for each (runs, number of regions) in frame `t`, which is read once, a band at a time."""
    channel_count = len(image.channel_labels)
    height = image.get_axis_size("Y")
    results = [RegionSums(*np.zeros((2, channel_count, count))) for _, count in region_sets]
    run_rows = [runs.z * height + runs.y for runs, _ in region_sets]
    for (z,), rows in iter_row_bands((image.get_axis_size("Z"), height, image.get_axis_size("X"))):
        limits = (z * height + rows.start, z * height + rows.stop)
        band_runs = [
            runs.select_runs(slice(*np.searchsorted(run_row, limits)))
            for (runs, _), run_row in zip(region_sets, run_rows, strict=True)
        ]
        if not any(len(runs.y) for runs in band_runs):
            continue
        for channel in range(channel_count):
            pixels = image.plane((channel,), t, z, (rows, slice(None)))[0]
            for runs, sums in zip(band_runs, results, strict=True):
                _accumulate_runs(
                    pixels,
                    runs.y - rows.start,
                    runs.start,
                    runs.stop,
                    runs.value,
                    sums.totals[channel],
                    sums.pixel_counts[channel],
                )
    return results


@numba.njit(cache=True, nogil=True)
def _accumulate_runs(
    pixels: np.ndarray,
    rows: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    regions: np.ndarray,
    totals: np.ndarray,
    pixel_counts: np.ndarray,
) -> None:
    for run in range(len(rows)):
        total = 0.0
        count = 0
        for column in range(starts[run], stops[run]):
            value = pixels[rows[run], column]
            if math.isfinite(value):
                total += value
                count += 1
        totals[regions[run]] += total
        pixel_counts[regions[run]] += count
