"""The part of the Measure panel that counts the cells inside drawn regions."""

from collections.abc import Generator
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from qtpy.QtCore import QTimer
from qtpy.QtWidgets import QWidget

from napari_fedcell.io.tables import write_table
from napari_fedcell.measurement.regions import count_cells_in_regions
from napari_fedcell.widgets.common import controls, layers, strokes
from napari_fedcell.widgets.common.cell_layer import CellLayer
from napari_fedcell.widgets.common.jobs import JobBar
from napari_fedcell.widgets.common.layer_picker import LayerPicker
from napari_fedcell.widgets.common.table import DataFrameView

if TYPE_CHECKING:
    import napari
    from napari.layers import Layer

POLYGONS_METADATA_KEY = "napari-fedcell regions"  # the key of a layer's polygons in its metadata
ELLIPSE_VERTEX_COUNT = 180
COUNT_DEBOUNCE_MILLISECONDS = 100


class RegionSection(QWidget):
    def __init__(self, viewer: "napari.Viewer") -> None:
        super().__init__()
        self._viewer = viewer
        self._cell_layer: CellLayer | None = None
        self._shapes_layer: Layer | None = None
        self.counts = pd.DataFrame()
        self.shapes_picker = LayerPicker(
            viewer, self._list_region_layers, "Regions drawn here, or any shapes layer"
        )
        self.shapes_picker.selection_changed.connect(self._attach_selected_layer)
        self.draw_button = controls.create_button("Draw", "Draw regions on the image", self.toggle_drawing)
        controls.make_checkable(self.draw_button)
        self.hint_label = controls.MessageLabel()
        self.save_button = controls.create_button("Save…", "Save the counts as CSV", self._prompt_for_file)
        self.table = DataFrameView(
            "A cell is in a region when its centre is. Regions are numbered as they were drawn."
        )
        self.job_bar = JobBar()
        self._timer = QTimer(self, singleShot=True, interval=COUNT_DEBOUNCE_MILLISECONDS)
        self._timer.timeout.connect(self._count_cells)
        button_row = controls.create_row(self.shapes_picker, self.draw_button, self.save_button, stretch=0)
        controls.create_column(self, button_row, self.hint_label, self.table, self.job_bar)
        self._attach_selected_layer()

    def set_cell_layer(self, cell_layer: CellLayer | None) -> None:
        self._cell_layer = cell_layer
        self._timer.start()

    def toggle_drawing(self) -> None:
        """While the button is checked, each drag adds a region, and a click removes the last one."""
        layer = self.shapes_picker.layer
        is_drawing = self.draw_button.isChecked()
        if self._cell_layer is None:
            self.draw_button.setChecked(False)
            self.job_bar.show_message("There are no cells to count yet.")
            return self.job_bar.clear_message_when(lambda: self._cell_layer is not None)
        if is_drawing and (layer is None or POLYGONS_METADATA_KEY not in layer.metadata):
            layer = strokes.add_line_layer(self._viewer, "regions to count", self._cell_layer.layer)
            layer.metadata[POLYGONS_METADATA_KEY] = []
            layer.mouse_drag_callbacks.append(self._on_drag)
            self.shapes_picker.refresh_layers()
        if layer is not None and POLYGONS_METADATA_KEY in layer.metadata:
            layer.mouse_pan = not is_drawing
            layer.cursor = "cross" if is_drawing else "standard"
            self._viewer.layers.selection.active = layer if is_drawing else self._cell_layer.layer
        self.hint_label.setText(
            "Drag around a region. A click takes the last one back." if is_drawing else ""
        )

    def _on_drag(self, layer: "Layer", event: Any) -> Generator[None, None, None]:
        if layer.mouse_pan:
            return
        polygons = layer.metadata[POLYGONS_METADATA_KEY]
        stroke = yield from strokes.record_drag(
            layer, event, partial(strokes.show_lines, self._viewer, layer, polygons)
        )
        if len(stroke) > 2 and np.ptp(stroke, axis=0).min() > 2:
            polygons.append(stroke)
        else:
            del polygons[-1:]
        strokes.show_lines(self._viewer, layer, polygons, None)

    def _list_region_layers(self) -> list["Layer"]:
        drawn_layers = [layer for layer in self._viewer.layers if POLYGONS_METADATA_KEY in layer.metadata]
        return layers.filter_layers_by_type(self._viewer, "Shapes") + drawn_layers

    def save_counts(self, path: Path) -> None:
        counts = self.counts
        self.job_bar.start_job(
            lambda _: write_table(path, counts), lambda _: self.job_bar.show_message(f"Wrote {path}.")
        )

    def _prompt_for_file(self) -> None:
        if path := controls.prompt_for_save_path(self, "Save the counts", Path("regions.csv")):
            self.save_counts(path)

    def _attach_selected_layer(self) -> None:
        if self._shapes_layer is not None:
            self._shapes_layer.events.data.disconnect(self._schedule_count)
        self._shapes_layer = self.shapes_picker.layer
        if self._shapes_layer is not None:
            self._shapes_layer.events.data.connect(self._schedule_count)
        self._count_cells()

    def _schedule_count(self) -> None:
        self._timer.start()

    def _count_cells(self) -> None:
        cell_layer = self._cell_layer
        shapes = self._shapes_layer
        regions = _extract_polygons(shapes, cell_layer) if cell_layer and shapes is not None else {}
        if cell_layer is None or cell_layer.table is None or not regions:
            self.job_bar.cancel_job()
            return self._show_counts(pd.DataFrame())
        count_cells = partial(
            count_cells_in_regions,
            cell_layer.table,
            regions,
            cell_layer.labels.shape,
            cell_layer.pixel_size,
            include_border=cell_layer.include_border,
        )
        self.job_bar.start_job(lambda _: count_cells(), self._show_counts, message="")

    def _show_counts(self, counts: pd.DataFrame) -> None:
        self.counts = counts
        self.table.show_table(counts, [name for name in counts if name != "unit"])
        self.table.setVisible(not counts.empty)
        self.save_button.setEnabled(not counts.empty)


def _extract_polygons(shapes: "Layer", cell_layer: CellLayer) -> dict[str, np.ndarray]:
    """The closed shapes as (y, x) vertices in the labels' pixels."""
    polygons: dict[str, np.ndarray] = {}
    drawn_polygons = shapes.metadata.get(POLYGONS_METADATA_KEY)
    outlines = (
        zip(shapes.data, shapes.shape_type, strict=True)
        if drawn_polygons is None
        else zip(drawn_polygons, repeat("polygon"))
    )
    for vertices, shape_type in outlines:
        if shape_type == "ellipse":  # napari stores the corners of the bounding box
            angles = np.linspace(0, 2 * np.pi, ELLIPSE_VERTEX_COUNT, endpoint=False)
            half_axes = (vertices[[1, 3]] - vertices[0]) / 2
            vertices = vertices.mean(axis=0) + np.column_stack([np.cos(angles), np.sin(angles)]) @ half_axes
        if shape_type in ("ellipse", "rectangle", "polygon"):
            world = [shapes.data_to_world(vertex) for vertex in vertices]
            polygons[str(len(polygons) + 1)] = np.array(
                [cell_layer.layer.world_to_data(point)[-2:] for point in world]
            )
    return polygons
