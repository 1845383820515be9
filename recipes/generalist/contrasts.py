"""Models of microscope contrast, which render a label image."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from fields import (
    IMAGE_SIZE,
    SHAPE,
    blur_plane,
    draw_cell_gains,
    draw_fractal_noise,
    draw_log_uniform,
    draw_noise,
    draw_specks,
    draw_texture,
    grow_labels,
    warp_plane,
)
from numpy.random import Generator
from scipy import fft, ndimage

from napari_fedcell.segmentation.cell_sizes import compute_outline_distances

FFT_MARGIN = 32
SQUARED_FREQUENCIES = np.add.outer(*[fft.fftfreq(IMAGE_SIZE + 2 * FFT_MARGIN).astype(np.float32) ** 2] * 2)


@dataclass(frozen=True)
class Scene:
    labels: np.ndarray
    size: float
    depth: np.ndarray
    relative_depth: np.ndarray
    """`depth` divided by its maximum in each cell."""
    nuclei: np.ndarray
    """1 inside the nuclei, which are not labelled. All 0 for cells without a visible nucleus."""


def build_scene(rng: Generator, labels: np.ndarray, size: float, has_nuclei: bool) -> Scene:
    depth = compute_outline_distances(labels)
    max_depths = np.full(labels.max() + 1, 0.5, np.float32)
    np.maximum.at(max_depths, labels.ravel(), depth.ravel())
    nuclei = np.zeros(SHAPE, np.float32)
    radius_ratio = rng.uniform(0.35, 0.8)
    for label, box in enumerate(ndimage.find_objects(labels) if has_nuclei else (), 1):
        if box is None or rng.random() < 0.03:
            continue
        rows, columns = np.nonzero((labels[box] == label) & (depth[box] >= 0.7 * max_depths[label]))
        index = rng.integers(len(rows))
        width = 2 * max_depths[label] * radius_ratio * rng.uniform(0.8, 1.15)
        angle = 0.5 * math.atan2(2 * np.mean((rows - rows.mean()) * columns), columns.var() - rows.var())
        centre = (float(columns[index] + box[1].start), float(rows[index] + box[0].start))
        cv2.ellipse(nuclei, (centre, (width * rng.uniform(1, 1.6), width), math.degrees(angle)), 1, -1)
    nuclei = blur_plane(nuclei * (depth > 1), size * rng.uniform(0.01, 0.04))
    return Scene(labels, size, depth, depth / max_depths[labels], nuclei)


def draw_body(rng: Generator, scene: Scene) -> np.ndarray:
    """The cells' thickness. In some images it hardly dips where two cells are in contact."""
    body = draw_profile(rng, scene)
    if rng.random() < 0.35:
        kernel = cv2.getStructuringElement(
            cv2.MORPH_ELLIPSE, (int(scene.size * rng.uniform(0.1, 0.3)) * 2 + 1,) * 2
        )
        closed = cv2.morphologyEx(body, cv2.MORPH_CLOSE, kernel) * (scene.labels > 0)
        body += (closed - body) * (rng.uniform(0.4, 0.9) + 0.3 * draw_noise(rng, scene.size / 3)).clip(0, 1)
    return body


def draw_profile(rng: Generator, scene: Scene) -> np.ndarray:
    """A thickness profile: a plateau, a dome, or a thin lamella around a mound."""
    match rng.integers(4):
        case 0:
            return 1 - np.exp(-scene.depth / (scene.size * draw_log_uniform(rng, 0.02, 0.25)))
        case 1:
            return np.sqrt(1 - (1 - scene.relative_depth) ** 2)
        case 2:
            return blur_plane(scene.relative_depth, scene.size / 25) ** rng.uniform(0.4, 1) * (
                scene.labels > 0
            )
    lamella = draw_log_uniform(rng, 0.08, 0.6) * (1 - np.exp(-scene.depth / rng.uniform(0.5, 1.5)))
    return lamella + 0.7 * blur_plane(scene.relative_depth**2, scene.size / 12) * (scene.labels > 0)


