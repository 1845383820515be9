"""TIFF: plain, ImageJ, OME, Micro-Manager, Zeiss LSM and Aperio slides."""

import json
import logging
import math
import re
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import AXIS_LETTERS, Pixels
from napari_fedcell.image.lazy_array import BoundingSlices, LazyArray, get_box_shape
from napari_fedcell.io.formats.orientation import ORIENTATION_TAG, orient_scene
from napari_fedcell.io.formats.photometric import COLOUR_PHOTOMETRICS, convert_photometric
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

_AXES = {letter: letter for letter in AXIS_LETTERS} | {"E": "C"} | dict.fromkeys("RPM", POSITION_AXIS)
_AUXILIARY_SERIES_NAMES = {"thumbnail", "label", "macro", "map", "overview"}
_MULTI_FILE_KINDS = ("ome", "mmstack")
_MAX_COMPRESSED_BLOCK_BYTES = 2**31
_MAX_INSPECTED_BYTES = 2**28
_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "um"}
_MAX_MICROSCOPE_PIXEL_UM = 20.0  # µm, or 1,270 dpi

# A damaged file gets our one message, without tifffile's log lines on the terminal.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def open_scenes(path: Path, exit_stack: ExitStack, as_labels: bool = False) -> SceneLoaders:
    tiff = exit_stack.enter_context(tifffile.TiffFile(path))
    if _is_truncated(tiff):
        raise FedcellError(f"Cannot read {path}: it is truncated, and holds fewer planes than it states.")
    scenes: SceneLoaders = []
    ome_images = _find_ome_images(tiff)
    for index, series in enumerate(tiff.series):
        is_multi_file = series.kind in _MULTI_FILE_KINDS
        if is_multi_file and not any(page is not None and page.parent is tiff for page in series):
            continue
        pixels = _pop_ome_pixels(ome_images, series)
        if index and (series.name.lower() in _AUXILIARY_SERIES_NAMES or series.keyframe.is_reduced):
            continue
        axes = _infer_axes(series, as_labels)
        load = partial(_load_scene, path, tiff, series, axes, pixels, as_labels)
        series_scenes = split_positions(series.name or f"scene {index}", axes, series.shape, load)
        scenes += _select_local_scenes(series_scenes, tiff, series, axes) if is_multi_file else series_scenes
    return scenes


def _is_truncated(tiff: tifffile.TiffFile) -> bool:
    """tifffile returns the remaining planes of a truncated file without an error."""
    if tiff.series[0].kind not in ("generic", "uniform"):
        return False
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    has_next_page = any(tiff.filehandle.read(tiff.tiff.offsetsize))
    return has_next_page or (tiff.is_imagej and not tiff.is_ome)


def _select_local_scenes(
    scenes: SceneLoaders, tiff: tifffile.TiffFile, series: tifffile.TiffPageSeries, axes: str
) -> SceneLoaders:
    """Each file of a set describes them all. Keep the scenes with planes in this one, so that a directory's
    files do not all give the first stage position."""

    def raise_missing_planes(missing_count: int) -> Scene:
        # tifffile would fill the missing planes with zeros.
        raise FedcellError(
            f"{tiff.filehandle.path} lacks {missing_count} of the planes that it states. Put the other "
            "files of its set beside it; if the acquisition was stopped early, save the rest as a new TIFF."
        )

    page_flags = np.array([(page is None, page is not None and page.parent is tiff) for page in series])
    positions_before = math.prod(series.shape[: axes.index(POSITION_AXIS)]) if POSITION_AXIS in axes else 1
    counts = page_flags.reshape(positions_before, len(scenes), -1, 2).sum(axis=(0, 2))
    return [
        (name, partial(raise_missing_planes, missing_count) if missing_count else load)
        for (name, load), (missing_count, local_count) in zip(scenes, counts, strict=True)
        if local_count
    ]


def _infer_axes(series: tifffile.TiffPageSeries, as_labels: bool) -> str:
    page = series.keyframe
    is_colour = page.photometric in COLOUR_PHOTOMETRICS
    is_bare_array = series.kind == "shaped" and not _has_axes_metadata(page.shaped_description)
    if is_bare_array and not (is_colour and _has_colour_axis(series, as_labels)):
        return "YX" if series.ndim == 2 else UNKNOWN_AXIS * series.ndim
    axes = "".join(_AXES.get(letter, UNKNOWN_AXIS) for letter in series.axes)
    return axes if is_colour or "C" in axes else axes.replace("S", "C")


