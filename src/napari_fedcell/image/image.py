"""An image with named axes, a pixel size and channel names."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from napari_fedcell.errors import FedcellError
from napari_fedcell.image.stains import find_stain_channels

Channels = tuple[int | str, ...]
"""The cell channel and perhaps the nuclear one, by number or name. Empty means the default."""

GREY_CHANNELS: Channels = ("colour as grey",)
"""Selects the mean of red, green and blue, even if the image has two stains."""

Pixels = Any
"""A NumPy array, or a lazy array with `shape`, `dtype` and slicing."""

AXIS_LETTERS = "TZCYXS"
COLOUR_CHANNEL_NAMES = ("red", "green", "blue", "alpha")
MAX_GUESSED_CHANNELS = 4
STAIN_WINDOW_SIZE = 2048


def parse_channels(text: str | None) -> Channels:
    """Read "CELL[,NUCLEUS]", such as "0,DAPI". Blank text means the default."""
    if not text or not text.strip():
        return ()
    parts = [part.strip() for part in text.split(",")]
    if len(parts) > 2 or not all(parts):
        raise FedcellError(f"Channels are CELL or CELL,NUCLEUS, by number or name, not '{text}'.")
    return tuple(int(part) if part.isdecimal() else part for part in parts)


def guess_axes(shape: Sequence[int]) -> str:
    """The most probable axes for a shape: a short axis is channels, and a stack is Z before it is time."""
    leading_sizes = list(shape[:-2])
    trailing_axes = "YX"
    if len(shape) > 2 and shape[-1] <= MAX_GUESSED_CHANNELS < shape[-3]:
        leading_sizes = list(shape[:-3])
        trailing_axes = "YXS" if shape[-1] >= 3 else "YXC"
    short_axes = [index for index, size in enumerate(leading_sizes) if size <= MAX_GUESSED_CHANNELS]
    channel = None
    if "C" not in trailing_axes and (len(leading_sizes) == 3 or (short_axes and trailing_axes == "YX")):
        channel = max(short_axes, key=lambda index: (leading_sizes[index] > 1, index), default=2)
    stack_axes = ["T", "Z"]
    if len(shape) < 2 or len(leading_sizes) - (channel is not None) > len(stack_axes):
        raise FedcellError(f"An array of shape {tuple(shape)} is not an image of two to five dimensions.")
    letters = ["C" if index == channel else stack_axes.pop() for index in reversed(range(len(leading_sizes)))]
    return "".join(reversed(letters)) + trailing_axes


def create_isotropic_pixel_size(
    size: float, known_sizes: Mapping[str, float] | None = None
) -> dict[str, float]:
    """Square pixels of `size` µm, with the Z spacing of `known_sizes`."""
    return {**(known_sizes or {}), "Y": size, "X": size}


def _choose_float_dtype(pixels: np.ndarray) -> type[np.floating]:
    """Return float32, unless `pixels` has values above 2**24, where float32 skips integers."""
    is_wide = np.promote_types(pixels.dtype, np.float32) == np.float64
    return np.float64 if is_wide and ((pixels > 2**24) | (pixels < -(2**24))).any() else np.float32


def check_pixel_size(pixel_size: Mapping[str, float]) -> None:
    for size in pixel_size.values():
        if not 1e-9 < size < 1e9:
            raise FedcellError(f"The pixel size must be a positive number of micrometres, not {size}.")


def check_frame_interval(frame_interval: float | None) -> None:
    if frame_interval is not None and not 1e-9 < frame_interval < 1e9:
        raise FedcellError(f"The frame interval must be a positive number of seconds, not {frame_interval}.")


@dataclass(frozen=True, eq=False)
class Image:
    """Pixels and their metadata.

    Attributes
    ----------
    data : array_like
        A NumPy array, or a lazy array for a large file.
    axes : str
        One letter for each dimension of `data`: T (time), Z, C (channel), Y, X or S (colour samples).
    name : str
        The image's name in tables and output file names.
    path : Path or None
        The source file.
    pixel_size : dict of str to float
        Micrometres by "Z", "Y" and "X"; empty if unknown.
    channel_names : tuple of str
        The names that the file states, if any.
    axes_guessed : bool
        Whether `axes` was inferred from the shape.
    orientation : int
        The file's EXIF or TIFF Orientation, already applied to `data`.
    channel_paths : tuple of Path
        The file of each channel, if the image was joined from several. `path` is then the first.
    frame_interval : float or None
        The seconds from one time point to the next, if known.
    is_projection : bool
        Whether `data` is a projection of the source along Z.
    """

    data: Pixels
    axes: str
    name: str = "image"
    path: Path | None = None
    pixel_size: dict[str, float] = field(default_factory=dict)
    channel_names: tuple[str, ...] = ()
    axes_guessed: bool = False
    orientation: int = 1
    channel_paths: tuple[Path, ...] = ()
    frame_interval: float | None = None
    is_projection: bool = False

    def __post_init__(self) -> None:
        letters = set(self.axes)
        shape = tuple(self.data.shape)
        if not len(letters) == len(self.axes) == len(shape) or not {"Y", "X"} <= letters <= set(AXIS_LETTERS):
            raise FedcellError(
                f"The axes '{self.axes}' do not fit {self.display_name}, of shape {shape}. Give one letter "
                f"of {AXIS_LETTERS} for each dimension, Y and X among them."
            )
        if math.prod(shape) == 0:
            raise FedcellError(f"{self.display_name} has no pixels: its shape is {shape}.")
        if np.dtype(self.data.dtype).kind not in "buif":
            raise FedcellError(f"{self.display_name} holds {self.data.dtype} values, not intensities.")
        check_pixel_size(self.pixel_size)

    @classmethod
    def from_array(
        cls,
        array: Pixels,
        axes: str | None = None,
        *,
        name: str = "image",
        pixel_size: Mapping[str, float] | None = None,
        channel_names: Sequence[str] = (),
    ) -> Self:
        """Wrap an array without copying it. Without `axes` they are guessed, and marked as such."""
        data = array if hasattr(array, "shape") else np.asarray(array)
        return cls(
            data,
            axes.strip().upper() if axes else guess_axes(data.shape),
            name,
            pixel_size=dict(pixel_size or {}),
            channel_names=tuple(channel_names),
            axes_guessed=not axes and len(data.shape) > 2,
        )

    @property
    def display_name(self) -> str:
        """The path or name to use in messages."""
        return str(self.path or self.name)

    def get_axis_size(self, axis: str) -> int:
        """The length of an axis; 1 if the image lacks it."""
        return int(self.data.shape[self.axes.index(axis)]) if axis in self.axes else 1

    @property
    def label_axes(self) -> str:
        """The axes of this image's labels."""
        return "".join(axis for axis in "TZ" if self.get_axis_size(axis) > 1) + "YX"

    @property
    def label_shape(self) -> tuple[int, ...]:
        return tuple(self.get_axis_size(axis) for axis in self.label_axes)

    @property
    def channel_labels(self) -> tuple[str, ...]:
        """A distinct name for each channel: the file's, the colour, or the number."""
        count = self.get_axis_size(self._channel_axis)
        default_names = COLOUR_CHANNEL_NAMES if self._channel_axis == "S" else ()
        names = list(self.channel_names or default_names)[:count]
        names += [""] * (count - len(names))
        return tuple(
            name if name and names.count(name) == 1 else f"{name} {index}".strip()
            for index, name in enumerate(names)
        )

    def get_channel_index(self, channel: int | str) -> int:
        """The index of a channel that is specified by number or by case-insensitive name."""
        labels = self.channel_labels
        if isinstance(channel, str):
            if channel in labels:
                return labels.index(channel)
            matches = [index for index, label in enumerate(labels) if label.casefold() == channel.casefold()]
            if len(matches) == 1:
                return matches[0]
        elif 0 <= channel < len(labels):
            return channel
        choices = ", ".join(
            label if label == str(index) else f"{index} ({label})" for index, label in enumerate(labels)
        )
        raise FedcellError(f"{self.display_name} has no channel {channel!r}. Its channels are: {choices}.")

    def get_channel_indices(self, channels: Channels) -> list[int]:
        """The index of each of `channels`; none for `GREY_CHANNELS`."""
        return [] if channels == GREY_CHANNELS else [self.get_channel_index(channel) for channel in channels]

    @property
    def has_ambiguous_planes(self) -> bool:
        """Whether 3 or 4 leading planes, which could also be Z or T, are only guessed to be channels."""
        return (
            self.axes_guessed and self.get_axis_size("C") > 2 and self.axes.index("C") < self.axes.index("Y")
        )

    @cached_property
    def default_channels(self) -> Channels:
        """The (cell, nucleus) indices of an RGB image with two stains, and () for any other image."""
        if self._channel_axis != "S" or self.get_axis_size("S") < 3:
            return ()
        rows, columns = (
            slice(max(0, (size - STAIN_WINDOW_SIZE) // 2), (size + STAIN_WINDOW_SIZE) // 2)
            for size in (self.get_axis_size("Y"), self.get_axis_size("X"))
        )
        return find_stain_channels(self.plane((0, 1, 2), 0, self.get_axis_size("Z") // 2, (rows, columns)))

    def plane(
        self, channels: Channels = (), t: int = 0, z: int = 0, window: tuple[slice, ...] | None = None
    ) -> np.ndarray:
        """Read one plane, or a window of it.

        Parameters
        ----------
        channels : tuple of int or str
            Channel indices or names. By default, an RGB image gives its `default_channels` or else its
            grey values, and any other image its first channel.
        t, z : int
            The time and depth indices.
        window : tuple of slice, optional
            The (Y, X) range to read, in pixels.

        Returns
        -------
        ndarray, shape (C, Y, X)
            float32, or float64 if values exceed 2**24.
        """
        channels = () if channels == GREY_CHANNELS else channels or self.default_channels
        rows, columns = window or (slice(None), slice(None))
        indexers: dict[str, int | slice] = {"T": t, "Z": z, "C": 0, "S": slice(0, 3), "Y": rows, "X": columns}
        channel_indexers = [
            {self._channel_axis: self.get_channel_index(channel)} for channel in channels
        ] or [{}]
        planes = [self._read_plane(indexers | channel_indexer) for channel_indexer in channel_indexers]
        return planes[0][np.newaxis] if len(planes) == 1 else np.stack(planes)

    @property
    def _channel_axis(self) -> str:
        return "S" if self.get_axis_size("C") == 1 and self.get_axis_size("S") > 1 else "C"

    def _read_plane(self, indexers: Mapping[str, int | slice]) -> np.ndarray:
        block = np.asarray(self.data[tuple(indexers[axis] for axis in self.axes)])
        sliced_axes = [axis for axis in self.axes if isinstance(indexers[axis], slice)]
        block = block.transpose([sliced_axes.index(axis) for axis in "SYX" if axis in sliced_axes])
        block = block.astype(_choose_float_dtype(block), order="C")
        return block.mean(axis=0) if "S" in sliced_axes else block
