"""What the segmenter needs from an inference runtime."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from napari_fedcell.segmentation.masks import FlowIntegrator

InferenceFunction = Callable[[np.ndarray], np.ndarray]
"""From inputs (N, 2, Y, X) to outputs (N, 3 or more, Y, X)."""


class InferenceBackend(Protocol):
    pixels_per_batch: int
    """The batch size in pixels that saturates the device; 0 means one tile at a time."""
    flow_integrator: FlowIntegrator

    def select_network(
        self, get_sample: Callable[[], np.ndarray] | None = None, pixel_count: int = 0
    ) -> InferenceFunction:
        """The fastest network that is accurate on `pixel_count` pixels like the sample, or on any input."""
