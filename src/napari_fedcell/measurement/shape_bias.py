"""The systematic error in cell shape that a prediction causes, which overlap metrics do not show."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from napari_fedcell.image.image import Pixels
from napari_fedcell.image.labels import convert_to_labels
from napari_fedcell.image.run_length import encode_runs
from napari_fedcell.measurement import ELONGATION_THRESHOLD
from napari_fedcell.measurement.shapes import get_spacing, measure_footprints, select_largest_components

SHAPE_BIAS_NAMES = ("spindle_index_bias", "elongated_fraction_bias")


@dataclass
class SpindleIndexSamples:
    """The spindle indices of the true and the predicted cells that do not touch the border."""

    truth: list[float] = field(default_factory=list)
    predicted: list[float] = field(default_factory=list)

    def add_pair(self, truth: Pixels, predicted: Pixels, pixel_size: Mapping[str, float]) -> None:
        self.truth += _measure_spindle_indices(truth, pixel_size)
        self.predicted += _measure_spindle_indices(predicted, pixel_size)

    def add_samples(self, other: "SpindleIndexSamples") -> None:
        self.truth += other.truth
        self.predicted += other.predicted

    def compute_bias(self) -> dict[str, float]:
        if not (self.truth and self.predicted):
            return dict.fromkeys(SHAPE_BIAS_NAMES, math.nan)
        true_fraction = np.greater(self.truth, ELONGATION_THRESHOLD).mean()
        predicted_fraction = np.greater(self.predicted, ELONGATION_THRESHOLD).mean()
        return {
            # fmean sums exactly, so the order of the labels does not matter.
            "spindle_index_bias": fmean(self.predicted) / fmean(self.truth) - 1,
            "elongated_fraction_bias": float(predicted_fraction - true_fraction),
        }


def compute_shape_bias(
    label_pairs: Iterable[tuple[Pixels, Pixels]], pixel_size: Mapping[str, float] | None = None
) -> dict[str, float]:
    """Compute the bias of the spindle index, pooled over all cells that do not touch the border.

    Parameters
    ----------
    label_pairs
        (truth, predicted) label arrays with axes YX, ZYX or TZYX.
    pixel_size
        µm by axis. It matters only if Y and X differ.

    Returns
    -------
    dict
        `spindle_index_bias`, the predicted mean over the true mean minus 1, and `elongated_fraction_bias`,
        the predicted minus the true fraction of elongated cells. Both are NaN if the truth or the
        prediction has no such cell.
    """
    samples = SpindleIndexSamples()
    for truth, predicted in label_pairs:
        samples.add_pair(truth, predicted, pixel_size or {})
    return samples.compute_bias()


def _measure_spindle_indices(labels: Pixels, pixel_size: Mapping[str, float]) -> list[float]:
    labels = convert_to_labels(labels)
    frames = (labels[t] for t in range(labels.shape[0])) if len(labels.shape) == 4 else [labels]
    indices = []
    for frame in frames:
        runs, _ = select_largest_components(encode_runs(frame))
        columns = measure_footprints(runs, frame.shape, get_spacing(pixel_size))
        indices += columns["spindle_index"][~columns["touches_border"]].tolist()
    return indices
