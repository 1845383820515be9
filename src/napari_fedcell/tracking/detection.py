"""The one pass over the pixels, which reduces each frame to tables of its cells and their overlaps."""

import io
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, fields

import numpy as np

from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import Pixels
from napari_fedcell.image.overlap import compute_overlap
from napari_fedcell.image.run_length import RunLengthEncoding, encode_runs, label_run_components
from napari_fedcell.tracking.cells import Cells, compute_equivalent_radii, concatenate_cells
from napari_fedcell.tracking.drift import estimate_shift
from napari_fedcell.utils.progress import Progress, ProgressCallback, ignore_progress

MAX_COMPONENT_DISTANCE_DIAMETERS = 3.0


@dataclass(frozen=True)
class Detections:
    """All cells of a sequence, sorted by frame and label."""

    cells: Cells
    labels: np.ndarray
    shifts: np.ndarray
    """For each frame, the estimated translation of the field since the previous frame."""
    overlap_pairs: np.ndarray
    """Rows of two cells in consecutive frames that overlap after that translation."""
    overlap_ious: np.ndarray
    frame_shape: tuple[int, ...]
    spacing: np.ndarray
    """The sides of a voxel, divided by the shortest."""

    @property
    def frame_count(self) -> int:
        return len(self.shifts)


@dataclass(frozen=True)
class _FrameTables:
    cells: Cells
    labels: np.ndarray
    shift: np.ndarray
    overlap_pairs: np.ndarray
    overlap_ious: np.ndarray

    def to_bytes(self) -> bytes:
        buffer = io.BytesIO()
        for field in fields(Cells):
            np.save(buffer, getattr(self.cells, field.name))
        for field in fields(self)[1:]:
            np.save(buffer, getattr(self, field.name))
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "_FrameTables":
        buffer = io.BytesIO(content)
        cells = Cells(*(np.load(buffer) for _ in fields(Cells)))
        return cls(cells, *(np.load(buffer) for _ in fields(cls)[1:]))


def detect_cells(
    masks: Pixels,
    spacing: Sequence[float] | None = None,
    progress: ProgressCallback = ignore_progress,
    checkpoint: MutableMapping[int, bytes] | None = None,
) -> Detections:
    """Read integer labels with axes TYX or TZYX, holding two frames at a time.

    `spacing` has the voxel's side for each spatial axis, in any unit. `checkpoint` receives the tables of
    each finished frame, and frames that it already holds are skipped. It is valid only for the same masks,
    spacing and package version.
    """
    frame_count, *frame_shape = masks.shape
    if len(frame_shape) not in (2, 3) or 0 in masks.shape:
        raise FedcellError(f"Tracking needs masks with axes TYX or TZYX, not shape {tuple(masks.shape)}.")
    voxel_size = np.ones(len(frame_shape)) if spacing is None else np.array(spacing, float)
    if voxel_size.shape != (len(frame_shape),) or not (np.isfinite(voxel_size) & (voxel_size > 0)).all():
        raise FedcellError(f"spacing must be {len(frame_shape)} positive numbers, not {spacing}.")
    voxel_size /= voxel_size.min()
    tables: list[_FrameTables] = []
    previous_mask = None
    for frame in range(frame_count):
        progress(Progress(frame, frame_count, "Reading the cells of each frame"))
        if checkpoint is not None and frame in checkpoint:
            tables.append(_FrameTables.from_bytes(checkpoint[frame]))
            previous_mask = None
            continue
        mask = np.asarray(masks[frame])
        labels, cells = measure_moments(mask, voxel_size, frame)
        shift = np.zeros(len(voxel_size))
        pairs = np.zeros((0, 2), int)
        ious = np.zeros(0)
        if frame:
            if previous_mask is None:
                previous_mask = np.asarray(masks[frame - 1])
            shift = estimate_shift(tables[-1].cells, cells, tables[-1].shift)
            pairs, ious = _measure_overlaps(
                previous_mask, mask, tables[-1].labels, labels, shift / voxel_size
            )
        tables.append(_FrameTables(cells, labels, shift, pairs, ious))
        if checkpoint is not None:
            checkpoint[frame] = tables[-1].to_bytes()
        previous_mask = mask
    starts = np.cumsum([0, 0, *(len(table.labels) for table in tables)])
    return Detections(
        concatenate_cells([table.cells for table in tables]),
        np.concatenate([table.labels for table in tables]),
        np.array([table.shift for table in tables]),
        np.concatenate(
            [table.overlap_pairs + starts[frame : frame + 2] for frame, table in enumerate(tables)]
        ),
        np.concatenate([table.overlap_ious for table in tables]),
        tuple(frame_shape),
        voxel_size,
    )


