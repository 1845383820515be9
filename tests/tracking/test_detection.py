import numpy as np
import pytest
from skimage.measure import regionprops

from napari_fedcell.errors import Cancelled, FedcellError
from napari_fedcell.image.lazy_array import LazyArray
from napari_fedcell.tracking.detection import detect_cells

MASKS = np.random.default_rng(0).integers(0, 4, (6, 5, 12, 14))


def test_moments_equal_those_of_scikit_image():
    spacing = np.array([3, 1, 1])
    cells = detect_cells(MASKS[:1], spacing / 2).cells
    for row, region in enumerate(regionprops(MASKS[0], spacing=spacing)):
        covariance = np.cov(region.coords_scaled.T, bias=True) + np.diag(spacing**2) / 12
        assert cells.sizes[row] == region.area
        np.testing.assert_allclose(cells.centroids[row], region.centroid)
        np.testing.assert_allclose(cells.covariances[row], covariance)


def test_cancelled_detection_resumes_and_reads_one_frame_at_a_time(tmp_path):
    frame_ranges = []

    def read_box(box):
        frame_ranges.append((box[0].start, box[0].stop))
        return MASKS[box]

    def cancel_at_frame_4(progress):
        if progress.done == 4:
            raise Cancelled

    checkpoint = {}
    with pytest.raises(Cancelled):
        detect_cells(MASKS, progress=cancel_at_frame_4, checkpoint=checkpoint)
    resumed = detect_cells(LazyArray(tmp_path, MASKS.shape, MASKS.dtype, read_box), checkpoint=checkpoint)
    assert sorted(frame_ranges) == [(3, 4), (4, 5), (5, 6)]
    expected = detect_cells(MASKS)
    np.testing.assert_equal(vars(resumed.cells), vars(expected.cells))
    np.testing.assert_equal({**vars(resumed), "cells": None}, {**vars(expected), "cells": None})


@pytest.mark.parametrize(
    ("masks", "spacing", "message"),
    [(MASKS[0, 0], None, "TYX"), (MASKS, (1, 1), "3 positive"), (MASKS, (0, 1, 1), "3 positive")],
)
def test_invalid_input_is_refused(masks, spacing, message):
    with pytest.raises(FedcellError, match=message):
        detect_cells(masks, spacing)