def draw_rim(rng: Generator, scene: Scene, max_width: float = 0.09) -> np.ndarray:
    width = max(0.7, scene.size * rng.uniform(0.02, max_width))
    patches = np.exp(rng.uniform(0.1, 0.7) * draw_noise(rng, scene.size * rng.uniform(0.08, 0.4)))
    return np.exp(-((scene.depth / width) ** 2)) * (scene.labels > 0) * patches


def draw_debris(rng: Generator, scene: Scene) -> np.ndarray:
    sigma = max(0.6, scene.size * rng.uniform(0.02, 0.07))
    return draw_specks(rng, sigma, draw_log_uniform(rng, 0.0005, 0.03)) * rng.choice((0, 0.15, 0.5))


def draw_optical_thickness(rng: Generator, scene: Scene) -> np.ndarray:
    body = draw_body(rng, scene)
    organelles = draw_texture(rng, scene.size) * draw_log_uniform(rng, 0.02, 0.25)
    organelles *= draw_cell_gains(rng, scene.labels, 1) * (1 - rng.uniform(0, 0.9) * scene.nuclei)
    nucleoli = draw_specks(rng, max(0.7, scene.size * rng.uniform(0.03, 0.06)), 0.15).clip(0, 1.2)
    nucleus = scene.nuclei * (rng.uniform(-0.25, 0.25) + rng.uniform(0, 0.6) * nucleoli)
    thickness = body * (1 + nucleus) + np.sqrt(body) * organelles
    if rng.random() < 0.4:
        thickness += rng.uniform(0, 0.3) * draw_rim(rng, scene)
    if rng.random() < 0.3:  # granules around the nucleus
        granules = draw_specks(rng, max(0.6, scene.size * rng.uniform(0.015, 0.04)), rng.uniform(0.1, 0.6))
        thickness += rng.uniform(0.1, 0.6) * granules * scene.relative_depth * (1 - scene.nuclei)
    if rng.random() < 0.25:
        vacuoles = draw_specks(rng, scene.size * rng.uniform(0.05, 0.12), 0.1) > 0.5
        thickness *= 1 - rng.uniform(0.1, 0.4) * blur_plane(vacuoles, 1)
    thickness *= draw_cell_gains(rng, scene.labels, rng.uniform(0.1, 1.1))
    if rng.random() < 0.4:  # cells that have rounded up are smaller and thicker
        areas = np.bincount(scene.labels.ravel())
        thickness *= (np.median(areas[1:]) / areas.clip(1)).clip(0.4, 4)[scene.labels] ** rng.uniform(0.4, 1)
    substrate = draw_texture(rng, scene.size) * draw_log_uniform(rng, 0.002, 0.03)
    return blur_plane(thickness + draw_debris(rng, scene) + substrate, rng.uniform(0.4, 0.9))


def render_phase_contrast(rng: Generator, scene: Scene) -> np.ndarray:
    """The phase ring shifts and attenuates low frequencies, which causes the halo and the shade-off."""
    phase = draw_optical_thickness(rng, scene) * draw_log_uniform(rng, 0.2, 2)
    wave = np.exp(1j * rng.choice((-1, 1), p=(0.85, 0.15)) * phase)  # mostly positive contrast: dark cells
    sigma = scene.size * draw_log_uniform(rng, 0.07, 0.9)
    direct = blur_plane(wave.real, sigma) + 1j * blur_plane(wave.imag, sigma)
    intensity = np.abs(wave - direct + 1j * rng.uniform(0.35, 0.9) * direct) ** 2
    if rng.random() < 0.4:
        body = blur_plane(scene.depth > 1, scene.size * rng.uniform(0.02, 0.06))
        halo = (1 - body).clip(0) ** 2 * blur_plane(body, scene.size * rng.uniform(0.1, 0.5))
        intensity += intensity.std() * rng.uniform(1, 10) * halo
    return intensity


