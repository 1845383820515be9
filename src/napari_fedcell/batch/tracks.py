"""Tracking mask files. An output directory keeps NAME_tracks.tif, which is rebuilt only when it is stale."""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from napari_fedcell import __version__
from napari_fedcell.annotation.track_corrections import TrackCorrection, TrackCorrectionStore
from napari_fedcell.image.image import check_frame_interval
from napari_fedcell.image.lazy_array import compute_array_digest
from napari_fedcell.io.backup import Backup
from napari_fedcell.io.masks import write_masks
from napari_fedcell.io.provenance import compute_file_digest
from napari_fedcell.io.readers import open_scene
from napari_fedcell.io.tracks import TRACKS_SUFFIX, TracksRecord, get_tracks_record_path, read_tracks_record
from napari_fedcell.measurement.export_context import sanitise_file_name
from napari_fedcell.measurement.frame_files import TimeLapseReader
from napari_fedcell.measurement.mask_reading import MaskReader, NoteCallback, ignore_note
from napari_fedcell.measurement.mask_sources import MaskFile
from napari_fedcell.measurement.results import ImageLabels
from napari_fedcell.measurement.tracks import TrackedLabels
from napari_fedcell.utils.checkpoints import FrameCheckpoint
from napari_fedcell.utils.naming import find_unused_name
from napari_fedcell.utils.progress import ProgressCallback, ignore_progress
from napari_fedcell.utils.text import normalise_name

logger = logging.getLogger(__name__)

UNTRACKED_NOTE = "An image with one time point is not tracked."


@dataclass
class SequenceTracker:
    """Tracks images one at a time.

    Attributes
    ----------
    frame_interval
        In seconds; overrides the files'.
    backup
        That of the output directory. Without it, nothing is written.
    skips_single_frames
        Whether an image with one time point gets a note and no tracks, and is not an error.
    on_tracked
        Called with each image's result.
    """

    frame_interval: float | None = None
    backup: Backup | None = None
    skips_single_frames: bool = False
    on_tracked: Callable[[TrackedLabels], None] | None = None
    _stems: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_frame_interval(self.frame_interval)

    def add_tracks(
        self,
        result: ImageLabels,
        scene: int,
        add_note: NoteCallback = ignore_note,
        progress: ProgressCallback = ignore_progress,
    ) -> ImageLabels:
        """`result` with its tracks, which obey the corrections in its project."""
        from napari_fedcell.measurement import sequence_tracking  # imports SciPy, which a batch does not need

        if self.skips_single_frames and result.frame_count == 1:
            add_note(UNTRACKED_NOTE)
            return result
        sequence_tracking.check_time_lapse(result)
        result = replace(result, frame_interval=self.frame_interval or result.frame_interval)
        corrections = []
        warnings = []
        if result.path or (result.image and result.image.path):
            store = TrackCorrectionStore.locate_store(result.image, scene, result.path, result.labels)
            corrections = store.read_corrections()
            warnings = store.list_warnings()
        if self.backup is None:
            tracks = _track_sequence(result, corrections, progress)
        else:
            tracks = self._update_file(self.backup, result, corrections, progress)
        for note in [*sequence_tracking.describe_calibration(result), *warnings, *tracks.notes]:
            add_note(note)
        if self.on_tracked:
            self.on_tracked(tracks)
        return replace(result, tracks=tracks)

    def create_reader(
        self,
        pixel_size: float | None,
        axes: str | None,
        elongation_threshold: float,
        progress: ProgressCallback = ignore_progress,
    ) -> MaskReader:
        """For `measure_files`."""
        return _TrackingReader(pixel_size, axes, elongation_threshold, tracker=self, progress=progress)

    def _update_file(
        self,
        backup: Backup,
        result: ImageLabels,
        corrections: list[TrackCorrection],
        progress: ProgressCallback,
    ) -> TrackedLabels:
        path = backup.output_directory / f"{self._get_stem(result.name)}{TRACKS_SUFFIX}"
        masks_key = repr((compute_array_digest(result.labels), sorted(result.pixel_size.items())))
        inputs = (__version__, masks_key, result.frame_interval, result.is_prediction, corrections)
        input_digest = hashlib.sha256(repr(inputs).encode()).hexdigest()
        record = read_tracks_record(path)
        if not (record and record.input_digest == input_digest and record.matches_file(path)):
            logger.debug("Tracking %s into %s", result.name, path)
            checkpoint = FrameCheckpoint(get_tracks_record_path(path).with_suffix(".checkpoint"), masks_key)
            tracks = _track_sequence(result, corrections, progress, checkpoint)
            if not (record and record.matches_file(path)):  # a person may have edited it
                backup.add_file(path)
            record = _write_tracks(path, result, tracks, input_digest)
            checkpoint.clear()
        # `read_labels` would take a single track for a binary mask.
        labels = open_scene(path, axes=result.axes, as_labels=True).data
        nodes = pd.DataFrame(record.nodes)
        return TrackedLabels(labels, nodes, np.array(record.drift), record.notes)

    def _get_stem(self, name: str) -> str:
        """A file stem that no other image has."""
        if name not in self._stems:
            used_stems = set(map(normalise_name, self._stems.values()))
            self._stems[name] = find_unused_name(
                sanitise_file_name(name), lambda stem: normalise_name(stem) in used_stems
            )
        return self._stems[name]


def _track_sequence(
    result: ImageLabels,
    corrections: list[TrackCorrection],
    progress: ProgressCallback,
    checkpoint: FrameCheckpoint | None = None,
) -> TrackedLabels:
    from napari_fedcell.measurement.sequence_tracking import detect_sequence, link_sequence

    return link_sequence(result, detect_sequence(result, progress, checkpoint), corrections, progress)


def _write_tracks(path: Path, result: ImageLabels, tracks: TrackedLabels, input_digest: str) -> TracksRecord:
    write_masks(
        path,
        tracks.labels,
        axes=result.axes,
        pixel_size=result.pixel_size,
        frame_interval=result.frame_interval,
        is_prediction=result.is_prediction,
    )
    record = TracksRecord(
        input_digest=input_digest,
        tracks_digest=compute_file_digest(path),
        nodes=tracks.nodes.to_dict("list"),
        drift=tracks.drift.tolist(),
        notes=tracks.notes,
    )
    record.write_json(get_tracks_record_path(path))
    return record


@dataclass(frozen=True, kw_only=True)
class _TrackingReader(TimeLapseReader):
    tracker: SequenceTracker
    progress: ProgressCallback

    def group_files(self, files: list[MaskFile]) -> list[MaskFile]:
        return files if self.tracker.skips_single_frames else super().group_files(files)

    def read_file(self, file: MaskFile, add_note: NoteCallback = ignore_note) -> ImageLabels:
        return self.tracker.add_tracks(
            super().read_file(file, add_note),
            file.provenance.scene if file.provenance else 0,
            lambda note: add_note(f"{file.name}: {note}"),
            self.progress,
        )
