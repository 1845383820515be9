"""Random label images: the outlines of cells, and how they are arranged."""

import math
from collections.abc import Callable, Sequence

import cv2
import numpy as np
from fields import IMAGE_SIZE, SHAPE, blur_plane, draw_log_uniform, draw_noise, grow_labels, warp_plane
from numpy.random import Generator
from scipy.spatial import cKDTree
from skimage.measure import label as label_components

from napari_fedcell.segmentation.cell_sizes import compute_outline_distances

SUBPIXEL_BITS = 3


def fill_polygons(polygons: Sequence[np.ndarray]) -> np.ndarray:
    """The union of (N, 2) polygons as a mask of its bounding box with a margin."""
    points = np.concatenate(polygons)
    origin = points.min(0) - 3
    mask = np.zeros((points.max(0) - origin + 4).astype(int)[::-1], np.uint8)
    for polygon in polygons:
        cv2.fillPoly(mask, [((polygon - origin) * 2**SUBPIXEL_BITS).astype(np.int32)], 1, shift=SUBPIXEL_BITS)
    return mask


def transform_polygon(polygon: np.ndarray, angle: float, aspect: float = 1.0) -> np.ndarray:
    rotation = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
    return polygon * (aspect**0.5, aspect**-0.5) @ rotation


def draw_blob(rng: Generator, size: float, roughness: float) -> np.ndarray:
    angles = np.linspace(0, 2 * math.pi, 48, endpoint=False)
    orders = np.arange(2, 9)[:, None]
    waves = (
        rng.normal(0, roughness, (7, 1)) / orders**1.2 * np.cos(orders * angles + rng.uniform(0, 7, (7, 1)))
    )
    return size / 2 * np.exp(waves.sum(0))[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])


def draw_tube(
    rng: Generator, radii: np.ndarray, positions: np.ndarray, angle: float, bend: float
) -> np.ndarray:
    """A polygon around a random curve from the origin, with `radii` at the arc lengths `positions`."""
    phases = positions / positions[-1] * rng.uniform(1, 9) + rng.uniform(0, 7)
    angles = angle + rng.normal(0, bend) * (np.sin(phases) - np.sin(phases[0]))
    angles += rng.normal(0, bend) * positions / positions[-1]
    directions = np.column_stack([np.cos(angles), np.sin(angles)])
    centres = np.cumsum(directions * np.diff(positions, prepend=0)[:, None], 0)
    offsets = directions[:, ::-1] * (1, -1) * radii[:, None]
    return np.concatenate([centres + offsets, (centres - offsets)[::-1]])


def place_shapes(
    rng: Generator, draw_mask: Callable[[float, float], np.ndarray], coverage: float, max_overlap: float
) -> np.ndarray:
    """Place masks from `draw_mask(size factor, angle)`. An overlap goes to the mask in which it is deeper."""
    labels = np.zeros(SHAPE, np.int32)
    depths = np.zeros(SHAPE, np.float32)
    size_spread = rng.choice((0.08, 0.15, 0.25, 0.5), p=(0.25, 0.35, 0.25, 0.15))
    cluster_probability = rng.choice((0, 0.5, 0.85))
    angle_spread = rng.choice((0.2, 10), p=(0.25, 0.75))
    angles = rng.uniform(0, 7) + draw_noise(rng, 70) * 0.5
    centres: list[np.ndarray] = []
    remaining_area = coverage * IMAGE_SIZE**2
    while remaining_area > 0 and len(centres) < 700:
        is_clustered = bool(centres) and rng.random() < cluster_probability
        anchor = centres[rng.integers(len(centres))] if is_clustered else rng.uniform(0, IMAGE_SIZE, 2)
        angle = angles[tuple(anchor.clip(0, IMAGE_SIZE - 1).astype(int))] + rng.normal(0, angle_spread)
        mask = draw_mask(math.exp(np.clip(rng.normal(0, size_spread), -0.9, 1)), angle)
        area = np.count_nonzero(mask)
        remaining_area -= max(area, 20)
        direction = rng.normal(size=2)
        direction *= 0.2 * area**0.5 / np.linalg.norm(direction)
        for step in range(14):  # move away from the anchor until the mask fits
            centre = anchor + step * direction
            corner = (centre - np.array(mask.shape) / 2).astype(int)
            top, left = np.maximum(-corner, 0)
            visible = mask[top : max(IMAGE_SIZE - corner[0], 0), left : max(IMAGE_SIZE - corner[1], 0)]
            window = tuple(
                slice(max(i, 0), max(i, 0) + n) for i, n in zip(corner, visible.shape, strict=True)
            )
            if not visible.any():
                break
            if np.count_nonzero(labels[window] * visible) <= max_overlap * np.count_nonzero(visible):
                depth = cv2.distanceTransform(np.ascontiguousarray(visible), cv2.DIST_L2, 3)
                centres.append(centre)
                labels[window][depth > depths[window]] = len(centres)
                np.maximum(depths[window], depth, out=depths[window])
                break
    return labels


