"""Conversion of an image layer to an `Image` with axes, channels and calibration."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import Image, Pixels
from napari_fedcell.io.readers import open_scene
from napari_fedcell.widgets.common.layer_data import (
    LayerSource,
    convert_scale_to_micrometres,
    get_full_resolution_data,
    get_layer_source,
    map_pixel_size_to_axes,
    to_sliceable_array,
)

if TYPE_CHECKING:
    from napari.layers import Layer


@dataclass(frozen=True, eq=False)
class ImageLayerSnapshot:
    """The state of an image layer, captured on the main thread and read in a worker."""

    layer: "Layer"
    """For the main thread only."""
    pixels: Pixels
    name: str
    is_colour: bool
    axis_scales_um: list[float | None]
    path: Path | None
    layer_source: LayerSource | None

    @classmethod
    def from_layer(cls, layer: "Layer") -> Self:
        path = Path(layer.source.path) if layer.source.path else None
        sizes = convert_scale_to_micrometres(layer.scale, layer.units)
        return cls(
            layer,
            get_full_resolution_data(layer),
            layer.name,
            layer.rgb,
            sizes,
            path,
            get_layer_source(layer),
        )

    @property
    def scene(self) -> int:
        return self.layer_source.scene if self.layer_source else 0

    def read_image(self, axes: str | None = None) -> Image:
        """Return the image as the command line reads its file. The layer's scale takes precedence."""
        if self.layer_source:
            image = self.layer_source.image
            sizes = map_pixel_size_to_axes(image.label_axes, self.axis_scales_um) or image.pixel_size
            image = replace(image, axes=axes, axes_guessed=False) if axes else image
            return replace(image, pixel_size=sizes)
        image = self._read_file(axes) or self._read_pixels(axes)
        return replace(
            image,
            pixel_size=map_pixel_size_to_axes(self._get_layer_axes(image), self.axis_scales_um)
            or image.pixel_size,
        )

    def is_aligned_with(self, image: Image) -> bool:
        """Return whether labels of `image` overlay this layer. napari aligns trailing axes."""
        if self.layer_source:
            return image.axes == self.layer_source.image.axes
        if image.orientation != 1:
            return False  # napari's reader shows the stored rows and columns
        shape = self.pixels.shape[: len(self.axis_scales_um)]
        ndim = len(image.label_axes)
        return (
            self._get_layer_axes(image).endswith(image.label_axes)
            and tuple(shape[-ndim:]) == image.label_shape
        )

    def _get_layer_axes(self, image: Image) -> str:
        return image.axes[:-1] if self.is_colour and image.axes[-1] in "SC" else image.axes

    def _read_pixels(self, axes: str | None) -> Image:
        is_plain_colour = self.is_colour and len(self.axis_scales_um) == 2
        return Image.from_array(self.pixels, axes or ("YXS" if is_plain_colour else None), name=self.name)

    def _read_file(self, axes: str | None) -> Image | None:
        """Read the file again for the metadata that napari's reader discards."""
        if self.path is None:
            return None
        try:
            image = open_scene(self.path, axes=axes)
        except FedcellError:
            return None  # another plugin's format, or a deleted file
        has_same_shape = tuple(image.data.shape) == tuple(self.pixels.shape)
        if not isinstance(self.pixels, np.ndarray):
            return image if has_same_shape else None
        if (has_same_shape and _are_arrays_equal(image.data, self.pixels)) or self._matches_napari_reader(
            self.path
        ):
            return image
        return replace(image, data=self.pixels, path=None, orientation=1) if has_same_shape else None

    def _matches_napari_reader(self, path: Path) -> bool:
        import imageio.v3

        try:
            return _are_arrays_equal(np.squeeze(imageio.v3.imread(path)), np.squeeze(self.pixels))
        except (OSError, ValueError):
            return False


def has_ambiguous_axes(image: Image) -> bool:
    """Z planes are stitched into cells and time points are not, so neither is ever guessed."""
    return image.axes_guessed and image.label_axes != "YX"


def stack_nucleus_channel(image: Image, nuclei: Image) -> Image:
    """Stack two single-channel images of equal shape along a new C axis."""
    if (image.axes, image.data.shape) != (nuclei.axes, nuclei.data.shape):
        raise FedcellError(
            f"The nucleus image {nuclei.name} has axes {nuclei.axes} and shape {nuclei.data.shape}, "
            f"but {image.name} has axes {image.axes} and shape {image.data.shape}."
        )
    data = np.stack([to_sliceable_array(image.data), to_sliceable_array(nuclei.data)])
    return replace(
        image, data=data, axes=f"C{image.axes}", path=None, channel_names=(image.name, nuclei.name)
    )


def _are_arrays_equal(first: Pixels, second: np.ndarray) -> bool:
    return np.array_equal(first, second, equal_nan=second.dtype.kind == "f")