def _has_colour_axis(series: tifffile.TiffPageSeries, as_labels: bool) -> bool:
    """Whether the samples of an array that tifffile saved without axes are colours.

    tifffile tags any array of 3 or 4 leading planes as planar RGB, byte for byte like a colour image. The
    tag is trusted for 8-bit RGB, which is the format of ordinary colour images. Other bit depths, and a
    fourth plane that is not transparency, are typical of channels and stacks, so they need more evidence.
    """
    if as_labels or series.axes != "SYX":
        return series.axes.endswith("YXS")
    if series.keyframe.photometric != tifffile.PHOTOMETRIC.RGB:
        return True
    is_8_bit = series.dtype == np.uint8
    if is_8_bit and series.shape[0] == 3:
        return True
    if series.nbytes > _MAX_INSPECTED_BYTES:
        return False
    rgb, alpha = np.split(series.asarray(), [3])
    if is_8_bit and (alpha == 255).any() and ((alpha == 0) | (alpha == 255)).all():
        return True
    is_grey = (rgb == rgb[0]).all()
    has_empty_colour = not rgb.any(axis=(1, 2)).all()
    return bool(is_grey or has_empty_colour)


def _has_axes_metadata(description: str | None) -> bool:
    return bool(description and description.startswith("{") and "axes" in json.loads(description))


def _load_scene(
    path: Path,
    tiff: tifffile.TiffFile,
    series: tifffile.TiffPageSeries,
    axes: str,
    pixels: ElementTree.Element | None,
    as_labels: bool,
) -> Scene:
    pixel_size = _read_pixel_size(tiff, series.keyframe)
    names = _read_imagej_channel_names(tiff)
    if pixels is not None:
        pixel_size = {
            axis: convert_to_micrometres(
                pixels.get(f"PhysicalSize{axis}"), pixels.get(f"PhysicalSize{axis}Unit", "um")
            )
            for axis in "ZYX"
        }
        names = tuple(channel.get("Name", "") for channel in pixels.iterfind("{*}Channel"))
    elif tiff.is_lsm and tiff.lsm_metadata:
        pixel_size = {
            axis: convert_to_micrometres(tiff.lsm_metadata.get(f"VoxelSize{axis}"), "m") for axis in "ZYX"
        }
    elif tiff.is_svs and (match := re.search(r"MPP = ([\d.]+)", series.keyframe.description)):
        pixel_size = dict.fromkeys("YX", float(match[1]))
    scene = Scene(
        _create_lazy_array(path, series),
        axes,
        pixel_size,
        names,
        frame_interval=_read_frame_interval(tiff, pixels),
    )
    if not as_labels or series.keyframe.photometric in COLOUR_PHOTOMETRICS:
        scene = convert_photometric(scene, series.keyframe, path)
    return orient_scene(scene, int(series.keyframe.tags.valueof(ORIENTATION_TAG, 1)), path)


def _create_lazy_array(path: Path, series: tifffile.TiffPageSeries) -> LazyArray:
    block_bytes = math.prod(series.keyframe.chunks) * series.dtype.itemsize
    if series.dataoffset is None and block_bytes > _MAX_COMPRESSED_BLOCK_BYTES:
        raise FedcellError(
            f"{path} is compressed in blocks of over 2 GB, the limit. Save it as a tiled TIFF."
        )
    if (
        series.dataoffset is not None
        and series.dataoffset + series.nbytes > series.keyframe.parent.filehandle.size
    ):
        raise FedcellError(f"Cannot read {path}: it is truncated, and holds fewer pixels than it states.")

    @cache
    def open_chunks() -> Any:
        import zarr

        return zarr.open(series.aszarr(level=0), mode="r")

    def read_box(box: BoundingSlices) -> Pixels:
        if get_box_shape(box) == series.shape:
            return series.asarray()
        if series.dataoffset is None or series.is_multifile:
            return open_chunks()[box]
        # Mapped anew for each window, so that the pages already read do not stay in this process's memory.
        stored_dtype = series.dtype.newbyteorder(series.keyframe.parent.byteorder)
        return np.array(np.memmap(path, stored_dtype, "r", series.dataoffset, series.shape)[box])

    return LazyArray(path, series.shape, series.dtype, read_box)