def render_bacterial_phase_contrast(rng: Generator, scene: Scene) -> np.ndarray:
    """Smooth dark cylinders near the resolution limit. Halos add up to bright seams between neighbours."""
    body = 1 - np.exp(-((scene.depth / (scene.size * rng.uniform(0.06, 0.17))) ** 2))
    body *= 1 + rng.uniform(0, 0.3) ** 2 * draw_noise(rng, scene.size * rng.uniform(0.1, 0.3))
    body *= draw_cell_gains(rng, scene.labels, rng.uniform(0, 0.3))
    body = blur_plane(body + 0.5 * draw_debris(rng, scene), scene.size * rng.uniform(0.03, 0.1))
    halo = blur_plane(body, scene.size * draw_log_uniform(rng, 0.3, 2))
    return (1 - rng.uniform(0.7, 1) * body).clip(0) ** rng.uniform(1, 2) * (1 + rng.uniform(0.5, 6) * halo)


def render_dic(rng: Generator, scene: Scene) -> np.ndarray:
    thickness = draw_optical_thickness(rng, scene)
    angle = rng.uniform(0, 2 * math.pi)
    down, across = np.gradient(thickness)
    shear = math.cos(angle) * down + math.sin(angle) * across
    shear /= shear.std() + 1e-6
    relief = np.tanh(shear / rng.uniform(2, 8)) + rng.choice((0, 0.015)) * shear.clip(-5, 5) ** 2
    return relief + rng.normal(0, 0.08) * thickness


def render_quantitative_phase(rng: Generator, scene: Scene) -> np.ndarray:
    thickness = draw_optical_thickness(rng, scene)
    thickness += rng.choice((0, 0.5)) * blur_plane(scene.nuclei, scene.size / 8)
    thickness = blur_plane(thickness, scene.size * rng.uniform(0.01, 0.05))
    return thickness - rng.choice((0, 0.3, 0.7)) * blur_plane(thickness, scene.size * rng.uniform(0.3, 1))


def render_bright_field(rng: Generator, scene: Scene) -> np.ndarray:
    """Fresnel propagation of a weakly absorbing phase object by a random defocus."""
    thickness = np.pad(draw_optical_thickness(rng, scene), FFT_MARGIN, "reflect")
    absorption = draw_log_uniform(rng, 0.005, 0.3)
    wave = np.exp((1j * rng.uniform(0.4, 3) - absorption) * thickness).astype(np.complex64)
    fringe_width = scene.size * draw_log_uniform(rng, 0.06, 0.35)
    transfer = np.exp(
        (1j * rng.choice((-1, 1)) - rng.uniform(0.1, 0.6)) * fringe_width**2 * SQUARED_FREQUENCIES
    )
    intensity = np.abs(fft.ifft2(fft.fft2(wave) * transfer.astype(np.complex64))) ** 2
    return blur_plane(intensity[FFT_MARGIN:-FFT_MARGIN, FFT_MARGIN:-FFT_MARGIN], rng.uniform(0.4, 1))


def render_absorption(rng: Generator, scene: Scene) -> np.ndarray:
    density = draw_optical_thickness(rng, scene) + rng.uniform(0, 1) * scene.nuclei
    density += rng.choice((0, 0.5)) * draw_rim(rng, scene)
    if rng.random() < 0.3:  # the wall of a well or the edge of the field stop
        y, x = np.indices(SHAPE) - rng.uniform(0.3, 0.7, (2, 1, 1)) * IMAGE_SIZE
        density += 2 * blur_plane(np.hypot(y, x) > rng.uniform(0.5, 0.8) * IMAGE_SIZE, rng.uniform(8, 30))
    return np.exp(-density * rng.uniform(0.3, 1.8))


