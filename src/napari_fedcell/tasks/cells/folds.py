"""Two-fold cross-validation, for data whose held-out images are too few to compare models on."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from napari_fedcell.datasets.labelled_images import LabelledImage
from napari_fedcell.datasets.splits import Fold, group_samples
from napari_fedcell.tasks.cells.scoring import count_reviewed_cells
from napari_fedcell.training.comparison import MIN_SAMPLE_COUNT

MIN_HELD_OUT_FILES = 2
MIN_HELD_OUT_CELLS = 30


def is_sufficient_hold_out(validation: Sequence[LabelledImage]) -> bool:
    file_count = len({image.file_name for image in validation})
    return file_count >= MIN_HELD_OUT_FILES and count_reviewed_cells(validation) >= MIN_HELD_OUT_CELLS


def create_folds(
    images: Sequence[LabelledImage], fingerprints: Collection[int] = ()
) -> list[Fold[LabelledImage]]:
    """Folds of whole files, or of the two halves of a single file. Empty if the cells cannot be divided.

    Images in `fingerprints` favour the baseline, so they validate only if the others are too few.
    """
    labelled = [image for image in images if count_reviewed_cells([image])]
    background = [image for image in images if image not in labelled]
    first, second = _split_by_file(labelled)
    if not second:
        first, second = _split_spatially([image for image in labelled if not image.is_orthogonal])
    if not (first and second):
        return []
    unseen = [image for image in labelled if image.checksum not in fingerprints]
    excluded = fingerprints if count_reviewed_cells(unseen) >= MIN_SAMPLE_COUNT else ()
    folds = [
        Fold([*training, *background], [image for image in validation if image.checksum not in excluded])
        for training, validation in ((first, second), (second, first))
    ]
    return [fold for fold in folds if fold.validation]


def _split_by_file(images: Sequence[LabelledImage]) -> tuple[list[LabelledImage], list[LabelledImage]]:
    """Balance the cell counts. The planes of a file, and copies of an image, stay in one part."""
    files = {image.checksum: image.file_name for image in images}
    groups = group_samples(images, lambda image: files[image.checksum])
    parts: tuple[list[LabelledImage], list[LabelledImage]] = ([], [])
    cell_counts = [0, 0]
    for group in sorted(groups.values(), key=count_reviewed_cells, reverse=True):
        index = int(np.argmin(cell_counts))
        parts[index].extend(group)
        cell_counts[index] += count_reviewed_cells(group)
    return parts


def _split_spatially(images: Sequence[LabelledImage]) -> tuple[list[LabelledImage], list[LabelledImage]]:
    """Cut every plane at one coordinate: the median of the reviewed cells along their widest extent."""
    parts: tuple[list[LabelledImage], list[LabelledImage]] = ([], [])
    if not images:
        return parts
    reference = max(images, key=lambda image: count_reviewed_cells([image]))
    coordinates = np.nonzero((reference.labels > 0) & reference.reviewed_mask)
    axis = int(np.argmax([values.std() for values in coordinates]))
    boundary = np.median(coordinates[axis])
    for image in images:
        is_first = np.indices(image.labels.shape, sparse=True)[axis] < boundary
        for part, mask in zip(parts, (is_first, ~is_first), strict=True):
            half = replace(image, region=image.reviewed_mask & mask)
            if count_reviewed_cells([half]):
                part.append(half)
    return parts
