"""Strategies that ignore extreme values."""

import math
from typing import Literal

import numpy as np
from pydantic import Field

from napari_fedcell.federation.strategies.base import Strategy


class Median(Strategy):
    name: Literal["median"] = "median"

    def aggregate_values(self, values: np.ndarray, client_weights: np.ndarray) -> np.ndarray:
        return _compute_trimmed_mean(values, len(values))


class TrimmedMean(Strategy):
    name: Literal["trimmed-mean"] = "trimmed-mean"
    trim: float = Field(default=0.2, gt=0, lt=0.5)
    """The fraction of labs trimmed at each end, rounded up so that four labs are trimmed too."""

    def aggregate_values(self, values: np.ndarray, client_weights: np.ndarray) -> np.ndarray:
        return _compute_trimmed_mean(values, math.ceil(round(self.trim * len(values), 9)))


def _compute_trimmed_mean(values: np.ndarray, trim_count: int) -> np.ndarray:
    trim_count = min(trim_count, (len(values) - 1) // 2)
    return np.sort(values, axis=0)[trim_count : len(values) - trim_count].mean(0)
