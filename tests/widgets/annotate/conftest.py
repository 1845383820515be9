"""An `AnnotationController` on real files, with in-memory substitutes for the viewer's layers."""

from unittest.mock import create_autospec

import numpy as np
import pytest
from synchronous_jobs import SynchronousJobRunner

from napari_fedcell.annotation.writer import AnnotationWriter
from napari_fedcell.widgets.annotate.controller import AnnotationController, AnnotationView


class FakeCellLayer:
    """It records protected pixels, but does not merge corrections as the real one does."""

    axes = "YX"
    is_open = True
    is_editable_plane = True

    def __init__(self, labels, image=None):
        self.labels = labels
        self.image = image
        self.image_layer = None
        self.provenance = None
        self.flows = None
        self.cell_channel = None
        self.is_corrected = False
        self.protected_mask = np.zeros(labels.shape, bool)

    def protect_pixels(self, mask):
        self.protected_mask |= mask

    def find_erased(self):
        return self.protected_mask & (self.labels == 0)

    def apply_prediction(self, labels, jobs, on_done):
        self.labels = labels
        on_done(False)


class FakeLayerManager:
    def show_labels(self, labels, image_name):
        return FakeCellLayer(labels)

    def has_image_of(self, cell_layer):
        return True

    def get_scene_index(self, image_layer):
        return 0

    def get_visible_plane(self, image, image_layer):
        return {}

    def get_view_centre(self, image_layer):
        return 0.0, 0.0

    def ignore_call(self, *arguments, **options):
        pass

    attach_layers = activate_labels = clear_layers = show_image = show_window = ignore_call


@pytest.fixture
def create_cell_layer():
    return FakeCellLayer


@pytest.fixture
def jobs():
    return SynchronousJobRunner()


@pytest.fixture
def controller(jobs, image_directory):
    """A controller with the first image of `image_directory` open."""
    writer = AnnotationWriter(on_saved=lambda: None, on_failed=lambda message: None)
    controller = AnnotationController(
        create_autospec(AnnotationView, instance=True), FakeLayerManager(), jobs, writer
    )
    controller.open_directory(image_directory)
    yield controller
    writer.flush()
