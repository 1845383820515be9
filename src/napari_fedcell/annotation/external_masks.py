"""Mask files beside a project's images, which the project reads and never writes."""

from pathlib import Path

import numpy as np

from napari_fedcell.annotation.records import AnnotationStatus, PlaneKey
from napari_fedcell.datasets.pairing import find_pairs
from napari_fedcell.image.image import Image, Pixels
from napari_fedcell.io.masks import read_labels
from napari_fedcell.io.provenance import is_unreviewed


class ExternalMasks:
    """`paths` and `statuses` are keyed by the image's file name."""

    def __init__(self, image_directory: Path) -> None:
        self.paths = {pair.image_path.name: pair.mask_path for pair in find_pairs(image_directory)}
        self.statuses = {
            file: AnnotationStatus.PREDICTED if is_unreviewed(path) else AnnotationStatus.FINISHED
            for file, path in self.paths.items()
        }
        self._cache: tuple[Path, Pixels] | None = None

    def has_plane(self, key: PlaneKey) -> bool:
        return key.scene == 0 and key.file in self.paths

    def read_plane(self, key: PlaneKey, image: Image) -> np.ndarray:
        """One plane of the masks. If they do not fit `image`, the result's shape is not that of a plane."""
        labels = self._read_labels(self.paths[key.file], image)
        if tuple(labels.shape) != image.label_shape:
            return labels if len(labels.shape) != 2 or image.label_axes == "YX" else labels[np.newaxis]
        indices = {"T": key.t, "Z": key.z}
        return np.asarray(labels[tuple(indices[axis] for axis in image.label_axes[:-2])])

    def _read_labels(self, path: Path, image: Image) -> Pixels:
        """The masks of a stack are read once for all its planes."""
        cache = self._cache
        if image.label_axes == "YX" or cache is None or cache[0] != path:
            cache = (path, read_labels(path, image.label_shape).data)
            self._cache = cache
        return cache[1]
