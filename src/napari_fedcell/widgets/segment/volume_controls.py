"""The Segment panel's controls for Z-stacks: the method, and the tools that correct 3D cells."""

from typing import TYPE_CHECKING, Any

import numpy as np
from qtpy.QtCore import QObject, Signal
from qtpy.QtWidgets import QLabel, QWidget

from napari_fedcell.image.image import Image
from napari_fedcell.widgets.annotate.toolbar import AnnotationToolbar
from napari_fedcell.widgets.annotate.tools import TOOL_KEYS
from napari_fedcell.widgets.common import controls
from napari_fedcell.widgets.common.cell_layer import CellLayer
from napari_fedcell.widgets.segment.volume_autosave import VolumeAutosave
from napari_fedcell.widgets.segment.volume_tools import VolumeSession, VolumeToolController

if TYPE_CHECKING:
    import napari

FIELDS_BY_METHOD: dict[str, dict[str, Any]] = {
    "automatic": {},
    "3D, from orthogonal planes": {"volume": "orthogonal"},
    "stitch the planes": {"volume": "stitch"},
    "maximum projection": {"project": "max"},
}


class VolumeOptions(QWidget):
    """Visible for a Z-stack, and while a method other than the default is selected."""

    def __init__(self) -> None:
        super().__init__()
        self.method_box = controls.create_combo_box(
            "How a Z-stack is segmented. automatic selects 3D or stitching by its plane spacing and depth."
        )
        self.method_box.addItems(list(FIELDS_BY_METHOD))
        controls.create_column(self, controls.create_row(QLabel("Z-stack"), self.method_box, stretch=1))
        self.hide()

    @property
    def fields(self) -> dict[str, Any]:
        """The fields of `SegmentSettings` that the selected method sets."""
        return FIELDS_BY_METHOD[self.method_box.currentText()]

    def show_image(self, image: Image | None) -> None:
        self.setVisible(bool(self.fields) or (image is not None and "Z" in image.label_axes))


class VolumeEditWatcher(QObject):
    """Passes each edit of a layer to `autosave`, for as long as the layer exists."""

    save_failed = Signal(str)

    def __init__(self, cells: CellLayer, autosave: VolumeAutosave) -> None:
        super().__init__()
        layer = cells.layer

        # Unlike a bound method, a closure is referenced strongly by the layer's events.
        def enqueue_labels() -> None:
            if isinstance(layer.data, np.ndarray):
                autosave.enqueue_labels(layer.data, self.save_failed.emit)

        layer.events.labels_update.connect(enqueue_labels)
        layer.events.paint.connect(enqueue_labels)
        layer.events.set_data.connect(enqueue_labels)  # the only event that an undo emits


class VolumeToolbar(AnnotationToolbar):
    def __init__(self, viewer: "napari.Viewer") -> None:
        super().__init__(viewer, VolumeToolController())
        self.hide()

    def set_cell_layer(self, cells: CellLayer | None) -> None:
        """Attach the tools to `cells` if they are a volume in memory, and hide them otherwise."""
        if self._session is not None:
            for tool in self.buttons:
                self._session.cell_layer.layer.bind_key(TOOL_KEYS[tool], None, overwrite=True)
        self.select_tool(None)
        if cells and "Z" in cells.axes and isinstance(cells.layer.data, np.ndarray):
            self.attach_session(VolumeSession(cells))
            for tool in self.buttons:
                cells.layer.bind_key(
                    TOOL_KEYS[tool], lambda _, tool=tool: self.toggle_tool(tool), overwrite=True
                )
        else:
            self.attach_session(None)
        self.setVisible(self._session is not None)
