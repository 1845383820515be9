"""Random numbers, random textures and per-cell maps that the synthetic images are built from."""

import math

import cv2
import numpy as np
from numpy.random import Generator

IMAGE_SIZE = 320
SHAPE = (IMAGE_SIZE, IMAGE_SIZE)


def draw_log_uniform(rng: Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def blur_plane(plane: np.ndarray, sigma: float) -> np.ndarray:
    plane = plane.astype(np.float32)
    if sigma < 6:
        return cv2.GaussianBlur(plane, (0, 0), max(sigma, 0.1))
    reduced_shape = [max(2, round(side * 3 / sigma)) for side in plane.shape[::-1]]
    reduced = cv2.resize(plane, reduced_shape, interpolation=cv2.INTER_AREA)
    return cv2.resize(cv2.GaussianBlur(reduced, (0, 0), 3), plane.shape[::-1], interpolation=cv2.INTER_CUBIC)


def draw_noise(rng: Generator, sigma: float, shape: tuple[int, ...] = SHAPE) -> np.ndarray:
    """Gaussian noise of unit variance with a correlation length of `sigma` pixels."""
    step = max(1.0, sigma / 1.5)
    coarse_shape = [int(side / step) + 2 * (step > 1) for side in shape]
    coarse = blur_plane(rng.standard_normal(coarse_shape, np.float32), sigma / step)
    return cv2.resize(coarse / coarse.std(), shape[::-1], interpolation=cv2.INTER_CUBIC)


def draw_fractal_noise(rng: Generator, shape: tuple[int, ...] = SHAPE) -> np.ndarray:
    """Noise of unit variance at all scales, like the mottling of agar, plastic or defocused dust."""
    slope = rng.uniform(-0.3, 0.6)
    sigmas = draw_log_uniform(rng, 0.5, 2) * 2.0 ** np.arange(6)
    noise = sum(float(sigma**slope) * rng.uniform(0.4, 1) * draw_noise(rng, sigma, shape) for sigma in sigmas)
    return noise / noise.std()


def warp_plane(rng: Generator, plane: np.ndarray, amplitude: float, sigma: float) -> np.ndarray:
    """An elastic deformation with nearest-neighbour sampling, so that `plane` may hold labels."""
    y, x = (axis + amplitude * draw_noise(rng, sigma, plane.shape) for axis in np.indices(plane.shape, "f"))
    warped = cv2.remap(plane.astype("f"), x, y, cv2.INTER_NEAREST, borderMode=cv2.BORDER_REFLECT)
    return warped.astype(plane.dtype)


def draw_specks(rng: Generator, sigma: float, coverage: float) -> np.ndarray:
    """Spots of radius `sigma` and a peak of about 1."""
    specks = np.zeros(SHAPE, np.float32)
    count = int(coverage * IMAGE_SIZE**2 / (6 * sigma**2)) + 1
    specks.flat[rng.integers(IMAGE_SIZE**2, size=count)] = rng.exponential(1, count)
    return blur_plane(specks, sigma) * (2 * math.pi * sigma**2)


def draw_texture(rng: Generator, size: float) -> np.ndarray:
    """A granular, fibrous, reticular or fractal texture of unit variance, for cells of `size` pixels."""
    sigma = max(0.5, size * draw_log_uniform(rng, 0.015, 0.1))
    match rng.integers(5):
        case 0:
            texture = draw_specks(rng, sigma, draw_log_uniform(rng, 0.05, 1))
        case 1:
            stripes = rng.standard_normal(
                (int(IMAGE_SIZE / sigma / 2), int(IMAGE_SIZE / sigma / 14) + 2), np.float32
            )
            texture = warp_plane(
                rng, cv2.resize(stripes, SHAPE, interpolation=cv2.INTER_CUBIC), size / 2, size
            )
        case 2:
            texture = -np.abs(draw_noise(rng, 1.5 * sigma))
        case _:
            decay = rng.uniform(0.3, 1.3)
            texture = sum(decay**octave * draw_noise(rng, sigma * 2.2**octave) for octave in range(3))
    return (texture - texture.mean()) / (texture.std() + 1e-6)


def draw_cell_gains(rng: Generator, labels: np.ndarray, log_range: float) -> np.ndarray:
    """A map with one random factor from exp(-log_range) to 1 for each label."""
    return np.exp(-rng.uniform(0, log_range, labels.max() + 1)).astype(np.float32)[labels]


def grow_labels(labels: np.ndarray, distance: float) -> np.ndarray:
    """Give each background pixel within `distance` of a cell the label of the nearest cell."""
    if not labels.any():
        return labels
    distances, nearest = cv2.distanceTransformWithLabels(
        (labels == 0).astype(np.uint8), cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL
    )
    return np.append(0, labels[labels > 0]).astype(np.int32)[nearest] * (distances <= distance)
