"""The Track panel: follow cells through a time-lapse, inspect a track, and correct it."""

from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from qtpy.QtWidgets import QDoubleSpinBox, QPushButton, QWidget

from napari_fedcell.annotation.track_corrections import CorrectionKind
from napari_fedcell.measurement.morphology import format_column_title
from napari_fedcell.widgets.common import controls, layers
from napari_fedcell.widgets.common.cell_layer import get_cell_layer
from napari_fedcell.widgets.common.clicks import wait_for_click
from napari_fedcell.widgets.common.exports import ExportButton
from napari_fedcell.widgets.common.jobs import JobBar
from napari_fedcell.widgets.common.layer_data import PATH_KEY
from napari_fedcell.widgets.common.layer_image import ImageLayerSnapshot
from napari_fedcell.widgets.common.layer_picker import LayerPicker
from napari_fedcell.widgets.common.open_file import FileOpener
from napari_fedcell.widgets.common.plots import TimeCoursePlot
from napari_fedcell.widgets.track.controller import TrackController, TrackOutput
from napari_fedcell.widgets.track.layers import TrackLayers
from napari_fedcell.widgets.track.source import TrackSource, read_time_lapse_layer_data

if TYPE_CHECKING:
    import napari
    from napari.layers import Layer

PLOTTED_COLUMNS = {"Spindle index": "spindle_index", "Area": "area", "Major axis": "major_axis"}


