"""The training planes of a labelled stack: all XY planes, and XZ and YZ planes of a volume."""

from collections.abc import Iterator

import numpy as np

from napari_fedcell.datasets.labelled_images import LabelledImage
from napari_fedcell.image.image import Channels, Image
from napari_fedcell.segmentation.volume_method import MIN_PLANES_PER_DIAMETER, compute_voxel_spacing

MIN_MEAN_DEPTH_PLANES = 2 / 3 * MIN_PLANES_PER_DIAMETER  # the mean chord of a sphere
MIN_DEPTH_TO_WIDTH_RATIO = 0.5

CalibratedPlane = tuple[LabelledImage, dict[str, float]]
"""A plane with the size of its pixels along its rows ("Y") and columns ("X")."""


def iter_stack_planes(
    name: str, image: Image, channels: Channels, labels: np.ndarray
) -> Iterator[CalibratedPlane]:
    """`labels` has the shape `image.label_shape`."""
    frames = labels.reshape([image.get_axis_size(axis) for axis in "TZYX"])
    spacing = compute_voxel_spacing(image.pixel_size)
    for t, volume in enumerate(frames):
        frame_name = f"{name}_t{t}" if len(frames) > 1 else name
        planes = []
        for z, plane_labels in enumerate(volume):
            planes.append(image.plane(channels, t, z))
            plane_name = f"{frame_name}_z{z}" if len(volume) > 1 else frame_name
            yield LabelledImage(plane_name, planes[-1], plane_labels), image.pixel_size
        if spacing is not None and _has_3d_cells(volume, spacing):
            yield from _iter_orthogonal_planes(frame_name, planes, volume, spacing)


def _has_3d_cells(volume: np.ndarray, spacing: np.ndarray) -> bool:
    """Whether XZ planes show whole cells. Not if planes are far apart, or were labelled separately."""
    depth = _compute_mean_run_length(volume)
    width = _compute_mean_run_length(volume.T)
    return (
        depth >= MIN_MEAN_DEPTH_PLANES and depth * spacing[0] >= MIN_DEPTH_TO_WIDTH_RATIO * width * spacing[2]
    )


def _compute_mean_run_length(labels: np.ndarray) -> float:
    """The mean length of the runs of one cell's voxels along the first axis."""
    run_count = np.count_nonzero(labels[0]) + np.count_nonzero((labels[1:] != labels[:-1]) & (labels[1:] > 0))
    return np.count_nonzero(labels) / max(int(run_count), 1)


def _iter_orthogonal_planes(
    name: str, planes: list[np.ndarray], volume: np.ndarray, spacing: np.ndarray
) -> Iterator[CalibratedPlane]:
    """XZ and YZ planes about as far apart as the XY planes, so that each direction has the same weight."""
    for orientation, normal_axis, column_axis in (("xz", 1, 2), ("yz", 2, 1)):
        stride = max(1, round(spacing[0] / spacing[normal_axis]))
        for index in range(stride // 2, volume.shape[normal_axis], stride):
            pixels = np.stack([plane.take(index, normal_axis) for plane in planes], axis=1)
            labels = volume.take(index, normal_axis)
            image = LabelledImage(f"{name}_{orientation}{index}", pixels, labels, is_orthogonal=True)
            yield image, {"Y": float(spacing[0]), "X": float(spacing[column_axis])}
