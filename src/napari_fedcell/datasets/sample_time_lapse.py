"""A generated time-lapse, whose cells migrate, elongate and divide."""

import numpy as np

from napari_fedcell.image.image import Image, create_isotropic_pixel_size
from napari_fedcell.io.generated import render_cells

FRAME_COUNT = 24
FRAME_SHAPE = (288, 384)
FRAME_INTERVAL_SECONDS = 600.0
PIXEL_SIZE_MICROMETRES = 0.65
DIVISION_FRAMES = (5, 9, 13, 17)  # the cell with the same index divides in each
_RADIUS_PIXELS = 14
_STEP_PIXELS = 3.5
_MARGIN_PIXELS = 30


def generate_time_lapse() -> tuple[Image, np.ndarray]:
    """A (T, Y, X) image and its labels. As after segmenting, the labels differ from frame to frame."""
    rng = np.random.default_rng(0)
    height, width = FRAME_SHAPE
    # Positions and directions are complex numbers, x + iy.
    grid = np.linspace(60, width - 60, 4) + 1j * np.linspace(55, height - 55, 3)[:, np.newaxis]
    positions = rng.permutation(grid.ravel()) + rng.normal(0, 8, grid.size) + 1j * rng.normal(0, 8, grid.size)
    directions = np.exp(2j * np.pi * rng.random(grid.size))
    radii = _RADIUS_PIXELS * rng.uniform(0.9, 1.1, grid.size)
    ratios = np.full(grid.size, 1.2)
    pixels = np.zeros((FRAME_COUNT, *FRAME_SHAPE), np.uint8)
    labels = np.zeros(pixels.shape, np.uint16)
    for frame in range(FRAME_COUNT):
        if frame in DIVISION_FRAMES:
            mother = DIVISION_FRAMES.index(frame)
            radii[mother] /= np.sqrt(2)
            offset = directions[mother] * (radii[mother] + 1)
            positions = np.append(positions, positions[mother] - offset)
            positions[mother] += offset
            directions = np.append(directions, -directions[mother])
            radii = np.append(radii, radii[mother])
            ratios = np.append(ratios, ratios[mother])
        cells = _draw_ellipses(positions, directions, radii, ratios)
        # One seed for all frames keeps each cell's brightness.
        pixels[frame] = render_cells(np.random.default_rng(1), cells, 2 * _RADIUS_PIXELS, "fluorescence")
        labels[frame] = np.append(0, rng.permutation(len(positions)) + 1)[cells]
        directions = _steer_cells(positions, directions * np.exp(1j * rng.normal(0, 0.15, len(positions))))
        positions = positions + _STEP_PIXELS * directions
        radii = np.minimum(radii * 1.02, _RADIUS_PIXELS * 1.1)
        is_before_division = np.isin(
            np.arange(len(ratios)), np.flatnonzero(np.array(DIVISION_FRAMES) > frame)
        )
        ratios = np.where(is_before_division, ratios, ratios + rng.uniform(0, 0.22, len(ratios)))
    image = Image(
        pixels,
        "TYX",
        "Generated time-lapse",
        pixel_size=create_isotropic_pixel_size(PIXEL_SIZE_MICROMETRES),
        frame_interval=FRAME_INTERVAL_SECONDS,
    )
    return image, labels


def _steer_cells(positions: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Unit directions that turn away from near neighbours and from the border."""
    offsets = positions[:, np.newaxis] - positions
    repulsion = (offsets * np.exp(-np.abs(offsets) / _RADIUS_PIXELS)).sum(axis=1) / 5
    height, width = FRAME_SHAPE
    x = positions.real.clip(2 * _MARGIN_PIXELS, width - 2 * _MARGIN_PIXELS)
    y = positions.imag.clip(2 * _MARGIN_PIXELS, height - 2 * _MARGIN_PIXELS)
    steered = directions + repulsion + (x + 1j * y - positions) / (2 * _MARGIN_PIXELS)
    return steered / np.abs(steered)


def _draw_ellipses(
    positions: np.ndarray, directions: np.ndarray, radii: np.ndarray, ratios: np.ndarray
) -> np.ndarray:
    """Labels in which a contested pixel belongs to the cell with the smallest normalised distance."""
    rows, columns = np.indices(FRAME_SHAPE)
    offsets = ((columns + 1j * rows)[..., np.newaxis] - positions) / (directions * radii)
    distances = offsets.real**2 / ratios + offsets.imag**2 * ratios
    return np.where(distances.min(axis=-1) <= 1, distances.argmin(axis=-1) + 1, 0)
