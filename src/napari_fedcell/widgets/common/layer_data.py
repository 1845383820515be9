"""Conversion of images and labels to napari's layer data tuples. It does not import napari."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from napari_fedcell.image.image import Channels, Image, Pixels
from napari_fedcell.widgets.common.colours import create_categorical_colormap

if TYPE_CHECKING:
    from napari.layers import Layer

LayerData = tuple[Any, dict[str, Any], str]

METADATA_KEY = "napari-fedcell"
PATH_KEY = "napari-fedcell path"  # the file of a labels layer
MAX_SINGLE_SCALE_PIXELS = 6000**2  # a larger plane is shown as a pyramid, which napari cannot edit
OVERVIEW_SIZE_PIXELS = 2048
FILL_OPACITY = 0.5
CHANNEL_COLOURS = ("gray", "blue", "green", "magenta", "yellow", "cyan", "red")


@dataclass(frozen=True, eq=False)
class LayerSource:
    """Stored in a layer's metadata: the `image` of which the layer displays one channel as `pixels`."""

    image: Image
    pixels: Pixels
    channel: int
    scene: int

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # napari copies metadata with a layer, and an open file cannot be copied


def get_full_resolution_data(layer: "Layer") -> Pixels:
    return layer.data[0] if layer.multiscale else layer.data


def get_layer_source(layer: "Layer") -> LayerSource | None:
    """Return the source of a layer that this plugin created, unless its data has been replaced."""
    source = layer.metadata.get(METADATA_KEY)
    return (
        source
        if isinstance(source, LayerSource) and source.pixels is get_full_resolution_data(layer)
        else None
    )


def create_image_layer_data(image: Image, scene: int = 0, channels: Channels = ()) -> list[LayerData]:
    """Return one calibrated layer per channel, or per entry of `channels`. It reads pixels."""
    is_colour = image.get_axis_size("S") in (3, 4) and image.get_axis_size("C") == 1 and not channels
    channel_axis = "C" if is_colour or image.get_axis_size("C") > 1 else "S"
    layer_axes = f"{image.label_axes}S" if is_colour else image.label_axes
    order = [axis for axis in image.axes if axis in layer_axes]
    data = to_sliceable_array(image.data)
    layer_data = []
    channel_count = image.get_axis_size(channel_axis)
    channel_indices = [image.get_channel_index(channel) for channel in channels] or list(range(channel_count))
    for position, channel in enumerate(channel_indices):
        axis_indices = {channel_axis: channel} | dict.fromkeys(layer_axes, slice(None))
        selection = tuple(axis_indices.get(axis, 0) for axis in image.axes)
        pixels = data[selection].transpose([order.index(axis) for axis in layer_axes])
        levels = build_pyramid(pixels, len(image.label_axes))
        options = create_calibration_options(image.label_axes, image.pixel_size) | {
            "name": image.name if channel_count == 1 else f"{image.name}: {image.channel_labels[channel]}",
            "rgb": is_colour,
            "multiscale": len(levels) > 1,
            "metadata": {METADATA_KEY: LayerSource(image, pixels, channel, scene)},
            "contrast_limits": _compute_contrast_limits(levels[-1], len(image.label_axes)),
        }
        if position:
            options |= {"colormap": CHANNEL_COLOURS[position % len(CHANNEL_COLOURS)], "blending": "additive"}
        layer_data.append((levels if len(levels) > 1 else pixels, options, "image"))
    return layer_data


def create_labels_layer_data(labels: Pixels, **options: Any) -> LayerData:
    """Return a labels layer: an editable copy, or a pyramid for a very large plane."""
    levels = build_pyramid(to_sliceable_array(labels), labels.ndim)
    options |= {"colormap": create_categorical_colormap(), "opacity": FILL_OPACITY}
    if len(levels) > 1:
        return levels, options | {"multiscale": True}, "labels"
    return create_editable_copy(labels) if isinstance(labels, np.ndarray) else levels[0], options, "labels"


