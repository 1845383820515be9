"""Exclusions reach the tables and the methods text, and never move to another cell."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from napari_fedcell.batch.review import list_review_images
from napari_fedcell.errors import FedcellError
from napari_fedcell.io.masks import write_masks
from napari_fedcell.measurement.exclusions import ExclusionRecord, create_cell_exclusion, get_exclusions_path
from napari_fedcell.measurement.mask_files import measure_files
from napari_fedcell.measurement.results import ImageLabels
from napari_fedcell.reporting.sections import format_methods


def draw_cells(label_values=(1, 2, 3)):
    """Three cells with areas of 20, 30 and 40 pixels."""
    labels = np.zeros((40, 40), np.int32)
    for index, label in enumerate(label_values):
        labels[2 + 10 * index : 7 + 10 * index, 5 : 9 + 2 * index] = label
    return labels


@pytest.fixture
def directories(tmp_path):
    for condition in ("control", "treated"):
        for field in "ab":
            write_masks(tmp_path / condition / f"{condition}_{field}_masks.tif", draw_cells())
    return [tmp_path / "control", tmp_path / "treated"]


def exclude_cell(path, label):
    exclusion = create_cell_exclusion(ImageLabels("a", draw_cells()), 0, label, "debris")
    ExclusionRecord(cells=[exclusion]).save_for_masks(path)


def test_an_excluded_image_leaves_the_summary_and_is_stated(directories):
    image = list_review_images(directories[1])[0]
    image.set_exclusion("out of focus", is_blind=True)
    measurements = measure_files(directories)
    assert len(measurements.cells) == 9
    assert len(measurements.compute_summary()) == 3
    methods = format_methods(measurements, None)
    assert "excluded 1 of 4 images (out of focus: 1 in 'treated')" in methods
    assert "conditions and file names hidden" in methods
    image.set_exclusion(None)
    assert len(measure_files(directories).cells) == 12


def test_an_exclusion_follows_its_cell_and_not_its_label(directories):
    path = directories[0] / "control_a_masks.tif"
    exclude_cell(path, 2)
    write_masks(path, draw_cells((2, 7, 1)))
    measurements = measure_files([path])
    assert sorted(measurements.cells["area"]) == [20, 40]
    assert measurements.removed_cells[["label", "reason"]].values.tolist() == [[7, "excluded cell: debris"]]
    assert "hidden" not in measurements.methods_text


def test_an_exclusion_without_its_cell_is_reported_and_kept(directories):
    path = directories[0] / "control_a_masks.tif"
    exclude_cell(path, 2)
    write_masks(path, np.flipud(draw_cells()))
    measurements = measure_files([path])
    assert len(measurements.cells) == 3
    assert "control_a: the exclusion of a cell (debris) was not applied" in measurements.notes[0]
    write_masks(path, draw_cells())
    assert len(measure_files([path]).cells) == 2


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 2**32 - 1), st.integers(0, 1), st.permutations([1, 2, 3]))
def test_only_a_cell_with_the_same_pixels_matches(seed, frame, permutation):
    labels = np.random.default_rng(seed).integers(4, size=(2, 6, 6))
    labels[frame, 3, 3] = 1
    exclusion = create_cell_exclusion(ImageLabels("a", labels, "TYX"), frame, 1, "debris")
    assert (
        exclusion.find_label(ImageLabels("a", np.array([0, *permutation])[labels], "TYX")) == permutation[0]
    )
    labels[frame, 3, 3] = 0
    assert exclusion.find_label(ImageLabels("a", labels, "TYX")) is None


def test_an_exclusion_needs_a_reason(directories):
    with pytest.raises(FedcellError, match="reason is empty"):
        list_review_images(directories[0])[0].set_exclusion("  ")


@pytest.mark.parametrize("content", ["{", '{"format_version": 99}'])
def test_unreadable_exclusions_are_a_failure_and_not_ignored(directories, content):
    path = directories[0] / "control_a_masks.tif"
    exclude_cell(path, 1)
    get_exclusions_path(path).write_text(content)
    measurements = measure_files(directories[:1])
    assert list(measurements.frame_counts) == ["control_b"]
    assert "control_a.exclusions.json" in measurements.failures[0]
