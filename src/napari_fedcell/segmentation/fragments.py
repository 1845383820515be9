"""Mask building for a network that also predicts outlines.

The flows of a long cell have several sinks, since its centre is beyond the network's view. The predicted
outlines tell which adjacent fragments are one cell.
"""

import cv2
import numpy as np

from napari_fedcell.image.run_length import find_connected_components
from napari_fedcell.segmentation.probability import convert_to_probabilities

MAX_MEDIAN_BOUNDARY_PROBABILITY = 0.1
MAX_MEAN_BOUNDARY_PROBABILITY = 0.15
MIN_DIAMETER_RATIO = 0.45
UNCERTAINTY_SCALE = 4 / 3  # the default flow threshold of 0.4 keeps cells of a mean probability from 0.7


def merge_fragments(fragments: np.ndarray, is_cell: np.ndarray, boundary_logits: np.ndarray) -> np.ndarray:
    """Join adjacent (Y, X) labels, and the cell pixels without a label, where no outline separates them."""
    is_unassigned = is_cell & (fragments == 0)
    remainder = cv2.connectedComponents(is_unassigned.view(np.uint8), connectivity=4)[1]
    fragments = np.where(is_unassigned, remainder + fragments.max(), fragments)
    return merge_adjacent_labels(fragments, is_cell, boundary_logits)


def merge_adjacent_labels(
    fragments: np.ndarray, is_cell: np.ndarray, boundary_logits: np.ndarray
) -> np.ndarray:
    """Join the labels of a plane or a volume whose contact has no outline."""
    count = int(fragments.max()) + 1
    keys = []
    logits = []
    for axis in range(fragments.ndim):
        first = (slice(None),) * axis + (slice(1, None),)
        second = (slice(None),) * axis + (slice(None, -1),)
        is_contact = (fragments[first] != fragments[second]) & is_cell[first] & is_cell[second]
        low, high = np.sort([fragments[first][is_contact], fragments[second][is_contact]], axis=0)
        keys.append(low.astype(np.int64) * count + high)
        logits.append(np.maximum(boundary_logits[first][is_contact], boundary_logits[second][is_contact]))
    pairs, pair_indices = np.unique(np.concatenate(keys), return_inverse=True)
    probabilities = convert_to_probabilities(np.concatenate(logits))
    lengths = np.bincount(pair_indices)
    # The median ignores the cell's own outline at the two ends of a contact across a thin cell.
    has_low_median = np.bincount(pair_indices, probabilities < MAX_MEDIAN_BOUNDARY_PROBABILITY) >= lengths / 2
    has_low_mean = np.bincount(pair_indices, probabilities) < MAX_MEAN_BOUNDARY_PROBABILITY * lengths
    first_labels, second_labels = np.divmod(pairs[has_low_median | has_low_mean], count)
    return find_connected_components(count, first_labels, second_labels).astype(np.int32).take(fragments)


def compute_uncertainties(labels: np.ndarray, cell_logits: np.ndarray) -> np.ndarray:
    """By label, the mean probability that its pixels are background, scaled to serve as a flow error."""
    is_cell = labels > 0
    background_probabilities = convert_to_probabilities(-cell_logits[is_cell])
    return UNCERTAINTY_SCALE * _average_by_label(labels[is_cell], background_probabilities)


def find_undersized_masks(labels: np.ndarray, log_sizes: np.ndarray, diameter: float) -> np.ndarray:
    """By label, whether a mask is much smaller than the cell size predicted in it: a stray fragment."""
    is_cell = labels > 0
    mask_diameters = np.sqrt(4 / np.pi * np.bincount(labels[is_cell], minlength=1))
    cell_sizes = diameter * np.exp(_average_by_label(labels[is_cell], log_sizes[is_cell]))
    return mask_diameters < MIN_DIAMETER_RATIO * cell_sizes


def _average_by_label(labels: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.bincount(labels, values, 1) / np.bincount(labels, minlength=1).clip(1)
