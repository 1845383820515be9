"""The sizes that the PyTorch module and the OpenVINO graph share."""

import hashlib
from collections.abc import Mapping

import numpy as np

ENCODER_WIDTHS = (96, 192, 384)
ENCODER_DEPTHS = (3, 3, 9)
DECODER_WIDTHS = (128, 64, 32)
DETAIL_WIDTH = 32
OUTPUT_CHANNELS = 5  # flow in y, flow in x, cell logit, boundary logit, log of the relative cell size
NORM_EPSILON = 1e-6
INPUT_RANGE = (-1.0, 5.0)
INPUT_MEAN = 0.4
INPUT_GAIN = 3.0
SHAPES_DIGEST = "6a3f5a4d9a1ba0b5"
"""`compute_shapes_digest` of the PyTorch module's state, so that a file is validated without PyTorch."""


def compute_shapes_digest(weights: Mapping[str, np.ndarray]) -> str:
    shapes = sorted((name, array.shape) for name, array in weights.items())
    return hashlib.sha256(repr(shapes).encode()).hexdigest()[:16]
