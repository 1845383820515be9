"""Random variations of a labelled image, which stand in for the microscopes that the starter never sees.

Outlines come from the real labels, except in `generate_colony`.
Images here are grey (Y, X) floats from about 0 to 1.
"""

import cv2
import numpy as np
from numpy.random import Generator
from scipy import ndimage

ImageLabelPair = tuple[np.ndarray, np.ndarray]  # image, labels


def blur_image(image: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(image.astype(np.float32), (0, 0), max(sigma, 0.1))


def generate_texture(rng: Generator, shape: tuple[int, ...], sigma: float) -> np.ndarray:
    """Smooth noise with unit spread."""
    step = max(1, int(sigma / 2))
    coarse = blur_image(
        rng.standard_normal((shape[0] // step + 2, shape[1] // step + 2), np.float32), sigma / step
    )
    return cv2.resize(coarse / coarse.std(), shape[::-1], interpolation=cv2.INTER_CUBIC)


def resize_pair(image: np.ndarray, labels: np.ndarray, y: float, x: float) -> ImageLabelPair:
    """Rescale each axis, and keep at most 384 px of it."""
    image = cv2.resize(image, None, fx=x, fy=y)[:384, :384]
    labels = cv2.resize(labels, None, fx=x, fy=y, interpolation=cv2.INTER_NEAREST_EXACT)[:384, :384]
    return image, cv2.medianBlur(labels.astype(np.uint16), 5).astype(np.int32)  # no staircase outlines


def paste_cells(rng: Generator, image: np.ndarray, labels: np.ndarray, attempt_count: int) -> ImageLabelPair:
    """Paste copies of the image's cells into its gaps, so that they touch their neighbours."""
    original = labels
    image = image.copy()
    labels = labels.copy()
    boxes = [
        (label, box)
        for label, box in enumerate(ndimage.find_objects(labels), 1)
        if box
        and all(
            extent.start > 0 and extent.stop < size for extent, size in zip(box, labels.shape, strict=True)
        )
    ]
    next_label = labels.max() + 1
    for choice in rng.integers(len(boxes), size=attempt_count) if boxes else ():
        label, box = boxes[choice]
        flip = np.s_[:: rng.choice((-1, 1)), :: rng.choice((-1, 1))]
        cell = (original[box] == label)[flip]
        top, left = (
            rng.integers(size - extent) for size, extent in zip(labels.shape, cell.shape, strict=True)
        )
        target = np.s_[top : top + cell.shape[0], left : left + cell.shape[1]]
        free = cell & (labels[target] == 0)
        if free.sum() > 0.85 * cell.sum():
            image[target][free] = image[box][flip][free]
            labels[target][free] = next_label
            next_label += 1
    return image, labels


def generate_colony(rng: Generator, size: float) -> np.ndarray:
    """Labels of drawn rods that lie tightly in bending lanes."""
    labels = np.zeros((288, 288), np.float32)
    aspect = rng.uniform(2, 6)
    width = size / (1.27 * aspect) ** 0.5
    is_settled = generate_texture(rng, labels.shape, 2 * size) > rng.uniform(-1.5, 0.5)
    for y in np.arange(0, 288, width * rng.uniform(1, 1.2)).astype(int):
        x = -rng.uniform(0, aspect * width)
        while x < 288:
            length = aspect * width * rng.uniform(0.6, 1.4)
            tilt = round(rng.normal(0, width / 8))
            if is_settled[y, int(np.clip(x + length / 2, 0, 287))] and rng.random() < 0.92:
                ends = (round(x + width / 2), y - tilt), (round(x + length - width / 2), y + tilt)
                cv2.line(labels, *ends, float(labels.max() + 1), round(width))
            x += length + width * rng.exponential(0.2)
    bend = size * rng.uniform(0.1, 0.6)
    y, x = (
        axis + bend * generate_texture(rng, labels.shape, 1.7 * size)
        for axis in np.indices(labels.shape, "f")
    )
    return cv2.remap(labels, np.float32(x), np.float32(y), cv2.INTER_NEAREST).astype(np.int32)


def compute_depth(labels: np.ndarray) -> np.ndarray:
    """Each pixel's distance from its cell's outline."""
    values = labels.astype(np.float32)
    square = np.ones((2, 2), np.uint8)
    interior = (cv2.dilate(values, square) == cv2.erode(values, square)) & (labels > 0)
    return cv2.distanceTransform(interior.astype(np.uint8), cv2.DIST_L2, 3)


def sample_cell_values(rng: Generator, labels: np.ndarray, low: float, high: float) -> np.ndarray:
    return rng.uniform(low, high, labels.max() + 1).astype(np.float32)[labels] * (labels > 0)


def render_nuclei(rng: Generator, labels: np.ndarray, size: float) -> np.ndarray:
    """A nuclear stain for whole cells: an ellipse near the thickest part of nearly every cell."""
    thickness = compute_depth(labels)
    stain = np.zeros(labels.shape, np.float32)
    radius = size * rng.uniform(0.14, 0.3)
    for label, box in enumerate(ndimage.find_objects(labels), 1):
        if box is None or rng.random() < 0.05:
            continue
        inside = thickness[box] * (labels[box] == label)
        y, x = np.unravel_index(inside.argmax(), inside.shape) + rng.normal(0, inside.max() / 6, 2)
        width = min(radius * rng.uniform(0.8, 1.2), 0.9 * inside.max())
        outline = (
            (x + box[1].start, y + box[0].start),
            (2 * width * rng.uniform(1, 1.4), 2 * width),
            rng.uniform(0, 180),
        )
        cv2.ellipse(stain, outline, rng.uniform(0.35, 1), -1)
    return blur_image(stain * (labels > 0), rng.uniform(0.5, 1.5)) * (
        1 + 0.15 * generate_texture(rng, labels.shape, 1.2)
    )


def render_membrane_stain(rng: Generator, image: np.ndarray, labels: np.ndarray, size: float) -> np.ndarray:
    """Patchy bright outlines around dim interiors, with unspecific specks between the cells."""
    inset = size * rng.uniform(0.02, 0.14)
    ring = np.exp(-(((compute_depth(labels) - inset) / (size * rng.uniform(0.05, 0.13))) ** 2))
    patches = np.exp(
        rng.uniform(0.2, 0.8) * generate_texture(rng, labels.shape, size * rng.uniform(0.08, 0.25))
    )
    cells = (
        (ring + sample_cell_values(rng, labels, 0, rng.uniform(0.05, 0.6)))
        * sample_cell_values(rng, labels, 0.2, 1)
        * patches
    )
    specks = (generate_texture(rng, labels.shape, size / 12) - rng.uniform(1.3, 3)).clip(0) * rng.uniform(
        0, 0.3
    )
    return np.minimum(blur_image(cells + specks, size * rng.uniform(0.02, 0.05)), rng.uniform(0.8, 2.5))


def render_phase_objects(rng: Generator, image: np.ndarray, labels: np.ndarray, size: float) -> np.ndarray:
    """Dark, smooth bodies with bright haloes, as small dense objects look in phase contrast."""
    body = blur_image(
        (compute_depth(labels) / (size * rng.uniform(0.06, 0.2))).clip(0, 1), size * rng.uniform(0.02, 0.06)
    )
    body *= 1 + rng.uniform(0, 0.12) * generate_texture(rng, labels.shape, size / 8)
    return 0.5 - body + rng.uniform(0.2, 1) * blur_image(body, size * rng.uniform(0.2, 0.8))


def render_packed_phase_objects(rng: Generator, labels: np.ndarray, size: float) -> np.ndarray:
    """Dark bodies on a dim ground, where the haloes of neighbours add up in the gaps."""
    body = blur_image(
        (compute_depth(labels) / (size * rng.uniform(0.04, 0.16))).clip(0, 1), size * rng.uniform(0.02, 0.06)
    )
    halo = (1 - body).clip(0) ** rng.uniform(1, 3) * blur_image(body, size * rng.uniform(0.15, 0.7))
    inside = body * (1 + rng.uniform(0, 0.25) * generate_texture(rng, labels.shape, size / 6))
    return 0.4 - 0.3 * inside + rng.uniform(0.3, 2.5) * halo


def render_defocused(rng: Generator, image: np.ndarray, labels: np.ndarray, size: float) -> np.ndarray:
    """Faint, grainy cells with thin edges, as in bright field."""
    thickness = 1 - np.exp(-compute_depth(labels) / (size * rng.uniform(0.02, 0.15)))
    thickness *= sample_cell_values(rng, labels, 0.5, 1) * (
        1 + rng.uniform(0.03, 0.2) * generate_texture(rng, labels.shape, size / 25)
    )
    fine = size * rng.uniform(0.01, 0.03)
    edges = (blur_image(thickness, fine) - blur_image(thickness, fine * rng.uniform(2, 4))) * rng.choice(
        (-1, 1), p=(0.3, 0.7)
    )
    detail = (image - blur_image(image, size / 8)) * (labels > 0) * rng.uniform(0, 0.4)
    return 0.5 + 2.5 * (edges + detail) + rng.uniform(-0.15, 0.15) * blur_image(thickness, fine)


def render_cytoplasm_stain(rng: Generator, image: np.ndarray, labels: np.ndarray, size: float) -> np.ndarray:
    """Bright bodies that fade towards their edges."""
    body = (
        1 - np.exp(-(compute_depth(labels) + 0.5) / (size * rng.uniform(0.03, 0.25)))
    ) * sample_cell_values(rng, labels, 0.3, 1)
    grain = np.exp(
        rng.uniform(0.05, 0.3) * generate_texture(rng, labels.shape, size * rng.uniform(0.03, 0.1))
    )
    return blur_image(body * grain, size * rng.uniform(0.01, 0.04))


def degrade_image(rng: Generator, image: np.ndarray, size: float) -> np.ndarray:
    """Another gamma, focus, illumination and noise level."""
    if rng.random() < 0.5:
        image = (image - image.min()) ** rng.uniform(0.7, 1.4)
    if rng.random() < 0.4:
        image = blur_image(image, size * rng.uniform(0.01, 0.06))
    spread = float(np.ptp(np.percentile(image[::3, ::3], (1, 99))))
    if rng.random() < 0.4:
        image = image + spread * rng.uniform(0, 0.15) * generate_texture(rng, image.shape, 4 * size)
    return image + spread * 0.16 * rng.random() ** 2 * generate_texture(
        rng, image.shape, rng.uniform(0.2, 0.8)
    )
