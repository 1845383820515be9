"""Percentiles of 8-bit images from their histograms, which is several times faster than sorting."""

import cv2
import numpy as np


def compute_histogram(image: np.ndarray, channel: int = 0, mask: np.ndarray | None = None) -> np.ndarray:
    """The 256 pixel counts of a uint8 image (Y, X[, C]), where the boolean `mask` (Y, X) is true."""
    selection = None if mask is None else mask.view(np.uint8)
    return cv2.calcHist([image], [channel], selection, [256], [0, 256]).ravel().astype(np.int64)


def compute_percentile(values: np.ndarray, counts: np.ndarray, percent: float) -> float:
    """`np.percentile` of a sample that has each of the ascending `values` as often as in `counts`."""
    cumulative_counts = counts.cumsum()
    last_rank = int(cumulative_counts[-1]) - 1
    rank, fraction = divmod(last_rank * percent / 100, 1)
    low, high = values[cumulative_counts.searchsorted((rank, min(rank + 1, last_rank)), "right")]
    return float(low + (high - low) * fraction)
