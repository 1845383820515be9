"""A labelled image as the layers that crops are resampled from."""

import numpy as np
from sites import Sample, convert_rgb_to_grey

from napari_fedcell.segmentation.cell_sizes import measure_cell_sizes
from napari_fedcell.segmentation.targets import compute_target_flows

LAYER_COUNT = 6  # cell channel, nuclear channel, flow y, flow x, label, log cell size
MAX_LABEL = 2047  # float16 represents integers exactly up to 2048


def encode_sample(sample: Sample) -> np.ndarray:
    """The layers as float16 (Y, X, LAYER_COUNT)."""
    labels = sample.labels
    log_sizes = np.log(measure_cell_sizes(labels))[labels]
    wrapped_labels = np.where(labels > 0, labels % MAX_LABEL + 1, 0)
    planes = convert_rgb_to_grey(sample.planes).clip(-20, 40)
    planes = np.pad(planes, ((0, 2 - len(planes)), (0, 0), (0, 0)))
    return np.stack([*planes, *compute_target_flows(labels), wrapped_labels, log_sizes], -1, dtype=np.float16)