def create_editable_copy(labels: np.ndarray) -> np.ndarray:
    """Prefer uint16: napari renders it directly, but compiles a kernel for wider types."""
    return labels.astype(np.uint16 if labels.max(initial=0) < 60_000 else np.uint32)


def create_calibration_options(axes: str, pixel_size: dict[str, float]) -> dict[str, Any]:
    return {
        "axis_labels": tuple(axes),
        "scale": [pixel_size.get(axis, 1.0) for axis in axes],
        "units": ["µm" if axis in pixel_size else "pixel" for axis in axes],
    }


def get_label_axes(metadata: dict[str, Any], ndim: int) -> str:
    """Return the axes stored in a labels layer's `metadata`, or else the last `ndim` of TZYX."""
    stored_axes = metadata.get(METADATA_KEY)
    return stored_axes if isinstance(stored_axes, str) and len(stored_axes) == ndim else "TZYX"[-ndim:]


def convert_scale_to_micrometres(scale: Sequence[float], units: Sequence[Any]) -> list[float | None]:
    """Return the pixel size in µm per axis, or None. A scale without a unit is read as µm."""
    is_scaled = any(abs(step) != 1 for step in scale[-2:])
    sizes: list[float | None] = []
    for axis, (step, unit) in enumerate(zip(scale, units, strict=True), start=-len(scale)):
        size = abs(float(step))
        if unit.dimensionality == {"[length]": 1}:
            sizes.append(float(f"{(size * unit).to('µm').magnitude:.9g}"))
        else:
            sizes.append(size if size != 1 or (is_scaled and axis >= -2) else None)
    return sizes


def map_pixel_size_to_axes(axes: str, sizes: list[float | None]) -> dict[str, float]:
    """Key the trailing `sizes` by axis letter. The result is empty unless Y and X are known."""
    sizes_by_axis = {
        axis: size for axis, size in zip(axes[::-1], sizes[::-1], strict=False) if size and axis in "ZYX"
    }
    return sizes_by_axis if {"Y", "X"} <= sizes_by_axis.keys() else {}


def build_pyramid(pixels: Pixels, ndim: int) -> list[Pixels]:
    """Return `pixels` and, for a very large plane, strided views. The coarsest 2D level is loaded."""
    height, width = pixels.shape[ndim - 2 : ndim]
    levels = [pixels]
    step = 1
    while height * width > MAX_SINGLE_SCALE_PIXELS and max(height, width) > step * OVERVIEW_SIZE_PIXELS:
        step *= 2
        levels.append(pixels[(slice(None),) * (ndim - 2) + (slice(None, None, step),) * 2])
    if ndim == 2 and step > 1:
        levels[-1] = np.ascontiguousarray(levels[-1])
    return levels


def to_sliceable_array(data: Pixels) -> Pixels:
    """Return an array whose slices are views or lazy."""
    if isinstance(data, np.ndarray):
        return data
    import dask.array

    if isinstance(data, dask.array.Array):
        return data
    chunks = [OVERVIEW_SIZE_PIXELS if size > 4 else -1 for size in data.shape]
    plane_axes = sorted(np.argsort(data.shape, kind="stable")[-2:])
    chunks[: plane_axes[0]] = [1] * plane_axes[0]
    return dask.array.from_array(data, tuple(chunks), name=False, fancy=False, meta=np.empty(0, data.dtype))


def _compute_contrast_limits(pixels: Pixels, ndim: int) -> tuple[float, float]:
    plane = np.asarray(pixels[tuple(size // 2 for size in pixels.shape[: ndim - 2])])
    step = max(1, min(plane.shape[:2]) // 512)
    sample = plane[::step, ::step].astype(np.float32)
    sample = sample[np.isfinite(sample)]
    if not sample.size:
        return 0.0, 1.0
    for low, high in (np.percentile(sample, (0.1, 99.9)), (sample.min(), sample.max())):
        if high > low:
            return float(low), float(high)
    return float(low), float(low + max(1, abs(low)))
