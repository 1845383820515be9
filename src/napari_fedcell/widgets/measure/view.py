"""The Measure panel: a table of cells that is linked to the viewer, with exports, regions and comparisons."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

from qtpy.QtWidgets import QCheckBox, QDoubleSpinBox, QWidget

from napari_fedcell.image.labels import convert_to_labels
from napari_fedcell.widgets.common import controls, layer_data, layers
from napari_fedcell.widgets.common.cell_layer import CellLayer, get_cell_layer
from napari_fedcell.widgets.common.clicks import wait_for_click
from napari_fedcell.widgets.common.exports import ExportButton
from napari_fedcell.widgets.common.jobs import JobBar
from napari_fedcell.widgets.common.layer_image import ImageLayerSnapshot
from napari_fedcell.widgets.common.layer_picker import LayerPicker
from napari_fedcell.widgets.common.summary import CellSummary
from napari_fedcell.widgets.common.table import DataFrameView
from napari_fedcell.widgets.measure.comparison_section import ComparisonSection
from napari_fedcell.widgets.measure.controller import (
    MeasureController,
    MeasureOptions,
    get_colour_choices,
    list_table_columns,
)
from napari_fedcell.widgets.measure.region_section import RegionSection

if TYPE_CHECKING:
    import napari

MIN_CELL_SCREEN_PIXELS = 40  # the viewer zooms in until the selected cell has this length
STACK_AXES = {"The planes are depths": "ZYX", "The planes are time points": "TYX"}


class MeasureWidget(controls.Panel):
    """It measures only while it is visible."""

    def __init__(self, napari_viewer: "napari.Viewer") -> None:
        super().__init__(napari_viewer)
        self.job_bar = JobBar()
        self.read_job_bar = JobBar()
        self.controller = MeasureController(self.read_job_bar)
        self._create_options()
        self._create_controls()
        self._create_layout()
        self.viewer.mouse_drag_callbacks.append(self._on_click)

    @property
    def cell_layer(self) -> CellLayer | None:
        return self.controller.cell_layer

    def _create_options(self) -> None:
        self.elongation_threshold = QDoubleSpinBox(
            minimum=1,
            maximum=100,
            singleStep=0.25,
            value=self.controller.options.elongation_threshold,
            keyboardTracking=False,
            toolTip="A cell is elongated when its spindle index, length over width, is above this",
        )
        self.pixel_size = controls.create_pixel_size_box("from the image")
        self.include_border = QCheckBox("Count the shapes of cells cut by the edge")
        self.include_border.setToolTip("They are left out of summaries, as their shape is not the cell's own")
        self.elongation_threshold.valueChanged.connect(self._apply_options)
        self.pixel_size.valueChanged.connect(self._apply_options)
        self.include_border.toggled.connect(self._apply_options)

    def _create_controls(self) -> None:
        viewer = self.viewer
        controller = self.controller
        self.labels_picker = LayerPicker(
            viewer, lambda: layers.filter_layers_by_type(viewer, "Labels"), "The cells to measure"
        )
        self.labels_picker.selection_changed.connect(self._attach_selected_layer)
        self.stack_box = controls.create_combo_box("What the planes of these labels are")
        controls.set_combo_items(self.stack_box, STACK_AXES, None)
        self.stack_box.activated.connect(lambda: controller.set_label_axes(self.stack_box.currentData()))
        self.colour_box = controls.create_combo_box("What the colour of a cell shows")
        self.colour_box.activated.connect(lambda: controller.set_colour_column(self.colour_box.currentData()))
        self.summary = CellSummary()
        self.split_button = controls.create_button(
            "Give each cell its own label", "This mask has one value for all cells", self._split_binary_mask
        )
        self.table = DataFrameView(
            "Click a heading to sort, a row to find its cell, or a cell to find its row"
        )
        self.table.row_selected.connect(self._show_cell)
        self.exporter = ExportButton(controller.create_export_source, self.job_bar)
        self.comparison_section = ComparisonSection()
        self.region_section = RegionSection(viewer)

    def _create_layout(self) -> None:
        self.placeholder_label = controls.MessageLabel(
            "Segment an image, or open its masks, to measure the cells here."
        )
        self.results = controls.create_column(
            QWidget(), self.summary, self.split_button, self.table, self.exporter
        )
        fields = {
            "Cells": self.labels_picker,
            "Colour by": self.colour_box,
            "Elongated above": self.elongation_threshold,
        }
        self.add_items(
            controls.create_form(fields), self.stack_box, self.placeholder_label, self.read_job_bar
        )
        self.main_layout.addWidget(self.results, 100)
        self.comparison_collapsible = controls.create_collapsible(
            "Compare folders", "Conditions, or a whole batch, in a plot", self.comparison_section
        )
        self.region_collapsible = controls.create_collapsible(
            "Count in regions", "Cells inside shapes that you draw", self.region_section
        )
        pixel_size_form = controls.create_form({"Pixel size": self.pixel_size})
        options = controls.create_collapsible(
            "Options", "Pixel size, cells at the edge", pixel_size_form, self.include_border
        )
        self.add_items(self.job_bar, self.region_collapsible, self.comparison_collapsible, options)
        self.main_layout.addStretch(1)
        self.comparison_collapsible.toggled.connect(self._refresh_controls)

    def on_show(self) -> None:
        self._attach_selected_layer()

    def on_close(self) -> None:
        if self._on_click in self.viewer.mouse_drag_callbacks:
            self.viewer.mouse_drag_callbacks.remove(self._on_click)

    def _attach_selected_layer(self) -> None:
        layer = self.labels_picker.layer
        if not self.is_exposed or (self.cell_layer and self.cell_layer.layer is layer):
            return
        if self.cell_layer is not None:
            self.cell_layer.measurements_updated.disconnect(self._refresh_controls)
        cell_layer = None if layer is None else get_cell_layer(self.viewer, layer)
        self.controller.set_cell_layer(cell_layer)
        if cell_layer is not None:
            cell_layer.measurements_updated.connect(self._refresh_controls)
            if cell_layer.image is None:
                topmost_first = layers.get_image_layers(self.viewer)[::-1]
                self.controller.attach_matching_image(
                    [
                        (image_layer, ImageLayerSnapshot.from_layer(image_layer))
                        for image_layer in topmost_first
                    ]
                )
        self.summary.set_cell_layer(cell_layer)
        self._refresh_controls()

    def _apply_options(self) -> None:
        options = MeasureOptions(
            pixel_size=self.pixel_size.value() or None,
            elongation_threshold=self.elongation_threshold.value(),
            include_border=self.include_border.isChecked(),
        )
        self.controller.set_options(options)
        self.comparison_section.controller.set_options(options)

    def _refresh_controls(self) -> None:
        cell_layer = self.cell_layer
        self.placeholder_label.setVisible(cell_layer is None)
        self.region_section.set_cell_layer(cell_layer)
        # A comparison is of other cells than this layer's, and needs the space.
        self.results.setVisible(cell_layer is not None and not self.comparison_collapsible.isExpanded())
        if cell_layer is None:
            return self.stack_box.hide()
        self.split_button.setVisible(cell_layer.is_binary and not cell_layer.layer.multiscale)
        self.stack_box.setVisible(cell_layer.layer.ndim == 3 and cell_layer.provenance is None)
        table = cell_layer.table
        self.table.setEnabled(table is not None)
        if table is not None:
            self.stack_box.setCurrentIndex(self.stack_box.findData(cell_layer.axes))
            self.table.show_table(table, list_table_columns(table, cell_layer.axes))
            self.table.select_row(cell_layer.get_row_index(cell_layer.highlighted_label))
            colour_choices = get_colour_choices(table, cell_layer.axes)
            controls.set_combo_items(self.colour_box, colour_choices, cell_layer.colour_by)

    def _show_cell(self, row_index: int) -> None:
        """Highlight the cell of a table row, and centre the camera on it."""
        cell_layer = self.cell_layer
        location = self.controller.locate_cell(row_index)
        if cell_layer is None or location is None:
            return
        point = cell_layer.layer.data_to_world(location.position)
        for axis in range(-len(point), -2):
            self.viewer.dims.set_point(axis, point[axis])
        camera = self.viewer.scene.camera
        camera.center = point[-2:]
        world_length = location.length * abs(cell_layer.layer.scale[-1])
        camera.zoom = max(camera.zoom, MIN_CELL_SCREEN_PIXELS / world_length)
        cell_layer.highlight_label(location.label)

    def _on_click(self, viewer: "napari.Viewer", event: Any) -> Generator[None, None, None]:
        is_click = yield from wait_for_click(self.viewer, event)
        cell_layer = self.cell_layer
        if cell_layer and self.is_exposed and is_click:
            cell_layer.highlight_label(cell_layer.get_label_at(event.position))
            self.table.select_row(cell_layer.get_row_index(cell_layer.highlighted_label))

    def _split_binary_mask(self) -> None:
        if (cell_layer := self.cell_layer) is None:
            return
        labels = cell_layer.labels
        axes = cell_layer.axes
        options = layers.get_transform_options(cell_layer.layer, len(axes)) | {
            "name": f"{cell_layer.layer.name} cells",
            "metadata": {layer_data.METADATA_KEY: axes},
        }

        def show_labels(data: layer_data.LayerData) -> None:
            cell_layer.layer.visible = False
            layers.add_layers(self.viewer, [data])

        self.job_bar.start_job(
            lambda _: layer_data.create_labels_layer_data(convert_to_labels(labels, axes), **options),
            show_labels,
        )
