"""Segmenting a volume with a 2D network, whose flows on the XY, XZ and YZ planes are combined in 3D."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np

from napari_fedcell.image.lazy_array import BoundingSlices, get_box_shape
from napari_fedcell.segmentation.blocks import Block, BlockStitcher, split_axes_into_blocks
from napari_fedcell.segmentation.segmenter import Segmenter
from napari_fedcell.segmentation.settings import SegmentSettings
from napari_fedcell.segmentation.volume_masks import VolumeFlows, compute_volume_masks
from napari_fedcell.utils.progress import Progress, ProgressCallback, create_subtask_progress

PLANES_PER_DIAMETER = 12  # flows are smooth, so the planes between these are not predicted
MAX_LOGIT = 20.0  # a constant plane has a logit near -inf, which must not dominate the mean
MARGIN_DIAMETERS = 1.5
MAX_MARGIN_VOXELS = 96
MAX_BLOCK_VOXELS = 48_000_000
MAX_BLOCK_FLOW_VOXELS = 8_000_000


@dataclass(frozen=True, eq=False)
class OrthogonalSegmenter:
    """`cell_extents` is the typical cell's diameter in voxels of the image, along Z, Y and X."""

    segmenter: Segmenter
    settings: SegmentSettings
    cell_extents: np.ndarray

    def segment_volume(
        self,
        read_block: Callable[[BoundingSlices], np.ndarray],
        labels: np.ndarray,
        progress: ProgressCallback,
    ) -> None:
        """Fill the zeroed (Z, Y, X) `labels`. `read_block` returns a normalised (C, Z, Y, X) window."""
        blocks = plan_volume_blocks(labels.shape, self.cell_extents)
        stitcher = BlockStitcher(labels)
        for index, block in enumerate(blocks):
            title = f"Block {index + 1} of {len(blocks)}" if len(blocks) > 1 else "Segmenting in 3D"
            block_progress = create_subtask_progress(progress, index, len(blocks), title)
            flows = self._predict_flows(read_block(block.window), block_progress)
            stitcher.add_block(block, compute_volume_masks(flows, get_box_shape(block.window), self.settings))
        stitcher.merge_split_labels()

    def _predict_flows(self, volume: np.ndarray, progress: ProgressCallback) -> VolumeFlows:
        """Average the two predictions of each flow component, and the three of each logit."""
        grid_factors = _compute_grid_factors(self.cell_extents)
        grid_shape = _scale_shape(volume.shape[1:], grid_factors)
        network_shape = _scale_shape(volume.shape[1:], self.segmenter.info.diameter / self.cell_extents)
        logit_count = 2 if self.segmenter.info.get_architecture().predicts_boundary_and_size else 1
        vectors = np.zeros((3, *grid_shape), np.float32)
        logits = np.zeros((logit_count, *grid_shape), np.float32)
        plane_count = int(grid_shape.sum())
        for axis, slab_count in enumerate(grid_shape.tolist()):
            plane_axes = np.delete(np.arange(3), axis)
            stack = np.moveaxis(volume, axis + 1, 0)
            read_slab = partial(_average_slab, stack, slab_count, network_shape[plane_axes])
            fields = self.segmenter.predict_stack(
                map(read_slab, range(slab_count)), read_slab(slab_count // 2), plane_count
            )
            for index, field in enumerate(fields):
                progress(Progress(int(grid_shape[:axis].sum()) + index, plane_count, ""))
                field = _resize_plane(
                    field[: 2 + logit_count].clip(-MAX_LOGIT, MAX_LOGIT), grid_shape[plane_axes]
                )
                np.moveaxis(vectors, axis + 1, 0)[index, plane_axes] += field[:2] / 2
                np.moveaxis(logits, axis + 1, 0)[index] += field[2:] / 3
        boundary_logits = logits[1] if logit_count > 1 else None
        return VolumeFlows(vectors, logits[0], boundary_logits, self.cell_extents * grid_factors)


def plan_volume_blocks(shape: tuple[int, ...], cell_extents: np.ndarray) -> list[Block]:
    """Divide the longest axis until a block's window, and the flows of that window, fit their limits."""
    margins = np.ceil(MARGIN_DIAMETERS * cell_extents).clip(max=MAX_MARGIN_VOXELS).astype(int)
    max_voxels = min(MAX_BLOCK_VOXELS, MAX_BLOCK_FLOW_VOXELS / _compute_grid_factors(cell_extents).prod())
    counts = np.ones(3, int)
    while True:
        core_sizes = np.ceil(np.divide(shape, counts)).astype(int)
        if (core_sizes + margins * np.minimum(counts - 1, 2)).prod(dtype=float) <= max_voxels:
            return split_axes_into_blocks(shape, core_sizes.tolist(), margins.tolist())
        counts[np.argmax(core_sizes / margins)] += 1


def _compute_grid_factors(cell_extents: np.ndarray) -> np.ndarray:
    """The flow voxels per image voxel along each axis."""
    return np.minimum(PLANES_PER_DIAMETER / cell_extents, 1)


def _scale_shape(shape: tuple[int, ...], factors: np.ndarray) -> np.ndarray:
    return np.round(factors * shape).astype(int).clip(1)


def _average_slab(stack: np.ndarray, slab_count: int, shape: np.ndarray, index: int) -> np.ndarray:
    """The mean of slab `index` of `slab_count` equal slabs of an (N, C, Y, X) stack, resized to `shape`."""
    start = index * len(stack) / slab_count
    stop = (index + 1) * len(stack) / slab_count
    weights = np.diff(np.arange(math.floor(start), math.ceil(stop) + 1).clip(start, stop))
    planes = stack[math.floor(start) : math.ceil(stop)]
    return _resize_plane(np.average(planes, 0, weights.astype(np.float32)), shape)


def _resize_plane(plane: np.ndarray, shape: np.ndarray) -> np.ndarray:
    is_shrinking = (shape <= plane.shape[1:]).all()
    interpolation = cv2.INTER_AREA if is_shrinking else cv2.INTER_LINEAR
    size = shape[::-1].tolist()
    return np.stack([cv2.resize(channel, size, interpolation=interpolation) for channel in plane])
