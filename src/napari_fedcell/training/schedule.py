"""The learning-rate schedule. The server uses it too, so it must not import torch."""

import math

WARM_UP_FRACTION = 0.05


def compute_learning_rate_factor(position: float) -> float:
    """The fraction of the full learning rate at a position from 0 to 1: a warm-up, then a cosine decay."""
    return min(position / WARM_UP_FRACTION, (1 + math.cos(math.pi * position)) / 2)
