"""Drawn Z-stacks with known 3D cells."""

import numpy as np
import tifffile
from scipy import ndimage, spatial


def draw_nuclei(seed=0, shape=(24, 56, 64), diameter=20, plane_spacing=2.0):
    """8-bit pixels and labels of ellipsoids that may touch each other, but not the border."""
    rng = np.random.default_rng(seed)
    spacing = np.array([plane_spacing, 1, 1])
    centres = []
    for candidate in rng.uniform(0.65 * diameter, spacing * shape - 0.65 * diameter, (300, 3)):
        if all(np.linalg.norm(candidate - centre) > diameter for centre in centres):
            centres.append(candidate)
    positions = np.stack(np.indices(shape), -1) * spacing
    squared_radii = np.ones(shape)
    labels = np.zeros(shape, np.int32)
    for label, centre in enumerate(centres, 1):
        axes = np.linalg.qr(rng.normal(size=(3, 3)))[0] / (diameter / 2 * rng.uniform(0.8, 1.15, 3))
        distances = np.square((positions - centre) @ axes).sum(-1)
        labels[distances < squared_radii] = label
        squared_radii = np.minimum(squared_radii, distances)
    texture = 1 + 3 * ndimage.gaussian_filter(rng.normal(size=shape), 1.5)
    return _add_noise((labels > 0) * (1 - 0.4 * squared_radii**2) * texture, rng), labels


def draw_membranes(seed=0, shape=(32, 80, 80), diameter=26, plane_spacing=1.6):
    """8-bit pixels and labels of a Voronoi tessellation with bright walls."""
    rng = np.random.default_rng(seed)
    spacing = np.array([plane_spacing, 1, 1])
    count = round(np.prod(spacing * shape) / (np.pi / 6 * diameter**3))
    centres = rng.uniform(0, spacing * shape, (count, 3))
    labels = 1 + spatial.KDTree(centres).query(np.stack(np.indices(shape), -1) * spacing)[1]
    walls = ndimage.morphological_gradient(labels, footprint=ndimage.generate_binary_structure(3, 1)) > 0
    return _add_noise(walls.astype(float), rng), labels


def write_stack(path, pixels, plane_spacing=2.0, axes="ZYX"):
    """An ImageJ TIFF with pixels of 1 µm."""
    metadata = {"axes": axes, "spacing": plane_spacing, "unit": "um"}
    tifffile.imwrite(path, pixels, imagej=True, resolution=(1, 1), metadata=metadata)


def _add_noise(intensities, rng):
    noisy = ndimage.gaussian_filter(intensities, 0.8) + rng.normal(0, 0.05, intensities.shape)
    return (30 + 150 * noisy).clip(0, 255).astype(np.uint8)
