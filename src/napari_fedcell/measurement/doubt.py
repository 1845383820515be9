"""Doubt scores, which order a batch for review: blur, saturation and an outlying cell count."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

import cv2
import numpy as np
import pandas as pd

DOUBT_THRESHOLD = 1.0
# Each score is scaled so that it reaches `DOUBT_THRESHOLD` at these values.
SHARPNESS_RATIO = 1.5
SATURATED_FRACTION = 0.02
COUNT_DEVIATIONS = 3.5
MIN_CONDITION_IMAGES = 5
_MAD_TO_DEVIATION = 1.4826


@dataclass(frozen=True)
class ImageQuality:
    """`sharpness` and `saturated_fraction` are NaN for masks without an image."""

    sharpness: float
    saturated_fraction: float
    cell_count: int


@dataclass(frozen=True)
class Doubt:
    """`score` is the highest of the scores, and `causes` names those that reach `DOUBT_THRESHOLD`."""

    score: float = 0.0
    causes: tuple[str, ...] = ()


def measure_quality(planes: Sequence[np.ndarray], labels: np.ndarray) -> ImageQuality:
    """`planes` are the (Y, X) channels of an image, the segmented one first."""
    is_cell = labels != 0
    cell_count = len(np.unique(labels[is_cell]))
    if not planes:
        return ImageQuality(np.nan, np.nan, cell_count)
    saturated_fraction = max(_compute_saturated_fraction(plane, is_cell) for plane in planes)
    return ImageQuality(_compute_sharpness(planes[0]), saturated_fraction, cell_count)


def score_doubt(qualities: Mapping[str, ImageQuality], conditions: Mapping[str, str]) -> dict[str, Doubt]:
    """Compare each image with the batch. Counts are compared within a condition, which may alter them."""
    if not qualities:
        return {}
    table = pd.DataFrame([asdict(quality) for quality in qualities.values()], index=list(qualities))
    # After the square root, a Poisson count has a standard deviation of 0.5.
    counts = table["cell_count"] ** 0.5
    groups = counts.groupby([conditions.get(name, "") for name in qualities])
    has_enough_images = groups.transform("size") >= MIN_CONDITION_IMAGES
    residuals = counts - groups.transform("median").where(has_enough_images, counts.median())
    deviation = max(0.5, _MAD_TO_DEVIATION * residuals.abs().median())
    sharpness = table["sharpness"].clip(lower=1e-3)
    scores = pd.DataFrame(
        {
            "blurred": np.log(sharpness.median() / sharpness) / np.log(SHARPNESS_RATIO),
            "saturated": table["saturated_fraction"] / SATURATED_FRACTION,
            "few cells": -residuals / deviation / COUNT_DEVIATIONS,
            "many cells": residuals / deviation / COUNT_DEVIATIONS,
        }
    ).fillna(0)
    return {
        str(name): Doubt(
            max(row.values()), tuple(str(cause) for cause, score in row.items() if score >= DOUBT_THRESHOLD)
        )
        for name, row in scores.to_dict("index").items()
    }


def _compute_sharpness(plane: np.ndarray) -> float:
    """The gradient energy at a scale of 1 pixel over that at 4 pixels, which is independent of brightness."""
    values = np.nan_to_num(plane.astype(np.float32), posinf=0, neginf=0)
    fine_energy, coarse_energy = (_compute_gradient_energy(values, sigma) for sigma in (1, 4))
    return fine_energy / coarse_energy if coarse_energy else 0.0


def _compute_gradient_energy(values: np.ndarray, sigma: float) -> float:
    smoothed = cv2.GaussianBlur(values, (0, 0), sigma)
    return float(sum(np.square(np.diff(smoothed, axis=axis), dtype=float).sum() for axis in (0, 1)))


def _compute_saturated_fraction(plane: np.ndarray, is_cell: np.ndarray) -> float:
    """The fraction of cell pixels at the plane's maximum: a camera's limit is often below the data type's."""
    if not is_cell.any() or plane.min() == plane.max():
        return 0.0
    return float(np.mean(plane[is_cell] == plane.max()))
