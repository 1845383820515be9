"""Tracking the labels of one image, with its calibration and a person's corrections."""

from collections.abc import MutableMapping, Sequence
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from napari_fedcell.annotation.track_corrections import CorrectionKind, TrackCorrection, get_label
from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import Pixels
from napari_fedcell.image.lazy_array import BoundingSlices, LazyArray
from napari_fedcell.measurement.results import ImageLabels
from napari_fedcell.measurement.shapes import get_spacing
from napari_fedcell.measurement.tracks import TrackedLabels
from napari_fedcell.tracking.corrections import CellId, Correction, Cut, Division, Join
from napari_fedcell.tracking.detection import Detections, detect_cells
from napari_fedcell.tracking.linking import link_cells
from napari_fedcell.tracking.rendering import render_frame
from napari_fedcell.tracking.tracks import Tracks
from napari_fedcell.utils.progress import ProgressCallback


def check_time_lapse(result: ImageLabels) -> None:
    if result.frame_count < 2:
        advice = (
            "If its planes are time points, give the axes TYX."
            if result.axes == "ZYX"
            else "Give all frames as one stack, or as a directory of files named like NAME_t000.tif."
        )
        raise FedcellError(f"{result.path or result.name} has one time point, so it has no tracks. {advice}")


def describe_calibration(result: ImageLabels) -> list[str]:
    """Notes on what the tracks' units lack."""
    notes = []
    if not result.frame_interval:
        notes.append("No constant frame interval is known, so times are in frames and speeds are per frame.")
    if "Z" in result.axes and np.isnan(get_spacing(result.pixel_size)).any():
        notes.append("The spacing of the Z planes is unknown, so speeds and displacements are empty.")
    elif "Z" in result.axes and not result.pixel_size:
        notes.append("The voxel size is unknown, so a step of one Z plane counts as one pixel.")
    return notes


def detect_sequence(
    result: ImageLabels, progress: ProgressCallback, checkpoint: MutableMapping[int, bytes] | None = None
) -> Detections:
    check_time_lapse(result)
    spacing = get_spacing(result.pixel_size)
    spacing = np.nan_to_num(spacing, nan=spacing[-1])[1 - len(result.axes) :]
    return detect_cells(result.labels, spacing.tolist(), progress, checkpoint)


def link_sequence(
    result: ImageLabels,
    detections: Detections,
    corrections: Sequence[TrackCorrection],
    progress: ProgressCallback,
) -> TrackedLabels:
    """The tracks, whose labels are rendered on indexing. A correction that does not apply gets a note."""
    constraints = {item: _create_constraint(item, result.labels) for item in corrections}
    tracks = link_cells(detections, [*filter(None, map(constraints.get, corrections))], progress)
    causes: dict[Correction | None, str] = {None: "the masks have no cell at one of its points"}
    causes.update(tracks.rejected_corrections)
    notes = [
        f"The {item.format_location()} was not applied, because {causes[constraint]}."
        for item, constraint in constraints.items()
        if constraint in causes
    ]
    nodes = tracks.nodes[["frame", "track_id", "label", *result.axes[1:].lower()]].assign(
        parent_track_id=tracks.nodes["track_id"].map(tracks.parent_track_ids).astype(int),
        repaired=tracks.nodes["repair"] != "",
    )
    return TrackedLabels(_create_rendered_labels(result, tracks), nodes, tracks.drift, notes)


def _create_constraint(correction: TrackCorrection, labels: Pixels) -> Correction | None:
    cells = [CellId(point[0], get_label(labels, point)) for point in correction.points]
    if not all(cell.label for cell in cells):
        return None
    match correction.kind:
        case CorrectionKind.CUT:
            return Cut(cells[0])
        case CorrectionKind.JOIN:
            return Join(cells[0], cells[1])
        case CorrectionKind.DIVISION:
            return Division(cells[0], (cells[1], cells[2]))


def _create_rendered_labels(result: ImageLabels, tracks: Tracks) -> LazyArray:
    render = lru_cache(maxsize=1)(partial(render_frame, result.labels, tracks))

    def read_box(box: BoundingSlices) -> np.ndarray:
        return np.stack([render(frame)[box[1:]] for frame in range(box[0].start, box[0].stop)])

    dtype = np.uint16 if len(tracks.parent_track_ids) < 2**16 else np.uint32
    return LazyArray(result.path or Path(result.name), result.labels.shape, dtype, read_box)
