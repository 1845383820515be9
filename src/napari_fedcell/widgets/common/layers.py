"""Finding, adding, removing and aligning the layers of a viewer."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import napari.layers
import numpy as np

from napari_fedcell.widgets.common.layer_data import LayerData, get_layer_source

if TYPE_CHECKING:
    from napari.layers import Layer

DERIVED_KEY = "napari-fedcell output"  # in the metadata of an image layer that is no input to segment


def filter_layers_by_type(viewer: "napari.Viewer", layer_type: str) -> list["Layer"]:
    """The viewer's layers of one class, such as "Labels"."""
    return [layer for layer in viewer.layers if isinstance(layer, getattr(napari.layers, layer_type))]


def get_image_layers(viewer: "napari.Viewer") -> list["Layer"]:
    """Return the image layers, with only the first channel layer of each image."""
    layers_by_image: dict[int, Layer] = {}
    for layer in filter_layers_by_type(viewer, "Image"):
        if DERIVED_KEY in layer.metadata:
            continue
        source = get_layer_source(layer)
        layers_by_image.setdefault(id(source.image if source else layer), layer)
    return list(layers_by_image.values())


def get_channel_layers(viewer: "napari.Viewer", layer: "Layer") -> list["Layer"]:
    """`layer` and the layers of its image's other channels."""
    if (source := get_layer_source(layer)) is None:
        return [layer]
    return [
        other
        for other in viewer.layers
        if (other_source := get_layer_source(other)) and other_source.image is source.image
    ]


def add_layers(viewer: "napari.Viewer", layer_data: list[LayerData]) -> list["Layer"]:
    return [getattr(viewer, f"add_{layer_type}")(data, **options) for data, options, layer_type in layer_data]


@contextmanager
def preserve_active_layer(viewer: "napari.Viewer") -> Iterator[None]:
    """Restore the active layer, because napari activates each layer that is added."""
    active_layer = viewer.layers.selection.active
    yield
    if active_layer in viewer.layers:
        viewer.layers.selection.active = active_layer


def remove_layers(viewer: "napari.Viewer", layers: Iterable["Layer | None"]) -> None:
    """Remove `layers` in one batch, because napari runs the garbage collector after each removal."""
    if open_layers := [layer for layer in layers if layer in viewer.layers]:
        with viewer.layers.batched_update():
            for layer in open_layers:
                viewer.layers.remove(layer)


def get_transform_options(layer: "Layer", ndim: int) -> dict[str, Any]:
    """Return the options that align a new layer with the last `ndim` axes of `layer`."""
    return {
        "scale": layer.scale[-ndim:],
        "translate": layer.translate[-ndim:],
        "units": layer.units[-ndim:],
        "axis_labels": layer.axis_labels[-ndim:],
        "rotate": layer.rotate[-ndim:, -ndim:],
        "shear": layer.shear[-math.comb(ndim, 2) :],
        "affine": layer.affine.affine_matrix[-ndim - 1 :, -ndim - 1 :],
    }


def apply_transform_options(layer: "Layer", options: dict[str, Any]) -> None:
    """Set only the `options` that differ, because napari redraws after each."""
    current_options = get_transform_options(layer, layer.ndim)
    for name, value in options.items():
        if not np.array_equal(value, current_options[name]):
            setattr(layer, name, value)


def replace_image(viewer: "napari.Viewer", layer: "Layer", layer_data: list[LayerData]) -> "Layer":
    """Replace `layer` and its other channels by `layer_data`, and return the first new layer."""
    for _, options, _ in layer_data:
        options["translate"] = [0.0] * (len(options["axis_labels"]) - 2) + list(layer.translate[-2:])
    remove_layers(viewer, get_channel_layers(viewer, layer))
    added = add_layers(viewer, layer_data)
    viewer.reset_view()
    return added[0]
