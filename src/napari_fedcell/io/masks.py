"""Read annotations of every supported kind as labels, and write label TIFFs."""

import itertools
import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import Image, Pixels
from napari_fedcell.image.labels import convert_colours_to_labels, convert_to_labels
from napari_fedcell.image.lazy_array import read_bands, translate_read_errors
from napari_fedcell.image.run_length import encode_runs, label_run_components
from napari_fedcell.io.file_names import OUTLINE_SUFFIXES, ROI_SUFFIXES, get_image_name, is_annotation
from napari_fedcell.io.formats.orientation import TRANSPOSING_ORIENTATIONS, orient_array
from napari_fedcell.io.prediction_marks import SOFTWARE_NAME, compute_labels_mark, read_software_tag
from napari_fedcell.io.provenance import read_provenance
from napari_fedcell.io.readers import open_scene
from napari_fedcell.utils.storage import write_atomically

logger = logging.getLogger(__name__)

_TILING_THRESHOLD_PIXELS = 2**27
_TILE_SIZE = 1024
_ORIENTED_SUFFIXES = (".jpg", ".jpeg", ".tif", ".tiff", ".png", ".webp")


def read_masks(path: str | Path, shape: tuple[int, ...] | None = None, *, fit: bool = False) -> np.ndarray:
    """The labels in a label image, binary mask, `_seg.npy`, ImageJ ROI file or GeoJSON file.

    ROIs and GeoJSON need the label `shape` of their image, or `fit` for the smallest that holds them.
    The result is int32 where the labels fit.
    """
    labels = np.asarray(read_labels(path, shape, fit=fit).data)
    return labels.astype(np.int32, copy=False) if labels.max() < 2**31 else labels


def read_labels(
    path: str | Path,
    shape: tuple[int, ...] | None = None,
    *,
    axes: str | None = None,
    fit: bool = False,
    image_orientation: int | None = None,
) -> Image:
    """Like `read_masks`, with the labels' axes and pixel size. Large label files stay lazy.

    Without `image_orientation`, a label image takes that of the image beside it, or of its batch's source.
    """
    path = Path(path)
    if path.suffix.lower() in OUTLINE_SUFFIXES:
        return _wrap_labels(_read_outlines(path, shape, fit), axes, path)
    if path.suffix.lower() == ".npy":
        from napari_fedcell.io.cellpose_seg import read_cellpose_masks

        stored_shape = _get_stored_shape(shape, _read_image_orientation(path))
        mask_image = _wrap_labels(read_cellpose_masks(path, stored_shape), axes, path)
    else:
        mask_image = open_scene(path, axes=axes, as_labels=True)
    labels = convert_to_labels(_extract_label_planes(mask_image), mask_image.label_axes, path)
    if "S" in mask_image.axes or not is_annotation(path):
        _reject_intensity_image(labels, path)
    mask_image = replace(mask_image, data=labels, axes=mask_image.label_axes, channel_names=())
    return _align_with_image(mask_image, path, shape, image_orientation)


def _align_with_image(
    labels: Image, path: Path, image_shape: tuple[int, ...] | None, orientation: int | None
) -> Image:
    """Apply the image's orientation to labels that were drawn on its stored rows and columns.

    Cellpose and release 0.1.0 ignore the orientation. Other labels are as displayed, unless only their
    transpose fits.
    """
    shape = labels.label_shape[-2:]
    is_transposed = image_shape is not None and shape != tuple(image_shape[-2:]) == shape[::-1]
    is_from_cellpose = path.stem.lower().endswith(("_cp_masks", "_seg"))
    if labels.orientation != 1 or not (
        is_transposed or is_from_cellpose or _is_unoriented_batch_output(path)
    ):
        return labels
    orientation = orientation or _read_image_orientation(path)
    is_fitting = image_shape is not None and shape == tuple(image_shape[-2:]) != shape[::-1]
    if orientation == 1 or (is_fitting and orientation in TRANSPOSING_ORIENTATIONS):
        return labels
    data = np.ascontiguousarray(orient_array(np.asarray(labels.data), orientation))
    return replace(labels, data=data, pixel_size={}, orientation=orientation)


def _is_unoriented_batch_output(path: Path) -> bool:
    """Whether a 0.1.0 batch wrote `path`, and no later release has saved it since."""
    record = read_provenance(path)
    if record is None or not record.ignores_orientation:
        return False
    with translate_read_errors(path):
        return not read_software_tag(path).startswith(SOFTWARE_NAME)


def _read_image_orientation(annotation_path: Path) -> int:
    """The orientation of an annotation's image, or 1. The directory is not listed, for speed."""
    for ending, suffix, set_case in itertools.product(
        ("", "_img"), _ORIENTED_SUFFIXES, (str.lower, str.upper)
    ):
        path = annotation_path.with_name(get_image_name(annotation_path) + ending + set_case(suffix))
        if path != annotation_path and path.is_file():
            with suppress(FedcellError):
                return open_scene(path).orientation
    record = read_provenance(annotation_path)
    if record and Path(record.source).suffix.lower() in _ORIENTED_SUFFIXES:
        with suppress(FedcellError):
            return open_scene(Path(record.source), scene=record.scene).orientation
    return 1


def _get_stored_shape(shape: tuple[int, ...] | None, orientation: int) -> tuple[int, ...] | None:
    if shape is None or orientation not in TRANSPOSING_ORIENTATIONS:
        return shape
    return (*shape[:-2], shape[-1], shape[-2])


def _wrap_labels(data: np.ndarray, axes: str | None, path: Path) -> Image:
    letters = axes.upper() if axes else "TZYX"[-data.ndim :]
    return Image(data, letters, get_image_name(path), path, axes_guessed=not axes and data.ndim > 2)


