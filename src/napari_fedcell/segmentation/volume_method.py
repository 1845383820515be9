"""Choosing between 3D flows and stitching, from a stack's plane spacing and depth."""

import math
from collections.abc import Mapping

import numpy as np

from napari_fedcell.segmentation.settings import VolumeMethod

MIN_PLANES_PER_DIAMETER = 5.0
MIN_DEPTH_DIAMETERS = 1.0


def compute_voxel_spacing(pixel_size: Mapping[str, float]) -> np.ndarray | None:
    """The (Z, Y, X) spacing relative to the side of a square of one pixel's area; None if unknown."""
    if not {"Z", "Y", "X"} <= pixel_size.keys():
        return None
    return np.array([pixel_size[axis] for axis in "ZYX"]) / math.sqrt(pixel_size["Y"] * pixel_size["X"])


def select_volume_method(plane_count: int, spacing: np.ndarray | None, diameter: float) -> VolumeMethod:
    """3D flows need XZ and YZ planes that show whole cells, each on several of the stack's planes."""
    if spacing is None:
        return "stitch"
    planes_per_diameter = diameter / spacing[0]
    is_dense = planes_per_diameter >= MIN_PLANES_PER_DIAMETER
    is_deep = plane_count >= MIN_DEPTH_DIAMETERS * planes_per_diameter
    return "orthogonal" if is_dense and is_deep else "stitch"
