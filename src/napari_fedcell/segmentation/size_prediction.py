"""Estimating the cell diameter with a network that predicts the size of the cell at each pixel."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from napari_fedcell.models.architectures.base import SIZE_CHANNEL
from napari_fedcell.segmentation.masks import Flows

INITIAL_DIAMETERS = (30.0, 90.0, 11.0)
DIAMETER_RANGE = (7.0, 400.0)
MIN_FOREGROUND_CELL_AREAS = 0.1
MAX_CROP_MISMATCH = 1.6  # a factor; the size output is accurate within it
MAX_FINAL_MISMATCH = 1.3  # a factor; less is not worth a second pass over the image
MAX_REFINEMENTS = 2


def search_predicted_diameter(predict_crops: Callable[[float], list[Flows]], prior: float | None) -> float:
    """Predict crops at a few scales until one shows cells, then follow its size output.

    `prior` is the diameter in the model's last training images, which is tried first.
    """
    initial_diameters = (prior, *INITIAL_DIAMETERS) if prior else INITIAL_DIAMETERS
    for diameter in initial_diameters:
        if not (estimate := read_predicted_diameter(predict_crops(diameter))):
            continue
        for _ in range(MAX_REFINEMENTS):
            if _is_within_factor(estimate, diameter, MAX_CROP_MISMATCH):
                break
            diameter = estimate
            estimate = read_predicted_diameter(predict_crops(diameter)) or diameter
        return estimate
    return initial_diameters[0]


def correct_predicted_diameter(flows: Flows) -> float | None:
    """The diameter for a second pass, if the whole image's cells differ from the assumed size."""
    estimate = read_predicted_diameter([flows])
    return (
        None if not estimate or _is_within_factor(estimate, flows.diameter, MAX_FINAL_MISMATCH) else estimate
    )


def read_predicted_diameter(crop_flows: Sequence[Flows]) -> float | None:
    """The geometric mean of the cell sizes in pixels, or None without cells.

    Each cell counts once whatever its area, because a scale that is too coarse loses small cells,
    while one that is too fine keeps large ones.
    """
    diameter = crop_flows[0].diameter
    logits, log_ratios = np.concatenate(
        [flows.field[[2, SIZE_CHANNEL]][:, flows.field[2] > 0] for flows in crop_flows], axis=1
    )
    confidences = np.tanh(logits / 2)
    weights = confidences * np.exp(-2 * log_ratios)
    if weights.sum() < MIN_FOREGROUND_CELL_AREAS * diameter**2:
        return None
    estimate = diameter * math.exp(np.average(log_ratios, weights=weights))
    return round(float(np.clip(estimate, *DIAMETER_RANGE)), 1)


def _is_within_factor(first: float, second: float, factor: float) -> bool:
    return max(first, second) < factor * min(first, second)
