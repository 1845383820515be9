"""Labelled images: their summary, and the validation split."""

import math
import re
import zlib
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from napari_fedcell.datasets.splits import hash_name
from napari_fedcell.errors import FedcellError
from napari_fedcell.utils.text import format_count, format_name_list

CELLPOSE_CROP_PIXELS = 224
MIN_IMAGES_FOR_VALIDATION = 5
VALIDATION_FRACTION = 0.2
MAX_VALIDATION_IMAGES = 16


@dataclass(frozen=True, eq=False)
class LabelledImage:
    name: str
    plane: np.ndarray
    """(C, Y, X): the cell channel, and perhaps the nuclear one."""
    labels: np.ndarray
    region: np.ndarray | None = None
    """Where the labels are complete, if not everywhere."""
    source_checksum: int | None = None
    """The `checksum` before `plane` was resampled to square pixels."""
    is_orthogonal: bool = False
    """Whether it is an XZ or YZ plane, which shares voxels with every XY plane of its file."""

    @property
    def file_name(self) -> str:
        """`name` without the indices of the time point, the plane and the window."""
        return re.sub(r"(_(t|z|xz|yz|window)\d+)+$", "", self.name)

    @cached_property
    def checksum(self) -> int:
        """Identifies the pixels in a model's training record, independently of `name`."""
        if self.source_checksum is not None:
            return self.source_checksum
        return zlib.crc32(np.ascontiguousarray(self.plane).data)

    @property
    def reviewed_mask(self) -> np.ndarray:
        return np.ones(self.labels.shape, bool) if self.region is None else self.region

    @cached_property
    def areas(self) -> np.ndarray:
        return np.unique(self.labels[self.labels > 0], return_counts=True)[1]

    @property
    def diameter(self) -> float | None:
        """Cellpose's measure: that of a disc with the median cell's area. None without cells."""
        return float(np.median(np.sqrt(self.areas * 4 / math.pi))) if self.areas.size else None

    def relabel_sequentially(self) -> np.ndarray:
        """The labels renumbered from 1 without gaps."""
        return np.searchsorted(np.union1d(self.labels, [0]), self.labels).astype(np.int32)


def compute_median_diameter(images: Sequence[LabelledImage]) -> float:
    """The median of the images' cell diameters."""
    diameters = [image.diameter for image in images if image.diameter]
    if not diameters:
        raise FedcellError("All masks are empty. Label some cells first.")
    return float(np.median(diameters))


def count_crops_per_image(crop_size: int) -> int:
    """An epoch takes about as many pixels from each image as Cellpose's does."""
    return max(1, round((CELLPOSE_CROP_PIXELS / crop_size) ** 2))


def split_validation(
    images: Sequence[LabelledImage], trained_checksums: Collection[int] = ()
) -> tuple[list[LabelledImage], list[LabelledImage]]:
    """(training, validation). The order is a hash of the name, so it changes little as images are added.

    Files in `trained_checksums` would inflate the base model's score, so they are selected last. The planes
    of one file are correlated, so they are split only if there is no other file, and then without its
    orthogonal planes.
    """
    if len({image.file_name for image in images if image.areas.size}) == 1:
        images = [image for image in images if not image.is_orthogonal]
    labelled = [image for image in images if image.areas.size]
    count = 0
    if len(images) >= MIN_IMAGES_FOR_VALIDATION:
        count = min(round(VALIDATION_FRACTION * len(images)), MAX_VALIDATION_IMAGES, len(labelled) - 1)
    plane_counts = Counter(image.file_name for image in labelled)
    trained_files = {
        image.file_name for image in labelled if trained_checksums and image.checksum in trained_checksums
    }
    training_only_files = {
        file for file, plane_count in plane_counts.items() if 2 * plane_count > len(labelled)
    }
    order = sorted(
        labelled,
        key=lambda image: (
            image.file_name in training_only_files,
            image.file_name in trained_files,
            hash_name(image.file_name),
            image.name,
        ),
    )
    held_out = [image for image in order[:count] if image.file_name not in training_only_files]
    if len(plane_counts) == 1:
        return [image for image in images if image not in order[:count]], order[:count]
    validation_files = {image.file_name for image in held_out}
    return [image for image in images if image.file_name not in validation_files], held_out


def describe_labelled_images(
    images: Sequence[LabelledImage], held_out: Sequence[LabelledImage], *, is_cross_validated: bool = False
) -> list[str]:
    """Sentences that summarise the training and validation data."""
    cell_count = sum(image.areas.size for image in images)
    lines = [
        f"{format_count(len(images), 'image')} with {format_count(cell_count, 'cell')}, "
        f"about {compute_median_diameter(images):.0f} px across."
    ]
    if is_cross_validated:
        lines.append("Two shorter runs, each on half of the cells, validate the training on the other half.")
    elif held_out:
        lines.append(f"Held out to validate the new model: {_format_image_names(held_out)}.")
    else:
        lines.append("None is held out to validate the new model: there are too few labelled images.")
    warnings = {
        "No cells, so taught as all background": [image for image in images if not image.areas.size],
        "Only the marked regions count": [image for image in images if image.region is not None],
        "One label covers most of the image; check that it is not the background": [
            image for image in images if image.areas.max(initial=0) > image.labels.size / 2
        ],
    }
    return lines + [
        f"{warning}: {_format_image_names(affected_images)}."
        for warning, affected_images in warnings.items()
        if affected_images
    ]


def _format_image_names(images: Sequence[LabelledImage]) -> str:
    return format_name_list([image.name for image in images])
