"""Nikon ND2, Zeiss CZI and Leica LIF, through the readers of the `formats` extra."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import AXIS_LETTERS
from napari_fedcell.image.lazy_array import BoundingSlices, LazyArray, create_plane_reader, get_box_shape
from napari_fedcell.io.formats.scene import (
    POSITION_AXIS,
    UNKNOWN_AXIS,
    Scene,
    SceneLoaders,
    compute_frame_interval,
    convert_to_micrometres,
    convert_to_seconds,
    split_positions,
)
from napari_fedcell.utils.extras import import_extra

READER_MODULES = {".nd2": "nd2", ".czi": "pylibCZIrw", ".lif": "liffile"}
# A wavelength sweep has one plane for each band, which is what a channel is.
_AXES = {letter: letter for letter in AXIS_LETTERS} | {
    "λ": "C",
    "Λ": "C",
    "P": POSITION_AXIS,
    "M": POSITION_AXIS,
}


def _map_axes(sizes: dict[str, int]) -> str:
    return "".join(_AXES.get(letter, UNKNOWN_AXIS) for letter in sizes)


def open_nd2(path: Path, exit_stack: ExitStack) -> SceneLoaders:
    file = exit_stack.enter_context(import_extra("nd2", "formats", f"Reading {path}").ND2File(path))
    axes = _map_axes(file.sizes)
    shape = tuple(file.shape)
    leading_axis_count = sum(letter not in "CYXS" for letter in axes)

    def read_plane(index: tuple[int, ...], window: BoundingSlices) -> np.ndarray:
        frame = int(np.ravel_multi_index(index, shape[:leading_axis_count])) if index else 0
        pixels = file.read_frame(frame).reshape(shape[leading_axis_count:])
        # ND2 stores colour as BGR, and `nd2` returns the stored order.
        return np.array((pixels[..., ::-1] if axes.endswith("S") else pixels)[window])

    def load_scene() -> Scene:
        channels = file.metadata.channels or []
        pixel_size = {}
        if channels:
            volume = channels[0].volume
            sizes = zip("XYZ", volume.axesCalibration, volume.axesCalibrated, strict=True)
            pixel_size = {axis: size for axis, size, is_calibrated in sizes if is_calibrated}
        data = LazyArray(path, shape, file.dtype, create_plane_reader(leading_axis_count, read_plane))
        names = tuple(channel.channel.name for channel in channels)
        return Scene(data, axes, pixel_size, names, frame_interval=_read_nd2_frame_interval(file))

    return split_positions(path.stem, axes, shape, load_scene)


def _read_nd2_frame_interval(file: Any) -> float | None:
    """From the timestamp of the first plane of each time point."""
    if "T" not in file.sizes or file.is_legacy:
        return None
    first_planes = [
        plane
        for plane, indices in enumerate(file.loop_indices[: file.attributes.sequenceCount])
        if not any(index for axis, index in indices.items() if axis != "T")
    ]
    channels = (file.frame_metadata(plane).channels[0] for plane in first_planes)
    return compute_frame_interval([channel.time.relativeTimeMs / 1000 for channel in channels])


def open_czi(path: Path, exit_stack: ExitStack) -> SceneLoaders:
    czi = import_extra("pylibCZIrw.czi", "formats", f"Reading {path}")
    file = exit_stack.enter_context(czi.open_czi(str(path)))
    metadata = file.metadata
    scene_elements = _find_elements(
        metadata, "ImageDocument/Metadata/Information/Image/Dimensions/S/Scenes/Scene"
    )
    names = {int(scene["@Index"]): scene.get("@Name") for scene in scene_elements}
    rectangles = file.scenes_bounding_rectangle_no_pyramid or {None: file.total_bounding_rectangle_no_pyramid}
    return [
        (
            names.get(index) or f"scene {index or 0}",
            partial(_load_czi_scene, path, file, metadata, index, rectangle),
        )
        for index, rectangle in rectangles.items()
    ]


def _load_czi_scene(
    path: Path, file: Any, metadata: dict[str, Any], index: int | None, rectangle: Any
) -> Scene:
    unsupported_axes = [
        axis for axis, (low, high) in file.total_bounding_box.items() if axis in "RIHVB" and high - low > 1
    ]
    if unsupported_axes:
        raise FedcellError(
            f"{path} has several views, phases or blocks ({unsupported_axes[0]}). Export one from ZEN."
        )
    bounds = [range(*file.total_bounding_box.get(axis, (0, 1))) for axis in "TCZ"]
    corner = (rectangle.x, rectangle.y, 1, 1)
    first_plane = {axis: bound[0] for axis, bound in zip("TCZ", bounds, strict=True)}
    samples = [
        file.read(roi=corner, plane=first_plane | {"C": channel}, scene=index) for channel in bounds[1]
    ]
    sample_count = max(sample.shape[-1] for sample in samples)

    def read_plane(position: tuple[int, ...], window: BoundingSlices) -> np.ndarray:
        height, width, _ = get_box_shape(window)
        roi = (rectangle.x + window[1].start, rectangle.y + window[0].start, width, height)
        plane = {axis: bound[offset] for axis, bound, offset in zip("TCZ", bounds, position, strict=True)}
        bgr = np.broadcast_to(file.read(roi=roi, plane=plane, scene=index), (height, width, sample_count))
        return bgr[..., ::-1][..., window[2]]

    shape = (*map(len, bounds), rectangle.h, rectangle.w, sample_count)
    data = LazyArray(path, shape, np.result_type(*samples), create_plane_reader(3, read_plane))
    distances = _find_elements(metadata, "ImageDocument/Metadata/Scaling/Items/Distance")
    channels = _find_elements(
        metadata, "ImageDocument/Metadata/Information/Image/Dimensions/Channels/Channel"
    )
    return Scene(
        data if sample_count > 1 else data.fix_axes({5: 0}),
        "TCZYXS" if sample_count > 1 else "TCZYX",
        {distance["@Id"]: convert_to_micrometres(distance.get("Value"), "m") for distance in distances},
        tuple(channel.get("@Name", "") for channel in channels),
        frame_interval=_read_czi_frame_interval(metadata),
    )


def _read_czi_frame_interval(metadata: dict[str, Any]) -> float | None:
    path = "ImageDocument/Metadata/Information/Image/Dimensions/T/Positions"
    if lists := _find_elements(metadata, f"{path}/List"):
        return compute_frame_interval([float(text) for text in (lists[0].get("Offsets") or "").split()])
    intervals = _find_elements(metadata, f"{path}/Interval")
    return convert_to_seconds(intervals[0].get("Increment"), "s") if intervals else None


def _find_elements(document: Any, path: str) -> list[dict[str, Any]]:
    """The elements at `path` of XML that was parsed into dictionaries, where one element is not a list."""
    for key in path.split("/"):
        document = (document or {}).get(key)
    if isinstance(document, list):
        return document
    return [document] if document else []


def open_lif(path: Path, exit_stack: ExitStack) -> SceneLoaders:
    file = exit_stack.enter_context(import_extra("liffile", "formats", f"Reading {path}").LifFile(path))
    return [
        scene
        for image in file.images
        if not image.is_flim
        for scene in split_positions(
            image.path, _map_axes(image.sizes), image.shape, partial(_load_lif_scene, path, image)
        )
    ]


def _load_lif_scene(path: Path, image: Any) -> Scene:
    leading_axes = list(image.sizes)[: -3 if "S" in image.sizes else -2]

    def read_plane(index: tuple[int, ...], window: BoundingSlices) -> np.ndarray:
        return image.frame(**dict(zip(leading_axes, index, strict=True)))[window]

    steps = {axis: np.diff(image.coords[axis][:2]) for axis in "ZYX" if axis in image.coords}
    return Scene(
        LazyArray(path, image.shape, image.dtype, create_plane_reader(len(leading_axes), read_plane)),
        _map_axes(image.sizes),
        {axis: convert_to_micrometres(abs(step[0]), "m") for axis, step in steps.items() if len(step)},
        frame_interval=compute_frame_interval(image.coords.get("T", ())),
    )