def add_fluorescence_background(rng: Generator, scene: Scene, signal: np.ndarray) -> np.ndarray:
    """Out-of-focus light, debris, and autofluorescence that may have dark holes."""
    level = float(np.median(signal[scene.labels > 0]))
    signal = blur_plane(signal, max(0.5, scene.size * draw_log_uniform(rng, 0.01, 0.06)))
    signal += rng.uniform(0, 0.8) ** 2 * blur_plane(signal, scene.size * rng.uniform(0.15, 1))
    signal += level * draw_debris(rng, scene)
    if rng.random() < 0.3:
        is_tissue = draw_noise(rng, scene.size * rng.uniform(0.5, 3)) > rng.uniform(-2, 0.5)
        haze = blur_plane(is_tissue, scene.size * rng.uniform(0.1, 0.6))
        signal += (
            level * rng.uniform(0.03, 0.3) * haze * (1 + rng.uniform(0, 0.3) * draw_texture(rng, scene.size))
        )
    if rng.random() < 0.15:
        signal += level * draw_log_uniform(rng, 0.1, 1.5) * (1 - draw_holes(rng, scene.labels, scene.size))
    return signal


def draw_holes(rng: Generator, labels: np.ndarray, size: float) -> np.ndarray:
    """Discs of about `size` pixels in the background of `labels`."""
    holes = np.zeros(labels.shape, np.float32)
    clearance = cv2.distanceTransform((labels == 0).astype(np.uint8), cv2.DIST_L2, 3)
    for y, x in rng.integers(labels.shape, size=(rng.integers(5, 40), 2)):
        radius = size * rng.uniform(0.2, 0.8)
        if clearance[y, x] > radius:
            cv2.circle(holes, (int(x), int(y)), int(radius), 1, -1)
    return blur_plane(holes, rng.uniform(0.7, 3))


def draw_expression_levels(rng: Generator, scene: Scene) -> np.ndarray:
    return draw_cell_gains(rng, scene.labels, rng.choice((0.3, 0.8, 1.5, 2.5)))


def render_cytoplasm_stain(rng: Generator, scene: Scene) -> np.ndarray:
    signal = draw_body(rng, scene) * np.exp(draw_log_uniform(rng, 0.03, 0.45) * draw_texture(rng, scene.size))
    if rng.random() < 0.3:
        signal *= 1 + rng.uniform(0, 4) * blur_plane(scene.nuclei, scene.size / 5)
    signal *= 1 + scene.nuclei * rng.choice(
        (rng.uniform(-0.9, -0.3), rng.uniform(-0.3, 0.3), rng.uniform(0.3, 2))
    )
    if rng.random() < 0.35:
        signal += rng.uniform(0.2, 1.2) * draw_rim(rng, scene)
    return add_fluorescence_background(rng, scene, signal * draw_expression_levels(rng, scene))


def render_membrane_stain(rng: Generator, scene: Scene) -> np.ndarray:
    interior = (scene.labels > 0) * np.exp(rng.uniform(0.05, 0.5) * draw_texture(rng, scene.size))
    interior *= draw_cell_gains(rng, scene.labels, 1) * (1 + rng.uniform(-0.9, 0.5) * scene.nuclei)
    rim = draw_rim(rng, scene) * draw_cell_gains(rng, scene.labels, rng.uniform(0, 1.2))
    return add_fluorescence_background(rng, scene, rim + draw_log_uniform(rng, 0.03, 0.7) * interior)


