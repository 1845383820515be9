"""The click, stroke or box with which a user indicates a cell, and how well a mask agrees with it."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import ndimage

from napari_fedcell.annotation.editing import PixelIndices, rasterise_stroke
from napari_fedcell.errors import FedcellError

DEFAULT_RADIUS_DIAMETERS = 0.25  # the median missed cell has half the typical diameter
BOX_MISMATCH_WEIGHT = 1.5
MAX_LENGTH_RATIO = 1.25  # of the diagonals of a cell and of a stroke along it
MAX_STROKE_RADIUS_LENGTHS = 0.3


@dataclass(frozen=True, eq=False)
class Prompt:
    """(N, 2) points (y, x): one for a click, several for a stroke, or two opposite corners of a box."""

    points: np.ndarray
    is_box: bool = False

    @property
    def is_click(self) -> bool:
        return len(self.points) == 1

    @property
    def centre(self) -> np.ndarray:
        return (self.points.min(axis=0) + self.points.max(axis=0)) / 2

    @property
    def extent(self) -> np.ndarray:
        """The height and the width of the bounding box, in pixels."""
        return np.ptp(self.points, axis=0)

    def translate_points(self, offset: np.ndarray) -> Self:
        return replace(self, points=self.points + offset)

    def clip_points(self, shape: tuple[int, ...]) -> Self:
        """The part of the prompt that is on a plane of `shape`."""
        limits = np.subtract(shape, 0.5)
        if self.is_box:
            points = self.points.clip(-0.5, limits)
            is_outside = not np.ptp(points, axis=0).all()
        else:
            points = self.points.clip(0, np.subtract(shape, 1)).round()
            is_outside = not len(rasterise_stroke(self.points, shape)[0])
        if is_outside:
            raise FedcellError("That is outside the image.")
        return replace(self, points=points)

    def find_seed_pixels(self, shape: tuple[int, ...]) -> PixelIndices:
        """The pixels that indicate the cell: those of a click or a stroke, or the central half of a box."""
        if not self.is_box:
            return rasterise_stroke(self.points, shape)
        corners = np.round([self.centre - self.extent / 4, self.centre + self.extent / 4]).astype(int)
        spans = [np.arange(first, last + 1) for first, last in corners.clip(0, np.subtract(shape, 1)).T]
        return tuple(indices.ravel() for indices in np.meshgrid(*spans, indexing="ij"))

    def compute_mismatch(self, mask: np.ndarray) -> float:
        """0 for a non-empty (Y, X) mask that has the prompt at its centre, or that fills the box exactly.

        For a click it is the distance to the centroid in radii. A stroke must also lie within the mask, and
        reach near its ends. For a box it is proportional to 1 - IoU with the mask's bounding box.
        """
        pixels = np.argwhere(mask)
        if self.is_box:
            starts = np.array([pixels.min(axis=0) - 0.5, self.points.min(axis=0)])
            stops = np.array([pixels.max(axis=0) + 0.5, self.points.max(axis=0)])
            intersection = (stops.min(axis=0) - starts.max(axis=0)).clip(0).prod()
            union = (stops - starts).prod(axis=1).sum() - intersection
            return float(BOX_MISMATCH_WEIGHT * (1 - intersection / union))
        seeds = self.find_seed_pixels(mask.shape)
        offset = math.dist(pixels.mean(axis=0), np.mean(seeds, axis=1)) / math.sqrt(len(pixels) / math.pi)
        if self.is_click:
            return offset
        length_ratio = np.hypot(*np.ptp(pixels, axis=0)) / (np.hypot(*self.extent) + 1)
        excess_length = max(length_ratio - MAX_LENGTH_RATIO, 0)
        return float(offset / 2 + 1 - mask[seeds].mean() + excess_length)

    def create_default_mask(self, shape: tuple[int, ...], diameter: float) -> np.ndarray:
        """The ellipse in a box, or the pixels near a click or a stroke, for cells of `diameter` pixels."""
        if self.is_box:
            rows, columns = np.ogrid[: shape[0], : shape[1]]
            radii = np.maximum(self.extent / 2, 1)
            return np.hypot((rows - self.centre[0]) / radii[0], (columns - self.centre[1]) / radii[1]) <= 1
        is_far = np.ones(shape, bool)
        is_far[self.find_seed_pixels(shape)] = False
        radius = DEFAULT_RADIUS_DIAMETERS * diameter
        if not self.is_click:
            radius = min(radius, MAX_STROKE_RADIUS_LENGTHS * np.hypot(*self.extent))
        return ndimage.distance_transform_edt(is_far) <= max(radius, 1)