class TrackWidget(controls.Panel):
    def __init__(self, napari_viewer: "napari.Viewer") -> None:
        super().__init__(napari_viewer)
        self.job_bar = JobBar()
        self.export_job_bar = JobBar()
        self.track_layers = TrackLayers(self.viewer)
        self.controller = TrackController(self.job_bar, self._show_output, self._show_selection)
        self._masks_layer: Layer | None = None
        self._transform: dict[str, Any] = {}
        self._create_controls()
        self._create_tools()
        self._create_layout()
        self.viewer.mouse_drag_callbacks.append(self._on_click)
        self.viewer.dims.events.current_step.connect(self._show_frame)
        self.viewer.layers.events.removed.connect(self._on_layer_removed)

    def _create_controls(self) -> None:
        self.labels_picker = LayerPicker(self.viewer, self._list_stacks, "The masks of a time-lapse")
        self.file_opener = FileOpener(self.viewer, read_time_lapse_layer_data)
        self.frame_interval = QDoubleSpinBox(
            decimals=3,
            maximum=10**7,
            suffix=" s",
            specialValueText="from the file",
            toolTip="The time between frames, if the file does not state it. Type 0 to use the file's.",
        )
        self.track_button = controls.create_button(
            "Track", "Follow the cells from frame to frame", self.start_tracking, main=True
        )
        self.summary_label = controls.MessageLabel()
        self.selection_label = controls.MessageLabel()
        self.column_box = controls.create_combo_box("What the plot shows")
        controls.set_combo_items(self.column_box, PLOTTED_COLUMNS, None)
        self.column_box.activated.connect(lambda: self._show_selection())
        self.plot = TimeCoursePlot()
        self.exporter = ExportButton(
            self.controller.create_export_source, self.export_job_bar, has_tracks=True
        )

    def _create_tools(self) -> None:
        self.cut_button = controls.create_button(
            "Cut",
            "End the selected track before this frame, and start a new one",
            lambda: self.controller.cut_track(self._get_frame()),
        )
        self.tool_buttons = {
            CorrectionKind.JOIN: self._create_tool_button(
                CorrectionKind.JOIN, "Join", "Continue the selected track with a cell that you click"
            ),
            CorrectionKind.DIVISION: self._create_tool_button(
                CorrectionKind.DIVISION, "Division", "Divide the selected track into two cells that you click"
            ),
        }
        self.undo_button = controls.create_button(
            "Undo", "Remove the last correction", self.controller.undo_correction
        )

    def _create_tool_button(self, tool: CorrectionKind, text: str, tooltip: str) -> QPushButton:
        controller = self.controller
        button = controls.create_button(
            text, tooltip, lambda: controller.set_tool(None if controller.tool is tool else tool)
        )
        controls.make_checkable(button)
        return button

    def _create_layout(self) -> None:
        open_button = controls.create_button(
            "Open…", "Open a time-lapse or its masks", self.file_opener.prompt_for_file
        )
        fields = {
            "Cells": controls.create_row(self.labels_picker, open_button, stretch=0),
            "Frame interval": self.frame_interval,
        }
        self.results = controls.create_column(
            QWidget(),
            self.summary_label,
            controls.create_row(self.cut_button, *self.tool_buttons.values(), self.undo_button),
            self.selection_label,
            self.column_box,
            self.plot,
            self.exporter,
            self.export_job_bar,
        )
        self.results.hide()
        self.add_items(
            controls.create_form(fields), self.file_opener, self.track_button, self.job_bar, self.results
        )
        self.main_layout.addStretch()

    def on_close(self) -> None:
        if self._on_click in self.viewer.mouse_drag_callbacks:
            self.viewer.mouse_drag_callbacks.remove(self._on_click)
        self.viewer.dims.events.current_step.disconnect(self._show_frame)
        self.viewer.layers.events.removed.disconnect(self._on_layer_removed)

    def start_tracking(self) -> None:
        self.labels_picker.refresh_layers()
        layer = self.labels_picker.layer
        if layer is None:
            self.controller.start_tracking(None)
            return self.job_bar.clear_message_when(lambda: self.labels_picker.layer is not None)
        if layer is not self._masks_layer:
            self.controller.discard_output()
            self.track_layers.remove_layers()
        self._track_layer(layer)

    def _track_layer(self, layer: "Layer") -> None:
        self._masks_layer = layer
        self._transform = layers.get_transform_options(layer, layer.ndim)
        cell_layer = get_cell_layer(self.viewer, layer)
        path = layer.metadata.get(PATH_KEY) or layer.source.path
        candidates = layers.get_image_layers(self.viewer)[::-1]
        if cell_layer.image_layer is not None:
            candidates = [cell_layer.image_layer]
        source = TrackSource(
            cell_layer.create_snapshot(),
            Path(path) if path else None,
            [ImageLayerSnapshot.from_layer(candidate) for candidate in candidates],
        )
        self.controller.start_tracking(source, self.frame_interval.value() or None)

    def _list_stacks(self) -> list["Layer"]:
        return [
            layer
            for layer in layers.filter_layers_by_type(self.viewer, "Labels")
            if layer.ndim > 2 and layer is not self.track_layers.labels_layer
        ]

    def _show_output(self, output: TrackOutput) -> None:
        if self._masks_layer is not None:
            self._masks_layer.visible = False
        self.track_layers.show_output(output, self._transform)
        self.summary_label.setText(output.format_summary())

    def _show_selection(self) -> None:
        controller = self.controller
        self.results.setVisible(controller.output is not None)
        if controller.output is None:
            return
        has_selection = bool(controller.selected_id)
        self.selection_label.setText(controller.describe_selection())
        self.track_layers.highlight_track(controller.selected_id)
        self.cut_button.setEnabled(has_selection)
        for tool, button in self.tool_buttons.items():
            button.setEnabled(has_selection)
            button.setChecked(controller.tool is tool)
        self.undo_button.setEnabled(bool(controller.output.corrections))
        self.column_box.setVisible(has_selection)
        cells = controller.get_selected_cells()
        column = self.column_box.currentData()
        self.plot.show_curve(
            format_column_title(cells, column),
            cells["frame"].to_numpy(),
            cells[column].to_numpy(),
            cells["repaired"].to_numpy(),
            controller.output.sequence.frame_count,
        )
        self._show_frame()

    def _get_frame(self) -> int:
        layer = self.track_layers.labels_layer
        if layer is None or layer not in self.viewer.layers:
            return 0
        return round(layer.world_to_data(self.viewer.dims.point)[0])

    def _show_frame(self) -> None:
        self.plot.set_frame(self._get_frame())

    def _on_layer_removed(self, event: Any) -> None:
        if event.value is self.track_layers.labels_layer:
            self.track_layers.labels_layer = None
            self.controller.discard_output()

    def _on_click(self, viewer: "napari.Viewer", event: Any) -> Generator[None, None, None]:
        is_click = yield from wait_for_click(self.viewer, event)
        layer = self.track_layers.labels_layer
        if is_click and self.is_exposed and layer is not None and self.viewer.dims.ndisplay == 2:
            index = np.round(layer.world_to_data(event.position)).astype(int)
            self.controller.click_point(tuple(index.tolist()))
