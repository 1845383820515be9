"""Trains on a project's finished images, and decides whether the new model becomes the default."""

import threading
from typing import Protocol

from napari_fedcell.models.store import get_default_model_name, set_default_model
from napari_fedcell.tasks.training_process import TrainingEvent, TrainingSummary, train_in_child_process
from napari_fedcell.training.settings import TrainSettings
from napari_fedcell.utils.progress import Progress, ProgressCallback
from napari_fedcell.widgets.annotate.controller import AnnotationController
from napari_fedcell.widgets.common.job_runner import JobRunner


class TrainingView(Protocol):
    def clear_results(self) -> None: ...

    def start_queued_training(self) -> None: ...

    def show_event(self, event: TrainingEvent) -> None: ...

    def show_summary(self, summary: TrainingSummary, is_new_default: bool) -> None: ...


class TrainingController:
    """`jobs` is not the annotation controller's runner, so annotating continues during training."""

    def __init__(self, view: TrainingView, annotation: AnnotationController, jobs: JobRunner) -> None:
        self._view = view
        self._annotation = annotation
        self._jobs = jobs
        self._shows_no_data_error = False
        self._stop_event = threading.Event()
        self._is_training_queued = False

    @property
    def is_stopping(self) -> bool:
        return self._stop_event.is_set()

    def start_training(self, model_name: str, settings: TrainSettings) -> None:
        project = self._annotation.project
        if project is None or self._jobs.is_busy:
            return
        self._annotation.save_edits()
        self._shows_no_data_error = not self._annotation.has_trainable_plane
        if self._shows_no_data_error:
            self._jobs.show_error("No image is finished yet. Correct one, and press Finished.")
            return
        self._stop_event.clear()
        self._is_training_queued = False

        def train_after_flush(progress: ProgressCallback) -> TrainingSummary:
            self._annotation.writer.flush()
            return train_in_child_process(
                project.image_directory, model_name, settings, self._stop_event, progress
            )

        def finish_training(summary: TrainingSummary) -> None:
            self.apply_summary(model_name, summary)
            if self._is_training_queued and not self.is_stopping and self._annotation.project is project:
                self._view.start_queued_training()

        self._view.clear_results()
        self._jobs.start_job(train_after_flush, finish_training, self._on_progress)

    def queue_training(self) -> None:
        """Train now, or once after the current run, unless that run is stopped, cancelled or fails."""
        if self._jobs.is_busy:
            self._is_training_queued = True
        else:
            self._view.start_queued_training()

    def stop_training(self) -> None:
        """Keep the best model so far. `apply_summary` judges it like the result of a complete run."""
        self._stop_event.set()

    def clear_outdated_error(self) -> None:
        if self._shows_no_data_error and self._annotation.has_trainable_plane:
            self._shows_no_data_error = False
            self._jobs.show_message("")

    def apply_summary(self, baseline_name: str, summary: TrainingSummary) -> None:
        """Make the new model the default if it is measurably better than the current default."""
        comparison = summary.comparison
        default_name = get_default_model_name()
        # The comparison does not apply to a default that was selected during the run.
        is_new_default = comparison is not None and comparison.is_better and default_name == baseline_name
        if is_new_default:
            set_default_model(summary.model_name)
            decision = f"Now using '{summary.model_name}'."
        else:
            decision = f"'{default_name}' stays in use; '{summary.model_name}' is in the list."
        if comparison is None:
            evidence = f"There are too few cells to compare it with '{baseline_name}'."
        else:
            evidence = comparison.describe()
        self._jobs.show_message(" ".join([decision, evidence, *summary.notes]))
        current_default = get_default_model_name()
        self._jobs.clear_message_when(lambda: get_default_model_name() != current_default)
        self._view.show_summary(summary, is_new_default)

    def _on_progress(self, progress: Progress) -> None:
        if isinstance(progress, TrainingEvent):
            self._view.show_event(progress)
