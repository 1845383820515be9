"""One pass over a stack or a very large plane, for the settings that its blocks share."""

import math
from dataclasses import dataclass

import numpy as np

from napari_fedcell.image.image import Channels, Image
from napari_fedcell.segmentation.artifacts import mask_artifacts
from napari_fedcell.segmentation.blocks import Window, split_into_blocks
from napari_fedcell.segmentation.normalisation import IntensityRange, compute_intensity_range
from napari_fedcell.utils.progress import Progress, ProgressCallback

READ_BLOCK_SIZE_PIXELS = 4096
PATCH_SIZE_PIXELS = 768
PATCH_COUNT = 4
SAMPLE_PIXELS = 800_000
SAMPLE_RUN_PIXELS = 8  # contiguous samples distinguish sparse cells from hot pixels


@dataclass(frozen=True)
class VolumeStatistics:
    """`patches` are (C, Y, X) parts to estimate the diameter on. A constant image has none."""

    intensity_range: IntensityRange
    patches: list[np.ndarray]
    non_finite_pixel_count: int


def compute_volume_statistics(
    image: Image, channels: Channels, t: int, progress: ProgressCallback
) -> VolumeStatistics:
    """Read time point `t` in chunks, keeping an even sample of its pixels."""
    shape = (image.get_axis_size("Y"), image.get_axis_size("X"))
    depth = image.get_axis_size("Z")
    step = math.ceil(math.sqrt(depth * math.prod(shape) / SAMPLE_PIXELS))
    sampled_indices = [np.flatnonzero(np.arange(length) // SAMPLE_RUN_PIXELS % step == 0) for length in shape]
    thumbnails = np.zeros((len(channels) or 1, depth, *map(len, sampled_indices)), np.float64)
    chunks = [
        (z, block.core) for z in range(depth) for block in split_into_blocks(shape, READ_BLOCK_SIZE_PIXELS)
    ]
    missing = 0
    candidates: list[tuple[float, int, Window]] = []
    for done, (z, window) in enumerate(chunks):
        progress(Progress(done, len(chunks), "Reading the image"))
        chunk = image.plane(channels, t, z, window)
        missing += count_non_finite_pixels(chunk)
        chunk = mask_artifacts(chunk)
        (rows, ys), (columns, xs) = map(_select_indices_in_span, sampled_indices, window)
        thumbnails[:, z, rows, columns] = chunk[:, ys][:, :, xs]
        for patch in split_into_blocks(chunk.shape[1:], PATCH_SIZE_PIXELS):
            candidates.append(
                (_measure_contrast(chunk[:, *patch.core]), z, _offset_window(window, patch.core))
            )
    patches = [image.plane(channels, t, z, window) for _, z, window in _select_typical_patches(candidates)]
    return VolumeStatistics(
        compute_intensity_range(thumbnails.reshape(len(thumbnails), -1, thumbnails.shape[-1])),
        patches,
        missing,
    )


def count_non_finite_pixels(plane: np.ndarray) -> int:
    """How many pixels of a (C, Y, X) plane are NaN or infinite."""
    return int(np.count_nonzero(~np.isfinite(plane).all(axis=0)))


def is_constant(plane: np.ndarray) -> bool:
    """Whether no channel of a (C, Y, X) plane has two different finite values."""
    finite = np.isfinite(plane)
    highest = plane.max(axis=(1, 2), where=finite, initial=-np.inf)
    return bool((highest <= plane.min(axis=(1, 2), where=finite, initial=np.inf)).all())


def _select_indices_in_span(sampled_indices: np.ndarray, span: slice) -> tuple[slice, np.ndarray]:
    """Which of the sorted `sampled_indices` lie in `span`, and where in it."""
    selection = slice(*np.searchsorted(sampled_indices, (span.start, span.stop)))
    return selection, sampled_indices[selection] - span.start


def _measure_contrast(patch: np.ndarray) -> float:
    if is_constant(patch):
        return 0.0
    finite = (channel[np.isfinite(channel)] for channel in patch)
    return sum(float(values.std(dtype=np.float64)) for values in finite if values.size)


def _offset_window(outer: Window, inner: Window) -> Window:
    rows, columns = (slice(a.start + b.start, a.start + b.stop) for a, b in zip(outer, inner, strict=True))
    return rows, columns


def _select_typical_patches(candidates: list[tuple[float, int, Window]]) -> list[tuple[float, int, Window]]:
    """A few patches of high contrast, so that neither blank glass nor one speck sets the diameter."""
    ranked = sorted(
        (candidate for candidate in candidates if candidate[0] > 0), key=lambda candidate: -candidate[0]
    )
    if len(ranked) <= PATCH_COUNT:
        return [candidate for candidate in ranked if candidate[0] >= ranked[0][0] / 2]
    high_contrast = [candidate for candidate in ranked if candidate[0] >= ranked[1][0] / 2]
    return high_contrast[:: math.ceil(len(high_contrast) / PATCH_COUNT)]