def _pop_ome_pixels(
    images: list[ElementTree.Element], series: tifffile.TiffPageSeries
) -> ElementTree.Element | None:
    """Remove the first of `images` that best matches the size and name of `series`, and return its Pixels."""
    page = series.keyframe

    def score_match(image: ElementTree.Element) -> tuple[bool, bool]:
        size_query = f"{{*}}Pixels[@SizeX='{page.imagewidth}'][@SizeY='{page.imagelength}']"
        return image.find(size_query) is not None, image.get("Name") == series.name

    if not images:
        return None
    image = max(images, key=score_match)
    images.remove(image)
    return image.find("{*}Pixels")


def _find_ome_images(tiff: tifffile.TiffFile) -> list[ElementTree.Element]:
    """The OME descriptions of the images that have planes in this file."""
    if not tiff.ome_metadata:
        return []
    root = ElementTree.fromstring(tiff.ome_metadata)
    images = root.findall("{*}Image")
    file_uuid = root.get("UUID")
    return [
        image for image in images if any(uuid.text == file_uuid for uuid in image.iterfind(".//{*}UUID"))
    ] or images


def _read_imagej_channel_names(tiff: tifffile.TiffFile) -> tuple[str, ...]:
    metadata = tiff.imagej_metadata or {}
    labels = metadata.get("Labels")
    count = metadata.get("channels", 1)
    if count > 1 and isinstance(labels, list):
        return tuple(label.partition("\n")[0] for label in labels[:count])
    return ()


def _read_frame_interval(tiff: tifffile.TiffFile, pixels: ElementTree.Element | None) -> float | None:
    """In seconds. OME's timestamps take precedence, since an acquisition may lag behind its schedule."""
    if pixels is not None:
        timestamps = {
            int(plane.get("TheT", 0)): convert_to_seconds(plane.get("DeltaT"), plane.get("DeltaTUnit", "s"))
            for plane in pixels.iterfind("{*}Plane[@TheZ='0'][@TheC='0']")
        }
        times = [time for _, time in sorted(timestamps.items()) if time is not None]
        if any(times) and len(times) == int(pixels.get("SizeT", 1)):
            return compute_frame_interval(times)
        return convert_to_seconds(pixels.get("TimeIncrement"), pixels.get("TimeIncrementUnit", "s"))
    if tiff.is_lsm and tiff.lsm_metadata:
        return convert_to_seconds(tiff.lsm_metadata.get("TimeIntervall"), "s")
    metadata = tiff.imagej_metadata or {}
    return convert_to_seconds(metadata.get("finterval"), metadata.get("tunit", "s"))


def _read_pixel_size(tiff: tifffile.TiffFile, page: tifffile.TiffPage) -> dict[str, float | None]:
    metadata = tiff.imagej_metadata or {}
    unit = metadata.get("unit") or _UNITS.get(page.resolutionunit)
    x_resolution, y_resolution = page.resolution
    if not (x_resolution and y_resolution and "XResolution" in page.tags):
        return {}
    width = convert_to_micrometres(1 / x_resolution, unit)
    is_calibrated = "unit" in metadata and unit != "inch"
    is_scanner_dpi = unit == "inch" and x_resolution % 300 == 0
    if width is None or (not is_calibrated and (width > _MAX_MICROSCOPE_PIXEL_UM or is_scanner_dpi)):
        return {}
    depth_unit = metadata.get("zunit", unit)
    # ImageJ omits `spacing` when it is 1. In any unit but µm, that is its default and not a calibration.
    default_spacing = 1 if is_calibrated and convert_to_micrometres(1, depth_unit) == 1 else None
    return {
        "Z": convert_to_micrometres(metadata.get("spacing", default_spacing), depth_unit),
        "Y": convert_to_micrometres(1 / y_resolution, metadata.get("yunit", unit)),
        "X": width,
    }
