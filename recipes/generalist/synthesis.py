"""Synthetic samples: rendered layouts, variations of real images, and blank fields."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

import contrasts
import cv2
import layouts
import numpy as np
from fields import (
    IMAGE_SIZE,
    SHAPE,
    blur_plane,
    draw_cell_gains,
    draw_log_uniform,
    draw_noise,
    grow_labels,
    warp_plane,
)
from numpy.random import Generator
from scipy import ndimage
from sites import SITE_WEIGHTS, Sample

from napari_fedcell.segmentation.cell_sizes import measure_cell_sizes, measure_typical_size
from napari_fedcell.segmentation.normalisation import normalise_intensity

Key = TypeVar("Key")

KIND_WEIGHTS = {"cells": 42, "rods": 13, "nuclei": 7, "tissue": 18, "real": 14, "blank": 20}
CELL_CONTRAST_WEIGHTS = {
    contrasts.render_phase_contrast: 18,
    contrasts.render_dic: 15,
    contrasts.render_quantitative_phase: 10,
    contrasts.render_bright_field: 13,
    contrasts.render_absorption: 5,
    contrasts.render_cytoplasm_stain: 22,
    contrasts.render_membrane_stain: 10,
    contrasts.render_random_contrast: 7,
}
ROD_CONTRAST_WEIGHTS = CELL_CONTRAST_WEIGHTS | {
    contrasts.render_bacterial_phase_contrast: 40,
    contrasts.render_absorption: 25,
}
WHOLE_CELL_SITES = ("cells_phase", "bbbc007_actin")
FLUORESCENCE_SITES = ("nuclei_fluorescence", "cellbin_tissue", "plant_nuclei", "bbbc007_actin")


def choose_key(rng: Generator, shares: Mapping[Key, float]) -> Key:
    weights = np.array(list(shares.values()), float)
    return list(shares)[rng.choice(len(weights), p=weights / weights.sum())]


def find_uncut_cells(labels: np.ndarray) -> list[tuple[int, tuple[slice, ...]]]:
    """The label and bounding box of each cell that does not touch the image border."""
    return [
        (label, box)
        for label, box in enumerate(ndimage.find_objects(labels), 1)
        if box
        and all(0 < span.start < span.stop < side for span, side in zip(box, labels.shape, strict=True))
    ]


def extract_outlines(samples: Sequence[Sample]) -> list[np.ndarray]:
    outlines = []
    for sample in samples:
        sizes = measure_cell_sizes(sample.labels)
        for label, box in find_uncut_cells(sample.labels):
            mask = (sample.labels[box] == label).astype(np.uint8)
            contour = max(cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0], key=len)[:, 0]
            if sizes[label] > 15:
                outlines.append((contour - contour.mean(0)) / sizes[label])
    return outlines


def paste_cells(rng: Generator, planes: np.ndarray, labels: np.ndarray, attempt_count: int) -> None:
    """Copy cells, with their halo, into the background of the same image. Modifies the arrays in place."""
    margin = 4
    source_planes = np.pad(planes, ((0, 0), (margin, margin), (margin, margin)), "edge")
    source_labels = np.pad(labels, margin)
    cells = find_uncut_cells(labels)
    next_label = labels.max() + 1
    for index in rng.integers(len(cells), size=attempt_count) if cells else ():
        label, box = cells[index]
        window = tuple(slice(span.start, span.stop + 2 * margin) for span in box)
        turn_count = rng.integers(4)
        patch_labels = np.rot90(source_labels[window], turn_count)
        mask = patch_labels == label
        corner = [rng.integers(max(1, n - m)) for n, m in zip(labels.shape, mask.shape, strict=True)]
        target = tuple(slice(start, start + side) for start, side in zip(corner, mask.shape, strict=True))
        is_free = labels[target] == 0
        if is_free.shape != mask.shape or (mask & is_free).sum() < 0.88 * mask.sum():
            continue
        opacity = np.maximum((3 * blur_plane(mask, 1.7)).clip(0, 1) * (patch_labels == 0), mask) * is_free
        patch = np.rot90(source_planes[:, *window], turn_count, (1, 2))
        planes[:, *target] += opacity * (patch - planes[:, *target])
        labels[target][mask & is_free] = next_label
        next_label += 1


class Synthesizer:
    """Draws IMAGE_SIZE x IMAGE_SIZE samples. Real pixels and outlines come only from `sites`."""

    def __init__(self, sites: Mapping[str, Sequence[Sample]]) -> None:
        self.sites = sites
        self.outlines = extract_outlines(
            [sample for site in WHOLE_CELL_SITES for sample in sites.get(site, ())]
        )

    def draw_sample(self, rng: Generator) -> Sample:
        kind = choose_key(rng, KIND_WEIGHTS)
        planes, labels = self.draw_real_variation(rng) if kind == "real" else self.draw_rendering(rng, kind)
        planes = normalise_intensity(np.stack(planes).astype(np.float32))
        if kind == "blank" and rng.random() < 0.6:  # cells elsewhere in the image set the levels
            planes = rng.uniform(0, 0.9) + draw_log_uniform(rng, 0.05, 1) * (planes - 0.5)
        padding = [(0, IMAGE_SIZE - side) for side in labels.shape]
        return Sample(np.pad(planes, [(0, 0), *padding]), np.pad(labels, padding), kind)

    def draw_layout(self, rng: Generator, kind: str, size: float) -> np.ndarray:
        if kind == "rods":
            return layouts.draw_rods(rng, size) if rng.random() < 0.75 else layouts.draw_colony(rng, size)
        if kind != "cells":
            return layouts.draw_round_cells(rng, size, 0.15 if kind == "tissue" else 0.05)
        match choose_key(rng, {"round": 22, "spindle": 23, "real": 30, "monolayer": 25}):
            case "monolayer":
                return layouts.draw_monolayer(rng, size)
            case "round":
                labels = layouts.draw_round_cells(rng, size, 0.08)
            case "spindle":
                labels = layouts.draw_spindle_cells(rng, size)
            case _:
                labels = layouts.draw_real_outlines(rng, size, self.outlines)
        if rng.random() < 0.3:  # close the gaps between neighbours
            is_covered = blur_plane(labels > 0, size * rng.uniform(0.2, 0.5)) > rng.uniform(0.3, 0.5)
            labels = np.where(is_covered, grow_labels(labels, size), labels)
        return warp_plane(rng, labels, size * rng.uniform(0, 0.05), size * rng.uniform(0.08, 0.3))

    def draw_rendering(self, rng: Generator, kind: str) -> tuple[list[np.ndarray], np.ndarray]:
        size_ranges = {
            "cells": (18, 52),
            "rods": (9, 30),
            "nuclei": (10, 40),
            "tissue": (11, 24),
            "blank": (9, 9),
        }
        size = draw_log_uniform(rng, *size_ranges[kind])
        labels = np.zeros(SHAPE, np.int32)
        if kind != "blank":
            labels = layouts.remove_fragments(self.draw_layout(rng, kind, size))
        if not labels.any():
            return [contrasts.render_blank_field(rng) for _ in range(rng.choice((1, 1, 1, 2)))], labels
        has_nuclei = kind in ("cells", "tissue") and rng.random() < 0.8
        scene = contrasts.build_scene(rng, labels, size, has_nuclei)
        contrast_shares = {
            "cells": CELL_CONTRAST_WEIGHTS,
            "rods": ROD_CONTRAST_WEIGHTS,
            "nuclei": {contrasts.render_labelled_nuclei: 1},
            "tissue": {contrasts.render_tissue_marker: 1},
        }
        planes = [choose_key(rng, contrast_shares[kind])(rng, scene)]
        if has_nuclei and rng.random() < (0.45 if kind == "cells" else 0.2):
            planes.append(contrasts.render_nuclear_channel(rng, scene))
        max_noise = 0.03 if kind == "tissue" else 0.13
        return [contrasts.simulate_camera(rng, plane, max_noise) for plane in planes], labels

    def draw_real_variation(self, rng: Generator) -> tuple[list[np.ndarray], np.ndarray]:
        """A real image with more cells, other stain weights, or other brightness and contrast."""
        site = choose_key(rng, {site: SITE_WEIGHTS[site] for site in self.sites})
        sample = self.sites[site][rng.integers(len(self.sites[site]))]
        top, left = (rng.integers(max(1, side - IMAGE_SIZE)) for side in sample.labels.shape)
        window = np.s_[top : top + IMAGE_SIZE, left : left + IMAGE_SIZE]
        planes = sample.planes[:, *window].copy()
        labels = sample.labels[window].copy()
        size = measure_typical_size(labels)
        if len(planes) == 3:
            planes = np.tensordot(rng.dirichlet((1, 1, 1)), planes, 1)[None].astype(np.float32)
        if rng.random() < 0.65:
            paste_cells(rng, planes, labels, int(draw_log_uniform(rng, 15, 400)))
        if site in FLUORESCENCE_SITES:
            planes = self.vary_fluorescence(rng, planes, labels, size)
        if site == "cells_phase" and labels.shape == SHAPE and labels.any():
            planes = self.vary_phase_contrast(rng, planes[0], labels, size)
        if rng.random() < 0.4:
            planes = [contrasts.simulate_camera(rng, plane) for plane in planes]
        return list(planes), labels

    @staticmethod
    def vary_fluorescence(rng: Generator, planes: np.ndarray, labels: np.ndarray, size: float) -> np.ndarray:
        if rng.random() < 0.6:
            gains = 1 / draw_cell_gains(rng, labels, rng.uniform(0.5, 2.5))
            if rng.random() < 0.5:
                gains = np.where(rng.random(labels.max() + 1) < 0.25, rng.uniform(3, 13), 1)[labels]
            planes = (planes + rng.uniform(0, 0.1)) * blur_plane(
                np.where(labels > 0, gains, 1), rng.uniform(0.7, 1.5)
            )
        if rng.random() < 0.25:
            planes = planes + draw_log_uniform(rng, 0.1, 1.5) * (1 - contrasts.draw_holes(rng, labels, size))
            planes = planes + rng.uniform(0, 0.1) * draw_noise(rng, 0.1, labels.shape)
        return planes

    @staticmethod
    def vary_phase_contrast(
        rng: Generator, plane: np.ndarray, labels: np.ndarray, size: float
    ) -> list[np.ndarray]:
        """Transplant the real cells' texture into another contrast, and add a nuclear channel."""
        scene = contrasts.build_scene(rng, labels, size, has_nuclei=True)
        if rng.random() < 0.55:
            detail = (blur_plane(plane, size / 8) - plane) * (scene.depth / 3).clip(0, 1)
            body = contrasts.draw_body(rng, scene) * draw_cell_gains(rng, labels, 0.8)
            plane = blur_plane(body * np.exp(rng.uniform(0.3, 2) * detail), rng.uniform(0.5, 1.2))
            if rng.random() < 0.5:
                angle = rng.uniform(0, 2 * math.pi)
                plane = np.tensordot((math.cos(angle), math.sin(angle)), np.gradient(plane), 1)
            plane = contrasts.simulate_camera(rng, plane)
        if rng.random() < 0.5:
            return [plane]
        return [plane, contrasts.simulate_camera(rng, contrasts.render_nuclear_channel(rng, scene))]
