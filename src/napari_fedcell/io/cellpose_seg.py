"""Cellpose's `_seg.npy`: a pickled dictionary, which is read without running anything that it names."""

import math
import pickle
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import Image, Pixels
from napari_fedcell.image.lazy_array import translate_read_errors
from napari_fedcell.io.formats.orientation import orient_array
from napari_fedcell.utils.storage import write_atomically

_CELLPOSE_IMAGE_SUFFIXES = (".tif", ".tiff", ".png", ".jpg", ".jpeg")
_INVERSE_ORIENTATIONS = {6: 8, 8: 6}  # every other EXIF orientation is its own inverse
_DATA_PACKAGES = {"numpy", "pathlib", "datetime", "collections"}
_DATA_BUILTINS = {"set", "frozenset", "slice", "range", "complex", "bytearray"}


class _Placeholder(dict):
    """Replaces every object in the file, and only records its constructor arguments and state."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


# The pure-Python unpickler, because the C one allocates whatever memo size a file requests.
class _PlaceholderUnpickler(pickle._Unpickler):
    def find_class(self, module: str, name: str) -> type[_Placeholder]:
        if module.partition(".")[0] in _DATA_PACKAGES or (module == "builtins" and name in _DATA_BUILTINS):
            return _Placeholder
        raise pickle.UnpicklingError(
            f"it references {module}.{name}, which Cellpose never saves; nothing was run"
        )


def read_cellpose_masks(path: Path, image_shape: tuple[int, ...] | None = None) -> np.ndarray:
    """The `masks` entry of a `_seg.npy` at the size of its image, or the array of a plain `.npy` file."""
    with translate_read_errors(path), path.open("rb") as file:
        if not _is_pickled(file):
            masks = np.load(path, allow_pickle=False)
        else:
            content = _read_pickle(file)
            if not isinstance(content, dict) or not isinstance(content.get("masks"), _Placeholder):
                raise FedcellError(f"{path} has no 'masks' array, so it is not a Cellpose _seg.npy.")
            masks = _undo_upsampling(_rebuild_array(content["masks"]), content, image_shape)
    while masks.ndim > 2 and len(masks) == 1:
        masks = masks[0]
    return masks


def write_cellpose_seg(
    path: Path, labels: Pixels, axes: str, image: Image | None, *, is_prediction: bool = False
) -> None:
    """Write the entries that Cellpose's GUI reads, in the stored orientation of `image`, as Cellpose does.

    A prediction also gets the entries by which `is_raw_seg_prediction` recognises it.
    """
    from skimage.segmentation import find_boundaries

    if axes not in ("YX", "ZYX"):
        raise FedcellError(
            f"Cannot write {path.name}: Cellpose opens labels with axes YX or ZYX, not {axes}."
        )
    orientation = _INVERSE_ORIENTATIONS.get(image.orientation, image.orientation) if image else 1
    masks = orient_array(np.asarray(labels), orientation)
    masks = masks.astype(np.uint16 if masks.max() < 2**16 else np.uint32)
    outlines = np.zeros_like(masks)
    for index in np.ndindex(masks.shape[:-2]):
        is_outline = find_boundaries(np.pad(masks[index], 1), mode="inner")[1:-1, 1:-1]
        outlines[index] = masks[index] * is_outline
    content: dict[str, Any] = {"masks": masks, "outlines": outlines}
    if is_prediction:
        content |= {"flows": [], "ismanual": np.zeros(np.count_nonzero(np.unique(masks)), bool)}
    if image and (image_path := _get_readable_path(image)):
        content["filename"] = str(image_path.resolve())
    elif image:
        content["img"] = orient_array(np.asarray(image.data), orientation, image.axes)
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.save(file, np.array(content))


def _get_readable_path(image: Image) -> Path | None:
    """The file from which Cellpose would read the pixels of `image`, if there is one."""
    if image.path is None or image.is_projection or image.channel_paths:
        return None
    return image.path if image.path.suffix.lower() in _CELLPOSE_IMAGE_SUFFIXES else None


def is_raw_seg_prediction(path: Path) -> bool:
    """Whether Cellpose's command line wrote `path`, and its masks still have the outlines saved with them.

    Only the GUI, in which a person sees the masks, saves `colors`. A damaged file is reported when read.
    """
    try:
        with translate_read_errors(path), path.open("rb") as file:
            content = _read_pickle(file) if _is_pickled(file) else {}
            if "colors" in content or not {"flows", "ismanual", "outlines"} <= content.keys():
                return False
            if "manual_changes" in content or _rebuild_array(content["ismanual"]).any():
                return False
            masks = _rebuild_array(content["masks"])
            outlines = _rebuild_array(content["outlines"])
            has_same_labels = np.array_equal(np.union1d(masks, [0]), np.union1d(outlines, [0]))
            return has_same_labels and np.array_equal(outlines, masks * (outlines > 0))
    except FedcellError:
        return False


def _is_pickled(file: BinaryIO) -> bool:
    """Read the header of a `.npy` file."""
    version = np.lib.format.read_magic(file)
    read_header = (
        np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    )
    return read_header(file)[2].hasobject


def _read_pickle(file: BinaryIO) -> Any:
    *_, (content,) = _PlaceholderUnpickler(file).load().state
    return content


def _undo_upsampling(
    masks: np.ndarray, content: dict[str, Any], image_shape: tuple[int, ...] | None
) -> np.ndarray:
    """After an "upsample" restoration, Cellpose saves masks of `int(size * ratio)` pixels per axis."""
    ratio = _read_number(content.get("ratio", 1))
    is_upsampled = "upsample" in str(content["restore"]) if "restore" in content else ratio != 1
    if not is_upsampled:
        return masks
    # Cellpose's command line saves ratio=1 whatever it used, so the image's shape comes first.
    shape = (
        image_shape[-2:] if image_shape else [math.ceil(size / max(ratio, 1)) for size in masks.shape[-2:]]
    )
    rows, columns = (
        ((np.arange(size) + 0.5) * stored_size / size).astype(int)
        for size, stored_size in zip(shape, masks.shape[-2:], strict=True)
    )
    return masks[..., rows[:, np.newaxis], columns]


def _read_number(value: Any) -> float:
    if not isinstance(value, _Placeholder):
        return float(value or 1)
    dtype, content = value.arguments
    return float(np.frombuffer(content, _rebuild_dtype(dtype))[0])


def _rebuild_dtype(dtype: _Placeholder) -> np.dtype:
    return np.dtype(str(dtype.state[1]) + str(dtype.arguments[0]))


def _rebuild_array(array: _Placeholder) -> np.ndarray:
    _, shape, stored, is_fortran, content = array.state
    dtype = _rebuild_dtype(stored)
    values = np.frombuffer(content, dtype).reshape(shape, order="F" if is_fortran else "C")
    return values.astype(dtype.newbyteorder("="), order="C")
