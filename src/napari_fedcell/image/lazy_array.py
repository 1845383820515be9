"""Arrays that are read from their file on indexing."""

import hashlib
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from napari_fedcell.errors import Cancelled, FedcellError
from napari_fedcell.image.image import Pixels

PIXELS_PER_BAND = 1 << 22

BoundingSlices = tuple[slice, ...]


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert a decoder's exception of any type to a FedcellError that names `path`."""
    try:
        yield
    except (FedcellError, Cancelled):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise FedcellError(f"Cannot read {path}: {error.strerror}.") from error
        raise FedcellError(
            f"Cannot read {path}: it is damaged, truncated or not in the format of its suffix "
            f"({str(error)[:200] or type(error).__name__})."
        ) from error


class LazyArray:
    """Integer and slice indexing over `read`, which gets a plain `start:stop` for every axis."""

    def __init__(
        self, path: Path, shape: Sequence[int], dtype: DTypeLike, read: Callable[[BoundingSlices], Pixels]
    ) -> None:
        self.shape = tuple(map(int, shape))
        self.dtype = np.dtype(dtype).newbyteorder("=")
        self.ndim = len(self.shape)
        self.size = math.prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize
        self._path = path
        self._read = read
        self._lock = threading.Lock()  # the viewer and a worker share one file position

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[...], dtype)

    def __getitem__(self, key: Any) -> np.ndarray:
        parts = list(key) if isinstance(key, tuple) else [key]
        ellipsis_index = parts.index(...) if ... in parts else len(parts)
        parts[ellipsis_index : ellipsis_index + 1] = [slice(None)] * (self.ndim - len(parts) + (... in parts))
        box: list[slice] = []
        box_key: list[int | slice] = []
        for part, size in zip(parts, self.shape, strict=True):
            selection = range(size)[part]
            if isinstance(selection, int):
                box.append(slice(selection, selection + 1))
                box_key.append(0)
            else:
                ends = sorted((selection[0], selection[-1])) if selection else (0, -1)
                box.append(slice(ends[0], ends[1] + 1))
                box_key.append(slice(None, None, selection.step))
        shape = get_box_shape(tuple(box))
        if 0 in shape:
            return np.empty(shape, self.dtype)[tuple(box_key)]
        with self._lock, translate_read_errors(self._path):
            return np.asarray(self._read(tuple(box)), self.dtype).reshape(shape)[tuple(box_key)]

    def fix_axes(self, fixed_indices: dict[int, int]) -> "LazyArray":
        """A lazy view without the axes in `fixed_indices`, each selected at its index."""

        def read_box(box: BoundingSlices) -> np.ndarray:
            free_slices = iter(box)
            return self[
                tuple(
                    fixed_indices[axis] if axis in fixed_indices else next(free_slices)
                    for axis in range(self.ndim)
                )
            ]

        shape = [size for axis, size in enumerate(self.shape) if axis not in fixed_indices]
        return LazyArray(self._path, shape, self.dtype, read_box)


def get_box_shape(box: BoundingSlices) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in box)


def create_plane_reader(
    leading_axis_count: int, read_plane: Callable[[tuple[int, ...], BoundingSlices], Pixels]
) -> Callable[[BoundingSlices], Pixels]:
    """A `LazyArray` reader for a library that gives one plane for each index of the leading axes."""

    def read_box(box: BoundingSlices) -> np.ndarray:
        indices = itertools.product(*(range(part.start, part.stop) for part in box[:leading_axis_count]))
        return np.stack([read_plane(index, box[leading_axis_count:]) for index in indices])

    return read_box


def iter_row_bands(shape: Sequence[int]) -> Iterator[tuple[tuple[int, ...], slice]]:
    """Partition an array (..., Y, X) into bands of bounded size, as (plane index, row slice)."""
    *leading_axis_count, height, width = shape
    band_height = max(1, PIXELS_PER_BAND // max(width, 1))
    for index in np.ndindex(*leading_axis_count):
        for top in range(0, height, band_height):
            yield index, slice(top, min(top + band_height, height))


def read_bands(array: Pixels) -> Iterator[np.ndarray]:
    """The pixels of `iter_row_bands`, in order."""
    for index, rows in iter_row_bands(array.shape):
        yield np.asarray(array[(*index, rows)])


def compute_array_digest(array: Pixels) -> str:
    """A SHA-256 of the shape and the values, which is the same for every dtype that holds them."""
    digest = hashlib.sha256(repr(tuple(array.shape)).encode())
    for band in read_bands(array):
        digest.update(np.ascontiguousarray(band, "<f8").data)
    return digest.hexdigest()
