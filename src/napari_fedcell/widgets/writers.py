"""napari's writers for a labels layer: calibrated TIFF, ImageJ ROIs and QuPath GeoJSON."""

from pathlib import Path
from typing import Any

from napari_fedcell.image.image import Pixels
from napari_fedcell.widgets.common.cell_layer import is_unreviewed_layer
from napari_fedcell.widgets.common.layer_data import (
    convert_scale_to_micrometres,
    get_label_axes,
    map_pixel_size_to_axes,
)


def write_label_tiff(path: str, data: Any, attributes: dict[str, Any]) -> list[str]:
    from napari_fedcell.io.masks import write_masks

    labels, axes = _get_labels_and_axes(data, attributes)
    sizes = convert_scale_to_micrometres(attributes["scale"], attributes["units"])
    write_masks(
        Path(path),
        labels,
        axes=axes,
        pixel_size=map_pixel_size_to_axes(axes, sizes),
        is_prediction=is_unreviewed_layer(labels),
    )
    return [path]


def write_imagej_rois(path: str, data: Any, attributes: dict[str, Any]) -> list[str]:
    from napari_fedcell.io.rois import write_rois

    labels, axes = _get_labels_and_axes(data, attributes)
    write_rois(Path(path), labels, axes=axes, is_prediction=is_unreviewed_layer(labels))
    return [path]


def write_qupath_geojson(path: str, data: Any, attributes: dict[str, Any]) -> list[str]:
    from napari_fedcell.io.geojson import write_geojson

    labels, axes = _get_labels_and_axes(data, attributes)
    write_geojson(Path(path), labels, axes=axes, is_prediction=is_unreviewed_layer(labels))
    return [path]


def _get_labels_and_axes(data: Any, attributes: dict[str, Any]) -> tuple[Pixels, str]:
    labels = data[0] if attributes["multiscale"] else data
    return labels, get_label_axes(attributes["metadata"], labels.ndim)