def render_tissue_marker(rng: Generator, scene: Scene) -> np.ndarray:
    """A surface marker in a tissue section: patchy rings and filled cells, from dim to saturated."""
    size = scene.size
    ring = np.exp(-(((scene.depth - size * rng.uniform(0.05, 0.17)) / (size * rng.uniform(0.06, 0.17))) ** 2))
    fill = draw_cell_gains(rng, scene.labels, rng.uniform(1.5, 3.5)) * rng.uniform(0.5, 1.2)
    patches = np.exp(rng.uniform(0.25, 0.7) * draw_noise(rng, size * rng.uniform(0.12, 0.35)))
    grain = np.exp(rng.uniform(0.05, 0.4) * draw_noise(rng, size * rng.uniform(0.03, 0.07)))
    gains = draw_cell_gains(rng, scene.labels, rng.uniform(1.2, 3.5)) * (scene.labels > 0)
    signal = warp_plane(rng, np.maximum(ring, fill) * gains, size * rng.uniform(0.02, 0.09), size / 7)
    fragments = (draw_noise(rng, size * rng.uniform(0.07, 0.16)) - rng.uniform(1, 2.5)).clip(0)
    signal += rng.uniform(0, 0.3) ** 2 * fragments + rng.uniform(0, 0.5) * blur_plane(signal, size / 4)
    signal *= patches * grain * np.exp(rng.uniform(0, 0.4) * draw_noise(rng, 2 * size))
    signal = blur_plane(signal, size * rng.uniform(0.025, 0.07))
    low, high = np.percentile(signal[scene.labels > 0], (rng.uniform(0, 15), rng.uniform(88, 100)))
    return signal.clip(low * rng.integers(2), high)


def draw_chromatin(rng: Generator, size: float) -> np.ndarray:
    nucleoli = draw_specks(rng, max(0.7, size * rng.uniform(0.04, 0.1)), rng.uniform(0.03, 0.25)).clip(0, 1)
    texture = np.exp(draw_log_uniform(rng, 0.03, 0.35) * draw_texture(rng, size))
    return texture * (1 + rng.uniform(-0.8, 1.2) * nucleoli)


def render_labelled_nuclei(rng: Generator, scene: Scene) -> np.ndarray:
    """The labels are nuclei, fluorescent or stained in a textured tissue section."""
    body = 1 - np.exp(-scene.depth / (scene.size * draw_log_uniform(rng, 0.015, 0.15)))
    signal = body * draw_chromatin(rng, scene.size) + rng.choice((0, 0, 0.5)) * draw_rim(rng, scene)
    if rng.random() < 0.7:
        return add_fluorescence_background(rng, scene, signal * draw_expression_levels(rng, scene))
    stroma = blur_plane(
        draw_noise(rng, scene.size * rng.uniform(0.3, 2)) > rng.uniform(-2, 0), rng.uniform(1, 3)
    )
    stroma *= rng.uniform(0.1, 0.5) * np.exp(rng.uniform(0.1, 0.4) * draw_texture(rng, 1.5 * scene.size))
    density = signal * draw_cell_gains(rng, scene.labels, rng.uniform(0.2, 0.9)) + stroma * (1 - 0.6 * body)
    return blur_plane(np.exp(-rng.uniform(0.5, 2) * density), rng.uniform(0.5, 1.3))


def render_random_contrast(rng: Generator, scene: Scene) -> np.ndarray:
    """Any intensity profile across the outline, and unrelated textures inside and outside."""
    is_cell = scene.labels > 0
    knots = np.array([0, 0.06, 0.14, 0.3, 0.6]) * scene.size * rng.uniform(0.5, 1.3)
    profile = np.interp(scene.depth, knots, rng.normal(0, 1, 5) * (1.3, 1, 0.7, 0.6, 0.6) + rng.normal(0, 1))
    inside = profile + rng.normal(0, 0.5) * scene.nuclei + rng.uniform(0, 0.6) * draw_texture(rng, scene.size)
    inside = inside * draw_cell_gains(rng, scene.labels, 0.8)
    outside = rng.uniform(0, 0.5) ** 2 * draw_texture(rng, scene.size)
    outside = outside + rng.normal(0, 0.5) * (
        grow_labels(scene.labels, scene.size * rng.uniform(0, 0.12)) > 0
    )
    return blur_plane(np.where(is_cell, inside, outside), max(0.5, scene.size * rng.uniform(0.01, 0.05)))


def render_nuclear_channel(rng: Generator, scene: Scene) -> np.ndarray:
    signal = scene.nuclei * draw_chromatin(rng, scene.size * 0.7) + rng.choice((0, 0.03, 0.12)) * (
        scene.labels > 0
    )
    signal = signal * draw_cell_gains(rng, scene.labels, rng.uniform(0.2, 1.6))
    return blur_plane(signal, max(0.5, scene.size * rng.uniform(0.01, 0.06)))


