from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from napari_fedcell.annotation import windows
from napari_fedcell.annotation.records import Annotation, AnnotationStatus
from napari_fedcell.annotation.windows import Box, PlaneWindow, list_tiles
from napari_fedcell.image.outlines import fill_polygons

INNER_LABEL = 500
CROSSING_LABEL = 70
OUTSIDE_LABEL = 65_535


@pytest.fixture(autouse=True, scope="module")
def use_small_tiles():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(windows, "MAX_TILE_SIZE_PIXELS", 20)
        monkeypatch.setattr(windows, "WINDOW_MARGIN_PIXELS", 5)
        yield


@pytest.fixture
def plane():
    """The central window covers rows and columns 15 to 44."""
    labels = np.zeros((60, 60), np.int32)
    labels[25:30, 25:30] = INNER_LABEL
    labels[25:30, 35:55] = CROSSING_LABEL
    labels[:5, :5] = OUTSIDE_LABEL
    erased = np.zeros(labels.shape, bool)
    erased[50:, :3] = True
    return Annotation(labels, AnnotationStatus.DRAFT, (Box(0, 20, 0, 20).polygon,), erased)


def merge_labels(window, labels):
    return window.merge_annotation(replace(window.annotation, labels=labels))


@pytest.mark.parametrize("shape", [(60, 60), (41, 7), (1, 100)])
def test_the_tiles_cover_each_pixel_once(shape):
    coverage = sum(fill_polygons([tile.polygon], shape).astype(int) for tile in list_tiles(shape))
    assert (coverage == 1).all()


@settings(max_examples=30, deadline=None)
@given(st.integers(0, 1000), st.tuples(st.floats(-99, 99), st.floats(-99, 99)))
def test_an_unedited_window_restores_its_plane(seed, position):
    """The labels are sparse, and most have several components."""
    generator = np.random.default_rng(seed)
    labels = np.kron(generator.integers(0, 30, (10, 9)) ** 4, np.ones((6, 7), int))
    plane = Annotation(labels, AnnotationStatus.REGIONS, (Box(3, 9, 4, 50).polygon,), labels == 0)
    window = PlaneWindow(plane, position)
    merged = window.merge_annotation(window.annotation)
    np.testing.assert_array_equal(merged.labels, labels)
    np.testing.assert_array_equal(merged.erased, plane.erased)
    assert (merged.status, merged.regions) == (plane.status, plane.regions)


def test_a_new_cell_gets_a_label_that_the_plane_does_not_use(plane):
    window = PlaneWindow(plane)
    labels = window.annotation.labels.copy()
    labels[:3, :3] = labels.max() + 1
    expected = plane.labels.copy()
    expected[15:18, 15:18] = OUTSIDE_LABEL + 1
    np.testing.assert_array_equal(merge_labels(window, labels).labels, expected)


def test_a_crossing_cell_is_deleted_as_a_whole(plane):
    window = PlaneWindow(plane)
    labels = window.annotation.labels
    merged = merge_labels(window, labels * (labels != labels[12, -1]))
    np.testing.assert_array_equal(merged.labels, plane.labels * (plane.labels != CROSSING_LABEL))
    assert merged.erased[25:30, 45:55].all()
    assert merged.erased[50:, :3].all()


def test_a_crossing_cell_is_merged_as_a_whole(plane):
    window = PlaneWindow(plane)
    labels = window.annotation.labels
    merged = merge_labels(window, np.where(labels > 0, labels[12, 12], 0))
    np.testing.assert_array_equal(
        merged.labels, np.where(plane.labels == CROSSING_LABEL, INNER_LABEL, plane.labels)
    )


def test_the_outside_of_a_split_cell_stays_with_the_part_on_the_border(plane):
    window = PlaneWindow(plane)
    labels = window.annotation.labels.copy()
    labels[10:15, -2:] = labels.max() + 1
    merged = merge_labels(window, labels).labels
    assert (merged[25:30, 35:43] == CROSSING_LABEL).all()
    assert (merged[25:30, 43:55] == OUTSIDE_LABEL + 1).all()


def test_the_outside_of_a_cell_survives_erasing_its_border_pixels(plane):
    window = PlaneWindow(plane)
    labels = window.annotation.labels.copy()
    labels[:, -1] = 0
    merged = merge_labels(window, labels).labels
    assert (merged[25:30, 45:55] == OUTSIDE_LABEL + 1).all()
