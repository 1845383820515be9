"""Pairing nuclei with cells, and the intensities of nucleus and cytoplasm."""

from dataclasses import dataclass, replace

import numpy as np

from napari_fedcell.image.image import Pixels
from napari_fedcell.image.run_algebra import erode_runs, intersect_runs, invert_runs, sample_pixels
from napari_fedcell.image.run_length import RunLengthEncoding, encode_runs
from napari_fedcell.measurement.shapes import Columns, project_runs

MARGIN_PIXELS = 2
"""Optical blur and segmentation error mix two compartments this close to an outline."""
NUCLEAR_INTENSITY_PREFIXES = (
    "background_",
    "nuclear_mean_",
    "cytoplasmic_mean_",
    "nuclear_cytoplasmic_ratio_",
)

_BACKGROUND_SAMPLE_COUNT = 10_000
_BACKGROUND_CLIP_MADS = 4.5  # three standard deviations of Gaussian noise


@dataclass(frozen=True)
class Compartments:
    """The runs of one frame. In `nuclei` and `cytoplasm`, a run's value is its cell's row index."""

    nucleus_counts: np.ndarray
    nuclei: RunLengthEncoding
    cytoplasm: RunLengthEncoding
    background: RunLengthEncoding

    def measure_nuclei(self, spacing: np.ndarray) -> Columns:
        footprints = project_runs(self.nuclei) if self.nuclei.z.any() else self.nuclei
        pixel_counts = np.bincount(footprints.value, footprints.length, len(self.nucleus_counts))
        return {
            "nucleus_count": self.nucleus_counts,
            "nucleus_area": np.where(self.nucleus_counts > 0, pixel_counts * spacing[1:].prod(), np.nan),
        }

    def list_regions(self) -> list[tuple[RunLengthEncoding, int]]:
        """The regions whose means `measure_intensities` takes, for `sum_intensities`."""
        cell_count = len(self.nucleus_counts)
        samples = sample_pixels(erode_runs(self.background, MARGIN_PIXELS), _BACKGROUND_SAMPLE_COUNT)
        return [
            (self.nuclei, cell_count),
            (erode_runs(self.nuclei, MARGIN_PIXELS), cell_count),
            (self.cytoplasm, cell_count),
            (erode_runs(self.cytoplasm, MARGIN_PIXELS), cell_count),
            (samples, len(samples.value)),
        ]

    def measure_intensities(self, region_means: list[np.ndarray], channel_names: tuple[str, ...]) -> Columns:
        full_nuclei, inner_nuclei, full_cytoplasm, inner_cytoplasm, samples = region_means
        nuclear_means = np.where(np.isnan(inner_nuclei), full_nuclei, inner_nuclei)
        cytoplasmic_means = np.where(np.isnan(inner_cytoplasm), full_cytoplasm, inner_cytoplasm)
        cytoplasmic_means[:, self.nucleus_counts == 0] = np.nan  # it may include an undetected nucleus
        cytoplasmic_means[np.isnan(inner_cytoplasm) & self._is_mostly_nucleus()] = np.nan
        columns: Columns = {}
        for channel, name in enumerate(channel_names):
            background = _estimate_background(samples[channel])
            nuclear = nuclear_means[channel] - background
            cytoplasmic = cytoplasmic_means[channel] - background
            ratio = nuclear / np.where(cytoplasmic > 0, cytoplasmic, np.nan)
            values = (np.full(len(nuclear), background), nuclear, cytoplasmic, ratio)
            columns |= {
                prefix + name: column
                for prefix, column in zip(NUCLEAR_INTENSITY_PREFIXES, values, strict=True)
            }
        return columns

    def _is_mostly_nucleus(self) -> np.ndarray:
        """For each cell. If its cytoplasm also lies wholly in the margin, that is only the nucleus's blur."""
        cell_count = len(self.nucleus_counts)
        nuclear_sizes = np.bincount(self.nuclei.value, self.nuclei.length, cell_count)
        cytoplasmic_sizes = np.bincount(self.cytoplasm.value, self.cytoplasm.length, cell_count)
        return cytoplasmic_sizes < nuclear_sizes


def find_compartments(
    cells: RunLengthEncoding, cell_count: int, labelled_runs: RunLengthEncoding, nuclei: Pixels
) -> Compartments:
    """Give each nucleus to the cell that contains more than half of it.

    The values of `cells` are row indices. `labelled_runs` also has the cells' stray pieces.
    """
    nucleus_runs = encode_runs(nuclei)
    nucleus_runs = replace(nucleus_runs, value=np.unique(nucleus_runs.value, return_inverse=True)[1])
    nucleus_sizes = np.bincount(nucleus_runs.value, nucleus_runs.length)
    overlaps, nucleus_indices = intersect_runs(cells, nucleus_runs)
    pairs, pair_indices = np.unique(nucleus_indices * cell_count + overlaps.value, return_inverse=True)
    pair_nuclei, pair_cells = np.divmod(pairs, max(cell_count, 1))
    is_paired = 2 * np.bincount(pair_indices, overlaps.length) > nucleus_sizes[pair_nuclei]
    outside_nuclei = invert_runs(nucleus_runs, nuclei.shape)
    return Compartments(
        nucleus_counts=np.bincount(pair_cells[is_paired], minlength=cell_count),
        nuclei=overlaps.select_runs(is_paired[pair_indices]),
        cytoplasm=intersect_runs(cells, outside_nuclei)[0],
        background=intersect_runs(invert_runs(labelled_runs, nuclei.shape), outside_nuclei)[0],
    )


def _estimate_background(samples: np.ndarray) -> float:
    """The mean around the median: it ignores unsegmented cells, and is not rounded to a grey level."""
    samples = samples[np.isfinite(samples)]
    if not len(samples):
        return np.nan
    deviations = np.abs(samples - np.median(samples))
    return float(samples[deviations <= _BACKGROUND_CLIP_MADS * np.median(deviations)].mean())
