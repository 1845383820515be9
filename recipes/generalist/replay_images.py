"""Render the synthetic images on which a federation distils from the generalist, against forgetting.

They contain no pixel or outline of a real image, and need no labels: the generalist supplies the targets.
"""

import argparse
from pathlib import Path

import contrasts
import cv2
import layouts
import numpy as np
from fields import IMAGE_SIZE, blur_plane, draw_cell_gains, draw_log_uniform, draw_texture, warp_plane
from numpy.random import Generator
from PIL import Image
from synthesis import CELL_CONTRAST_WEIGHTS, ROD_CONTRAST_WEIGHTS, choose_key

from napari_fedcell.segmentation.cell_sizes import WORKING_SIZE, measure_typical_size
from napari_fedcell.segmentation.normalisation import normalise_intensity
from napari_fedcell.tasks.cells.replay import CODES_PER_UNIT, MOSAIC_PATH, TILE_SIZE, ZERO_CODE

TILES_PER_SIDE = 20
WIDE_SCALE_PROBABILITY = 0.2


def render_smear(rng: Generator, scene: contrasts.Scene) -> np.ndarray:
    """Stained nuclei in overlapping sheets of cytoplasm, which are not to be outlined."""
    density = (scene.labels > 0) * contrasts.draw_chromatin(rng, scene.size)
    density *= draw_cell_gains(rng, scene.labels, 0.7)
    y, x = np.indices(scene.labels.shape)
    rows, columns = np.nonzero(scene.labels)
    for index in rng.integers(len(rows), size=rng.integers(3, 14)):
        sheet = np.hypot(y - rows[index], x - columns[index]) < scene.size * draw_log_uniform(rng, 0.8, 4)
        sheet = warp_plane(rng, sheet.astype(np.float32), scene.size * 0.3, scene.size)
        texture = np.exp(rng.uniform(0.05, 0.35) * draw_texture(rng, scene.size))
        density += draw_log_uniform(rng, 0.06, 0.5) * sheet * texture
    density += contrasts.draw_debris(rng, scene)
    return blur_plane(np.exp(-rng.uniform(0.8, 2.5) * density), rng.uniform(0.5, 1.3))


def draw_sparse_nuclei(rng: Generator, size: float) -> np.ndarray:
    labels = layouts.draw_round_cells(rng, size)
    return labels * np.isin(labels, rng.choice(labels[labels > 0], rng.integers(5, 25)))


# The weight of each kind, its layouts and its contrasts.
KINDS = {
    "cells": (
        38,
        {layouts.draw_round_cells: 2, layouts.draw_spindle_cells: 5, layouts.draw_monolayer: 2},
        CELL_CONTRAST_WEIGHTS | {contrasts.render_phase_contrast: 60},
    ),
    "rods": (13, {layouts.draw_rods: 3, layouts.draw_colony: 1}, ROD_CONTRAST_WEIGHTS),
    "nuclei": (24, {layouts.draw_round_cells: 1}, {contrasts.render_labelled_nuclei: 1}),
    "tissue": (8, {layouts.draw_round_cells: 1}, {contrasts.render_tissue_marker: 1}),
    "smear": (15, {draw_sparse_nuclei: 1}, {render_smear: 1}),
    "blank": (2, {draw_sparse_nuclei: 1}, {lambda rng, scene: contrasts.render_blank_field(rng): 1}),
}


def draw_image(rng: Generator) -> np.ndarray:
    """A normalised crop (2, TILE_SIZE, TILE_SIZE), mostly at the network's cell size."""
    kind = choose_key(rng, {name: weight for name, (weight, _, _) in KINDS.items()})
    _, layout_weights, contrast_weights = KINDS[kind]
    size = draw_log_uniform(rng, *((22, 50) if kind == "cells" else (11, 30)))
    labels = layouts.remove_fragments(choose_key(rng, layout_weights)(rng, size))
    if not labels.any():
        return draw_image(rng)
    has_nuclei = kind in ("cells", "tissue")
    scene = contrasts.build_scene(rng, labels, size, has_nuclei)
    planes = [choose_key(rng, contrast_weights)(rng, scene)]
    if has_nuclei and rng.random() < 0.25:
        planes.append(contrasts.render_nuclear_channel(rng, scene))
    normalised = normalise_intensity(np.stack([contrasts.simulate_camera(rng, p, 0.06) for p in planes]))

    scale_range = (0.4, 2.5) if rng.random() < WIDE_SCALE_PROBABILITY else (0.85, 1.4)
    scale = WORKING_SIZE / measure_typical_size(labels) * draw_log_uniform(rng, *scale_range)
    side = min(round(TILE_SIZE / scale), IMAGE_SIZE)
    centre = rng.choice(np.argwhere(labels)) + rng.integers(-side // 3, side // 3, 2)
    top, left = (centre - side // 2).clip(0, IMAGE_SIZE - side)
    crop = np.zeros((2, TILE_SIZE, TILE_SIZE), np.float32)
    for index, plane in enumerate(normalised[:, top : top + side, left : left + side]):
        crop[index] = cv2.resize(plane, (TILE_SIZE, TILE_SIZE))
    return crop


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output-path", type=Path, default=MOSAIC_PATH)
    output_path = parser.parse_args().output_path
    rng = np.random.default_rng(0)
    mosaic = np.block([[draw_image(rng) for _ in range(TILES_PER_SIDE)] for _ in range(TILES_PER_SIDE)])
    codes = np.rint(np.vstack(mosaic) * CODES_PER_UNIT + ZERO_CODE).clip(0, 255).astype(np.uint8)
    Image.fromarray(codes).save(output_path, optimize=True)


if __name__ == "__main__":
    main()
