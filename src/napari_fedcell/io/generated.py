"""Generated cells with exact labels, round and elongated, in the styles of several microscopy modalities."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from scipy import ndimage

from napari_fedcell.errors import FedcellError
from napari_fedcell.io.masks import write_masks
from napari_fedcell.utils.storage import write_bytes

COVERAGE_FRACTION = 0.3
ELONGATED_FRACTION = 0.35
PLACEMENT_ATTEMPTS_PER_CELL = 60


@dataclass(frozen=True)
class _Specimen:
    """The physical properties that every style renders. The arrays are (Y, X)."""

    density: np.ndarray  # about 1 inside a cell, differing from cell to cell
    thickness: np.ndarray  # 0 at a cell's edge, 1 at its thickest
    edge: np.ndarray  # 1 on a cell's outline
    texture: np.ndarray  # organelles: mean 0, deviation 1
    diameter: float

    def blur_values(self, values: np.ndarray, diameters: float) -> np.ndarray:
        return ndimage.gaussian_filter(values, diameters * self.diameter)


def _render_fluorescence(cells: _Specimen) -> np.ndarray:
    stain = cells.density * (0.45 + 0.25 * cells.thickness + 0.05 * cells.texture)
    return 0.06 + stain + 0.12 * cells.blur_values(stain, 0.3)


def _render_phase(cells: _Specimen) -> np.ndarray:
    delay = cells.density * (0.7 + 0.3 * cells.thickness + 0.1 * cells.texture)
    return 0.5 - 0.5 * delay + 0.42 * cells.blur_values(delay, 0.13)


def _render_brightfield(cells: _Specimen) -> np.ndarray:
    return 0.75 - cells.density * (0.12 + 0.2 * cells.edge + 0.04 * cells.texture)


def _render_dic(cells: _Specimen) -> np.ndarray:
    y_gradient, x_gradient = np.gradient(
        cells.blur_values(cells.density * (cells.thickness + 0.05 * cells.texture), 0.03)
    )
    return 0.5 + 0.035 * cells.diameter * (y_gradient + x_gradient)


def _render_membrane(cells: _Specimen) -> np.ndarray:
    return 0.15 + cells.density * cells.edge * (0.55 + 0.12 * cells.texture) + 0.03 * cells.texture


STYLE_RENDERERS: dict[str, Callable[[_Specimen], np.ndarray]] = {
    "fluorescence": _render_fluorescence,
    "phase": _render_phase,
    "brightfield": _render_brightfield,
    "dic": _render_dic,
    "membrane": _render_membrane,
}


def generate_cells(
    seed: int,
    *,
    shape: tuple[int, int] = (256, 256),
    diameter: float = 30,
    style: str = "fluorescence",
    count: int | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Generate a synthetic image of cells and its exact labels.

    Parameters
    ----------
    seed : int
        One seed gives the same cells in every style.
    shape : tuple of int
        The (Y, X) size in pixels.
    diameter : float
        The typical cell diameter in pixels.
    style : {"fluorescence", "phase", "brightfield", "dic", "membrane"}
        The microscopy modality.
    count : int, optional
        The maximum number of cells. By default they cover about a third of the image.

    Returns
    -------
    image : ndarray of uint8, shape (Y, X)
    labels : ndarray of int32, shape (Y, X)
    """
    if style not in STYLE_RENDERERS:
        raise FedcellError(f"There is no style '{style}'. The styles are {', '.join(STYLE_RENDERERS)}.")
    rng = np.random.default_rng(seed)
    if count is None:
        count = max(1, round(COVERAGE_FRACTION * math.prod(shape) / (math.pi * diameter**2 / 4)))
    labels = _place_cells(rng, shape, diameter, count)
    return render_cells(rng, labels, diameter, style), labels


def render_cells(rng: np.random.Generator, labels: np.ndarray, diameter: float, style: str) -> np.ndarray:
    """A noisy uint8 image of (Y, X) `labels`, in one of `STYLE_RENDERERS`."""
    shape = labels.shape
    intensity = ndimage.gaussian_filter(
        STYLE_RENDERERS[style](_generate_specimen(rng, labels, diameter)), 0.8
    )
    intensity *= 1 + 0.04 * _generate_smooth_noise(rng, shape, 4 * diameter)
    intensity += rng.normal(0, 0.025, shape) * np.sqrt(intensity.clip(0.1))
    return (255 * intensity.clip(0, 1)).astype(np.uint8)


