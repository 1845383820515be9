"""Cutting an image into network inputs, and blending the outputs back.

Each tile is resampled on its own, so that a rescaled copy of the whole image never exists.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from napari_fedcell.models.architectures.base import INPUT_CHANNELS

IMAGE_SIZE_MULTIPLE = 16
PADDING_PIXELS = 8  # zeros around the image, as in training; cells at the border are lost without them
CELLPOSE_TILE_SIZE_PIXELS = 224
TILE_SIZE_PIXELS = 256
TILE_OVERLAP_PIXELS = 24  # the style is pooled over a tile: much larger ones than in training cost accuracy
MAX_SINGLE_TILE_SIZE_PIXELS = 320

Window = tuple[slice, slice]


TilingFunction = Callable[[int], tuple[int, int]]
"""From the length of an axis with its margins, the number and the size of its tiles."""


def compute_fixed_tiling(length: int) -> tuple[int, int]:
    """For Cellpose-SAM, which takes one size only."""
    return max(
        1, math.ceil((length - TILE_OVERLAP_PIXELS) / (TILE_SIZE_PIXELS - TILE_OVERLAP_PIXELS))
    ), TILE_SIZE_PIXELS


def compute_fitted_tiling(length: int, size_multiple: int = 8) -> tuple[int, int]:
    """Tiles that shrink to fit, so that little is computed twice."""
    count = 1 if length <= MAX_SINGLE_TILE_SIZE_PIXELS else compute_fixed_tiling(length)[0]
    return count, _round_up((length + TILE_OVERLAP_PIXELS * (count - 1)) / count, size_multiple)


def compute_cellpose_tiling(length: int) -> tuple[int, int]:
    """Cellpose 3's own, which computes about half of the image twice."""
    return (
        (1, length)
        if length <= CELLPOSE_TILE_SIZE_PIXELS
        else (math.ceil(1.2 * length / CELLPOSE_TILE_SIZE_PIXELS), CELLPOSE_TILE_SIZE_PIXELS)
    )


def plan_tiles(
    shape: tuple[int, ...], scale: float, tiling: TilingFunction = compute_fitted_tiling
) -> list["Tile"]:
    """Tiles of one size that cover an image rescaled by `scale`."""
    return [
        Tile(*spans) for spans in itertools.product(*(_plan_spans(length, scale, tiling) for length in shape))
    ]


def _plan_spans(length: int, scale: float, tiling: TilingFunction) -> list["TileSpan"]:
    scaled = max(1, int(length * scale))
    padded = _round_up(scaled, IMAGE_SIZE_MULTIPLE) + 2 * PADDING_PIXELS
    count, size = tiling(padded)
    starts = np.linspace(0, padded - size, count).astype(int)
    # Cellpose's taper, with the weights of all tiles adding up to one at every pixel.
    from_edge = size / 2 - np.abs(np.arange(size) - (size - 1) / 2)
    taper = 1 / (1 + np.exp((20 - from_edge) / 7.5))
    indices = starts[:, None] + np.arange(size)
    weights = (taper / np.bincount(indices.ravel(), np.tile(taper, count))[indices]).astype(np.float32)
    starts -= (padded - scaled) // 2
    return [
        TileSpan(start, weight, length, scaled)
        for start, weight in zip(starts.tolist(), weights, strict=True)
    ]


@dataclass(frozen=True, eq=False)
class TileSpan:
    """A tile along one axis of an image that has `length` pixels, and `scaled` once it is rescaled."""

    start: int
    weights: np.ndarray
    length: int
    scaled_length: int

    @property
    def step(self) -> float:
        """Image pixels for each of the network's."""
        return self.length / self.scaled_length

    @property
    def origin(self) -> float:
        """Where in the image the tile's first pixel lies."""
        return (self.start + 0.5) * self.step - 0.5

    @property
    def unpadded_slice(self) -> slice:
        """The part of the tile that is not margin."""
        return slice(max(-self.start, 0), self.scaled_length - self.start)

    @property
    def window(self) -> slice:
        """The pixels of the image that the tile touches."""
        first = self.origin - self.step
        last = self.origin + len(self.weights) * self.step
        return slice(max(math.floor(first), 0), min(math.ceil(last) + 1, self.length))


@dataclass(frozen=True)
class Tile:
    rows: TileSpan
    columns: TileSpan

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows.weights), len(self.columns.weights)

    def extract_input(self, plane: np.ndarray) -> np.ndarray:
        """The network's input (2, y, x) from a normalised plane."""
        tile = np.zeros((INPUT_CHANNELS, *self.shape), np.float32)
        inside = self.rows.unpadded_slice, self.columns.unpadded_slice
        for target, channel in zip(tile, plane[:, self.rows.window, self.columns.window], strict=False):
            if self.rows.step > 2:  # interpolation alone would skip pixels, and thin cells with them
                channel = cv2.GaussianBlur(channel, (0, 0), self.rows.step / 3)
            flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
            warped = cv2.warpAffine(
                channel, self._to_window, self.shape[::-1], None, flags, cv2.BORDER_REPLICATE
            )
            target[inside] = warped[inside]
        return tile

    def accumulate_output(self, output: np.ndarray, field: np.ndarray) -> None:
        """Blend the network's output into the image's field."""
        weights = np.outer(self.rows.weights, self.columns.weights)
        for target, channel in zip(field[:, self.rows.window, self.columns.window], output, strict=True):
            target += cv2.warpAffine(channel * weights, self._to_window, target.shape[::-1])

    @property
    def _to_window(self) -> np.ndarray:
        x = self.columns
        y = self.rows
        return np.array([[x.step, 0, x.origin - x.window.start], [0, y.step, y.origin - y.window.start]])


def _round_up(value: float, step: int) -> int:
    return step * math.ceil(value / step)


def find_highest_contrast_window(plane: np.ndarray, size: int) -> Window:
    """The square of at most `size` pixels where a normalised plane has the most structure."""
    height, width = plane.shape[1:]
    step = max(1, size // 32, max(height, width) // 512)
    coarse = np.ascontiguousarray(plane[0, ::step, ::step]).clip(-1, 2)
    structure = np.abs(cv2.blur(coarse, (2, 2)) - cv2.blur(coarse, (8, 8)))
    box = max(1, size // step)
    sums = cv2.blur(structure, (box, box), anchor=(0, 0), borderType=cv2.BORDER_CONSTANT)
    sums = sums[: max(0, height - size) // step + 1, : max(0, width - size) // step + 1]
    top, left = (int(index) * step for index in np.unravel_index(sums.argmax(), sums.shape))
    return slice(top, min(top + size, height)), slice(left, min(left + size, width))
