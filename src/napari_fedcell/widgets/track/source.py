"""What the Track panel tracks: a layer's labels, with the image and the project that they belong to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from napari_fedcell.annotation.track_corrections import TrackCorrectionStore
from napari_fedcell.image.image import Image
from napari_fedcell.image.labels import convert_to_labels
from napari_fedcell.image.lazy_array import compute_array_digest
from napari_fedcell.io.file_names import is_plain_directory
from napari_fedcell.measurement.frame_files import TimeLapseReader
from napari_fedcell.measurement.results import ImageLabels
from napari_fedcell.widgets.common.file_layers import create_mask_layer_data, read_layer_data
from napari_fedcell.widgets.common.layer_data import LayerData
from napari_fedcell.widgets.common.layer_image import ImageLayerSnapshot


@dataclass(frozen=True)
class TrackSource:
    """Captured on the main thread, and read in a worker.

    Attributes
    ----------
    read_labels
        Returns the layer's labels.
    masks_path
        The file that they were opened from.
    image_layers
        The candidates for their image, if they have no file. The first of the same shape is selected.
    """

    read_labels: Callable[[], ImageLabels]
    masks_path: Path | None = None
    image_layers: Sequence[ImageLayerSnapshot] = ()

    def read_sequence(self) -> tuple[ImageLabels, TrackCorrectionStore]:
        """A copy of the labels, and the corrections that `fedcell track` uses for the same files."""
        result = self.read_labels()
        if self.masks_path and self.masks_path.exists() and not is_plain_directory(self.masks_path):
            reader = TimeLapseReader()
            file = reader.find_file(self.masks_path)
            stored = reader.read_file(file)
            scene = file.provenance.scene if file.provenance else 0
            is_unedited = compute_array_digest(result.labels) == compute_array_digest(stored.labels)
            result = replace(
                stored,
                labels=result.labels,
                pixel_size=result.pixel_size or stored.pixel_size,
                is_prediction=stored.is_prediction and is_unedited,
            )
        else:
            image, scene = self._find_image(tuple(result.labels.shape))
            result = _attach_image(result, image)
        labels = result.labels.copy() if isinstance(result.labels, np.ndarray) else result.labels
        result = replace(result, labels=convert_to_labels(labels, result.axes, result.name))
        return result, TrackCorrectionStore.locate_store(result.image, scene, result.path, result.labels)

    def _find_image(self, shape: tuple[int, ...]) -> tuple[Image | None, int]:
        for snapshot in self.image_layers:
            if set(shape) <= set(snapshot.pixels.shape):
                image = snapshot.read_image()
                if image.axes_guessed and tuple(image.data.shape) == shape:
                    image = replace(image, axes=_get_time_lapse_axes(shape))
                if image.label_shape == shape:
                    return image, snapshot.scene
        return None, 0


def read_time_lapse_layer_data(
    path: Path, *, scene: int = 0, shape: tuple[int, ...] | None = None
) -> list[LayerData]:
    """Like `read_layer_data`, but the mask file of one frame opens all frames of its sequence."""
    reader = TimeLapseReader()
    file = reader.find_file(path)
    if not file.frames:
        return read_layer_data(path, scene=scene, shape=shape)
    result = reader.read_file(file)
    return [create_mask_layer_data(Image(result.labels, result.axes, result.name), path, result.pixel_size)]


def _get_time_lapse_axes(shape: tuple[int, ...]) -> str:
    return "TYX" if len(shape) == 3 else "TZYX"


def _attach_image(result: ImageLabels, image: Image | None) -> ImageLabels:
    """A stack is a time-lapse, unless its image states otherwise."""
    if image is None:
        return replace(result, axes=_get_time_lapse_axes(result.labels.shape))
    return replace(
        result,
        name=image.name,
        axes=image.label_axes,
        image=image,
        pixel_size=result.pixel_size or image.pixel_size,
        frame_interval=image.frame_interval,
    )
