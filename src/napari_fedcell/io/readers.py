"""Open an image file of any supported format as an `Image`."""

import logging
import math
import weakref
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import AXIS_LETTERS, Image, create_isotropic_pixel_size, guess_axes
from napari_fedcell.image.lazy_array import LazyArray, translate_read_errors
from napari_fedcell.io.file_names import IMAGE_SUFFIXES, RASTER_SUFFIXES, TIFF_SUFFIXES, get_image_name
from napari_fedcell.io.formats.scene import UNKNOWN_AXIS, Scene, SceneLoaders

logger = logging.getLogger(__name__)

LAZY_THRESHOLD_BYTES = 64 * 2**20
MAX_PLANE_PIXELS = 40_000_000_000


def read_image(
    path: str | Path, *, axes: str | None = None, pixel_size: float | None = None, scene: int = 0
) -> Image:
    """Open one scene of an image file. An image above 64 MiB is read lazily.

    Parameters
    ----------
    path : str or Path
        A file in a supported format, or a Zarr store.
    axes : str, optional
        One letter of "TZCYXS" for each dimension; overrides the file's axes. Required for a stack whose
        file does not state whether it is Z or time.
    pixel_size : float, optional
        The pixel size in Y and X, in micrometres; overrides the file's.
    scene : int
        An index into `scene_names(path)`.

    Returns
    -------
    Image

    Raises
    ------
    FedcellError
        If the file is unreadable or its axes are ambiguous.
    """
    image = open_scene(Path(path), axes=axes, pixel_size=pixel_size, scene=scene)
    require_explicit_axes(image)
    return image


def scene_names(path: str | Path) -> list[str]:
    """List the separate images in a file: series, stage positions or wells.

    Parameters
    ----------
    path : str or Path
        A file in a supported format, or a Zarr store.

    Returns
    -------
    list of str
        The names, indexed by the `scene` parameter of `read_image`.
    """
    with translate_read_errors(Path(path)), ExitStack() as exit_stack:
        return [name for name, _ in _open_scenes(Path(path), exit_stack, as_labels=False)]


def require_known_channels(image: Image) -> None:
    """Refuse to read only the first of 3 or 4 planes that may be depths or time points."""
    if image.has_ambiguous_planes:
        alternatives = [image.axes.replace("C", axis) for axis in "ZTS" if axis not in image.axes]
        _raise_ambiguous_axes(image, [image.axes, *alternatives])


def _raise_ambiguous_axes(image: Image, candidates: list[str]) -> None:
    options = " or ".join(f"--axes {axes}" for axes in candidates)
    raise FedcellError(
        f"{image.display_name} has shape {tuple(image.data.shape)} and does not say whether its planes are "
        f"depths, time points or channels, so it is ambiguous. State the axes, such as {options} "
        "(in Python: axes=; in napari: the Axes box)."
    )


def require_explicit_axes(image: Image) -> None:
    """Refuse a guessed stack: Z planes are joined into cells and frames are not, so the results differ."""
    if image.axes_guessed and image.label_axes != "YX":
        _raise_ambiguous_axes(image, [image.axes, image.axes.translate(str.maketrans("ZT", "TZ"))])


def open_scene(
    path: Path,
    *,
    axes: str | None = None,
    pixel_size: float | None = None,
    scene: int = 0,
    as_labels: bool = False,
) -> Image:
    """Like `read_image`, but any axes may be a guess. Labels keep palette indices and have no channels."""
    with translate_read_errors(path), ExitStack() as exit_stack:
        scenes = _open_scenes(path, exit_stack, as_labels)
        if not 0 <= scene < len(scenes):
            raise FedcellError(f"{path} holds {len(scenes)} images, so it has no scene {scene}.")
        if as_labels and len(scenes) > 1:
            raise FedcellError(f"{path} holds {len(scenes)} separate images, and a mask file has one.")
        loaded_scene = scenes[scene][1]()
        data, resolved_axes, is_guessed = _resolve_axes(loaded_scene, axes, path, as_labels)
        long_axes = {letter for letter, size in zip(resolved_axes, data.shape, strict=False) if size > 1}
        sizes = _select_valid_pixel_sizes(loaded_scene, has_depth="Z" in long_axes)
        is_colour = "S" in long_axes and "C" not in long_axes
        if math.prod(sorted(data.shape)[-2:]) > MAX_PLANE_PIXELS:
            raise FedcellError(
                f"{path} has shape {data.shape}, above the limit of {MAX_PLANE_PIXELS // 10**9} gigapixels "
                "a plane. Export a part of it."
            )
        is_lazy = data.nbytes > LAZY_THRESHOLD_BYTES
        logger.debug("Opened %s, scene %d: shape %s, axes %s", path, scene, data.shape, resolved_axes)
        if is_lazy:
            weakref.finalize(data, exit_stack.pop_all().close)
        return Image(
            data if is_lazy else np.asarray(data),
            resolved_axes,
            get_image_name(path),
            path,
            sizes if pixel_size is None else create_isotropic_pixel_size(pixel_size, sizes),
            () if is_colour or not any(loaded_scene.channel_names) else loaded_scene.channel_names,
            is_guessed,
            loaded_scene.orientation,
            frame_interval=_validate_calibration(loaded_scene.frame_interval) if "T" in long_axes else None,
        )


