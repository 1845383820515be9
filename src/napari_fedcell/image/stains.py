"""Detect an RGB image that holds two stains in two of its colours."""

import numpy as np

_BLUE = 2
_MAX_SAMPLE_COUNT = 2**18
_EMPTY_LEVEL_FRACTION = 0.2  # of the weaker stain's range; JPEG leaks into an empty colour
_SINGLE_STAIN_CORRELATION = 0.97  # a cyan, magenta or yellow lookup table copies one stain into two colours
_BLUE_COVERAGE_WEIGHT = 0.5  # blue is nuclear by convention, unless it covers far more than the other stain


def find_stain_channels(rgb: np.ndarray) -> tuple[int, ...]:
    """The indices (cell, nucleus) if `rgb` (3, Y, X) has two stains and one empty colour, otherwise ()."""
    samples = rgb.reshape(3, -1)
    samples = samples[:, :: samples.shape[1] // _MAX_SAMPLE_COUNT + 1].astype(np.float64)
    samples = samples[:, np.isfinite(samples).all(axis=0)]
    # Near-white pixels may be a burnt-in scale bar or text, which would hide the empty colour.
    samples = samples[:, samples.min(axis=0) < 0.8 * samples.max(initial=0)]
    if not samples.size:
        return ()
    low, high = np.percentile(samples, (1, 99.8), axis=1)
    empty_index = int(np.argmin(high))
    indices = [index for index in range(3) if index != empty_index]
    ranges = (high - low)[indices]
    if ranges.min() <= 0 or high[empty_index] > _EMPTY_LEVEL_FRACTION * ranges.min():
        return ()
    if np.corrcoef(samples[indices])[0, 1] > _SINGLE_STAIN_CORRELATION:
        return ()
    # Nuclei lie inside cells, so their stain covers the smaller fraction of the image.
    coverage = np.clip(samples[indices] - low[indices, None], 0, ranges[:, None]).mean(axis=1) / ranges
    if indices[1] == _BLUE:
        coverage[1] *= _BLUE_COVERAGE_WEIGHT
    return tuple(indices if coverage[0] >= coverage[1] else reversed(indices))