def draw_round_cells(rng: Generator, size: float, min_coverage: float = 0.03) -> np.ndarray:
    roughness = draw_log_uniform(rng, 0.02, 0.3)
    max_aspect = draw_log_uniform(rng, 1.15, 3.5)

    def draw_mask(factor: float, angle: float) -> np.ndarray:
        aspect = max_aspect ** rng.random()
        return fill_polygons([transform_polygon(draw_blob(rng, size * factor, roughness), angle, aspect)])

    return place_shapes(rng, draw_mask, draw_log_uniform(rng, min_coverage, 1.2), rng.uniform(0.02, 0.3))


def draw_spindle_cells(rng: Generator, size: float) -> np.ndarray:
    """Bodies with two opposite processes, and sometimes more."""
    reach = rng.uniform(0.8, 2.8)
    max_aspect = rng.uniform(1.3, 4)
    fractions = np.linspace(0, 1, 16)

    def draw_mask(factor: float, angle: float) -> np.ndarray:
        body_size = size * factor * 1.1
        if rng.random() < 0.08:
            return fill_polygons([draw_blob(rng, 0.75 * body_size, 0.05)])
        aspect = rng.uniform(1, max_aspect)
        polygons = [transform_polygon(draw_blob(rng, body_size, rng.uniform(0.1, 0.4)), angle, aspect)]
        for direction in (0, math.pi, *rng.uniform(0, 7, rng.poisson(0.7)))[rng.random() < 0.2 :]:
            tip = max(0.7, body_size * rng.uniform(0.02, 0.1))
            radii = tip + 0.45 * body_size / aspect**0.5 * (1 - fractions) ** rng.uniform(1, 3.5)
            radii += body_size * 0.15 * (rng.random() < 0.2) * np.exp(-(((fractions - 0.93) / 0.1) ** 2))
            length = body_size * reach * rng.uniform(0.5, 1.2)
            polygons.append(
                draw_tube(rng, radii, fractions * length, angle + direction + rng.normal(0, 0.2), 0.2)
            )
        mask = fill_polygons(polygons)
        return mask | (blur_plane(mask, body_size / 12) > 0.5)

    return place_shapes(rng, draw_mask, draw_log_uniform(rng, 0.08, 1.3), rng.uniform(0.02, 0.2))


def draw_rods(rng: Generator, size: float) -> np.ndarray:
    """Rods, filaments and worms with aspect ratios from 2 to 30."""
    typical_aspect = draw_log_uniform(rng, 2.5, 20)
    aspect_spread = rng.choice((0.15, 0.3, 0.7))
    bend = rng.choice((0, 0.02, 0.05, 0.08))
    taper = rng.choice((1, 1, rng.uniform(2, 7)))
    fractions = (1 - np.cos(np.linspace(0, math.pi, 48))) / 2

    def draw_mask(factor: float, angle: float) -> np.ndarray:
        radius = size / 3.2 * factor**0.3
        aspect = np.clip(typical_aspect * math.exp(rng.normal(0, aspect_spread)), 1.6, 30)
        length = 2 * radius * aspect
        end_distance = np.minimum(fractions, 1 - fractions) * length / min(radius * taper, length / 2)
        radii = radius * (1 - (1 - end_distance.clip(0, 1)) ** 2) ** (0.5 if taper == 1 else 0.75)
        return fill_polygons([draw_tube(rng, radii, fractions * length, angle, min(bend * aspect, 0.9))])

    return place_shapes(rng, draw_mask, draw_log_uniform(rng, 0.06, 1.2), rng.uniform(0.01, 0.15))


