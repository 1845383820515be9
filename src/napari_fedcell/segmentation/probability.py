"""The logistic function, so that segmenting does not import scipy.special."""

import numpy as np


def convert_to_probabilities(logits: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):  # the limit, 0, is correct
        return 1 / (1 + np.exp(-logits))
