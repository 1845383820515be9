"""The output of a format's reader, before it is validated and becomes an `Image`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from napari_fedcell.image.lazy_array import LazyArray

UNKNOWN_AXIS = "?"
POSITION_AXIS = "P"

_MICROMETRES = {
    **dict.fromkeys(("um", "μm", "\\u00b5m", "micron", "micrometer", "micrometre"), 1.0),
    **dict.fromkeys(("nm", "nanometer", "nanometre"), 1e-3),
    **dict.fromkeys(("mm", "millimeter", "millimetre"), 1e3),
    **dict.fromkeys(("cm", "centimeter", "centimetre"), 1e4),
    **dict.fromkeys(("m", "meter", "metre"), 1e6),
    **dict.fromkeys(("å", "angstrom"), 1e-4),
    **dict.fromkeys(("in", "inch"), 25400.0),
}
_SECONDS = {
    **dict.fromkeys(("us", "μs", "\\u00b5s", "microsecond", "microseconds"), 1e-6),
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), 1e-3),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86400.0),
}
_MAX_INTERVAL_DEVIATION = 0.25  # as a fraction of the mean interval


@dataclass(frozen=True)
class Scene:
    """One image of a file. Besides an image's axes it may have `POSITION_AXIS` and `UNKNOWN_AXIS` ones."""

    data: LazyArray
    axes: str
    pixel_size: Mapping[str, float | None] = field(default_factory=dict)
    channel_names: tuple[str, ...] = ()
    orientation: int = 1
    frame_interval: float | None = None  # in seconds


SceneLoaders = list[tuple[str, Callable[[], Scene]]]
"""A file's scenes by name. Each is loaded on demand."""


def convert_to_micrometres(length: float | str | None, unit: str | None) -> float | None:
    """A length in µm, or None when it or its unit is missing or not a length."""
    factor = _MICROMETRES.get(str(unit).strip().casefold().removesuffix("s"))
    return float(length) * factor if length and factor else None


def convert_to_seconds(duration: float | str | None, unit: str | None) -> float | None:
    """A duration in seconds, or None when it or its unit is missing or not a duration."""
    factor = _SECONDS.get(str(unit).strip().casefold())
    with suppress(ValueError):  # the pixels are readable without it
        return float(duration) * factor if duration is not None and factor else None
    return None


def compute_frame_interval(timestamps: Sequence[float]) -> float | None:
    """The mean interval of `timestamps`; None if they are too irregular for one value to describe them."""
    intervals = np.diff(timestamps)
    if not len(intervals):
        return None
    mean_interval = float(intervals.mean())
    is_regular = (np.abs(intervals - mean_interval) <= _MAX_INTERVAL_DEVIATION * mean_interval).all()
    return mean_interval if is_regular else None


def split_positions(name: str, axes: str, shape: tuple[int, ...], load: Callable[[], Scene]) -> SceneLoaders:
    """A scene for each stage position or mosaic tile; a single scene if there is no such axis."""
    if POSITION_AXIS not in axes:
        return [(name, load)]
    axis = axes.index(POSITION_AXIS)

    def load_position(position: int) -> Scene:
        scene = load()
        remaining_axes = axes.replace(POSITION_AXIS, "", 1)
        return replace(scene, data=scene.data.fix_axes({axis: position}), axes=remaining_axes)

    return [
        (f"{name} position {position}".strip(), partial(load_position, position))
        for position in range(shape[axis])
    ]
