"""Spatial hold-out: a strip of each image validates, for a lab that cannot hold out whole images."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
from scipy import ndimage

from napari_fedcell.datasets.labelled_images import LabelledImage
from napari_fedcell.datasets.splits import group_samples
from napari_fedcell.utils.storage import Settings

HELD_OUT_CELL_FRACTION = 0.25


class Strip(Settings):
    """The cells whose centroid, and the background whose coordinate, is at least `start` along `axis`."""

    axis: Literal[0, 1]
    start: float


StripsByChecksum = Mapping[int, Strip | None]
"""For each image that a model has trained on, the strip that it has not; None if there is none."""


def plan_strips(images: Sequence[LabelledImage], previous: StripsByChecksum) -> dict[int, Strip | None]:
    """The strip of each image. Those in `previous` never move, so that new labels expose no trained cell."""
    strips: dict[int, Strip | None] = {}
    for planes in group_samples(images, lambda image: image.file_name).values():
        # The planes of a file show the same cells, so they share a strip.
        inherited = [previous[plane.checksum] for plane in planes if plane.checksum in previous]
        strip = inherited[0] if inherited else _find_strip(max(planes, key=lambda plane: plane.areas.size))
        strips |= {plane.checksum: previous.get(plane.checksum, strip) for plane in planes}
    return strips


def split_at_strip(image: LabelledImage, strip: Strip | None) -> tuple[LabelledImage, LabelledImage | None]:
    """(training, validation). No cell is divided. Without a reviewed cell in each part, all of it trains."""
    if strip is None:
        return image, None
    labels = image.relabel_sequentially()
    is_cell_held_out = np.append(False, _compute_centroids(labels)[:, strip.axis] >= strip.start)
    is_in_strip = np.expand_dims(np.arange(labels.shape[strip.axis]), 1 - strip.axis) >= strip.start
    is_held_out = np.where(labels > 0, is_cell_held_out[labels], is_in_strip)
    validation_region = image.reviewed_mask & is_held_out
    training_region = image.reviewed_mask & ~is_held_out
    if not (labels[validation_region].any() and labels[training_region].any()):
        return image, None
    margin = math.ceil(image.diameter or 0)
    bounds = ndimage.find_objects(validation_region.astype(np.uint8))[0]
    window = tuple(slice(max(bound.start - margin, 0), bound.stop + margin) for bound in bounds)
    validation = LabelledImage(
        f"a strip of {image.name}",
        image.plane[:, *window],
        image.labels[window],
        validation_region[window],
        image.checksum,
    )
    return replace(image, region=training_region), validation


def _find_strip(image: LabelledImage) -> Strip | None:
    """The last `HELD_OUT_CELL_FRACTION` of the reviewed cells along their widest extent."""
    centroids = _compute_centroids(image.labels * image.reviewed_mask)
    cell_count = round(HELD_OUT_CELL_FRACTION * len(centroids))
    if not cell_count:
        return None
    axis: Literal[0, 1] = 0 if centroids[:, 0].std() > centroids[:, 1].std() else 1
    coordinates = np.sort(centroids[:, axis])[::-1]
    return Strip(axis=axis, start=coordinates[cell_count - 1 : cell_count + 1].mean())


def _compute_centroids(labels: np.ndarray) -> np.ndarray:
    """(N, 2), in the order of the label values."""
    return np.reshape(ndimage.center_of_mass(labels > 0, labels, np.unique(labels[labels > 0])), (-1, 2))