def _open_scenes(path: Path, exit_stack: ExitStack, as_labels: bool) -> SceneLoaders:
    suffix = path.suffix.lower()
    if path.stat().st_size == 0 and path.is_file():
        raise FedcellError(f"Cannot read {path}: the file is empty.")
    if suffix in TIFF_SUFFIXES:
        from napari_fedcell.io.formats import tiff

        return tiff.open_scenes(path, exit_stack, as_labels)
    if suffix in RASTER_SUFFIXES:
        from napari_fedcell.io.formats import raster

        return raster.open_scenes(path, as_labels)
    if suffix == ".zarr":
        from napari_fedcell.io.formats import ome_zarr

        return ome_zarr.open_scenes(path)
    if suffix not in IMAGE_SUFFIXES:
        raise FedcellError(f"{path} is not in a supported image format ({', '.join(IMAGE_SUFFIXES)}).")
    from napari_fedcell.io.formats.microscopes import open_czi, open_lif, open_nd2

    return {".nd2": open_nd2, ".czi": open_czi, ".lif": open_lif}[suffix](path, exit_stack)


def _resolve_axes(
    scene: Scene, requested_axes: str | None, path: Path, as_labels: bool
) -> tuple[LazyArray, str, bool]:
    """The data, their axes, and whether those are a guess. Axes of length 1 need no name."""
    data = scene.data
    stored_axes = scene.axes
    requested_axes = requested_axes.strip().upper() if requested_axes else None
    if requested_axes and len(requested_axes) == data.ndim:
        return data, requested_axes, False
    singleton_axes = [
        axis for axis, size in enumerate(data.shape) if size == 1 and stored_axes[axis] not in "YX"
    ]
    dropped = [
        axis
        for axis in singleton_axes
        if requested_axes or UNKNOWN_AXIS in stored_axes or stored_axes[axis] not in AXIS_LETTERS
    ]
    dropped = dropped[: data.ndim - 2]
    if dropped:
        data = data.fix_axes(dict.fromkeys(dropped, 0))
        stored_axes = "".join(letter for axis, letter in enumerate(stored_axes) if axis not in dropped)
    if requested_axes:
        return data, requested_axes, False
    if len(set(stored_axes)) == len(stored_axes) and set(stored_axes) <= set(AXIS_LETTERS):
        return data, stored_axes, False
    if set(stored_axes) <= {UNKNOWN_AXIS, "Y", "X"} and 2 <= data.ndim <= 5:
        guessed_axes = "TZYX"[-data.ndim :] if as_labels else guess_axes(data.shape)
        return data, guessed_axes, data.ndim > 2
    unused_axes = [letter for letter in "TZ" if letter not in stored_axes]
    if 0 < stored_axes.count(UNKNOWN_AXIS) <= len(unused_axes):
        return (
            data,
            "".join(unused_axes.pop() if letter == UNKNOWN_AXIS else letter for letter in stored_axes),
            True,
        )
    raise FedcellError(
        f"{path} has shape {data.shape} with axes '{stored_axes}', which do not map onto time, depth and "
        "channels. State them with --axes, or export a part of it."
    )


def _validate_calibration(value: float | None) -> float | None:
    """`value` without the rounding error of unit conversions; None if it is implausible."""
    return float(f"{value:.9g}") if value and 1e-9 < value < 1e9 else None


def _select_valid_pixel_sizes(scene: Scene, *, has_depth: bool) -> dict[str, float]:
    sizes = {
        axis: size
        for axis in ("ZYX" if has_depth else "YX")
        if (size := _validate_calibration(scene.pixel_size.get(axis)))
    }
    return sizes if {"Y", "X"} <= sizes.keys() else {}
