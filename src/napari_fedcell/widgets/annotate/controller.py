"""The state and the decisions of the Annotate panel: which plane is open, predicting on it, and moving on."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np

from napari_fedcell.annotation.project import Project
from napari_fedcell.annotation.records import TRAINABLE_STATUSES, AnnotationStatus, PlaneKey
from napari_fedcell.annotation.windows import Point
from napari_fedcell.annotation.writer import AnnotationWriter
from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import Channels
from napari_fedcell.models.store import load_model
from napari_fedcell.segmentation.settings import SegmentSettings
from napari_fedcell.utils.progress import Progress, ProgressCallback
from napari_fedcell.widgets.annotate import loading
from napari_fedcell.widgets.annotate.loading import UNEDITED_STATUSES, LoadedPlane
from napari_fedcell.widgets.annotate.session import AnnotationSession
from napari_fedcell.widgets.common.job_runner import JobRunner
from napari_fedcell.widgets.common.layer_data import create_editable_copy
from napari_fedcell.widgets.common.prediction import PredictionProvenance, get_cell_channel, split_notes

if TYPE_CHECKING:
    from napari_fedcell.segmentation.pipeline import SegmentationResult
    from napari_fedcell.widgets.annotate.layer_manager import LayerManager
    from napari_fedcell.widgets.common.cell_layer import CellLayer

STORED_LABELS_MESSAGE = "This image has saved labels, shown now. The new ones are in the hidden layer."


class AnnotationView(Protocol):
    def attach_session(self, session: AnnotationSession, is_new_image: bool) -> None:
        """`is_new_image` is True for a new image or window, and False for another plane or imported cells."""

    def detach_session(self, session: AnnotationSession) -> None: ...

    def show_provenance(self, provenance: PredictionProvenance) -> None: ...

    def refresh_controls(self) -> None: ...

    def on_plane_finished(self) -> None:
        """Called when the user marks a plane, or its regions, as finished."""


class AnnotationController:
    """Every method that reads a file starts a job and returns at once."""

    def __init__(
        self, view: AnnotationView, layer_manager: "LayerManager", jobs: JobRunner, writer: AnnotationWriter
    ) -> None:
        self._view = view
        self._layer_manager = layer_manager
        self._jobs = jobs
        self._project_lock = threading.Lock()
        self.writer = writer
        self.project: Project | None = None
        self.session: AnnotationSession | None = None
        self.selected_index = -1  # in `project.file_names`; it also advances over an unreadable file

    @property
    def has_trainable_plane(self) -> bool:
        statuses = [*self.get_file_statuses().values(), *([self.session.status] if self.session else [])]
        return any(status in TRAINABLE_STATUSES for status in statuses)

    @property
    def can_auto_predict(self) -> bool:
        return self.session is not None and self.session.is_unedited and not self._jobs.is_busy

    def get_file_statuses(self) -> dict[str, AnnotationStatus]:
        """The status of each file in order; for a file of several planes, the most advanced one."""
        if self.project is None:
            return {}
        statuses = dict.fromkeys(self.project.file_names, AnnotationStatus.NEW)
        get_rank = list(AnnotationStatus).index
        for plane_key, status in self.project.get_statuses().items():
            if plane_key.file in statuses:
                statuses[plane_key.file] = max(statuses[plane_key.file], status, key=get_rank)
        return statuses

    def open_directory(self, directory: Path) -> None:
        """Open a directory of images at its first unfinished one."""

        def show_project(project: Project) -> None:
            self.close_session()
            self._layer_manager.clear_layers()
            self.project = project
            self.open_plane(PlaneKey(file=(self._list_unfinished_files() or project.file_names)[0]))

        self._start_job(lambda _: loading.open_project(directory), show_project, f"Opening {directory.name}…")

    def open_plane(self, plane_key: PlaneKey, *, axes: str | None = None) -> None:
        """Show a plane of the project. With `axes`, read its image again by those."""
        if self.project is None:
            return
        self._select_file(plane_key.file)
        if self.session and self.session.plane_key == plane_key and not axes:
            self._jobs.cancel_job()  # the user has returned before another image opened
        else:
            self._load_image(self.project, plane_key, axes)

    def open_adjacent_image(self, offset: int) -> None:
        if self.project is None:
            return
        index = self.selected_index + offset
        if 0 <= index < len(self.project.file_names):
            self.open_plane(PlaneKey(file=self.project.file_names[index]))
        else:
            self._jobs.show_message(f"This is the {'last' if offset > 0 else 'first'} image.")

    def reopen_image(self, *, scene: int | None = None, axes: str | None = None) -> None:
        if self.session is not None:
            current = self.session.plane_key
            scene = current.scene if scene is None else scene
            self.open_plane(PlaneKey(file=current.file, scene=scene), axes=axes)

    def open_visible_plane(self) -> None:
        """The labels layer holds one plane, so it is replaced when the image's sliders move."""
        if (session := self.session) is None:
            return
        indices = self._layer_manager.get_visible_plane(session.image, session.cell_layer.image_layer)
        plane_key = session.plane_key.model_copy(update=indices)
        if plane_key != session.plane_key:
            position = session.window.tile.centre if session.window else None
            self._start_loading(
                partial(loading.load_plane, session.project, plane_key, session.image, position)
            )

    def open_window(self, position: Point) -> None:
        """Move the window of a very large plane to the tile at `position`."""
        if session := self.session:
            load = partial(loading.load_plane, session.project, session.plane_key, session.image, position)
            self._start_loading(load, "Moving the window…")

    def open_visible_window(self) -> None:
        if (session := self.session) and session.window:
            position = self._layer_manager.get_view_centre(session.cell_layer.image_layer)
            if session.window.tile.contains_point(position):
                self._jobs.show_message("The window is already here. Move the image to another part first.")
            else:
                self.open_window(position)

    def open_suggested_plane(self, model_name: str, diameter: float | Literal["auto"]) -> None:
        if (project := self.project) is None:
            return
        settings = SegmentSettings(diameter=diameter, channels=project.channels)
        current_file = self.session.plane_key.file if self.session else None

        def suggest_plane(progress: ProgressCallback) -> PlaneKey:
            from napari_fedcell.annotation.suggestion import suggest_next_plane

            self.writer.flush()
            model = load_model(model_name, progress)
            return suggest_next_plane(project, model, settings, skip=current_file, progress=progress)

        self.save_edits()
        self._jobs.start_job(suggest_plane, self.open_plane)  # unlocked, as a segmentation is slow to cancel

    def import_cell_layer(self, cell_layer: "CellLayer") -> None:
        """Continue with a result of the Segment panel, in the project of its image's directory."""
        image = cell_layer.image
        if image is None or not self._layer_manager.has_image_of(cell_layer):
            raise FedcellError("The image of these cells is no longer open.")
        if self.session and self.session.cell_layer is cell_layer:
            return
        indices = self._layer_manager.get_visible_plane(image, cell_layer.image_layer)
        indices["scene"] = self._layer_manager.get_scene_index(cell_layer.image_layer)
        channels = cell_layer.provenance.settings.channels if cell_layer.provenance else ()
        cell_channel = cell_layer.cell_channel
        if self.session and self.session.window:
            self.close_session()  # an edit during the import would be missing from the new window's plane
        labels = cell_layer.labels
        position = self._layer_manager.get_view_centre(cell_layer.image_layer)
        self._start_job(
            lambda _: loading.import_image(image, indices, channels, cell_channel, labels, position),
            lambda loaded: self._show_imported_cells(loaded, cell_layer),
        )

    def set_channels(self, channels: Channels) -> None:
        """Predict and train on these channels, and display only them."""
        if self.session is not None:
            self.session.project.set_channels(channels)
            self._load_image(self.session.project, self.session.plane_key, None)

    def set_status(self, status: AnnotationStatus) -> None:
        if self.session is not None:
            self.session.set_status(status)
            if status in TRAINABLE_STATUSES:
                self._view.on_plane_finished()

    def mark_finished(self) -> None:
        """Mark the plane, or its regions, as finished, and open the next unfinished window or image."""
        session = self.session
        if session is None or self._jobs.is_busy:  # the cells may not be displayed yet
            return
        if not (session.has_labels or session.has_regions or session.is_finished):
            self._jobs.show_message("No cell is labelled. If the image has none, set its status to Finished.")
            self._jobs.clear_message_when(lambda: session.is_finished or session.has_labels)
            return
        self.set_status(AnnotationStatus.REGIONS if session.has_regions else AnnotationStatus.FINISHED)
        if window := session.window:
            finished_tiles = window.find_finished_tiles(session.status, session.regions)
            index = window.tiles.index(window.tile)
            for tile in window.tiles[index + 1 :] + window.tiles[:index]:
                if tile not in finished_tiles:
                    return self.open_window(tile.centre)
        self.select_open_image()
        unfinished = set(self._list_unfinished_files())
        file_names = session.project.file_names
        following = file_names[self.selected_index + 1 :] + file_names[: self.selected_index]
        next_file = next((file_name for file_name in following if file_name in unfinished), None)
        if next_file and session.image.label_axes == "YX" and len(session.scene_names) == 1:
            self.open_plane(PlaneKey(file=next_file))
        else:
            self._jobs.show_message("Saved as finished. Train on it, or join a federation with it.")
            self._jobs.clear_message_when(lambda: session.status not in TRAINABLE_STATUSES)

    def predict_labels(self, model_name: str, diameter: float | Literal["auto"]) -> None:
        if (session := self.session) is None:
            return
        settings = SegmentSettings(diameter=diameter, channels=session.project.channels)
        session.check_can_predict()

        def segment_plane(
            progress: ProgressCallback,
        ) -> tuple["SegmentationResult", PredictionProvenance, list[str]]:
            from napari_fedcell.segmentation.pipeline import segment_image

            model = load_model(model_name, progress)
            result = segment_image(session.plane, model, settings, progress=progress)
            notes, _ = split_notes(result.notes)
            provenance = PredictionProvenance(model.info, model.digest, settings, result.diameter)
            return result, provenance, notes

        def show_prediction(output: tuple["SegmentationResult", PredictionProvenance, list[str]]) -> None:
            result, provenance, notes = output
            labels = result.labels

            def report_prediction(has_corrections: bool) -> None:
                session.cell_layer.provenance = provenance
                session.cell_layer.flows = result.flows
                session.cell_layer.cell_channel = get_cell_channel(session.plane, settings.channels)
                if labels.any():
                    sentences = [f"Predicted by {model_name}, for cells of {provenance.diameter:.0f} px."]
                else:
                    sentences = [f"{model_name} added no cell."]
                if has_corrections:
                    sentences.append("Your corrections are kept.")
                self._jobs.show_message(" ".join([*sentences, *notes]))
                self._view.show_provenance(provenance)

            session.apply_prediction(labels, self._jobs, report_prediction)

        self._jobs.start_job(segment_plane, show_prediction, message="Predicting…")

    def save_edits(self) -> None:
        if self.session is not None:
            self.session.save_edits()

    def select_open_image(self) -> None:
        if self.session is not None:
            self._select_file(self.session.plane_key.file)

    def close_session(self) -> None:
        if self.session is not None:
            self._jobs.cancel_job()  # a running prediction would have no layer to write to
            self._view.detach_session(self.session)
            self.session.close()
            self.session = None

    def _list_unfinished_files(self) -> list[str]:
        return [name for name, status in self.get_file_statuses().items() if status not in TRAINABLE_STATUSES]

    def _select_file(self, file_name: str) -> None:
        if self.project is not None and file_name in self.project.file_names:
            self.selected_index = self.project.file_names.index(file_name)
        self._view.refresh_controls()

    def _start_job(
        self, work: Callable[[ProgressCallback], Any], on_done: Callable[[Any], None], message: str = ""
    ) -> None:
        """Run `work` only once all labels are on disk, and the previous job has ended."""
        self.save_edits()

        def run_after_flush(progress: ProgressCallback) -> Any:
            with self._project_lock:  # a cancelled job may still be writing to the project
                progress(Progress(0, 0, message))  # raises if this job was cancelled while it waited
                self.writer.flush()
                return work(progress)

        self._jobs.start_job(run_after_flush, on_done, message=message)

    def _load_image(self, project: Project, plane_key: PlaneKey, axes: str | None) -> None:
        window = self.session.window if self.session and self.session.plane_key == plane_key else None
        position = window.tile.centre if window else None
        self._start_loading(partial(loading.load_image, project, plane_key, axes, position))

    def _start_loading(self, load: Callable[[], LoadedPlane], message: str = "") -> None:
        """Show the plane that `load` returns, with any edit that is made while it is read."""
        self.save_edits()
        save_count = self.session.save_count if self.session else 0

        def show_plane(loaded: LoadedPlane) -> None:
            if (previous := self.session) and previous.matches_plane(loaded):
                previous.save_edits()
                if previous.window is None:
                    loaded = replace(loaded, annotation=previous.annotation)
                elif previous.save_count != save_count:  # the labels outside the new window are stale
                    return self._start_loading(load, message)
            self._show_plane(loaded)

        self._start_job(lambda _: load(), show_plane, message)

    def _show_plane(self, loaded: LoadedPlane) -> None:
        is_new_window = self.session is not None and self.session.matches_plane(loaded)
        self.close_session()
        if loaded.image_layer_data:
            self._layer_manager.show_image(loaded.image_layer_data, loaded.image, loaded.plane_key)
        cell_layer = self._layer_manager.show_labels(loaded.annotation.labels, loaded.image.name)
        if loaded.annotation.status not in UNEDITED_STATUSES:
            cell_layer.protect_pixels(loaded.annotation.compute_protected_mask())
        session = self._open_session(loaded, cell_layer)
        self._view.attach_session(session, bool(loaded.image_layer_data) or is_new_window)

    def _show_imported_cells(self, loaded: LoadedPlane, cell_layer: "CellLayer") -> None:
        """Stored manual labels take precedence over the imported ones."""
        if not cell_layer.is_open or not self._layer_manager.has_image_of(cell_layer):
            return
        self.close_session()
        if loaded.window:
            self._layer_manager.attach_layers(cell_layer, reuse_labels=False)
            self._show_plane(loaded)
            if loaded.annotation.status not in UNEDITED_STATUSES:
                self._jobs.show_message(STORED_LABELS_MESSAGE)
            return
        stored = loaded.annotation
        is_corrected = cell_layer.is_corrected
        prefers_stored = loaded.project.has_manual_edits(loaded.plane_key) or (
            stored.status == AnnotationStatus.FINISHED and not is_corrected
        )
        reuses_layer = cell_layer.is_editable_plane and not prefers_stored
        self._layer_manager.attach_layers(cell_layer, reuse_labels=reuses_layer)
        if prefers_stored:
            cell_layer = self._layer_manager.show_labels(stored.labels, loaded.image.name)
            cell_layer.protect_pixels(stored.compute_protected_mask())
        elif not reuses_layer:
            index = tuple(getattr(loaded.plane_key, axis.lower()) for axis in cell_layer.axes[:-2])
            labels = create_editable_copy(np.asarray(cell_layer.labels[index]))
            cell_layer = self._layer_manager.show_labels(labels, loaded.image.name)
            if is_corrected:
                cell_layer.protect_pixels(labels > 0)
        session = self._open_session(loaded, cell_layer)
        if prefers_stored:
            self._jobs.show_message(STORED_LABELS_MESSAGE)
        else:
            session.save_with_status(AnnotationStatus.DRAFT if is_corrected else AnnotationStatus.PREDICTED)
        self._view.attach_session(session, False)

    def _open_session(self, loaded: LoadedPlane, cell_layer: "CellLayer") -> AnnotationSession:
        self.project = loaded.project
        self.session = AnnotationSession(loaded, cell_layer, self.writer, self._view.refresh_controls)
        self._layer_manager.show_window(loaded.window, loaded.outside_layer_data)
        self._layer_manager.activate_labels(cell_layer, self.session.plane)
        if cell_layer.cell_channel is None:
            channels = loading.resolve_channels(loaded.project.channels, loaded.image)
            cell_layer.cell_channel = get_cell_channel(loaded.image, channels)
        self.select_open_image()
        return self.session