def write_site(
    folder: Path,
    style: str,
    count: int,
    seed: int,
    *,
    shape: tuple[int, int] = (256, 256),
    diameter: float = 30,
) -> None:
    """Write synthetic labelled images as `generated_N_img.png` and `generated_N_masks.tif`.

    Parameters
    ----------
    folder : Path
        The output directory, created if it is missing.
    style : str
        The microscopy modality, as in `generate_cells`.
    count : int
        The number of images.
    seed : int
        Determines all images.
    shape : tuple of int
        The (Y, X) size in pixels.
    diameter : float
        The typical cell diameter in pixels.
    """
    for index, image_seed in enumerate(np.random.default_rng(seed).integers(2**32, size=count)):
        image, labels = generate_cells(int(image_seed), shape=shape, diameter=diameter, style=style)
        write_bytes(folder / f"generated_{index:03}_img.png", cv2.imencode(".png", image)[1].tobytes())
        write_masks(folder / f"generated_{index:03}_masks.tif", labels)


def _place_cells(rng: np.random.Generator, shape: tuple[int, int], diameter: float, count: int) -> np.ndarray:
    """Position cells by rejection sampling. They may touch each other and the border."""
    labels = np.zeros(shape, np.int32)
    placed_count = 0
    for _ in range(count):
        cell = _generate_cell_pixels(rng, diameter)
        for _ in range(PLACEMENT_ATTEMPTS_PER_CELL):
            pixels = cell + rng.integers(shape)
            rows, columns = pixels[((pixels >= 0) & (pixels < shape)).all(axis=1)].T
            if len(rows) > 0.6 * len(cell) and not labels[rows, columns].any():
                placed_count += 1
                labels[rows, columns] = placed_count
                break
    return labels


def _generate_cell_pixels(rng: np.random.Generator, diameter: float) -> np.ndarray:
    """The (N, 2) pixels of one cell around the origin: a wavy disc, or a bent spindle."""
    elongated = rng.random() < ELONGATED_FRACTION
    stretch = math.sqrt(rng.uniform(3.5, 6) if elongated else rng.uniform(1, 1.8))
    angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    perturbation = sum(
        rng.normal(0, 0.1 / k) * np.cos(k * angles + rng.uniform(0, 2 * np.pi)) for k in (2, 3, 4, 5)
    )
    major = (1 + perturbation) * np.cos(angles)
    minor = (1 + perturbation) * np.sin(angles)
    if elongated:
        minor = 1.1 * minor * (1 - 0.35 * major**2) + rng.normal(0, 0.35) * major**2
    rotation = np.exp(1j * rng.uniform(0, 2 * np.pi))
    outline = (major * stretch + 1j * minor / stretch) * rotation * diameter / 2 * rng.uniform(0.85, 1.12)
    radius = math.ceil(np.abs(outline).max()) + 1
    canvas = np.zeros((2 * radius + 1, 2 * radius + 1), np.uint8)
    vertices = np.column_stack([outline.real, outline.imag]).round().astype(np.int32) + radius
    return np.argwhere(cv2.fillPoly(canvas, [vertices], 1)) - radius


def _generate_specimen(rng: np.random.Generator, labels: np.ndarray, diameter: float) -> _Specimen:
    interior = (labels > 0) & (ndimage.minimum_filter(labels, 3) == ndimage.maximum_filter(labels, 3))
    depth = ndimage.distance_transform_edt(interior) / diameter
    return _Specimen(
        density=np.append(0, rng.uniform(0.7, 1.15, labels.max()))[labels],
        thickness=np.sqrt(np.minimum(depth / 0.4, 1)),
        edge=np.exp(-((depth / 0.06) ** 2)),
        texture=_generate_smooth_noise(rng, labels.shape, diameter / 9),
        diameter=diameter,
    )


def _generate_smooth_noise(rng: np.random.Generator, shape: tuple[int, ...], scale: float) -> np.ndarray:
    """Noise with a correlation length of about `scale` pixels."""
    coarse = rng.standard_normal([math.ceil(size / scale) + 1 for size in shape])
    return cv2.resize(coarse, shape[::-1], interpolation=cv2.INTER_CUBIC)
