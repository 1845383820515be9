"""Bringing any bit depth and exposure to the range that the networks learned."""

import cv2
import numpy as np

from napari_fedcell.segmentation.artifacts import dilate_mask, is_binary, mask_artifacts

IntensityRange = np.ndarray
"""For each channel, the values that become 0 and 1: shape (channels, 2)."""

_SAMPLE_PIXELS = 250_000
_BRIGHT_OBJECT_PIXELS = 30
_MAX_BACKGROUND_STRUCTURE = 0.45  # white noise gives 0.25
_HALO_RADII = (4, 8, 16, 32)
_MIN_DEBRIS_LEVEL = 8.0
_VALUE_RANGE = (-2.0, 3.0)  # an extreme value would distort the style vector, and with it a whole tile


def compute_intensity_range(plane: np.ndarray) -> IntensityRange:
    """The 1st and 99th percentile of each channel of a (C, Y, X) plane, as in Cellpose.

    Where cells cover less than a hundredth of the image, the 99th percentile is background. Their own
    brightness then sets the upper level. Among other cells, such bright objects are debris and set nothing.
    Pixels that are NaN are left out, so pass the result of `mask_artifacts`.
    """
    return np.array([_compute_channel_range(channel) for channel in plane])


def _compute_channel_range(channel: np.ndarray) -> tuple[float, float]:
    step = max(1, int(np.sqrt(channel.size / _SAMPLE_PIXELS)))
    sample = channel[::step, ::step]
    values = np.sort(sample[np.isfinite(sample)])
    if not values.size:
        return 0.0, 0.0
    low, high = _get_percentiles(values)
    is_saturated = values.size > _BRIGHT_OBJECT_PIXELS and values[-_BRIGHT_OBJECT_PIXELS] == values[-1]
    levels = _compute_unsaturated_range(sample, values[-1]) if is_saturated else None
    if levels and high - levels[1] > (levels[1] - levels[0]) / 2:
        return levels
    outliers = values[np.searchsorted(values, high + 2 * (high - low), side="right") :]
    if (
        outliers.size >= _BRIGHT_OBJECT_PIXELS
        and _has_contiguous_regions(sample >= outliers[0])
        and _is_background(channel, low, high)
    ):
        high = float(np.median(outliers))
    if low == high:  # dark silhouettes that cover less than 1% of a flat background
        low = float(values[0])
    return low, high


def _get_percentiles(sorted_values: np.ndarray) -> tuple[float, float]:
    low, high = (sorted_values[round(fraction * (sorted_values.size - 1))] for fraction in (0.01, 0.99))
    return float(low), float(high)


def _compute_unsaturated_range(sample: np.ndarray, saturation: float) -> tuple[float, float] | None:
    """The levels away from saturated regions, or None if there are no cells there."""
    previous_range = np.inf
    for radius in _HALO_RADII:  # until the blur around the saturated regions no longer sets the range
        remainder = np.where(dilate_mask(sample == saturation, radius), np.nan, sample)
        values = np.sort(remainder[np.isfinite(remainder)])
        if 2 * values.size < np.count_nonzero(np.isfinite(sample)):
            return None
        low, high = _get_percentiles(values)
        if high - low > 0.8 * previous_range:
            break
        previous_range = high - low
    if _is_background(remainder, low, high):
        return None
    return low, high


def _has_contiguous_regions(bright: np.ndarray) -> bool:
    """Whether most bright pixels have bright neighbours, which hot pixels do not."""
    return bool(2 * (bright[1:, 1:] & bright[:-1, 1:] & bright[1:, :-1]).sum() > bright.sum())


def _is_background(channel: np.ndarray, low: float, high: float) -> bool:
    """Whether the values between two levels are only noise and shading, with no objects among them."""
    if high == low:
        return True
    scaled = _fill_missing(((channel - low) / (high - low)).clip(0, 1).astype(np.float32))
    structure = cv2.blur(scaled, (4, 4)) - cv2.blur(scaled, (51, 51))
    return bool(np.ptp(np.percentile(structure[::2, ::2], (1, 99))) < _MAX_BACKGROUND_STRUCTURE)


def _fill_missing(channel: np.ndarray) -> np.ndarray:
    """Replace NaN in place: by the local mean in small gaps, and elsewhere by the channel's median."""
    is_missing = np.isnan(channel)
    if not is_missing.any():
        return channel
    background = 0.0 if is_missing.all() else np.median(channel[~is_missing])
    channel[is_missing] = 0
    coverage = cv2.blur((~is_missing).astype(np.float32), (3, 3))[is_missing]
    means = cv2.blur(channel, (3, 3))[is_missing] / np.maximum(coverage, 0.1)
    channel[is_missing] = np.where(coverage > 0.4, means, background)
    return channel


def normalise_intensity(plane: np.ndarray, levels: IntensityRange | None = None) -> np.ndarray:
    """Scale a (C, Y, X) plane by its levels. Flat channels become 0, and what is not sample background."""
    masked = mask_artifacts(plane)
    levels = compute_intensity_range(masked) if levels is None else levels
    result = np.zeros(plane.shape, np.float32)
    for scaled, channel, (low, high) in zip(result, masked, levels.tolist(), strict=True):
        if high > low:
            channel -= low
            channel /= high - low
            if (is_extreme := channel > _MIN_DEBRIS_LEVEL).any():
                np.minimum(channel, 1, out=channel, where=dilate_mask(is_extreme, _HALO_RADII[0]))
            scaled[:] = channel.clip(*_VALUE_RANGE, out=channel)
            is_silhouette = is_binary(scaled)
            _fill_missing(scaled)
            if is_silhouette and np.ptp(scaled) == 1:
                scaled[:] = _render_silhouettes(scaled > 0.5)
    return result


def _render_silhouettes(is_bright: np.ndarray) -> np.ndarray:
    """Render a binary image as a fluorescent stain: the networks take flat regions for background."""
    edges = np.concatenate([is_bright[0], is_bright[-1], is_bright[:, 0], is_bright[:, -1]])
    has_bright_background = min(is_bright.mean(), edges.mean()) > 0.6
    foreground = cv2.GaussianBlur((is_bright != has_bright_background).astype(np.float32), (0, 0), 1)
    grain, noise = np.random.default_rng(0).standard_normal((2, *is_bright.shape), np.float32)
    return foreground * (0.7 + 0.4 * cv2.GaussianBlur(grain, (0, 0), 1.5)) + 0.05 + 0.02 * noise