def simulate_camera(rng: Generator, plane: np.ndarray, max_noise: float = 0.13) -> np.ndarray:
    """Shading, shot noise, read noise, saturation and JPEG compression."""
    low, high = np.percentile(plane[::2, ::2], (0.3, 99.7))
    plane = ((plane - low) / (high - low + 1e-6)).astype(np.float32)
    if rng.random() < 0.4:
        shading = draw_noise(rng, rng.uniform(40, 150), plane.shape)
        plane = plane * np.exp(rng.uniform(0, 0.25) * shading) + rng.uniform(0, 0.12) * shading
    if rng.random() < 0.25:
        plane = plane + draw_log_uniform(rng, 0.1, 0.5) * max_noise * draw_fractal_noise(rng, plane.shape)
    variance = 1 + rng.choice((0, 4, 12)) * plane.clip(0, 2)
    noise = draw_noise(rng, rng.choice((0.1, 0.1, 0.6, 0.9)), plane.shape)
    plane = plane + draw_log_uniform(rng, 0.03, 1) * max_noise * np.sqrt(variance / variance.mean()) * noise
    if rng.random() < 0.1:
        plane = plane.clip(0, rng.uniform(0.6, 1))
    if rng.random() < 0.12:
        plane = compress_jpeg(rng, 30 + plane * draw_log_uniform(rng, 40, 200))
    return plane


def compress_jpeg(rng: Generator, plane: np.ndarray) -> np.ndarray:
    options = [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(25, 96))]
    encoded = cv2.imencode(".jpg", plane.clip(0, 255).astype(np.uint8), options)[1]
    return cv2.imdecode(encoded, cv2.IMREAD_GRAYSCALE).astype(np.float32)


def draw_dust_rings(rng: Generator) -> np.ndarray:
    """The diffraction rings of dust outside the focal plane."""
    rings = np.zeros(SHAPE, np.float32)
    for centre in rng.uniform(0, IMAGE_SIZE, (rng.integers(1, 9), 2)):
        radii = np.hypot(*(np.indices(SHAPE) - centre[:, None, None])) / rng.uniform(5, 14)
        rings += rng.normal(0, 1) * np.cos(5 * radii**2 + rng.uniform(0, 7)) * np.exp(-(radii**4) / 2)
    return rings


def render_blank_field(rng: Generator) -> np.ndarray:
    """No cells: photon noise, correlated noise, mottling, shading, dust, row banding and JPEG blocks."""
    plane = rng.poisson(draw_log_uniform(rng, 0.01, 300), SHAPE).astype(np.float32)
    if rng.random() < 0.5:
        plane = blur_plane(plane, draw_log_uniform(rng, 0.4, 5))
    plane = (plane - plane.mean()) / (plane.std() + 1e-6)
    if rng.random() < 0.7:
        plane += draw_log_uniform(rng, 0.5, 10) * draw_fractal_noise(rng)
        plane /= plane.std()
    if rng.random() < 0.45:
        plane += draw_log_uniform(rng, 0.2, 20) * draw_noise(rng, rng.uniform(40, 200))
    if rng.random() < 0.15:
        plane += rng.uniform(0, 1) * rng.standard_normal((IMAGE_SIZE, 1), np.float32)
    if rng.random() < 0.3:
        plane += rng.normal(0, 5) * draw_specks(rng, rng.uniform(0.4, 1.8), draw_log_uniform(rng, 1e-4, 3e-3))
    if rng.random() < 0.4:
        plane += rng.uniform(1, 6) * plane.std() * draw_dust_rings(rng)
    if rng.random() < 0.3:
        return compress_jpeg(rng, 128 + plane * draw_log_uniform(rng, 0.4, 6))
    return np.round(plane * draw_log_uniform(rng, 0.4, 3)) if rng.random() < 0.15 else plane
