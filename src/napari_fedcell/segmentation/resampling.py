"""Resampling images with non-square pixels, since the networks have learned undistorted cells."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

ASPECT_RATIO_TOLERANCE = 1.02
MAX_UPSAMPLING = 4.0  # bounds the memory; beyond it the finer axis is downsampled


@dataclass(frozen=True)
class SquareGrid:
    """The factors along Y and X that make an image's pixels square."""

    row_factor: float = 1.0
    column_factor: float = 1.0

    @classmethod
    def from_pixel_size(cls, pixel_size: Mapping[str, float]) -> Self:
        if not {"Y", "X"} <= pixel_size.keys():
            return cls()
        finer, coarser = sorted((pixel_size["Y"], pixel_size["X"]))
        if coarser / finer < ASPECT_RATIO_TOLERANCE:
            return cls()
        spacing = max(finer, coarser / MAX_UPSAMPLING)
        return cls(pixel_size["Y"] / spacing, pixel_size["X"] / spacing)

    @property
    def diameter_factor(self) -> float:
        """The factor by which the diameter of a disc of a cell's area grows."""
        return math.sqrt(self.row_factor * self.column_factor)

    def resample_plane(self, plane: np.ndarray) -> np.ndarray:
        """Interpolate a float (C, Y, X) plane."""
        shape = self._compute_shape(plane.shape[1:])
        if shape == plane.shape[1:]:
            return plane
        return np.stack([cv2.resize(channel, shape[::-1]) for channel in plane])

    def resample_labels(self, labels: np.ndarray) -> np.ndarray:
        return resize_labels(labels, self._compute_shape(labels.shape))

    def _compute_shape(self, shape: tuple[int, ...]) -> tuple[int, int]:
        return max(1, round(shape[0] * self.row_factor)), max(1, round(shape[1] * self.column_factor))


def resize_labels(labels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resize (Y, X) labels or a boolean mask to `shape` by nearest neighbour."""
    if labels.shape == shape:
        return labels
    indices = (
        ((np.arange(new) + 0.5) * old / new).astype(int) for old, new in zip(labels.shape, shape, strict=True)
    )
    return labels[np.ix_(*indices)]
