from types import SimpleNamespace

import numpy as np
import pytest
from synchronous_jobs import SynchronousJobRunner

from napari_fedcell.image.image import Image
from napari_fedcell.models.store import load_model
from napari_fedcell.segmentation.pipeline import segment_image
from napari_fedcell.segmentation.segmenter import Segmenter
from napari_fedcell.segmentation.settings import SegmentSettings
from napari_fedcell.widgets.common.layer_image import ImageLayerSnapshot
from napari_fedcell.widgets.segment.controller import LayerAction, SegmentController, choose_layer_action


class RecordingView:
    def __init__(self):
        self.settings = SegmentSettings(diameter=24)
        self.displayed_labels = []
        self.job_runner = SynchronousJobRunner()
        self.controller = SegmentController(self.job_runner, lambda: self.settings, self.display_output)

    def display_output(self, output):
        self.displayed_labels.append(output.labels_layer_data[0])
        self.controller.accept_output(output)

    def segment_pixels(self, pixels, nucleus_pixels=None):
        nuclei = None if nucleus_pixels is None else create_snapshot(nucleus_pixels, "DAPI")
        self.controller.start_segmentation(create_snapshot(pixels, "dish"), lambda: "starter", nuclei)


def create_snapshot(pixels, name):
    return ImageLayerSnapshot(None, pixels, name, False, [None] * pixels.ndim, None, None)


def compute_expected_labels(pixels, **thresholds):
    settings = SegmentSettings(diameter=24, **thresholds)
    return segment_image(Image.from_array(pixels), load_model("starter"), settings).labels


@pytest.fixture
def view():
    return RecordingView()


def test_the_output_equals_that_of_the_pipeline(view, generated_cells):
    view.segment_pixels(generated_cells[0])
    assert view.controller.output.labels_layer_data[0].max() > 5
    np.testing.assert_array_equal(view.displayed_labels, [compute_expected_labels(generated_cells[0])])
    assert view.job_runner.message.startswith("Segmented with starter.")
    assert view.controller.output.estimated_diameter is None
    assert not view.controller.output.replacement_layer_data


def test_a_threshold_is_applied_without_running_the_network(view, generated_cells, monkeypatch):
    expected = compute_expected_labels(generated_cells[0], cell_threshold=2.0)
    view.segment_pixels(generated_cells[0])
    monkeypatch.setattr(Segmenter, "_run_jobs", None)
    view.settings = SegmentSettings(diameter=99, cell_threshold=2.0)
    view.controller.recompute_masks()
    assert not np.array_equal(view.displayed_labels[0], expected)
    np.testing.assert_array_equal(view.displayed_labels[1], expected)
    assert view.controller.output.provenance.settings == SegmentSettings(diameter=24, cell_threshold=2.0)


def test_a_threshold_changed_during_a_job_is_applied_after_it(view, generated_cells):
    view.segment_pixels(generated_cells[0])
    view.job_runner.is_busy = True
    view.settings = SegmentSettings(min_size=10**6)
    view.controller.recompute_masks()
    assert len(view.displayed_labels) == 1
    view.job_runner.is_busy = False
    view.controller.accept_output(view.controller.output)
    assert not view.displayed_labels[1].any()


def test_the_output_is_discarded_when_another_image_is_selected(view, generated_cells):
    pixels = generated_cells[0]
    view.segment_pixels(pixels)
    view.controller.discard_stale_output(pixels)
    assert view.controller.output is not None
    view.controller.discard_stale_output(pixels.copy())
    assert view.controller.output is None
    assert view.job_runner.message == ""


def test_a_trailing_channel_axis_needs_replacement_layers(view, generated_cells):
    view.segment_pixels(np.stack([generated_cells[0]] * 2, axis=-1))
    shapes = [pixels.shape for pixels, _, _ in view.controller.output.replacement_layer_data]
    assert shapes == [generated_cells[0].shape] * 2


def test_invalid_input_is_reported_and_nothing_is_displayed(view):
    view.controller.start_segmentation(None, lambda: "starter")
    assert "Open an image first" in view.job_runner.message
    view.segment_pixels(np.zeros((5, 32, 32)))
    assert "dish has shape (5, 32, 32) and no axis metadata" in view.job_runner.message
    view.segment_pixels(np.zeros((32, 32)), np.zeros((16, 32)))
    assert "DAPI has axes YX and shape (16, 32)" in view.job_runner.message
    assert not view.displayed_labels


@pytest.mark.parametrize(
    ("is_locked", "is_editable_plane", "edit_count", "expected"),
    [
        (False, True, 3, LayerAction.MERGE),
        (True, True, 0, LayerAction.HIDE),
        (False, False, 3, LayerAction.HIDE),
        (False, False, 0, LayerAction.REMOVE),
    ],
)
def test_only_an_unedited_layer_is_removed(is_locked, is_editable_plane, edit_count, expected):
    previous = SimpleNamespace(
        is_locked=is_locked, is_editable_plane=is_editable_plane, edit_count=edit_count
    )
    assert choose_layer_action(previous) is expected
