"""Opening an input, which is one file or one file for each channel."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import Image
from napari_fedcell.image.lazy_array import BoundingSlices, LazyArray
from napari_fedcell.io.provenance import InputFile
from napari_fedcell.io.readers import open_scene, require_explicit_axes


def read_input(
    source: InputFile, *, axes: str | None = None, pixel_size: float | None = None, scene: int = 0
) -> Image:
    """Like `read_image`, for an input that may have several files."""
    image = open_input(source, axes=axes, pixel_size=pixel_size, scene=scene)
    require_explicit_axes(image)
    return image


def open_input(
    source: InputFile, *, axes: str | None = None, pixel_size: float | None = None, scene: int = 0
) -> Image:
    """Like `open_scene`. Channel files are stacked along a leading C axis; a C in `axes` is that one."""
    if not source.channel_files:
        return open_scene(source.path, axes=axes, pixel_size=pixel_size, scene=scene)
    images = [_open_channel(path, axes, pixel_size, scene) for path in source.paths]
    _check_channel_images(images)
    first = images[0]
    dtype = np.result_type(*(image.data.dtype for image in images))

    def read_box(box: BoundingSlices) -> np.ndarray:
        return np.stack([_read_channel(image, box[1:]) for image in images[box[0]]])

    return replace(
        first,
        data=LazyArray(source.path, (len(images), *first.label_shape), dtype, read_box),
        axes=f"C{first.label_axes}",
        pixel_size=next((image.pixel_size for image in images if image.pixel_size), {}),
        channel_names=tuple(channel for channel, _ in source.channel_files),
        axes_guessed=first.axes_guessed and first.label_axes != "YX",
        channel_paths=source.paths,
        frame_interval=next((image.frame_interval for image in images if image.frame_interval), None),
    )


def _open_channel(path: Path, axes: str | None, pixel_size: float | None, scene: int) -> Image:
    image = open_scene(path, pixel_size=pixel_size, scene=scene)
    file_axes = (axes or "").upper().replace("C", "")
    if not file_axes or (file_axes == image.label_axes and not image.axes_guessed):
        return image
    if "S" in image.axes and "S" not in file_axes:
        file_axes += "S"
    return open_scene(path, axes=file_axes, pixel_size=pixel_size, scene=scene)


def _check_channel_images(images: list[Image]) -> None:
    first = images[0]
    calibrated = next((image for image in images if image.pixel_size), first)
    for image in images:
        if image.get_axis_size("C") > 1:
            cause = f"it has {image.get_axis_size('C')} channels itself"
        elif (image.label_axes, image.label_shape) != (first.label_axes, first.label_shape):
            cause = f"it has shape {image.label_shape}, and {first.display_name} {first.label_shape}"
        elif image.pixel_size not in ({}, calibrated.pixel_size):
            cause = f"its pixel size differs from that of {calibrated.display_name}"
        else:
            continue
        raise FedcellError(
            f"{image.display_name} is named as one channel of an image, but {cause}. If the files are "
            "separate images, state what their names mean, such as --pattern '{name}_{condition}'."
        )


def _read_channel(image: Image, box: BoundingSlices) -> np.ndarray:
    """The pixels in `box`, which has the label axes. A channel saved in colour gives its brightest sample."""
    slices = dict(zip(image.label_axes, box, strict=True))
    if "S" in image.axes:
        slices["S"] = slice(0, 3 if image.get_axis_size("S") >= 3 else 1)  # without alpha
    block = np.asarray(image.data[tuple(slices.get(axis, 0) for axis in image.axes)])
    block_axes = [axis for axis in image.axes if axis in slices]
    block = block.transpose([block_axes.index(axis) for axis in slices])
    return block.max(axis=-1) if "S" in slices else block