def encode_cell_runs(mask: np.ndarray, spacing: np.ndarray) -> RunLengthEncoding:
    """The runs of a frame, without the components that are far from the largest one of their label.

    A few stray pixels would dominate a cell's moments. Near components stay: they may be a merged neighbour.
    """
    runs = encode_runs(mask)
    components = label_run_components(runs)
    sizes = np.bincount(components, runs.length)
    positions = _get_run_centres(runs, mask.ndim)
    centroids = spacing * np.column_stack(
        [np.bincount(components, position * runs.length) / sizes for position in positions]
    )
    labels = np.zeros(len(sizes), runs.value.dtype)
    labels[components] = runs.value
    order = np.lexsort((-sizes, labels))
    largest = order[np.searchsorted(labels[order], labels)]
    diameters = 2 * compute_equivalent_radii(sizes[largest] * spacing.prod(), mask.ndim)
    distances = np.linalg.norm(centroids - centroids[largest], axis=1)
    return runs.select_runs((distances <= MAX_COMPONENT_DISTANCE_DIAMETERS * diameters)[components])


def _get_run_centres(runs: RunLengthEncoding, ndim: int) -> list[np.ndarray]:
    return [runs.z, runs.y, (runs.start + runs.stop - 1) / 2][-ndim:]


def measure_moments(mask: np.ndarray, spacing: np.ndarray, frame: int) -> tuple[np.ndarray, Cells]:
    """The sorted labels of one frame, and their moments."""
    runs = encode_cell_runs(mask, spacing)
    labels, rows = np.unique(runs.value, return_inverse=True)
    lengths = runs.length.astype(float)
    voxel_counts = np.bincount(rows, lengths)

    def average_runs(values: np.ndarray) -> np.ndarray:
        return np.bincount(rows, values * lengths) / voxel_counts

    positions = _get_run_centres(runs, mask.ndim)
    means = [average_runs(position) for position in positions]
    offsets = [position - mean[rows] for position, mean in zip(positions, means, strict=True)]
    covariances = np.array([[average_runs(first * second) for first in offsets] for second in offsets]).T
    # A voxel is a box and not a point, which also keeps every covariance invertible.
    covariances += np.eye(mask.ndim) / 12
    covariances[:, -1, -1] += average_runs((lengths**2 - 1) / 12)
    is_on_border = (runs.start == 0) | (runs.stop == mask.shape[-1])
    for position, size in zip(positions[:-1], mask.shape[:-1], strict=True):
        is_on_border |= (position == 0) | (position == size - 1)
    return labels, Cells(
        np.full(len(labels), frame),
        voxel_counts * spacing.prod(),
        np.column_stack(means) * spacing,
        covariances * np.outer(spacing, spacing),
        np.bincount(rows, is_on_border) > 0,
    )


def _measure_overlaps(
    previous_mask: np.ndarray,
    mask: np.ndarray,
    previous_labels: np.ndarray,
    labels: np.ndarray,
    shift: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    offsets = np.clip(np.round(shift).astype(int), 1 - np.array(mask.shape), np.array(mask.shape) - 1)

    def crop_common_region(array: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        return array[tuple(slice(offset, None) if offset >= 0 else slice(offset) for offset in offsets)]

    overlap = compute_overlap(crop_common_region(previous_mask, -offsets), crop_common_region(mask, offsets))
    sources = np.searchsorted(previous_labels, overlap.first_labels)[overlap.first_indices]
    targets = np.searchsorted(labels, overlap.second_labels)[overlap.second_indices]
    return np.column_stack([sources, targets]), overlap.iou
