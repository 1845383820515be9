"""The layers of the image under review: its channels, its editable labels, and markers on cells."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from napari_fedcell.image.image import Pixels
from napari_fedcell.widgets.common.layer_data import (
    METADATA_KEY,
    create_calibration_options,
    create_labels_layer_data,
)
from napari_fedcell.widgets.common.layers import add_layers, remove_layers
from napari_fedcell.widgets.common.outlines import show_outlines
from napari_fedcell.widgets.experiment.gallery import EXCLUSION_COLOUR
from napari_fedcell.widgets.experiment.review_controller import CellKey, OpenImage

if TYPE_CHECKING:
    import napari
    from napari.layers import Labels, Layer, Points

CELL_ZOOM = 2.0


class ReviewLayers:
    def __init__(self, viewer: "napari.Viewer", on_cell_clicked: Callable[[CellKey | None], None]) -> None:
        self._viewer = viewer
        self._on_cell_clicked = on_cell_clicked
        self._layers: list[Layer] = []
        self._has_frames = False
        self.labels_layer: Labels | None = None
        self.markers_layer: Points | None = None

    def get_edited_labels(self) -> Pixels | None:
        layer = self.labels_layer
        return layer.data if layer is not None and isinstance(layer.data, np.ndarray) else None

    def remove_layers(self) -> None:
        self.labels_layer = None
        self.markers_layer = None
        remove_layers(self._viewer, self._layers)
        self._layers = []

    def show_image(self, opened: OpenImage, title: str) -> None:
        """The layers have no reference to their files, so no other panel can reveal a hidden name."""
        self.remove_layers()
        for layer in self._viewer.layers:
            layer.visible = False
        result = opened.result
        self._has_frames = result.axes[0] == "T"
        calibration = create_calibration_options(result.axes, dict(result.pixel_size))
        channel_names = result.image.channel_labels if result.image else ()
        layer_data = [
            (data, options | calibration | {"name": f"{title}: {channel}", "metadata": {}}, layer_type)
            for (data, options, layer_type), channel in zip(opened.layer_data, channel_names, strict=False)
        ]
        layer_data.append(
            create_labels_layer_data(
                result.labels, name=f"{title}: cells", metadata={METADATA_KEY: result.axes}, **calibration
            )
        )
        self._layers = add_layers(self._viewer, layer_data)
        self.labels_layer = self._layers[-1]
        show_outlines(self.labels_layer)
        self.labels_layer.mouse_drag_callbacks.append(self._select_clicked_cell)
        self.markers_layer = self._viewer.add_points(
            ndim=len(result.axes), name="Selected and excluded cells", **calibration
        )
        self.markers_layer.editable = False
        self._layers.append(self.markers_layer)
        self._viewer.layers.selection.active = self.labels_layer
        self._viewer.reset_view()
        if opened.selected_cell:
            self._centre_cell(opened.selected_cell)

    def show_markers(self, excluded_cells: list[CellKey], selected_cell: CellKey | None) -> None:
        """A cross on each excluded cell, and a ring around the selected one."""
        if (layer := self.markers_layer) is None:
            return
        cells = [(cell, "x") for cell in excluded_cells]
        if selected_cell:
            cells.append((selected_cell, "disc"))
        markers = [(self._find_pixels(cell), symbol) for cell, symbol in cells]
        markers = [(pixels, symbol) for pixels, symbol in markers if len(pixels)]
        layer.data = np.reshape([pixels.mean(axis=0).round() for pixels, _ in markers], (-1, layer.ndim))
        if markers:
            symbols = [symbol for _, symbol in markers]
            diameters = np.array([np.ptp(pixels[:, -2:], axis=0).max() + 8.0 for pixels, _ in markers])
            is_cross = np.equal(symbols, "x")
            layer.symbol = symbols
            layer.border_width = 0.02
            layer.size = np.where(is_cross, diameters / 4, diameters)
            layer.face_color = np.where(is_cross, EXCLUSION_COLOUR, "transparent").tolist()
            layer.border_color = np.where(is_cross, EXCLUSION_COLOUR, "yellow").tolist()
            layer.selected_data = set()

    def _find_pixels(self, cell: CellKey) -> np.ndarray:
        """The (N, axes) coordinates of a cell; none in a pyramid, which is too large to search."""
        frame, label = cell
        labels = self.get_edited_labels()
        if labels is None:
            return np.zeros((0, 2))
        if self._has_frames:
            return np.insert(np.argwhere(labels[frame] == label), 0, frame, axis=1)
        return np.argwhere(labels == label)

    def _centre_cell(self, cell: CellKey) -> None:
        pixels = self._find_pixels(cell)
        if self.labels_layer is not None and len(pixels):
            position = self.labels_layer.data_to_world(pixels.mean(axis=0).round())
            self._viewer.dims.set_point(range(-len(position), 0), position)
            self._viewer.scene.camera.center = (0, *position[-2:])
            self._viewer.scene.camera.zoom *= CELL_ZOOM
            self.labels_layer.selected_label = cell[1]

    def _select_clicked_cell(self, layer: "Labels", event: Any) -> Iterator[None]:
        """A click selects a cell; a drag pans or paints as usual."""
        position = event.position
        yield
        if event.type == "mouse_move" or layer.mode not in ("pan_zoom", "pick"):
            return
        value = layer.get_value(position, world=True)
        label = value[1] if isinstance(value, tuple) else value  # a pyramid also gives its level
        frame = round(layer.world_to_data(position)[0]) if self._has_frames else 0
        self._on_cell_clicked((frame, int(label)) if label else None)