def draw_colony(rng: Generator, size: float) -> np.ndarray:
    """Tightly packed rods in curved lanes."""
    labels = np.zeros(SHAPE, np.float32)
    aspect = draw_log_uniform(rng, 2, 9)
    width = max(4, round(size / 1.5))
    is_occupied = draw_noise(rng, 3 * size) > rng.uniform(-1.5, 0.5)
    count = 0
    for y in np.arange(0, IMAGE_SIZE, width * rng.uniform(0.95, 1.2)).astype(int):
        x = -rng.uniform(0, aspect * width)
        while x < IMAGE_SIZE:
            length = aspect * width * rng.uniform(0.6, 1.4)
            tilt = round(rng.normal(0, width / 7))
            if is_occupied[y, int(np.clip(x + length / 2, 0, IMAGE_SIZE - 1))] and rng.random() < 0.93:
                count += 1
                ends = (round(x + width / 2), y - tilt), (round(x + length - width / 2), y + tilt)
                cv2.line(labels, *ends, count, width)
            x += length + width * rng.exponential(0.2)
    return cv2.medianBlur(warp_plane(rng, labels, size * rng.uniform(0.1, 0.7), 2.3 * size), 3).astype(
        np.int32
    )


def draw_real_outlines(rng: Generator, size: float, outlines: Sequence[np.ndarray]) -> np.ndarray:
    """Rearranged `outlines`: polygons of cells that were scaled to a size of 1."""

    def draw_mask(factor: float, angle: float) -> np.ndarray:
        polygon = outlines[rng.integers(len(outlines))] * size * factor
        return fill_polygons([transform_polygon(polygon, angle, rng.uniform(0.7, 1.4))])

    return place_shapes(rng, draw_mask, draw_log_uniform(rng, 0.1, 1.4), rng.uniform(0.03, 0.3))


def draw_monolayer(rng: Generator, size: float) -> np.ndarray:
    """A warped Voronoi tessellation, sometimes with gaps and rounded corners."""
    aspect = draw_log_uniform(rng, 1, 4) ** rng.random()
    seeds = rng.uniform(0, IMAGE_SIZE, (int(2.5 * (IMAGE_SIZE / size) ** 2), 2)) * (aspect**-0.5, aspect**0.5)
    is_kept = np.ones(len(seeds), bool)
    for first, second in sorted(cKDTree(seeds).query_pairs(size * rng.uniform(0.55, 0.95))):
        is_kept[second] &= not is_kept[first]
    raster = np.zeros((int(IMAGE_SIZE * aspect**-0.5) + 1, int(IMAGE_SIZE * aspect**0.5) + 1), np.int32)
    raster[tuple(seeds[is_kept].astype(int).T)] = np.arange(is_kept.sum()) + 1
    labels = cv2.resize(grow_labels(raster, math.inf), SHAPE, interpolation=cv2.INTER_NEAREST)
    labels = warp_plane(rng, labels, size * rng.uniform(0, 0.6), size * 2)
    labels = warp_plane(rng, labels, size * rng.uniform(0, 0.08), size * rng.uniform(0.15, 0.4))
    labels = cv2.medianBlur(labels.astype(np.uint16), 3).astype(np.int32)
    if rng.random() < 0.5:
        labels[np.isin(labels, labels[draw_noise(rng, 2 * size) > rng.uniform(0.5, 2)])] = 0
    if rng.random() < 0.5:
        radius = size * rng.uniform(0.1, 0.25)
        labels = grow_labels(
            labels * (compute_outline_distances(labels) > radius), radius * rng.uniform(0.9, 1.3)
        )
    return labels


def remove_fragments(labels: np.ndarray) -> np.ndarray:
    """Keep the largest connected component of each label, if it has 10 pixels, and renumber from 1."""
    components = label_components(labels, connectivity=2)
    areas = np.bincount(components.ravel())
    owners = np.zeros(len(areas), int)
    owners[components] = labels
    largest = np.zeros(labels.max() + 1, int)
    np.maximum.at(largest, owners, areas)
    is_kept = (areas == largest[owners]) & (areas >= 10) & (owners > 0)
    return (np.cumsum(is_kept) * is_kept).astype(np.int32)[components]
