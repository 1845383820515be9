"""Shows the network's flows or its cell probability between an image and its cells."""

from enum import StrEnum
from typing import TYPE_CHECKING, Any

import numpy as np
from qtpy.QtCore import QTimer
from qtpy.QtWidgets import QWidget

from napari_fedcell.widgets.common import controls, layers
from napari_fedcell.widgets.common.jobs import JobBar

if TYPE_CHECKING:
    import napari
    from napari.layers import Layer

    from napari_fedcell.segmentation.masks import Flows
    from napari_fedcell.widgets.common.cell_layer import CellLayer


class Background(StrEnum):
    IMAGE = "Image"
    FLOWS = "Flows"
    PROBABILITY = "Cell probability"


class FlowSelector(QWidget):
    """A combo box of `Background`. It is disabled for cells without cached flows."""

    def __init__(self, viewer: "napari.Viewer") -> None:
        super().__init__()
        self.layer: Layer | None = None
        self._viewer = viewer
        self._cells: CellLayer | None = None
        self._flows: Flows | None = None
        self.combo_box = controls.create_combo_box(
            "What is displayed under the cells, after one plane has been predicted. In the flows, the hue is "
            "the direction towards a cell's centre. The cell probability goes from 0 (black) to 1 (white)."
        )
        self.combo_box.addItems([background.value for background in Background])
        self.combo_box.setEnabled(False)
        self.combo_box.activated.connect(self._update_layer)
        self._job_bar = JobBar()
        controls.create_column(self, self.combo_box, self._job_bar).layout().setSpacing(0)
        # Deferred, because a new threshold clears and restores the flows, and napari may be removing layers.
        self._sync_timer = QTimer(self, singleShot=True, interval=0)
        self._sync_timer.timeout.connect(self._sync_flows)
        viewer.layers.events.removed.connect(self._on_layer_removed)

    def set_cell_layer(self, cells: "CellLayer | None") -> None:
        if self._cells is not None:
            self._cells.flows_changed.disconnect(self._schedule_sync)
            self._cells.layer.events.visible.disconnect(self._schedule_sync)
        self._cells = cells
        if cells is not None:
            cells.flows_changed.connect(self._schedule_sync)
            cells.layer.events.visible.connect(self._schedule_sync)
        self._schedule_sync()

    def show_image(self) -> None:
        self.combo_box.setCurrentText(Background.IMAGE)
        self._remove_layer()

    def _schedule_sync(self) -> None:
        self._sync_timer.start()

    def _sync_flows(self) -> None:
        cells = self._cells
        flows = cells.flows if cells and cells.is_open and cells.layer.visible else None
        if flows is not self._flows:
            self._flows = flows
            self.combo_box.setEnabled(flows is not None)
            self._update_layer()

    def _update_layer(self) -> None:
        self._remove_layer()
        background = Background(self.combo_box.currentText())
        cells = self._cells
        flows = self._flows
        if cells is None or flows is None or background == Background.IMAGE:
            return

        def add_layer(result: tuple[np.ndarray, dict[str, Any]]) -> None:
            if flows is not self._flows or background != self.combo_box.currentText() or not cells.is_open:
                return
            from napari.layers import Image

            pixels, options = result
            options |= layers.get_transform_options(cells.layer, 2)
            self.layer = Image(
                pixels, name=background.lower(), metadata={layers.DERIVED_KEY: True}, **options
            )
            with layers.preserve_active_layer(self._viewer):
                self._viewer.layers.insert(self._viewer.layers.index(cells.layer), self.layer)

        self._job_bar.start_job(lambda _: _render_background(flows, background), add_layer, message="")

    def _remove_layer(self) -> None:
        if (layer := self.layer) is not None:
            self.layer = None
            layers.remove_layers(self._viewer, [layer])

    def _on_layer_removed(self, event: Any) -> None:
        if event.value is self.layer:
            self.layer = None
            self.combo_box.setCurrentText(Background.IMAGE)
        self._schedule_sync()


def _render_background(flows: "Flows", background: Background) -> tuple[np.ndarray, dict[str, Any]]:
    """The pixels, in the shape of the labels, and the options of an image layer."""
    import cv2

    from napari_fedcell.segmentation.masks import FLOW_SCALE
    from napari_fedcell.segmentation.probability import convert_to_probabilities

    height, width = flows.label_shape or flows.field.shape[1:]
    flow_y, flow_x, logits = (cv2.resize(channel, (width, height)) for channel in flows.field[:3])
    if background == Background.PROBABILITY:
        return convert_to_probabilities(logits), {"rgb": False, "contrast_limits": (0, 1)}
    magnitude, degrees = cv2.cartToPolar(flow_x, flow_y, angleInDegrees=True)
    hsv = np.dstack([degrees, np.ones_like(degrees), np.minimum(magnitude / FLOW_SCALE, 1)])
    return cv2.convertScaleAbs(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB), alpha=255), {"rgb": True}