def _read_outlines(path: Path, shape: tuple[int, ...] | None, fit: bool) -> np.ndarray:
    from napari_fedcell.image import outlines
    from napari_fedcell.io import geojson, rois

    if shape is None and not fit:
        raise FedcellError(
            f"{path} holds outlines, which take their size from the image. Put the image beside it, "
            f"named {get_image_name(path)}.tif or the like."
        )
    with translate_read_errors(path):
        if path.suffix.lower() in ROI_SUFFIXES:
            cells = rois.read_rois(path, is_stack=len(shape or ()) > 2)
        else:
            cells = geojson.read_geojson(path)
        # ImageJ, QuPath and Cellpose ignore the image's orientation. Our own exports carry their labels.
        is_foreign = all(cell.label is None for cell in cells)
        orientation = _read_image_orientation(path) if is_foreign else 1
        stored_shape = _get_stored_shape(shape, orientation) or outlines.compute_bounding_shape(cells)
        labels = outlines.rasterise_outlines(cells, tuple(stored_shape), path)
        return np.ascontiguousarray(orient_array(labels, orientation))


def _extract_label_planes(mask_image: Image) -> Pixels:
    """The data with exactly the label axes, in their order."""
    if mask_image.get_axis_size("C") > 1:
        raise FedcellError(
            f"{mask_image.display_name} has {mask_image.get_axis_size('C')} channels, and a mask has one."
        )
    if mask_image.axes == mask_image.label_axes:
        return mask_image.data
    axis_order = [
        mask_image.axes.index(axis) for axis in mask_image.label_axes + "S" if axis in mask_image.axes
    ]
    data = np.moveaxis(np.asarray(mask_image.data), axis_order, range(len(axis_order))).reshape(
        *mask_image.label_shape, -1
    )
    return convert_colours_to_labels(data) if data.shape[-1] >= 3 else data[..., 0]


def _reject_intensity_image(labels: Pixels, path: Path) -> None:
    """Grey levels that are read as labels form many tiny components, unlike any mask."""
    runs = encode_runs(next(read_bands(labels)))
    areas = np.bincount(label_run_components(runs), runs.length)
    if len(areas) > 100 and np.median(areas) < 4:
        raise FedcellError(
            f"{path} looks like an image, or a mask with smoothed edges: most of its regions are "
            "under four pixels. A mask has one flat value for each cell, and a name like NAME_masks.tif."
        )


def write_masks(
    path: str | Path,
    labels: Pixels,
    *,
    axes: str = "YX",
    pixel_size: Mapping[str, float] | None = None,
    frame_interval: float | None = None,
    is_prediction: bool = False,
) -> None:
    """Write labels as a compressed TIFF with their axes, pixel size (µm) and frame interval (s).

    It is an ImageJ TIFF where ImageJ can open it, and OME-TIFF for over 65,535 labels or a huge plane.
    `is_prediction` marks the file as unreviewed, so that no copy of it is trained on.
    """
    import tifffile

    shape = tuple(labels.shape)
    sizes = dict(pixel_size or {})
    if len(axes) != len(shape):
        raise FedcellError(f"Labels of shape {shape} do not have the axes {axes}.")
    max_label = max(int(band.max()) for band in read_bands(labels))
    if max_label >= 2**32:
        raise FedcellError(
            f"Cannot write {path}: label {max_label} does not fit the 32 bits of a label TIFF."
        )
    dtype = np.dtype(np.uint16 if max_label < 2**16 else np.uint32)
    options = _create_imagej_options(axes, sizes) if dtype == np.uint16 else _create_ome_options(axes, sizes)
    data: Iterator[np.ndarray] = (np.asarray(labels[index], dtype) for index in np.ndindex(shape[:-2]))
    if math.prod(shape[-2:]) > _TILING_THRESHOLD_PIXELS:
        options = _create_ome_options(axes, sizes) | {"tile": (_TILE_SIZE, _TILE_SIZE)}
        data = _iter_tiles(labels, dtype)
    if frame_interval and "T" in axes:
        options["metadata"]["finterval" if "imagej" in options else "TimeIncrement"] = frame_interval
    options["software"] = compute_labels_mark(labels) if is_prediction else SOFTWARE_NAME
    with write_atomically(Path(path)) as temporary_path:
        tifffile.imwrite(
            temporary_path,
            data,
            shape=shape,
            dtype=dtype,
            photometric="minisblack",
            compression="zlib",
            compressionargs={"level": 1},
            **options,
        )
    logger.debug("Wrote %s: shape %s, axes %s", path, shape, axes)


def _create_imagej_options(axes: str, sizes: dict[str, float]) -> dict[str, Any]:
    if not sizes:
        return {"imagej": True, "metadata": {"axes": axes}}
    # To ImageJ a missing `spacing` means 1 µm, so an unknown one is written as 0.
    metadata = {"axes": axes, "unit": "um"} | ({"spacing": sizes.get("Z", 0)} if "Z" in axes else {})
    return {"imagej": True, "metadata": metadata, "resolution": (1 / sizes["X"], 1 / sizes["Y"])}


def _create_ome_options(axes: str, sizes: dict[str, float]) -> dict[str, Any]:
    physical = {f"PhysicalSize{axis}": size for axis, size in sizes.items()}
    return {"ome": True, "bigtiff": True, "metadata": {"axes": axes, **physical}}


def _iter_tiles(labels: Pixels, dtype: np.dtype) -> Iterator[np.ndarray]:
    *leading, height, width = labels.shape
    for index in np.ndindex(*leading):
        for top in range(0, height, _TILE_SIZE):
            band = np.asarray(labels[(*index, slice(top, top + _TILE_SIZE))], dtype)
            yield from (band[:, left : left + _TILE_SIZE] for left in range(0, width, _TILE_SIZE))
