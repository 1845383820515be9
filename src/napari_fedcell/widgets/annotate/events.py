"""Turns napari's events and the writer thread's callbacks into Qt signals on the main thread."""

from typing import TYPE_CHECKING, Any

from qtpy.QtCore import QObject, QTimer, Signal

from napari_fedcell.widgets.common.cell_layer import CellLayer

if TYPE_CHECKING:
    import napari

SLIDER_DEBOUNCE_MILLISECONDS = 100


class AnnotationEvents(QObject):
    """It has no Qt parent, because the writer thread may emit after the panel is destroyed."""

    labels_changed = Signal()
    sliders_moved = Signal()
    layer_removed = Signal()
    saved = Signal()
    save_failed = Signal(str)

    def __init__(self, viewer: "napari.Viewer") -> None:
        super().__init__()
        self._cell_layer: CellLayer | None = None
        self._edit_timer = QTimer(self, singleShot=True, interval=0)
        self._edit_timer.timeout.connect(self.labels_changed)
        self._slider_timer = QTimer(self, singleShot=True, interval=SLIDER_DEBOUNCE_MILLISECONDS)
        self._slider_timer.timeout.connect(self.sliders_moved)
        viewer.dims.events.current_step.connect(self._on_slider_moved)
        viewer.layers.events.removed.connect(self._on_layer_removed)

    def watch_cell_layer(self, cell_layer: CellLayer | None) -> None:
        if self._cell_layer is not None:
            self._edit_timer.stop()
            self._cell_layer.layer.events.paint.disconnect(self._on_edit)
            self._cell_layer.layer.events.set_data.disconnect(self._on_edit)
        self._cell_layer = cell_layer
        if cell_layer is not None:
            cell_layer.layer.events.paint.connect(self._on_edit)
            cell_layer.layer.events.set_data.connect(self._on_edit)  # an undo emits only this redraw

    def emit_saved(self) -> None:
        self.saved.emit()

    def emit_save_failed(self, message: str) -> None:
        self.save_failed.emit(message)

    def _on_edit(self) -> None:
        self._edit_timer.start()

    def _on_slider_moved(self) -> None:
        self._slider_timer.start()

    def _on_layer_removed(self, event: Any) -> None:
        if self._cell_layer and event.value in (self._cell_layer.layer, self._cell_layer.image_layer):
            self.layer_removed.emit()
