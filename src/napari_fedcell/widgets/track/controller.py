"""The state and decisions of the Track panel. It imports neither Qt nor napari."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from napari_fedcell.annotation.track_corrections import (
    CorrectionKind,
    Point,
    TrackCorrection,
    TrackCorrectionStore,
    get_label,
)
from napari_fedcell.errors import FedcellError
from napari_fedcell.measurement.morphology import format_column_unit, measure_cells
from napari_fedcell.measurement.results import ImageLabels
from napari_fedcell.measurement.tracks import TrackedLabels, describe_tracks, measure_tracks
from napari_fedcell.utils.progress import Progress, ProgressCallback
from napari_fedcell.utils.text import format_count
from napari_fedcell.widgets.common.job_runner import JobRunner
from napari_fedcell.widgets.track.editing import TrackEditor
from napari_fedcell.widgets.track.source import TrackSource

if TYPE_CHECKING:
    from napari_fedcell.tracking.detection import Detections


@dataclass(frozen=True, eq=False)
class TrackOutput:
    """A tracked sequence. `cells` has a row for each cell in each frame, and `table` for each track."""

    sequence: ImageLabels
    store: TrackCorrectionStore
    detections: "Detections"
    corrections: list[TrackCorrection]
    tracks: TrackedLabels
    cells: pd.DataFrame
    table: pd.DataFrame
    notes: list[str]

    def format_summary(self) -> str:
        saved = [f"{format_count(len(self.corrections), 'correction')} saved."] if self.corrections else []
        return " ".join([describe_tracks(self.table), *saved, *self.notes])


class TrackController:
    """`show_output` displays new tracks, and `show_selection` a change of the selection or of the tool."""

    def __init__(
        self, jobs: JobRunner, show_output: Callable[[TrackOutput], None], show_selection: Callable[[], None]
    ) -> None:
        self.output: TrackOutput | None = None
        self.selected_id = 0
        self.tool: CorrectionKind | None = None
        """The correction that the next clicks complete."""
        self._first_daughter: Point | None = None
        self._jobs = jobs
        self._show_output = show_output
        self._show_selection = show_selection

    def start_tracking(self, source: TrackSource | None, frame_interval: float | None = None) -> None:
        if source is None:
            return self._jobs.show_error("Segment a time-lapse first, or press Open… to open its masks.")
        previous_output = self.output

        def track_source(progress: ProgressCallback) -> TrackOutput:
            from napari_fedcell.measurement.sequence_tracking import detect_sequence

            sequence, store = source.read_sequence()
            if previous_output and not (sequence.path or sequence.image):
                store = previous_output.store  # named by the labels' digest, which an edit changes
            sequence = replace(sequence, frame_interval=frame_interval or sequence.frame_interval)
            return _compute_output(sequence, store, detect_sequence(sequence, progress), progress)

        self._jobs.start_job(track_source, self._accept_output)

    def discard_output(self) -> None:
        self._jobs.cancel_job()
        self.output = None
        self._select_track(0)

    def set_tool(self, tool: CorrectionKind | None) -> None:
        self.tool = tool if self.selected_id else None
        self._first_daughter = None
        self._show_selection()

    def click_point(self, point: Point) -> None:
        """Select the track at `point`, or apply the tool to it."""
        if self.output is None or self._jobs.is_busy:
            return
        track_id = get_label(self.output.tracks.labels, point)
        self._jobs.show_message("")
        if self.tool is None:
            self._select_track(track_id)
        elif track_id:
            self._add_correction(lambda editor: self._apply_tool(editor, point, track_id))

    def cut_track(self, frame: int) -> None:
        self._add_correction(lambda editor: editor.create_cut(self.selected_id, frame))

    def undo_correction(self) -> None:
        if (output := self.output) is None or self._jobs.is_busy:
            return
        try:
            if corrections := output.store.read_corrections():
                self._save_corrections(output, corrections[:-1], corrections[-1])
        except FedcellError as error:
            self._jobs.show_error(error)

    def get_selected_cells(self) -> pd.DataFrame:
        if self.output is None:
            return pd.DataFrame()
        return self.output.cells[self.output.cells["track_id"] == self.selected_id]

    def describe_selection(self) -> str:
        """The selected track's measurements, or what to click next."""
        track_id = self.selected_id
        if self.output is None or not track_id:
            return "Click a cell to select its track."
        if self.tool is CorrectionKind.JOIN:
            return f"Go to the frame in which track {track_id} loses its cell, and click that cell."
        if self.tool is CorrectionKind.DIVISION:
            daughter = "second" if self._first_daughter else "first"
            return f"In the first frame after track {track_id} divides, click the {daughter} daughter."
        table = self.output.table
        track = table[table["track_id"] == track_id].iloc[0]
        parts = [f"Track {track_id}: frames {track['start_frame']} to {track['end_frame']}"]
        if pd.notna(track["mean_speed"]):
            parts.append(f"{track['mean_speed']:.3g} {format_column_unit(table, 'mean_speed')}")
        if track["parent_track_id"]:
            parts.append(f"daughter of {track['parent_track_id']}")
        if daughters := table.loc[table["parent_track_id"] == track_id, "track_id"].tolist():
            parts.append(f"divides into {' and '.join(map(str, daughters))}")
        return f"{', '.join(parts)}."

    def create_export_source(self) -> Callable[[], ImageLabels]:
        if (output := self.output) is None:
            raise FedcellError("There are no tracks to export.")
        return lambda: replace(output.sequence, tracks=output.tracks)

    def _apply_tool(self, editor: TrackEditor, point: Point, track_id: int) -> TrackCorrection | None:
        if self.tool is CorrectionKind.JOIN:
            return editor.create_join(self.selected_id, track_id, point[0])
        daughter = editor.find_daughter(self.selected_id, point)
        if self._first_daughter:
            return editor.create_division(self.selected_id, self._first_daughter, daughter)
        self._first_daughter = daughter
        self._show_selection()
        return None

    def _add_correction(self, create_correction: Callable[[TrackEditor], TrackCorrection | None]) -> None:
        if (output := self.output) is None or self._jobs.is_busy:
            return
        try:
            if correction := create_correction(TrackEditor(output.sequence.labels, output.tracks.nodes)):
                # Read again, since another window may have added corrections.
                self._save_corrections(output, [*output.store.read_corrections(), correction], correction)
        except FedcellError as error:
            self._jobs.show_error(error)

    def _save_corrections(
        self, output: TrackOutput, corrections: list[TrackCorrection], changed: TrackCorrection
    ) -> None:
        """Save before linking, so that a cancel loses nothing. The track of `changed` is then selected."""
        output.store.write_corrections(corrections)
        self.set_tool(None)
        self._jobs.start_job(
            lambda progress: _compute_output(output.sequence, output.store, output.detections, progress),
            lambda new_output: self._accept_output(new_output, changed.points[0]),
        )

    def _accept_output(self, output: TrackOutput, selected_point: Point | None = None) -> None:
        self.output = output
        self._show_output(output)
        self._select_track(get_label(output.tracks.labels, selected_point) if selected_point else 0)

    def _select_track(self, track_id: int) -> None:
        self.selected_id = track_id
        self.set_tool(None)


def _compute_output(
    sequence: ImageLabels, store: TrackCorrectionStore, detections: "Detections", progress: ProgressCallback
) -> TrackOutput:
    from napari_fedcell.measurement.sequence_tracking import describe_calibration, link_sequence

    corrections = store.read_corrections()
    tracks = link_sequence(sequence, detections, corrections, progress)
    progress(Progress(0, 0, "Measuring the tracks"))
    if isinstance(sequence.labels, np.ndarray):
        tracks = replace(tracks, labels=np.asarray(tracks.labels))
    cells = measure_cells(
        tracks.labels,
        pixel_size=sequence.pixel_size,
        axes=sequence.axes,
        has_outlines=False,
        is_converted=True,
    )
    cells = tracks.add_track_columns(cells, sequence.pixel_size, sequence.frame_interval)
    notes = [*describe_calibration(sequence), *store.list_warnings(), *tracks.notes]
    return TrackOutput(sequence, store, detections, corrections, tracks, cells, measure_tracks(cells), notes)
