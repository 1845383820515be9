"""A labels layer with its measurements and correction state. All panels share one per layer."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from qtpy.QtCore import QObject, QTimer, Signal

from napari_fedcell.image.image import Image, Pixels
from napari_fedcell.image.labels import convert_to_labels
from napari_fedcell.measurement import ELONGATION_THRESHOLD
from napari_fedcell.measurement.morphology import classify_phenotypes, measure_cells
from napari_fedcell.measurement.results import ImageLabels
from napari_fedcell.utils.progress import ProgressCallback
from napari_fedcell.widgets.common.colormaps import ColourScale, create_label_colormap
from napari_fedcell.widgets.common.colours import HIGHLIGHT_COLOUR
from napari_fedcell.widgets.common.job_runner import JobRunner
from napari_fedcell.widgets.common.jobs import JobBar
from napari_fedcell.widgets.common.layer_data import (
    convert_scale_to_micrometres,
    create_editable_copy,
    get_full_resolution_data,
    get_label_axes,
    map_pixel_size_to_axes,
)
from napari_fedcell.widgets.common.outlines import show_outlines
from napari_fedcell.widgets.common.prediction import PredictionProvenance

if TYPE_CHECKING:
    import napari
    import pandas as pd
    from napari.layers import Labels, Layer

    from napari_fedcell.segmentation.masks import Flows


MEASUREMENT_DEBOUNCE_MILLISECONDS = 150

_cell_layers: dict["Layer", "CellLayer"] = {}


def get_cell_layer(viewer: "napari.Viewer", layer: "Labels") -> "CellLayer":
    if layer not in _cell_layers:
        _cell_layers[layer] = CellLayer(viewer, layer)
    return _cell_layers[layer]


def list_cell_layers(viewer: "napari.Viewer") -> list["CellLayer"]:
    return [_cell_layers[layer] for layer in viewer.layers if layer in _cell_layers]


def is_unreviewed_layer(labels: Pixels) -> bool:
    """Return whether `labels` is the data of a layer that holds an unedited prediction."""
    return any(cells.labels is labels and cells.is_unreviewed for cells in _cell_layers.values())


class CellLayer(QObject):
    """Keeps the layer's measurements and colormap current, and tracks manual corrections."""

    measurements_updated = Signal()
    measurement_failed = Signal(str)
    flows_changed = Signal()

    def __init__(self, viewer: "napari.Viewer", layer: "Labels") -> None:
        super().__init__()
        self.viewer = viewer
        self.layer = layer
        self.image: Image | None = None
        self.image_layer: Layer | None = None
        self.provenance: PredictionProvenance | None = None
        self.table: pd.DataFrame | None = None
        self.colour_by: str | None = None
        self.elongation_threshold = ELONGATION_THRESHOLD
        self.include_border = False
        self.pixel_size_override: float | None = None
        self.is_locked = False  # only the annotation panel may replace the labels
        self.is_binary = False  # all cells have one value, so table labels differ from layer values
        self.is_prediction = False  # predicted by a model and not marked as reviewed
        self.cell_channel: int | None = None  # see `get_cell_channel`
        self.highlighted_label = 0
        self.edit_count = 0

        self._flows: Flows | None = None
        self._image_pixels: Pixels = None
        self._predicted_labels: np.ndarray | None = None
        self._protected_mask: np.ndarray | None = None
        self._is_measurement_enabled = False
        self._measured_state: tuple[Any, ...] | None = None
        self._frame = 0
        self._may_set_features = layer.features.empty
        self._categorical_colormap = layer.colormap
        self._has_custom_colormap = False
        self._job_bar = JobBar()
        self._job_bar.error_shown.connect(self.measurement_failed)
        self._debounce_timer = QTimer(self, singleShot=True, interval=MEASUREMENT_DEBOUNCE_MILLISECONDS)
        self._debounce_timer.timeout.connect(self._run_measurement)
        show_outlines(layer)
        self._connections = [
            (layer.events.paint, self._record_edit),
            (layer.events.labels_update, self._record_edit),
            (layer.events.data, self._record_edit),
            (layer.events.set_data, self._schedule_measurement),  # the only event that an undo emits
            (layer.events.scale, self._schedule_measurement),
            (layer.events.units, self._schedule_measurement),
            (viewer.dims.events.current_step, self._update_frame),
            (viewer.layers.events.removed, self._disconnect_layer),
        ]
        for event, callback in self._connections:
            event.connect(callback)

    @property
    def flows(self) -> "Flows | None":
        """The network's output for the displayed prediction, if it is of one plane."""
        return self._flows

    @flows.setter
    def flows(self, flows: "Flows | None") -> None:
        self._flows = flows
        self.flows_changed.emit()

    @property
    def is_open(self) -> bool:
        return _cell_layers.get(self.layer) is self

    @property
    def is_measuring(self) -> bool:
        return self._job_bar.is_busy or self._debounce_timer.isActive()

    @property
    def axes(self) -> str:
        return get_label_axes(self.layer.metadata, self.layer.ndim)

    @property
    def labels(self) -> Pixels:
        return get_full_resolution_data(self.layer)

    @property
    def name(self) -> str:
        return self.image.name if self.image else self.layer.name

    @property
    def pixel_size(self) -> dict[str, float]:
        sizes = map_pixel_size_to_axes(
            self.axes, convert_scale_to_micrometres(self.layer.scale, self.layer.units)
        )
        sizes = sizes or (self.image.pixel_size if self.image else {})
        return sizes | dict.fromkeys("YX", self.pixel_size_override) if self.pixel_size_override else sizes

    @property
    def colour_scale(self) -> ColourScale | None:
        if self.table is None or self.colour_by is None or self.colour_by not in self.table:
            return None
        return ColourScale.from_table(self.table, self.colour_by, self.elongation_threshold)

    @property
    def is_editable_plane(self) -> bool:
        """Whether the labels are one plane in memory, which can be corrected."""
        return self.layer.ndim == 2 and not self.layer.multiscale and isinstance(self.labels, np.ndarray)

    @property
    def is_corrected(self) -> bool:
        return bool(self.edit_count) or (
            self._protected_mask is not None and bool(self._protected_mask.any())
        )

    @property
    def is_unreviewed(self) -> bool:
        return self.is_prediction and not self.is_corrected

    def set_image(self, image: Image, layer: "Layer") -> None:
        """Associate the labels with `image` and with the `layer` that displays it."""
        self.image = image
        self.image_layer = layer
        self._image_pixels = get_full_resolution_data(layer)

    def is_overlay_of(self, layer: "Layer") -> bool:
        return layer is self.image_layer and get_full_resolution_data(layer) is self._image_pixels

    def start_measuring(self) -> None:
        """Measure now, and again after every change."""
        self._is_measurement_enabled = True
        self._debounce_timer.start(0)

    def set_threshold(self, threshold: float) -> None:
        self.elongation_threshold = threshold
        if self.table is not None:
            self.table = classify_phenotypes(self.table, threshold)
            self._publish_table()

    def set_colour_by(self, column: str | None) -> None:
        """Colour by a table column, or by label if `column` is None."""
        self.colour_by = column
        self._update_colormap()
        self.measurements_updated.emit()

    def highlight_label(self, label: int) -> None:
        """Highlight a cell of the current frame; `label=0` clears the highlight."""
        if label != self.highlighted_label:
            self.highlighted_label = label
            self._update_colormap()

    def get_label_at(self, position: Sequence[float]) -> int:
        index = np.round(self.layer.world_to_data(position)).astype(int)
        is_inside = ((index >= 0) & (index < self.labels.shape)).all()
        return int(self.labels[tuple(index)]) if is_inside and not self.is_binary else 0

    def get_row_index(self, label: int) -> int | None:
        """Return the table row index of `label` in the current frame."""
        if self.table is None:
            return None
        rows = np.flatnonzero(
            (self.table["label"] == label) & (self.table["frame"] == self._get_current_frame())
        )
        return int(rows[0]) if len(rows) else None

    def create_snapshot(self) -> Callable[[], ImageLabels]:
        """Capture the current labels; the returned function adds the methods text in a worker."""
        labels = self.labels.copy() if self.is_editable_plane else self.labels
        result = ImageLabels(
            self.name,
            labels,
            self.axes,
            self.pixel_size,
            self._get_matching_image(),
            None,
            self.elongation_threshold,
            self.include_border,
            channels=() if self.cell_channel is None else (self.cell_channel,),
            is_prediction=self.is_unreviewed,
        )
        provenance = self.provenance
        is_corrected = self.is_corrected
        return lambda: (
            result
            if provenance is None
            else replace(result, methods_text=provenance.format_methods(result, is_corrected))
        )

    def toggle_outlines(self) -> None:
        show_outlines(self.layer, not self.layer.contour)

    def mark_as_predicted(self) -> None:
        """Record the current labels as the prediction, so that later differences are corrections."""
        self.edit_count = 0
        if self.is_editable_plane:
            self._predicted_labels = self.labels.copy()

    def find_erased(self) -> np.ndarray:
        """Return a (Y, X) mask of the pixels from which the user removed a label."""
        erased = (
            np.zeros(self.labels.shape, bool)
            if self._predicted_labels is None
            else self._predicted_labels > 0
        )
        if self._protected_mask is not None:
            erased |= self._protected_mask
        return erased & (self.labels == 0)

    def protect_pixels(self, mask: np.ndarray) -> None:
        """Preserve the pixels of the (Y, X) `mask` in every later prediction."""
        self._protected_mask = mask if self._protected_mask is None else self._protected_mask | mask

    def apply_prediction(
        self, predicted: np.ndarray, job_runner: JobRunner, on_done: Callable[[bool], None]
    ) -> None:
        """Replace the labels, except corrected cells. `on_done` receives whether there were any."""
        current_labels = self.labels.copy()
        previous_prediction = self._predicted_labels
        protected_mask = self._protected_mask

        def merge_labels(progress: ProgressCallback) -> tuple[np.ndarray, np.ndarray]:
            from napari_fedcell.annotation.editing import find_corrections
            from napari_fedcell.measurement.corrections import merge_corrections

            corrected_mask = (
                current_labels > 0
                if previous_prediction is None
                else find_corrections(previous_prediction, current_labels)
            )
            corrected_mask = corrected_mask if protected_mask is None else corrected_mask | protected_mask
            return create_editable_copy(
                merge_corrections(predicted, current_labels, corrected_mask)
            ), corrected_mask

        def apply_merged_labels(result: tuple[np.ndarray, np.ndarray]) -> None:
            merged_labels, corrected_mask = result
            if not self.is_open:
                return
            if self._protected_mask is not protected_mask or not np.array_equal(self.labels, current_labels):
                # The labels were edited during the merge.
                return self.apply_prediction(predicted, job_runner, on_done)
            self.replace_labels(merged_labels)
            self._protected_mask = corrected_mask
            on_done(bool(corrected_mask.any()))

        job_runner.start_job(merge_labels, apply_merged_labels, message="Drawing the cells…")

    def replace_labels(self, labels: np.ndarray) -> None:
        mode = self.layer.mode
        self.layer.editable = False  # clears the undo history, which refers to the previous labels
        self.layer.data = labels
        self.layer.editable = True
        self.layer.mode = mode
        self._protected_mask = None
        self.highlighted_label = 0
        self.flows = None
        self.mark_as_predicted()

    def _record_edit(self) -> None:
        self.edit_count += 1
        self._schedule_measurement()

    def _schedule_measurement(self) -> None:
        if self._is_measurement_enabled:
            self._debounce_timer.start(MEASUREMENT_DEBOUNCE_MILLISECONDS)

    def _run_measurement(self) -> None:
        if self._job_bar.is_busy:
            return self._schedule_measurement()
        labels = self.labels
        previous_state = self._measured_state
        image = self._get_matching_image()
        options: dict[str, Any] = {"name": self.name, "pixel_size": self.pixel_size, "axes": self.axes}
        is_paintable = isinstance(labels, np.ndarray) and not self.layer.multiscale

        def measure_labels(progress: ProgressCallback) -> tuple[tuple[Any, ...], "pd.DataFrame | None", bool]:
            labels_copy = labels.copy() if is_paintable else labels
            state = (
                (labels_copy.shape, zlib.crc32(labels_copy)) if is_paintable else id(labels),
                options,
                image,
            )
            if state == previous_state:
                return state, None, False
            instance_labels = convert_to_labels(labels_copy, options["axes"], options["name"])
            return (
                state,
                measure_cells(instance_labels, image=image, **options),
                instance_labels is not labels_copy,
            )

        self._job_bar.start_job(measure_labels, self._store_measurement)

    def _store_measurement(self, result: tuple[tuple[Any, ...], "pd.DataFrame | None", bool]) -> None:
        self._measured_state, table, is_binary = result
        if table is not None:
            self.table = table
            self.is_binary = is_binary
            self.set_threshold(self.elongation_threshold)

    def _get_matching_image(self) -> Image | None:
        if self.image is None or self.image.label_axes != self.axes:
            return None
        return self.image if self.image.label_shape == self.labels.shape else None

    def _publish_table(self) -> None:
        self._frame = self._get_current_frame()
        if self._may_set_features and (table := self._get_frame_table()) is not None:
            self.layer.features = table.rename(columns={"label": "index"}).drop(columns="image")
        self._update_colormap()
        self.measurements_updated.emit()

    def _get_frame_table(self) -> "pd.DataFrame | None":
        """Return the rows of the current frame, because labels restart at 1 in every frame."""
        if self.table is None or self.is_binary:
            return None
        return (
            self.table[self.table["frame"] == self._get_current_frame()]
            if self.axes[0] == "T"
            else self.table
        )

    def _update_colormap(self) -> None:
        table = self._get_frame_table()
        scale = self.colour_scale
        if table is None or (scale is None and not self.highlighted_label):
            if self._has_custom_colormap:
                self.layer.colormap = self._categorical_colormap
                self._has_custom_colormap = False
            return
        labels = table["label"].to_numpy()
        colours = (
            scale.map_colours(table[scale.column].to_numpy(float))
            if scale
            else self._categorical_colormap.map(labels)
        )
        colours[labels == self.highlighted_label] = HIGHLIGHT_COLOUR
        self.layer.colormap = create_label_colormap(labels, colours)
        self._has_custom_colormap = True

    def _get_current_frame(self) -> int:
        return round(self.layer.world_to_data(self.viewer.dims.point)[0]) if self.axes[0] == "T" else 0

    def _update_frame(self) -> None:
        if self.layer in self.viewer.layers and self._get_current_frame() != self._frame:
            self._publish_table()

    def _disconnect_layer(self, event: Any) -> None:
        if event.value is self.layer:
            for emitter, callback in self._connections:
                emitter.disconnect(callback)
            self._debounce_timer.stop()
            self._job_bar.cancel_job()
            del _cell_layers[self.layer]
