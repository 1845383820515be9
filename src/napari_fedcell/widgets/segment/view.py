"""The view of the Segment panel: one button from an image to cells coloured by their spindle index."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, get_args

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QCheckBox, QSpinBox, QWidget
from superqt import QLabeledDoubleSlider

from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import Image
from napari_fedcell.segmentation.settings import SegmentSettings
from napari_fedcell.utils.extras import has_research_tasks
from napari_fedcell.utils.storage import Device
from napari_fedcell.widgets.common import controls, layers
from napari_fedcell.widgets.common.cell_layer import CellLayer, get_cell_layer, list_cell_layers
from napari_fedcell.widgets.common.colours import SPINDLE_INDEX_COLUMN
from napari_fedcell.widgets.common.diameter_tool import DiameterTool
from napari_fedcell.widgets.common.flow_selector import FlowSelector
from napari_fedcell.widgets.common.image_options import DiameterBox, ImageOptions
from napari_fedcell.widgets.common.jobs import JobBar
from napari_fedcell.widgets.common.layer_data import (
    METADATA_KEY,
    LayerData,
    create_image_layer_data,
    get_full_resolution_data,
)
from napari_fedcell.widgets.common.layer_image import ImageLayerSnapshot
from napari_fedcell.widgets.common.layer_picker import LayerPicker
from napari_fedcell.widgets.common.model_picker import ModelPicker
from napari_fedcell.widgets.common.open_file import FileOpener
from napari_fedcell.widgets.common.summary import CellSummary
from napari_fedcell.widgets.predict.view import open_predict_panel
from napari_fedcell.widgets.segment.batch_section import BatchSection
from napari_fedcell.widgets.segment.controller import (
    LayerAction,
    SegmentController,
    SegmentOutput,
    choose_layer_action,
)
from napari_fedcell.widgets.segment.volume_controls import VolumeEditWatcher, VolumeOptions, VolumeToolbar

if TYPE_CHECKING:
    import napari
    from napari.layers import Layer

DEFAULT_SETTINGS = SegmentSettings()


class SegmentWidget(controls.Panel):
    def __init__(self, napari_viewer: "napari.Viewer") -> None:
        super().__init__(napari_viewer)
        self.cell_layer: CellLayer | None = None
        self._selected_layer: Layer | None = None
        self.job_bar = JobBar()
        self.controller = SegmentController(self.job_bar, self.get_settings, self._display_output)
        self._build_controls()
        self._build_layout()
        self._inspect_selected_layer()

    def _build_controls(self) -> None:
        self.image_picker = LayerPicker(
            self.viewer, lambda: layers.get_image_layers(self.viewer), "The image to segment"
        )
        self.image_picker.selection_changed.connect(self._inspect_selected_layer)
        self.file_opener = FileOpener(self.viewer)
        self.image_options = ImageOptions()
        self.image_options.axes_selected.connect(self.set_axes)
        self.model_picker = ModelPicker()
        self.diameter_box = DiameterBox()
        self.diameter_tool = DiameterTool(self.viewer, self.diameter_box, lambda: self.image_picker.layer)
        self.flow_selector = FlowSelector(self.viewer)
        self.volume_options = VolumeOptions()
        self.volume_toolbar = VolumeToolbar(self.viewer)
        self.volume_toolbar.message_changed.connect(self._show_tool_message)
        self.track_box = QCheckBox("Track the cells", visible=False)
        self.track_box.setToolTip(
            "Use one cell diameter for all frames, then follow the cells in the Track panel"
        )
        self.segment_button = controls.create_button(
            "Segment", "Find the cells in the image", self.start_segmentation, main=True
        )
        self.read_job_bar = JobBar()
        self.summary = CellSummary()
        self.cell_threshold = self._create_threshold_slider(
            -6, 6, DEFAULT_SETTINGS.cell_threshold, "Lower finds more and larger cells"
        )
        self.flow_threshold = self._create_threshold_slider(
            0.1, 1.5, DEFAULT_SETTINGS.flow_threshold, "Higher keeps cells of less plausible shape"
        )
        self.min_size = QSpinBox(
            maximum=10**6, value=DEFAULT_SETTINGS.min_size, suffix=" px", keyboardTracking=False
        )
        self.min_size.setToolTip("Discard objects with a smaller area")
        self.min_size.valueChanged.connect(lambda: self.controller.recompute_masks())
        self.device = controls.create_combo_box(
            "Where the network runs. auto takes a graphics card if there is one."
        )
        self.device.addItems(get_args(Device))
        self.correct_button = controls.create_button(
            "Correct…",
            "Correct these cells, and save them for training or federation",
            self.open_annotation_panel,
        )
        self.measure_button = controls.create_button(
            "Measure…", "The table, plots and exports", self.open_measure_panel
        )
        self.batch_section = BatchSection(self.model_picker.get_selected_name, self.get_settings)

    def _build_layout(self) -> None:
        open_tooltip = "Open a microscope file with its axes, scenes, channel names and pixel size"
        image_row = controls.create_row(
            self.image_picker,
            controls.create_button("Open…", open_tooltip, self.file_opener.prompt_for_file),
            stretch=0,
        )
        outlines_button = controls.create_button(
            "Outlines", "Switch between outlines and filled cells", self._toggle_outlines
        )
        self.results = controls.create_column(
            QWidget(),
            self.summary,
            self.volume_toolbar,
            controls.create_form({"Under the cells": self.flow_selector}),
            controls.create_row(outlines_button, self.correct_button, self.measure_button),
        )
        self.results.hide()
        advanced_fields = {
            "Cell threshold": self.cell_threshold,
            "Flow threshold": self.flow_threshold,
            "Smallest cell": self.min_size,
            "Device": self.device,
        }
        self.add_items(
            controls.create_form({"Image": image_row}),
            self.file_opener,
            self.read_job_bar,
            self.image_options,
            self.volume_options,
            self.model_picker,
            controls.create_form({"Cell diameter": self.diameter_tool}),
            self.track_box,
            self.segment_button,
            self.job_bar,
            self.results,
            controls.create_collapsible(
                "Too few or too many cells?",
                "Thresholds, which act at once",
                controls.create_form(advanced_fields),
            ),
            controls.create_collapsible(
                "Segment a whole folder", "With the model and settings above", self.batch_section
            ),
        )
        self.main_layout.addStretch()
        if has_research_tasks():
            tooltip = "Apply a model for brain lesions or for grading H&E tissue"
            self.add_items(
                controls.create_button(
                    "Lesions and grades…", tooltip, lambda: open_predict_panel(self.viewer)
                )
            )

    def _create_threshold_slider(
        self, minimum: float, maximum: float, value: float, tooltip: str
    ) -> QLabeledDoubleSlider:
        slider = QLabeledDoubleSlider(Qt.Orientation.Horizontal)
        slider.setRange(minimum, maximum)
        slider.setSingleStep(0.05)
        slider.setValue(value)
        slider.setToolTip(tooltip)
        slider.valueChanged.connect(lambda: self.controller.recompute_masks())
        return slider

    def get_settings(self) -> SegmentSettings:
        return SegmentSettings(
            diameter=self.diameter_box.diameter,
            channels=self.image_options.channels,
            flow_threshold=round(self.flow_threshold.value(), 2),
            cell_threshold=round(self.cell_threshold.value(), 2),
            min_size=self.min_size.value(),
            device=self.device.currentText(),
            **self.volume_options.fields,
        )

    def start_segmentation(self) -> None:
        self.diameter_tool.hide_disc()
        self.image_picker.refresh_layers()
        layer = self.image_picker.layer
        nucleus_layer = next(
            (other for other in self.viewer.layers if other.name == self.image_options.nucleus_layer), None
        )
        self.controller.start_segmentation(
            None if layer is None else ImageLayerSnapshot.from_layer(layer),
            self.model_picker.get_selected_name,
            None if nucleus_layer is None else ImageLayerSnapshot.from_layer(nucleus_layer),
            is_tracked=self.track_box.isChecked(),
        )
        if layer is None:
            self.job_bar.clear_message_when(lambda: self.image_picker.layer is not None)

    def set_axes(self, axes: str) -> None:
        """Replace the selected layer by layers that interpret its dimensions as `axes`."""
        if (layer := self.image_picker.layer) is None:
            return
        source = ImageLayerSnapshot.from_layer(layer)
        self.job_bar.cancel_job()

        def replace_layer(layer_data: list[LayerData]) -> None:
            if layer in self.viewer.layers:
                layers.replace_image(self.viewer, layer, layer_data)
                self.job_bar.show_message("")

        self.read_job_bar.start_job(
            lambda _: create_image_layer_data(source.read_image(axes), source.scene),
            replace_layer,
            message="",
        )

    def open_annotation_panel(self) -> None:
        if self.cell_layer and self.cell_layer.is_open:
            self.volume_toolbar.select_tool(None)
            self.diameter_tool.hide_disc()
            self.flow_selector.show_image()
            controls.open_panel(self.viewer, "Annotate and train").import_cell_layer(self.cell_layer)

    def open_measure_panel(self) -> None:
        if self.cell_layer and self.cell_layer.is_open:
            labels_picker = controls.open_panel(self.viewer, "Measure").labels_picker
            labels_picker.refresh_layers()
            labels_picker.select_layer(self.cell_layer.layer)

    def on_close(self) -> None:
        self.diameter_tool.hide_disc()
        self.flow_selector.show_image()
        self.volume_toolbar.set_cell_layer(None)

    def _show_tool_message(self, message: str) -> None:
        if not self.job_bar.is_busy:
            self.job_bar.show_message(message)

    def _toggle_outlines(self) -> None:
        if self.cell_layer and self.cell_layer.is_open:
            self.cell_layer.toggle_outlines()

    def _inspect_selected_layer(self) -> None:
        """Show the axes and channels of the selected layer, and hide the output of any other."""
        if self._selected_layer is not None:
            self._selected_layer.events.data.disconnect(self._inspect_selected_layer)
        layer = self.image_picker.layer
        self._selected_layer = layer
        self.diameter_tool.align_disc()
        self.controller.discard_stale_output(None if layer is None else get_full_resolution_data(layer))
        if self.controller.output is None:
            self.results.hide()
            self.volume_toolbar.set_cell_layer(None)
            self.flow_selector.set_cell_layer(None)
            self.diameter_box.show_estimate(None)
        if layer is None:
            self.volume_options.show_image(None)
            return self.image_options.show_image(None)
        layer.events.data.connect(self._inspect_selected_layer)
        source = ImageLayerSnapshot.from_layer(layer)
        same_shape_names = [
            other.name
            for other in layers.get_image_layers(self.viewer)
            if other is not layer and get_full_resolution_data(other).shape == source.pixels.shape
        ]

        def show_options(image: Image) -> None:
            self.image_options.show_image(image, None, same_shape_names)
            self.volume_options.show_image(image)
            self.track_box.setVisible("T" in image.label_axes)
            if image.path:
                self.batch_section.suggest_directory(image.path.parent)

        self.read_job_bar.start_job(lambda _: source.read_image(), show_options, message="")

    def _display_output(self, output: SegmentOutput) -> None:
        layer = output.source_layer
        if layer not in self.viewer.layers or get_full_resolution_data(layer) is not output.source_pixels:
            raise FedcellError(
                f"The layer '{layer.name}' was removed or modified during segmentation. Press Segment again."
            )
        if output.replacement_layer_data:
            layer = layers.replace_image(self.viewer, layer, output.replacement_layer_data)
        elif output.projection_layer_data:
            layer = self._add_projection(layer, output.projection_layer_data)
        if layer is not output.source_layer:
            output = replace(
                output,
                source_layer=layer,
                source_pixels=get_full_resolution_data(layer),
                replacement_layer_data=[],
                projection_layer_data=[],
            )
        overlays = [
            cells
            for cells in list_cell_layers(self.viewer)
            if cells.provenance and cells.is_overlay_of(layer)
        ]
        same_channel_overlays = [cells for cells in overlays if cells.cell_channel == output.cell_channel]
        if same_channel_overlays:
            previous = same_channel_overlays[-1]
            match choose_layer_action(previous):
                case LayerAction.MERGE:
                    show_merged = partial(self._show_cells, previous, output)
                    return previous.apply_prediction(output.labels_layer_data[0], self.job_bar, show_merged)
                case LayerAction.REMOVE:
                    self.viewer.layers.remove(previous.layer)
                case LayerAction.HIDE:
                    previous.layer.visible = False
        name = output.format_layer_name(include_channel=len(same_channel_overlays) < len(overlays))
        self._show_cells(self._add_cell_layer(output, name), output, has_corrections=False)

    def _add_projection(self, stack_layer: "Layer", layer_data: list[LayerData]) -> "Layer":
        """Hide the stack, and select the first layer of its projection."""
        for layer in layers.get_channel_layers(self.viewer, stack_layer):
            layer.visible = False
        for _, options, _ in layer_data:
            time_axis_count = len(options["axis_labels"]) - 2
            options["scale"] = [1.0] * time_axis_count + list(stack_layer.scale[-2:])
            options["translate"] = [0.0] * time_axis_count + list(stack_layer.translate[-2:])
            options["units"] = ["pixel"] * time_axis_count + list(stack_layer.units[-2:])
        projection_layer = layers.add_layers(self.viewer, layer_data)[0]
        self.image_picker.refresh_layers()
        self.image_picker.select_layer(projection_layer)
        return projection_layer

    def _add_cell_layer(self, output: SegmentOutput, name: str) -> CellLayer:
        axes = output.image.label_axes
        labels, options, _ = output.labels_layer_data
        options = options | layers.get_transform_options(output.source_layer, len(axes))
        layer = self.viewer.add_labels(labels, name=name, metadata={METADATA_KEY: axes}, **options)
        cells = get_cell_layer(self.viewer, layer)
        cells.colour_by = SPINDLE_INDEX_COLUMN
        cells.mark_as_predicted()
        if output.autosave:
            cells.edit_count = int(output.autosave.has_restored_corrections)
            VolumeEditWatcher(cells, output.autosave).save_failed.connect(self.job_bar.show_error)
        return cells

    def _show_cells(self, cells: CellLayer, output: SegmentOutput, has_corrections: bool) -> None:
        if self.cell_layer is not None and not self.cell_layer.is_locked:
            self.cell_layer.flows = None  # up to 20 bytes per pixel, for each image that was segmented
        self.cell_layer = cells
        cells.flows = output.flows
        self.flow_selector.set_cell_layer(cells)
        cells.set_image(output.image, output.source_layer)
        cells.provenance = output.provenance
        cells.cell_channel = output.cell_channel
        cells.is_prediction = True
        cells.layer.visible = True
        cells.start_measuring()
        self.diameter_box.show_estimate(output.estimated_diameter)
        self.summary.set_cell_layer(cells, output.empty_text)
        self.volume_toolbar.set_cell_layer(cells)
        self.results.show()
        self.controller.accept_output(output, has_corrections=has_corrections)
        if self.track_box.isChecked() and cells.axes[0] == "T":
            track_panel = controls.open_panel(self.viewer, "Track")
            track_panel.labels_picker.refresh_layers()
            track_panel.labels_picker.select_layer(cells.layer)
            track_panel.start_tracking()
