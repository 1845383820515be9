"""The Orientation tag of TIFF and EXIF: from stored rows and columns to displayed ones."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from napari_fedcell.image.lazy_array import BoundingSlices, LazyArray
from napari_fedcell.io.formats.scene import Scene

ORIENTATION_TAG = 274
TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)
# The stored axes that run backwards, by tag value (TIFF 6.0, section 8).
_REVERSED_AXES = {2: "X", 3: "YX", 4: "Y", 5: "", 6: "Y", 7: "YX", 8: "X"}


def orient_array(array: np.ndarray, orientation: int, axes: str = "YX") -> np.ndarray:
    """A view of `array` as it is displayed. `axes` names its last dimensions."""
    indices = {axis: axes.index(axis) - len(axes) for axis in "YX"}
    array = np.flip(array, tuple(indices[axis] for axis in _REVERSED_AXES.get(orientation, "")))
    return array.swapaxes(indices["Y"], indices["X"]) if orientation in TRANSPOSING_ORIENTATIONS else array


def orient_scene(scene: Scene, orientation: int, path: Path) -> Scene:
    """The scene as it is displayed. Windows are still read lazily."""
    if orientation not in _REVERSED_AXES:
        return scene
    stored = scene.data
    axes = scene.axes if "Y" in scene.axes else scene.axes[:-2] + "YX"
    is_transposed = orientation in TRANSPOSING_ORIENTATIONS
    displayed_axes = axes.translate(str.maketrans("YX", "XY")) if is_transposed else axes
    order = [axes.index(axis) if axis in "YX" else index for index, axis in enumerate(displayed_axes)]

    def read_box(box: BoundingSlices) -> np.ndarray:
        stored_box = [box[index] for index in order]
        for index in map(axes.index, _REVERSED_AXES[orientation]):
            size = stored.shape[index]
            stored_box[index] = slice(size - stored_box[index].stop, size - stored_box[index].start)
        return np.ascontiguousarray(orient_array(stored[tuple(stored_box)], orientation, axes))

    pixel_size = dict(scene.pixel_size)
    if is_transposed:
        pixel_size |= {"Y": pixel_size.get("X"), "X": pixel_size.get("Y")}
    data = LazyArray(path, [stored.shape[index] for index in order], stored.dtype, read_box)
    return replace(scene, data=data, pixel_size=pixel_size, orientation=orientation)
