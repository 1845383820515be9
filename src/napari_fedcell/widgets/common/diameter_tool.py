"""A disc that shows the cell diameter on the image, and sets it by a drag across a cell."""

import math
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

import numpy as np
from qtpy.QtWidgets import QWidget

from napari_fedcell.segmentation.settings import MIN_DIAMETER_PIXELS
from napari_fedcell.widgets.common import controls, layers, strokes
from napari_fedcell.widgets.common.clicks import CLICK_TOLERANCE_PIXELS
from napari_fedcell.widgets.common.image_options import DiameterBox

if TYPE_CHECKING:
    import napari
    from napari.layers import Layer, Points

DISC_LAYER_NAME = "cell diameter"
DISC_COLOUR = (0.0, 0.9, 1.0)  # absent from the colormap of the measurements
HINT = "Drag across a typical cell to set the diameter. Click to move the disc."


class DiameterTool(QWidget):
    """A diameter box beside a toggle. While that is checked, the disc's layer has the mouse."""

    def __init__(
        self, viewer: "napari.Viewer", box: DiameterBox, get_image_layer: Callable[[], "Layer | None"]
    ) -> None:
        super().__init__()
        self.disc_layer: Points | None = None
        self._viewer = viewer
        self._box = box
        self._get_image_layer = get_image_layer
        self._previous_active_layer: Layer | None = None
        self.button = controls.create_button(
            "Show disc", f"Show the diameter on the image. {HINT}", self._toggle_disc
        )
        controls.make_checkable(self.button)
        self.hint_label = controls.MessageLabel()
        controls.create_column(self, controls.create_row(box, self.button, stretch=0), self.hint_label)
        box.valueChanged.connect(self._resize_disc)
        box.estimate_changed.connect(self._resize_disc)
        viewer.layers.events.removed.connect(self._on_layer_removed)

    def hide_disc(self) -> None:
        disc_layer = self.disc_layer
        self.disc_layer = None
        self.button.setChecked(False)
        self.hint_label.setText("")
        if disc_layer is not None:
            was_active = self._viewer.layers.selection.active is disc_layer
            layers.remove_layers(self._viewer, [disc_layer])
            if was_active and self._previous_active_layer in self._viewer.layers:
                self._viewer.layers.selection.active = self._previous_active_layer
        self._previous_active_layer = None

    def align_disc(self) -> None:
        """Give the disc the pixel size of the current image layer, and move it to the centre of the view."""
        image_layer = self._get_image_layer()
        if self.disc_layer is None or image_layer is None:
            return self.hide_disc()
        layers.apply_transform_options(self.disc_layer, _get_disc_transform(image_layer))
        self.disc_layer.data = np.array([self._viewer.scene.camera.center[-2:]]) / self.disc_layer.scale

    def _toggle_disc(self) -> None:
        image_layer = self._get_image_layer()
        if self.disc_layer is not None or image_layer is None:
            return self.hide_disc()
        self._previous_active_layer = self._viewer.layers.selection.active
        transform = _get_disc_transform(image_layer)
        self.disc_layer = self._viewer.add_points(
            np.array([self._viewer.scene.camera.center[-2:]]) / transform["scale"],
            name=DISC_LAYER_NAME,
            size=self._box.displayed_diameter,
            face_color=[(*DISC_COLOUR, 0.45)],
            border_width=0,
            **transform,
        )
        self.disc_layer.editable = False
        self.disc_layer.mouse_pan = False
        self.disc_layer.cursor = "cross"
        self.disc_layer.mouse_drag_callbacks.append(self._on_drag)
        self.hint_label.setText(HINT)

    def _on_drag(self, layer: "Points", event: Any) -> Generator[None, None, None]:
        if layer.mouse_pan or event.button != strokes.LEFT_MOUSE_BUTTON:
            return
        press_position = np.array(event.pos)

        def show_stroke(stroke: np.ndarray) -> None:
            layer.data = stroke[[0, -1]].mean(axis=0, keepdims=True)
            if np.abs(event.pos - press_position).max() > CLICK_TOLERANCE_PIXELS:
                self._box.setValue(max(math.dist(stroke[0], stroke[-1]), MIN_DIAMETER_PIXELS))

        show_stroke((yield from strokes.record_drag(layer, event, show_stroke)))

    def _resize_disc(self) -> None:
        if self.disc_layer is not None:
            self.disc_layer.size = self._box.displayed_diameter

    def _on_layer_removed(self, event: Any) -> None:
        if event.value is self.disc_layer:
            self.hide_disc()


def _get_disc_transform(image_layer: "Layer") -> dict[str, Any]:
    # The diameter is that of a disc of the cell's area, so non-square pixels count by their mean size.
    pixel_size = math.sqrt(abs(np.prod(image_layer.scale[-2:])))
    return {
        "scale": (pixel_size, pixel_size),
        "units": image_layer.units[-2:],
        "axis_labels": image_layer.axis_labels[-2:],
    }
