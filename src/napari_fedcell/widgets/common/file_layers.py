"""Reading an image or annotation file as calibrated layer data."""

from collections.abc import Mapping
from pathlib import Path

from napari_fedcell.datasets.pairing import group_images_by_name
from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import Image
from napari_fedcell.io.file_names import OUTLINE_SUFFIXES, get_image_name, is_annotation
from napari_fedcell.io.masks import read_labels
from napari_fedcell.io.readers import open_scene
from napari_fedcell.widgets.common.layer_data import (
    METADATA_KEY,
    PATH_KEY,
    LayerData,
    create_calibration_options,
    create_image_layer_data,
    create_labels_layer_data,
)


def read_layer_data(path: Path, *, scene: int = 0, shape: tuple[int, ...] | None = None) -> list[LayerData]:
    """`shape` is the label shape for outlines whose image is not in the same directory."""
    if not is_annotation(path):
        return create_image_layer_data(open_scene(path, scene=scene), scene)
    pixel_size: dict[str, float] = {}
    if image_paths := group_images_by_name(path.parent).get(get_image_name(path)):
        image = open_scene(image_paths[0])
        shape = image.label_shape
        pixel_size = image.pixel_size
    elif shape is None and path.suffix.lower() in OUTLINE_SUFFIXES:
        raise FedcellError(
            f"{path} contains outlines, which need the shape of their image. Put both files in one directory "
            "under one name, or open the image and then use File > IO Utilities > Open a microscope file."
        )
    labels = read_labels(path, shape)
    return [create_mask_layer_data(labels, path, labels.pixel_size or pixel_size)]


def create_mask_layer_data(labels: Image, path: Path, pixel_size: Mapping[str, float]) -> LayerData:
    options = create_calibration_options(labels.axes, dict(pixel_size))
    metadata = {METADATA_KEY: labels.axes, PATH_KEY: str(path)}
    return create_labels_layer_data(labels.data, name=f"{labels.name} cells", metadata=metadata, **options)
