"""Upgrade annotations that were stored in an earlier format version."""

from dataclasses import replace

import numpy as np

from napari_fedcell.annotation.records import Annotation
from napari_fedcell.io.formats.orientation import TRANSPOSING_ORIENTATIONS, orient_array


def migrate_annotation(annotation: Annotation, format_version: int, orientation: int) -> Annotation:
    """Apply the image's Orientation tag, which the labels and regions of format version 1 ignore."""
    if format_version != 1:
        return annotation
    is_flipped = orient_array(np.indices((2, 2)), orientation, "CYX")[:, 0, 0] == 1
    axis_order = [1, 0] if orientation in TRANSPOSING_ORIENTATIONS else [0, 1]
    last_pixel = np.subtract(annotation.labels.shape, 1)
    polygons = (np.where(is_flipped, last_pixel - polygon, polygon) for polygon in annotation.regions)
    regions = tuple(tuple(map(tuple, polygon[:, axis_order].tolist())) for polygon in polygons)
    return replace(annotation, labels=orient_array(annotation.labels, orientation), regions=regions)
