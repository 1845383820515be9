"""Quality control: detecting defective and duplicate tiles."""

from collections.abc import Iterator, Sequence
from enum import StrEnum

import cv2
import imagehash
import numpy as np
import PIL.Image

from napari_fedcell.datasets.dataset import Exclusion
from napari_fedcell.tasks.grading.histograms import compute_histogram, compute_percentile
from napari_fedcell.tasks.grading.stains import apply_white_balance

REFERENCE_SIZE_PIXELS = 224  # at which the limits below hold
MIN_TISSUE_FRACTION = 0.1
MAX_INK_FRACTION = 0.05
MAX_FOLD_FRACTION = 0.1
FOLD_DENSITY_RATIO = 1.65
MIN_FOLD_DENSITY = 0.85
MIN_SHARPNESS = 0.04
MAX_HASH_DISTANCE_BITS = 6  # of 64 bits
_INK_KERNEL = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (11, 11))  # wider than a lymphocyte's nucleus
_FOLD_KERNEL = np.ones((21, 21), np.uint8)
_DENSITY_BY_GREY = -np.log(np.arange(1, 257) / 256)


class Defect(StrEnum):
    PEN_MARKS = "pen marks"
    NO_TISSUE = "no tissue"
    FOLDED = "folded"
    BLURRED = "blurred"
    DUPLICATE = "duplicate"


def detect_defect(tile: np.ndarray) -> Exclusion | None:
    """The first defect of a tile (Y, X, RGB), if it has one."""
    tile = cv2.resize(tile, (REFERENCE_SIZE_PIXELS, REFERENCE_SIZE_PIXELS), interpolation=cv2.INTER_AREA)
    ink_fraction = _compute_solid_fraction(_detect_ink(tile), _INK_KERNEL)
    if ink_fraction > MAX_INK_FRACTION:
        return Exclusion(Defect.PEN_MARKS, f"ink covers {ink_fraction:.0%}")
    tile = apply_white_balance(tile)
    grey = cv2.cvtColor(tile, cv2.COLOR_RGB2GRAY)
    tissue = tile[..., 1] < 205
    tissue_fraction = np.count_nonzero(tissue) / tissue.size
    if tissue_fraction < MIN_TISSUE_FRACTION:
        return Exclusion(Defect.NO_TISSUE, f"{tissue_fraction:.0%} is stained")
    fold_fraction = _compute_fold_fraction(grey, tissue)
    if fold_fraction > MAX_FOLD_FRACTION:
        return Exclusion(Defect.FOLDED, f"a dense band covers {fold_fraction:.0%}")
    sharpness = _compute_sharpness(grey, tissue)
    if sharpness < MIN_SHARPNESS:
        return Exclusion(Defect.BLURRED, f"sharpness {sharpness:.3f}")
    return None


def _detect_ink(tile: np.ndarray) -> np.ndarray:
    """Both stains absorb green more than red. Strong haematoxylin is as blue as ink, but never as even."""
    red, green, blue = cv2.split(tile.astype(np.int16))
    brightest = np.maximum(np.maximum(red, green), blue).astype(np.uint8)
    is_even = cv2.morphologyEx(brightest, cv2.MORPH_GRADIENT, None) < 16
    return (green > 1.3 * red + 15) | (is_even & ((blue > 2 * red + 40) | (brightest < 45)))


def _compute_solid_fraction(mask: np.ndarray, kernel: np.ndarray) -> float:
    if not mask.any():
        return 0.0
    return cv2.countNonZero(cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_OPEN, kernel)) / mask.size


def _compute_fold_fraction(grey: np.ndarray, tissue: np.ndarray) -> float:
    """Folded tissue is dark throughout, without the gaps that lie between crowded nuclei."""
    blurred = cv2.blur(grey, (5, 5))
    counts = compute_histogram(blurred, mask=tissue)
    typical_density = compute_percentile(_DENSITY_BY_GREY[::-1], counts[::-1], 40)
    min_density = max(FOLD_DENSITY_RATIO * typical_density, MIN_FOLD_DENSITY)
    dense_level_count = int(np.count_nonzero(min_density < _DENSITY_BY_GREY))
    return _compute_solid_fraction(blurred < dense_level_count, _FOLD_KERNEL)


def _compute_sharpness(grey: np.ndarray, tissue: np.ndarray) -> float:
    """The Laplacian's variance over the tissue's own, so that pale slides do not count as blurred."""
    edge_variance = _compute_variance(cv2.Laplacian(grey, cv2.CV_16S), tissue)
    return edge_variance / max(_compute_variance(grey, tissue), 1)


def _compute_variance(plane: np.ndarray, mask: np.ndarray) -> float:
    return cv2.meanStdDev(plane, mask=mask.view(np.uint8))[1].item() ** 2


def find_duplicates(tiles: Sequence[np.ndarray]) -> Iterator[tuple[int, int]]:
    """(index, index of the first similar tile) for each near-duplicate, also if rotated or mirrored."""
    hashes = np.array(list(map(_compute_perceptual_hashes, tiles)))
    upright = hashes[:, :1].ravel() if tiles else hashes
    for index in range(1, len(tiles)):
        distances = np.bitwise_count(hashes[index, :, None] ^ upright[:index]).min(0)
        if (is_near := distances <= MAX_HASH_DISTANCE_BITS).any():
            yield index, int(is_near.argmax())


def _compute_perceptual_hashes(tile: np.ndarray) -> np.ndarray:
    """One hash for each of the eight rotations and reflections."""
    small = cv2.resize(cv2.cvtColor(tile, cv2.COLOR_RGB2GRAY), (32, 32), interpolation=cv2.INTER_AREA)
    views = (np.rot90(view, count) for view in (small, small.T) for count in range(4))
    return np.packbits([imagehash.phash(PIL.Image.fromarray(view)).hash for view in views]).view(np.uint64)
