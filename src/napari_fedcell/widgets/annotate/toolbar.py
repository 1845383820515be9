"""The tool buttons and the mouse handling of the Annotate panel. Edits go into napari's undo history."""

from collections.abc import Generator, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from qtpy.QtCore import Qt, Signal
from qtpy.QtGui import QShowEvent
from qtpy.QtWidgets import QPushButton, QWidget

from napari_fedcell.annotation.editing import LabelEdit
from napari_fedcell.annotation.prompts import Prompt
from napari_fedcell.errors import FedcellError
from napari_fedcell.widgets.annotate.tools import (
    TOOL_HINTS,
    TOOL_KEYS,
    EditSession,
    Tool,
    ToolController,
    create_box_outline,
)
from napari_fedcell.widgets.common import controls, layers, strokes
from napari_fedcell.widgets.common.clicks import CLICK_TOLERANCE_PIXELS

if TYPE_CHECKING:
    import napari
    from napari.layers import Labels, Vectors

OVERLAY_LAYER_NAME = "regions and strokes"


class AnnotationToolbar(QWidget):
    """A row of buttons, of which at most one is checked. With none, the mouse pans the image."""

    message_changed = Signal(str)
    add_requested = Signal(object)  # a `Prompt`, or None when the Add tool becomes active

    def __init__(self, viewer: "napari.Viewer", controller: ToolController | None = None) -> None:
        super().__init__()
        self._viewer = viewer
        self._session: EditSession | None = None
        self._overlay: Vectors | None = None
        self.controller = controller or ToolController()
        self.buttons: dict[Tool, QPushButton] = {}
        for tool in self.controller.tools:
            tooltip = f"{TOOL_HINTS[tool]} Key: {TOOL_KEYS[tool]}"
            self.buttons[tool] = controls.create_button(tool.value, tooltip, partial(self.toggle_tool, tool))
            controls.make_checkable(self.buttons[tool])
        self.undo_button = controls.create_button("Undo", "Undo the last edit. Key: Ctrl+Z", self._undo_edit)
        self.setStyleSheet("QPushButton { padding: 4px 2px; }")
        self.hint_label = controls.MessageLabel()
        self.hint_label.setAlignment(Qt.AlignmentFlag.AlignTop)
        button_row = controls.create_row(*self.buttons.values(), self.undo_button)
        controls.create_column(self, button_row, self.hint_label)
        self.select_tool(None)

    def showEvent(self, event: QShowEvent) -> None:
        super().showEvent(event)
        line_height = self.hint_label.fontMetrics().lineSpacing()  # the theme's font is set only now
        self.hint_label.setMinimumHeight(2 * line_height + 4)

    def attach_session(self, session: EditSession | None) -> None:
        """Handle the mouse on this session's layer, and restore the previous layer."""
        if self._session is not None:
            layer = self._session.cell_layer.layer
            layer.mouse_drag_callbacks.remove(self._on_drag)
            layer.events.mode.disconnect(self._on_mode_changed)
            layer.bind_key("Space", None, overwrite=True)
            layer.mouse_pan = layer.mode == "pan_zoom"
            layer.cursor = "standard"
        self._session = session
        if session is not None:
            layer = session.cell_layer.layer
            layer.mouse_drag_callbacks.append(self._on_drag)
            layer.events.mode.connect(self._on_mode_changed)
        self.select_tool(self.controller.active_tool)

    def toggle_tool(self, tool: Tool) -> None:
        self.select_tool(None if tool == self.controller.active_tool else tool)

    def select_tool(self, tool: Tool | None) -> None:
        self.controller.select_tool(tool)
        for button_tool, button in self.buttons.items():
            button.setChecked(button_tool == tool)
        self.hint_label.setText(self.controller.hint)
        self._draw_overlay()
        if self._session is None:
            return
        layer = self._session.cell_layer.layer
        if tool:
            layer.mode = "pan_zoom"
            layer.visible = True
            self._viewer.layers.selection.active = layer
        if tool == Tool.ADD:
            self.add_requested.emit(None)
        layer.bind_key("Space", self._pan_while_pressed if tool else None, overwrite=True)
        if layer.mode == "pan_zoom":
            layer.mouse_pan = not tool
            layer.cursor = "cross" if tool else "standard"

    def apply_edits(self, edits: list[LabelEdit]) -> None:
        """Write `edits` to the session's layer as one undo step."""
        if self._session is None or not edits:
            return
        layer = self._session.cell_layer.layer
        if any(edit.label > np.iinfo(layer.data.dtype).max for edit in edits):
            layer.data = layer.data.astype(np.uint32)
        with layer.block_history():
            for edit in edits:
                layer.data_setitem(edit.indices, edit.label)

    def _pan_while_pressed(self, layer: "Labels") -> Iterator[None]:
        layer.mouse_pan = True
        yield
        layer.mouse_pan = not self.controller.active_tool

    def _on_mode_changed(self, event: Any) -> None:
        if self.controller.active_tool and event.mode != "pan_zoom":  # one of napari's tools is selected
            self.select_tool(None)

    def _undo_edit(self) -> None:
        if self._session is not None:
            self._session.cell_layer.layer.undo()

    def _on_drag(self, layer: "Labels", event: Any) -> Generator[None, None, None]:
        if not self.controller.active_tool or layer.mouse_pan or event.button != strokes.LEFT_MOUSE_BUTTON:
            return
        session = self._session
        tool = self.controller.active_tool
        is_box = tool == Tool.REGION or (tool == Tool.ADD and "Shift" not in event.modifiers)
        stroke = yield from strokes.record_drag(
            layer, event, partial(self._draw_overlay, is_box=is_box), layer.ndim
        )
        if session is not None and session is self._session and self.controller.active_tool:
            if self.controller.active_tool == Tool.ADD:
                screen_scale = self._viewer.scene.camera.zoom * np.abs(layer.scale)
                self.add_requested.emit(_create_prompt(stroke, screen_scale, is_box=is_box))
            try:
                self.apply_edits(self.controller.process_stroke(session, stroke))
                self.message_changed.emit("")
            except FedcellError as error:
                self.message_changed.emit(str(error))
        self.hint_label.setText(self.controller.hint)
        self._draw_overlay()

    def _draw_overlay(self, stroke: np.ndarray | None = None, *, is_box: bool = False) -> None:
        """Show the regions and the current stroke, in a layer that is created on first use."""
        session = self._session
        viewer = self._viewer
        if session and self._overlay is not None and self._overlay.ndim != session.cell_layer.layer.ndim:
            layers.remove_layers(viewer, [self._overlay])
        if self._overlay not in viewer.layers:
            self._overlay = None
            if session and (self.controller.active_tool or session.regions):
                layer = session.cell_layer.layer
                self._overlay = strokes.add_line_layer(viewer, OVERLAY_LAYER_NAME, layer, layer.ndim)
                viewer.layers.selection.active = layer
        if self._overlay is None:
            return
        if session and stroke is None:
            transform = layers.get_transform_options(session.cell_layer.layer, self._overlay.ndim)
            layers.apply_transform_options(self._overlay, transform)
        if stroke is not None and is_box:
            stroke = create_box_outline(stroke[0], stroke[-1])
        strokes.show_lines(viewer, self._overlay, session.regions if session else (), stroke)


def _create_prompt(stroke: np.ndarray, screen_scale: np.ndarray, *, is_box: bool) -> Prompt:
    """`screen_scale` is the (y, x) size of a pixel on screen. A box without area counts as a stroke."""
    if (np.ptp(stroke, axis=0) * screen_scale).max() <= CLICK_TOLERANCE_PIXELS:
        return Prompt(stroke[:1])
    corners = stroke[[0, -1]]
    if is_box and (np.ptp(corners, axis=0) * screen_scale).min() > CLICK_TOLERANCE_PIXELS:
        return Prompt(corners, is_box=True)
    return Prompt(stroke)
