"""Label arrays with known shapes, for the tests of files and measurements."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays


def create_ellipse_mask(shape, centre, radii, degrees=0.0):
    """A boolean ellipse with (y, x) radii, rotated anticlockwise on the screen."""
    y, x = np.indices(shape) - np.reshape(centre, (2, 1, 1))
    cos = np.cos(np.radians(degrees))
    sin = np.sin(np.radians(degrees))
    return ((y * cos + x * sin) / radii[0]) ** 2 + ((x * cos - y * sin) / radii[1]) ** 2 <= 1


def create_five_cell_labels():
    """Labels 1-3 are round, 4 is elongated, and 5 is elongated and cut by the border."""
    labels = np.zeros((64, 80), np.uint16)
    cells = [
        ((12, 12), (7, 7)),
        ((12, 34), (6, 8)),
        ((14, 60), (8, 8)),
        ((36, 36), (4, 20)),
        ((62, 40), (4, 25)),
    ]
    for label, (centre, radii) in enumerate(cells, 1):
        labels[create_ellipse_mask(labels.shape, centre, radii)] = label
    return labels


def is_same_segmentation(first, second):
    """Whether two arrays hold the same cells, regardless of label values."""
    pair_count = np.unique(np.stack([first.ravel(), second.ravel()]), axis=1).shape[1]
    return np.array_equal(first > 0, second > 0) and pair_count == len(np.unique(first)) == len(
        np.unique(second)
    )


def create_labels_strategy(shape=None, dimensions=2):
    """Random labels, full of holes, corner contacts and separate components."""
    shape = shape or array_shapes(min_dims=dimensions, max_dims=dimensions, min_side=1, max_side=9)
    return arrays(np.int32, shape, elements=st.sampled_from([0, 0, 1, 1, 2, 7, 900]), fill=st.nothing())
