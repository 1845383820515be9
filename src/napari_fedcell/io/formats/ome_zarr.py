"""OME-Zarr 0.3 to 0.5 at full resolution, with plates and series as scenes, and bare Zarr arrays."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import zarr

from napari_fedcell.errors import FedcellError
from napari_fedcell.image.lazy_array import LazyArray
from napari_fedcell.io.formats.scene import (
    UNKNOWN_AXIS,
    Scene,
    SceneLoaders,
    convert_to_micrometres,
    convert_to_seconds,
)

_AXIS_TYPES = {"time": "T", "channel": "C"}
_NEWEST_VERSION = (0, 5)
_MAX_DEPTH = 3  # a plate's row, well and field


def open_scenes(path: Path) -> SceneLoaders:
    root = zarr.open(path, mode="r")
    if isinstance(root, zarr.Array):
        axes = "".join(
            _get_axis_letter({"name": name}) for name in getattr(root.metadata, "dimension_names", ()) or ()
        )
        return [("scene 0", partial(Scene, _wrap_array(path, root), axes or UNKNOWN_AXIS * root.ndim))]
    _check_version(path, root)
    return [
        (group.path or "scene 0", partial(_load_scene, path, group))
        for group in _find_image_groups(root, _MAX_DEPTH)
    ]


def _check_version(path: Path, group: zarr.Group) -> None:
    attributes = _get_attributes(group)
    version = str(attributes.get("version") or (attributes.get("multiscales") or [{}])[0].get("version", ""))
    if tuple(map(int, re.findall(r"\d+", version)[:2])) > _NEWEST_VERSION:
        raise FedcellError(
            f"{path} is OME-Zarr version {version}, and the newest supported version is "
            f"{'.'.join(map(str, _NEWEST_VERSION))}. Export it in that version, or as OME-TIFF."
        )


def _get_attributes(group: zarr.Group) -> Any:
    return group.attrs.get("ome", group.attrs)


def _find_image_groups(group: zarr.Group, depth: int) -> list[zarr.Group]:
    if "multiscales" in _get_attributes(group):
        return [group]
    children = sorted(group.groups(), key=lambda child: (len(child[0]), child[0])) if depth else []
    return [image for _, child in children for image in _find_image_groups(child, depth - 1)]


def _get_axis_letter(axis: dict[str, Any]) -> str:
    name = str(axis["name"]).upper()
    return _AXIS_TYPES.get(axis.get("type", ""), name if name in tuple("TCZYX") else UNKNOWN_AXIS)


def _convert_axis_unit(axis: dict[str, Any]) -> float | None:
    convert = convert_to_seconds if _get_axis_letter(axis) == "T" else convert_to_micrometres
    return convert(1, axis.get("unit"))


def _wrap_array(path: Path, array: Any) -> LazyArray:
    return LazyArray(path, array.shape, array.dtype, array.__getitem__)


def _load_scene(path: Path, group: zarr.Group) -> Scene:
    _check_version(path, group)
    attributes = _get_attributes(group)
    pyramid = attributes["multiscales"][0]
    full_resolution = pyramid["datasets"][0]
    axes = [{"name": axis} if isinstance(axis, str) else axis for axis in pyramid.get("axes", "tczyx")]
    steps = {_get_axis_letter(axis): _convert_axis_unit(axis) for axis in axes}
    for transformation in (
        *full_resolution.get("coordinateTransformations", ()),
        *pyramid.get("coordinateTransformations", ()),
    ):
        for axis, factor in zip(axes, transformation.get("scale", ()), strict=False):
            steps[_get_axis_letter(axis)] = (steps[_get_axis_letter(axis)] or 0) * factor
    names = tuple(channel.get("label", "") for channel in attributes.get("omero", {}).get("channels", ()))
    return Scene(
        _wrap_array(path, group[full_resolution["path"]]),
        "".join(map(_get_axis_letter, axes)),
        steps,
        names,
        frame_interval=steps.get("T"),
    )
