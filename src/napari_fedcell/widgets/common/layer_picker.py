"""A combo box that tracks the viewer's layers."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from qtpy.QtCore import QTimer, Signal
from qtpy.QtWidgets import QWidget

from napari_fedcell.widgets.common import controls

if TYPE_CHECKING:
    import napari
    from napari.layers import Layer


class LayerPicker(QWidget):
    """Lists the result of `list_layers`, and selects a layer when it is added or activated."""

    selection_changed = Signal()

    def __init__(
        self, viewer: "napari.Viewer", list_layers: Callable[[], list["Layer"]], tooltip: str
    ) -> None:
        super().__init__()
        self._viewer = viewer
        self._list_layers = list_layers
        self._layers: list[Layer] = []
        self.layer: Layer | None = None
        self.combo_box = controls.create_combo_box(tooltip)
        self.combo_box.activated.connect(lambda index: self.select_layer(self._layers[index]))
        controls.create_column(self, self.combo_box)
        # Coalesce the events of one event-loop iteration.
        self._refresh_timer = QTimer(self, singleShot=True, interval=0)
        self._refresh_timer.timeout.connect(self.refresh_layers)
        events = viewer.layers.events
        for event in (events.inserted, events.removed, events.renamed, viewer.layers.selection.events.active):
            event.connect(self._schedule_refresh)
        self._active: Layer | None = None
        self.refresh_layers()

    def select_layer(self, layer: "Layer | None") -> None:
        self.combo_box.setCurrentIndex(self._layers.index(layer) if layer in self._layers else -1)
        if layer is not self.layer:
            self.layer = layer
            self.selection_changed.emit()

    def refresh_layers(self) -> None:
        previous_layers = self._layers
        self._layers = self._list_layers()
        active = self._viewer.layers.selection.active
        previous_active = self._active
        self._active = active
        controls.set_combo_items(self.combo_box, {layer.name: None for layer in self._layers}, None)
        added_layers = [layer for layer in self._layers if layer not in previous_layers]
        candidates = [
            active if active is not previous_active else None,
            *added_layers[::-1],
            self.layer,
            *self._layers[::-1],
        ]
        self.select_layer(next((layer for layer in candidates if layer in self._layers), None))

    def _schedule_refresh(self) -> None:
        self._refresh_timer.start()
