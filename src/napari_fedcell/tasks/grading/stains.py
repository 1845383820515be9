"""Stain normalisation. The targets are constants, so that all labs arrive at the same colours."""

from typing import Literal

import cv2
import numpy as np

from napari_fedcell.tasks.grading.histograms import compute_histogram, compute_percentile

StainMethod = Literal["macenko", "reinhard", "none"]
MIN_OPTICAL_DENSITY = 0.15
MIN_STAINED_PIXELS = 100
MIN_STAIN_ANGLE_RADIANS = 0.05  # between the stains; below it, a tile has one
# Haematoxylin and eosin as columns, and their strong concentrations, as usual for Macenko's method.
TARGET_STAINS = np.array([[0.5626, 0.2159], [0.7201, 0.8012], [0.4062, 0.5581]])
TARGET_CONCENTRATIONS = np.array([1.9705, 1.0308])
TARGET_LAB = np.array([[165.0, 150.0, 112.0], [48.0, 8.0, 6.0]])  # mean and SD, in OpenCV's bytes
MAX_GAIN = 2.5
INTENSITY_OFFSET = 12  # so that a channel clipped at 0 is not estimated as a separate stain
_DENSITY = -np.log((np.arange(256, dtype=np.float32) + INTENSITY_OFFSET) / (255 + INTENSITY_OFFSET))


def apply_white_balance(tile: np.ndarray) -> np.ndarray:
    """The brightest parts, which are glass or nearly so, become white."""
    sample = _subsample_pixels(tile)[None]
    histograms = (compute_histogram(sample, channel) for channel in range(3))
    white = np.array([compute_percentile(np.arange(256), counts, 99) for counts in histograms])
    return cv2.transform(tile, np.diag(255 / white.clip(255 / MAX_GAIN)))


def _subsample_pixels(tile: np.ndarray) -> np.ndarray:
    step = max(1, min(tile.shape[:2]) // 56)
    return tile[::step, ::step].reshape(-1, 3)


def normalise_stain(tile: np.ndarray, stain: StainMethod) -> np.ndarray:
    """Both are (Y, X, 3) RGB bytes. An almost unstained tile is only white-balanced."""
    if stain == "none":
        return tile
    tile = apply_white_balance(tile)
    sample = _subsample_pixels(tile)
    stained = sample[_DENSITY[sample].mean(1) > MIN_OPTICAL_DENSITY]
    if len(stained) < MIN_STAINED_PIXELS:
        return tile
    return normalise_macenko(tile, stained) if stain == "macenko" else normalise_reinhard(tile, sample)


def normalise_macenko(tile: np.ndarray, stained: np.ndarray) -> np.ndarray:
    """Macenko et al., 2009: find the two stains in optical density, and replace them with the target's."""
    density = _DENSITY[stained].astype(np.float64)
    plane = np.linalg.eigh(density.T @ density)[1][:, :0:-1]
    plane *= np.sign(plane[0])
    along, across = (density @ plane).T
    angles = np.percentile(np.arctan2(across, along), (1, 99))
    if angles[1] - angles[0] < MIN_STAIN_ANGLE_RADIANS:
        return tile
    # The second axis points towards red, which haematoxylin absorbs more of.
    unmix = np.linalg.pinv(plane @ [np.cos(angles[::-1]), np.sin(angles[::-1])])
    gains = TARGET_CONCENTRATIONS / np.percentile(density @ unmix.T, 99, axis=0)
    log_intensity = cv2.transform(cv2.LUT(tile, _DENSITY), -(TARGET_STAINS * gains) @ unmix)
    return cv2.convertScaleAbs(cv2.exp(np.minimum(log_intensity, 0)), alpha=255)


def normalise_reinhard(tile: np.ndarray, sample: np.ndarray) -> np.ndarray:
    """Reinhard et al., 2001: give the tile the target's mean and SD in each channel of Lab."""
    sample = cv2.cvtColor(sample[None], cv2.COLOR_RGB2Lab)[0]
    gains = TARGET_LAB[1] / np.maximum(sample.std(0), 1)
    shift = np.column_stack([np.diag(gains), TARGET_LAB[0] - gains * sample.mean(0)])
    return cv2.cvtColor(cv2.transform(cv2.cvtColor(tile, cv2.COLOR_RGB2Lab), shift), cv2.COLOR_Lab2RGB)
