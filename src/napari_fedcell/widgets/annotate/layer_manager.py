"""The napari layers of the Annotate panel. Reusing them is fast, and preserves their settings."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from napari_fedcell.annotation.records import PlaneKey
from napari_fedcell.annotation.windows import PlaneWindow, Point
from napari_fedcell.image.image import Image
from napari_fedcell.widgets.common import layer_data, layers, strokes
from napari_fedcell.widgets.common.call_queue import CallQueue
from napari_fedcell.widgets.common.cell_layer import CellLayer, get_cell_layer, list_cell_layers
from napari_fedcell.widgets.common.colours import create_categorical_colormap

if TYPE_CHECKING:
    import napari
    from napari.layers import Layer

OUTSIDE_LAYER_NAME = "cells outside the window"
OUTSIDE_OPACITY = 0.25
TILE_LAYER_NAME = "window"


class LayerManager:
    """The controller's only access to the viewer."""

    def __init__(self, viewer: "napari.Viewer") -> None:
        self._viewer = viewer
        self._image_layers: list[Layer] = []
        self._cell_layer: CellLayer | None = None
        self._outside_layer: Layer | None = None
        self._tile_layer: Layer | None = None
        self._call_queue = CallQueue()
        self._owns_image_layers = False
        self._needs_view_reset = False

    def has_image_of(self, cell_layer: CellLayer) -> bool:
        """Whether the viewer still shows the image that `cell_layer` was segmented from."""
        image_layer = cell_layer.image_layer
        return image_layer in self._viewer.layers and cell_layer.is_overlay_of(image_layer)

    def get_scene_index(self, image_layer: "Layer") -> int:
        source = layer_data.get_layer_source(image_layer)
        return source.scene if source else 0

    def get_visible_plane(self, image: Image, image_layer: "Layer") -> dict[str, int]:
        """The `t` and `z` of `image_layer` at the viewer's slider positions."""
        position = image_layer.world_to_data(self._viewer.dims.point)[-len(image.label_axes) : -2]
        return {
            axis.lower(): int(np.clip(round(index), 0, image.get_axis_size(axis) - 1))
            for axis, index in zip(image.label_axes, position, strict=False)
        }

    def get_view_centre(self, image_layer: "Layer") -> Point:
        """The (y, x) pixel of `image_layer` at the centre of the canvas."""
        position = (*self._viewer.dims.point[:-2], *self._viewer.scene.camera.center[-2:])
        y, x = image_layer.world_to_data(position)[-2:]
        return float(y), float(x)

    def show_window(self, window: PlaneWindow | None, outside: layer_data.LayerData | None) -> None:
        """Move the labels layer to `window`, outline its tile, and show the labels `outside` it."""
        if window is None or outside is None or self._cell_layer is None:
            return self._remove_with_window_layers([])
        labels_layer = self._cell_layer.layer
        transform = layers.get_transform_options(self._image_layers[0], 2)
        origin = labels_layer.data_to_world((window.bounds.top, window.bounds.left))
        affine = transform["affine"].copy()
        affine[:2, 2] += np.subtract(origin, labels_layer.data_to_world((0, 0)))
        labels_layer.affine = affine
        self._viewer.fit_to_view(layers=[labels_layer])
        self._call_queue.replace_calls(
            partial(self._show_outside_labels, outside, transform),
            partial(self._show_tile, window, transform),
        )

    def _show_outside_labels(self, outside: layer_data.LayerData, transform: dict[str, Any]) -> None:
        levels, options, _ = outside
        layer = self._outside_layer
        if layer is not None and layer in self._viewer.layers and _has_same_format(layer, levels[0]):
            layer.data = levels
            return layers.apply_transform_options(layer, transform)
        options = options | transform | {"name": OUTSIDE_LAYER_NAME, "opacity": OUTSIDE_OPACITY}
        with layers.preserve_active_layer(self._viewer):
            layers.remove_layers(self._viewer, [layer])
            self._outside_layer = self._viewer.add_labels(levels, **options)

    def _show_tile(self, window: PlaneWindow, transform: dict[str, Any]) -> None:
        viewer = self._viewer
        if self._tile_layer is None or self._tile_layer not in viewer.layers:
            with layers.preserve_active_layer(viewer):
                self._tile_layer = strokes.add_line_layer(
                    viewer, TILE_LAYER_NAME, self._image_layers[0], colour="cyan"
                )
        layers.apply_transform_options(self._tile_layer, transform)
        strokes.show_lines(viewer, self._tile_layer, [window.tile.polygon], None)

    def _remove_with_window_layers(self, other_layers: list["Layer"]) -> None:
        self._call_queue.clear_calls()
        layers.remove_layers(self._viewer, [*other_layers, self._outside_layer, self._tile_layer])
        self._outside_layer = None
        self._tile_layer = None

    def attach_layers(self, cell_layer: CellLayer, *, reuse_labels: bool) -> None:
        """Manage the image layers of `cell_layer`. Its labels layer is either managed too, or hidden."""
        if cell_layer.image_layer not in self._image_layers:
            if self._owns_image_layers:
                layers.remove_layers(self._viewer, self._image_layers)
            self._image_layers = layers.get_channel_layers(self._viewer, cell_layer.image_layer)
            self._owns_image_layers = False
        previous = self._cell_layer
        self._cell_layer = cell_layer if reuse_labels else None
        if previous is not None and previous is not self._cell_layer:
            layers.remove_layers(self._viewer, [previous.layer])  # its labels are saved in its project
        if reuse_labels:
            cell_layer.set_colour_by(None)  # adjacent cells of one colour would look merged
        else:
            cell_layer.layer.visible = False

    def activate_labels(self, cell_layer: CellLayer, plane: Image) -> None:
        cell_layer.set_image(plane, self._image_layers[0])
        self._viewer.layers.selection.active = cell_layer.layer

    def clear_layers(self) -> None:
        labels_layers = [self._cell_layer.layer] if self._cell_layer else []
        self._remove_with_window_layers(self._image_layers + labels_layers)

    def show_image(self, data: list[layer_data.LayerData], image: Image, plane_key: PlaneKey) -> None:
        for cell_layer in list_cell_layers(self._viewer):
            if cell_layer is not self._cell_layer and cell_layer.image_layer in self._image_layers:
                cell_layer.layer.visible = False  # a Segment result for the previous image
        if self._can_reuse_layers(data):
            for layer, (pixels, options, _) in zip(self._image_layers, data, strict=True):
                _update_image_layer(layer, pixels, options)
        else:
            layers.remove_layers(self._viewer, self._image_layers)
            self._image_layers = layers.add_layers(self._viewer, data)
            if self._cell_layer and self._cell_layer.is_open:  # the labels must stay on top
                for index, layer in enumerate(self._image_layers):
                    self._viewer.layers.move(self._viewer.layers.index(layer), index)
        self._owns_image_layers = True
        indices = [getattr(plane_key, axis.lower()) for axis in image.label_axes[:-2]]
        point = self._image_layers[0].data_to_world([*indices, 0, 0])
        for axis in range(-len(point), -2):
            self._viewer.dims.set_point(axis, point[axis])
        self._needs_view_reset = True

    def show_labels(self, labels: np.ndarray, image_name: str) -> CellLayer:
        transform = layers.get_transform_options(self._image_layers[0], 2)
        name = f"{image_name} labels"
        if self._cell_layer is None or not self._cell_layer.is_open:
            layer = self._viewer.add_labels(
                labels,
                name=name,
                opacity=layer_data.FILL_OPACITY,
                colormap=create_categorical_colormap(),
                **transform,
            )
            self._cell_layer = get_cell_layer(self._viewer, layer)
        else:
            self._cell_layer.replace_labels(labels)
            layers.apply_transform_options(self._cell_layer.layer, transform)
            self._cell_layer.layer.name = name
            self._cell_layer.layer.visible = True
        self._cell_layer.mark_as_predicted()
        self._cell_layer.provenance = None
        self._cell_layer.cell_channel = None
        if self._needs_view_reset:
            self._viewer.reset_view()
        self._needs_view_reset = False
        return self._cell_layer

    def _can_reuse_layers(self, data: list[layer_data.LayerData]) -> bool:
        """Only layers that this plugin created, and for which napari records no source file."""
        reusable = [
            (layer.ndim, layer.rgb, layer.multiscale)
            for layer in self._image_layers
            if layer in self._viewer.layers and layer_data.get_layer_source(layer) and not layer.source.path
        ]
        required = [(len(options["axis_labels"]), options["rgb"], False) for _, options, _ in data]
        is_multiscale = any(options["multiscale"] for _, options, _ in data)
        return len(reusable) == len(self._image_layers) and reusable == required and not is_multiscale


def _has_same_format(layer: "Layer", pixels: np.ndarray) -> bool:
    current = layer_data.get_full_resolution_data(layer)
    return (current.shape, current.dtype) == (pixels.shape, pixels.dtype)


def _update_image_layer(layer: "Layer", pixels: Any, options: dict[str, Any]) -> None:
    low, high = options["contrast_limits"]
    layer.metadata = options["metadata"]
    layer.data = pixels
    layer.name = options["name"]
    layer.contrast_limits_range = (min(low, 0), high + (high - low))
    layer.contrast_limits = (low, high)
    layers.apply_transform_options(layer, {key: options[key] for key in ("axis_labels", "scale", "units")})
