"""A person's corrections of whole 3D cells, stored in the project of the stack."""

from functools import cached_property
from pathlib import Path

import numpy as np

from napari_fedcell.annotation import store
from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import Image
from napari_fedcell.image.lazy_array import compute_array_digest
from napari_fedcell.io.masks import write_masks
from napari_fedcell.io.provenance import InputFile
from napari_fedcell.io.readers import open_scene
from napari_fedcell.utils.storage import back_up_file, get_size_and_mtime

VOLUME_CORRECTIONS_NOTE = "The 3D cells that were corrected in its project count for this image."


class VolumeCorrectionStore:
    """The corrections of the cells in one channel of a stack. They follow the file's content, not its name.

    Corrections are an array of the stack's label shape: 0 where the prediction applies, 1 where a person
    removed a label, and `label + 1` in each cell that they changed.
    """

    def __init__(self, image: Image, scene: int, channel: int) -> None:
        self._image = image
        self._image_path = image.path
        if image.channel_paths:  # so that they also apply when that file is opened alone
            self._image_path = image.channel_paths[channel]
            channel = 0
        self._directory = (
            self._image_path.parent if self._image_path else store.get_in_memory_image_directory()
        )
        self._suffix = f"-{scene}-{image.label_axes}-{channel}.tif"
        self._stamp: tuple[int, int] | None = None  # size and mtime at the last access

    @cached_property
    def path(self) -> Path:
        path = self._image_path
        digest = InputFile(path).digest if path else compute_array_digest(self._image.data)
        return store.locate_project(self._directory) / "volumes" / f"{digest[:16]}{self._suffix}"

    def read_corrections(self) -> np.ndarray | None:
        directory = store.locate_project(self._directory) / "volumes"
        if not any(directory.glob(f"*{self._suffix}")) or not self.path.is_file():  # hashing is slow
            return None
        self._stamp = get_size_and_mtime(self.path)
        corrections = np.asarray(open_scene(self.path, as_labels=True).data)
        if corrections.shape != self._image.label_shape:
            raise FedcellError(
                f"{self.path} has shape {corrections.shape}, but its image {self._image.display_name} has "
                f"{self._image.label_shape}."
            )
        return corrections

    def write_corrections(self, corrections: np.ndarray) -> None:
        """Replace the stored corrections. Any that another window saved meanwhile are backed up."""
        store.ensure_project(self._directory)
        if get_size_and_mtime(self.path) not in (None, self._stamp):
            back_up_file(self.path)
        if corrections.any():
            write_masks(self.path, corrections, axes=self._image.label_axes)
        else:
            self.path.unlink(missing_ok=True)
        self._stamp = get_size_and_mtime(self.path)


def read_volume_corrections(image: Image, scene: int) -> dict[int, np.ndarray]:
    """The stored corrections of `image`, by the index of the segmented channel. A projection has none."""
    if "Z" not in image.label_axes or image.is_projection:
        return {}
    corrections = {
        channel: VolumeCorrectionStore(image, scene, channel).read_corrections()
        for channel in range(len(image.channel_labels))
    }
    return {channel: array for channel, array in corrections.items() if array is not None}


def encode_corrections(initial: np.ndarray, edited: np.ndarray, restored: np.ndarray | None) -> np.ndarray:
    """The corrections that turn the ([T,] Z, Y, X) labels `initial` into `edited`.

    `restored` are the corrections that `initial` already includes.
    """
    from napari_fedcell.annotation.editing import find_corrections

    corrections = np.zeros(edited.shape, np.uint32)
    for frame in np.ndindex(edited.shape[:-3]):  # labels restart in every frame
        mask = find_corrections(initial[frame], edited[frame])
        if restored is not None:
            mask |= restored[frame] > 0
        corrections[frame][mask] = edited[frame][mask].astype(np.uint32) + 1
    return corrections
