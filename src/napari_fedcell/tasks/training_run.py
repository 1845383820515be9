"""The stages of one local training within its time budget: the main run, validation and cross-validation."""

import dataclasses
import logging
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from napari_fedcell.datasets.dataset import Sample
from napari_fedcell.errors import FedcellError
from napari_fedcell.models.model import Model, Weights
from napari_fedcell.tasks.dataset_split import DatasetSplit
from napari_fedcell.tasks.registry import TASK_SPECS
from napari_fedcell.training.budget import TimeBudget
from napari_fedcell.training.comparison import PairedEvaluation
from napari_fedcell.training.early_stopping import has_plateaued
from napari_fedcell.training.loop import Trainer, TrainProgress
from napari_fedcell.training.model_selection import BestModelTracker
from napari_fedcell.training.settings import TrainSettings
from napari_fedcell.utils.progress import Progress, ProgressCallback
from napari_fedcell.utils.text import format_duration

MAX_VALIDATIONS = 8
MIN_STEPS_PER_VALIDATION = 40
MAX_VALIDATION_TIME_FRACTION = 0.25
FOLD_STEP_FRACTION = 0.25
logger = logging.getLogger(__name__)


class StopReason(StrEnum):
    """Why a run had fewer steps than its `epochs`. The value completes "Training ended after N epochs"."""

    TIME_BUDGET = "to fit its time limit"
    PLATEAU = "because the held-out scores no longer improved"
    REQUEST = "on request"


@dataclass(frozen=True)
class Checkpoint:
    step: int
    weights: Weights
    scores: dict[str, float] | None


class TrainingRun:
    """Construction prepares the data and scores `model`. Then call `train_model` and `compare_models`."""

    def __init__(
        self,
        split: DatasetSplit,
        model: Model,
        settings: TrainSettings,
        budget: TimeBudget,
        progress: ProgressCallback,
    ) -> None:
        self._split = split
        self._model = model
        self._settings = settings
        self._budget = budget
        self._progress = progress
        self._spec = TASK_SPECS[split.task_name]
        self._folds = split.prepare_cross_validation()
        self._tracker = BestModelTracker[Checkpoint]()
        self._history: list[tuple[float, ...]] = []
        self._completed_fraction = 0.0
        self.completed_steps = 0
        self.stop_reason: StopReason | None = None

        start_time = time.monotonic()
        objective = split.create_objective(model, progress)
        self._preparation_seconds = time.monotonic() - start_time
        self._trainer = Trainer(objective, model, settings)
        self._step_count = settings.epochs * self._trainer.steps_per_epoch

        start_time = time.monotonic()
        self.initial_scores = (
            split.evaluate_model(model, settings.device, progress) if split.validation else None
        )
        if settings.minutes:  # only to measure how much time the comparison needs
            for fold in self._folds:
                split.task.evaluate_model(model, fold.validation, settings.device, progress)
        self._scoring_seconds = time.monotonic() - start_time

    def train_model(self) -> Checkpoint:
        """Return the last checkpoint, or the best if the run was stopped or the task `keeps_best`."""
        budget = self._budget
        self._reserve_scoring_time()
        budget.start_stage(1 / (1 + FOLD_STEP_FRACTION * len(self._folds)))
        if budget.get_stage_seconds() <= 0:
            overhead_seconds = time.monotonic() - budget.start_time + budget.reserved_seconds
            raise FedcellError(
                f"A limit of minutes={self._settings.minutes:g} leaves no time to train: loading and "
                f"scoring these data take about {format_duration(overhead_seconds)}. Allow more time."
            )
        logger.info("Training '%s' for at most %d steps", self._split.task_name, self._step_count)
        validation_count = self._count_validations()
        checkpoint = None

        def finish_step(event: Progress) -> None:
            nonlocal checkpoint
            assert isinstance(event, TrainProgress)
            self.completed_steps = event.done
            event = self._apply_budget(event)
            self._completed_fraction = event.done / event.total
            if event.done == event.total < self._step_count:
                self.stop_reason = StopReason.TIME_BUDGET
            elif event.done < event.total and budget.stop_event.is_set():
                self.stop_reason = StopReason.REQUEST
            should_validate = event.done >= round(event.total * (len(self._history) + 1) / validation_count)
            if self._split.validation and (should_validate or self.stop_reason):
                checkpoint = self._validate_model(event)
                event = dataclasses.replace(event, scores=checkpoint.scores or {})
            self._report_progress(event)

        self._trainer.run_steps(
            self._step_count,
            progress=finish_step,
            should_stop=lambda _: self.stop_reason is not None,
            get_elapsed_fraction=budget.get_elapsed_fraction,
        )
        if self._completed_fraction < 1:
            budget.clear_estimate()
        if self._spec.keeps_best or self._completed_fraction < 1:
            checkpoint = self._tracker.best
        return checkpoint or Checkpoint(self.completed_steps, self._trainer.get_weights(), None)

    def compare_models(self, checkpoint: Checkpoint) -> PairedEvaluation | None:
        """Compare the initial model with `checkpoint`, or with the models of the folds."""
        split = self._split
        if self._folds:
            candidates = self._train_folds()
        else:
            candidate = Model(self._model.info, checkpoint.weights)
            candidates = iter([(candidate, split.validation)] if split.validation else [])
        return split.task.compare_models(
            self._model, candidates, self._settings.device, self._report_progress
        )

    def format_epochs(self, step_count: int) -> str:
        epochs = round(step_count / self._trainer.steps_per_epoch, 1)
        return f"{epochs:g} epoch{'' if epochs == 1 else 's'}"

    def _reserve_scoring_time(self) -> None:
        """The comparison scores two models. A hold-out adds the last validation, and folds their targets."""
        other_seconds = self._preparation_seconds if self._folds else self._scoring_seconds
        self._budget.reserved_seconds = 2 * self._scoring_seconds + other_seconds

    def _count_validations(self) -> int:
        count = min(self._step_count // MIN_STEPS_PER_VALIDATION, MAX_VALIDATIONS)
        available_seconds = MAX_VALIDATION_TIME_FRACTION * self._budget.get_stage_seconds()
        if count * self._scoring_seconds > available_seconds:
            count = int(available_seconds / self._scoring_seconds)
        return max(count, 1)

    def _apply_budget(self, event: TrainProgress) -> TrainProgress:
        """Reduce `event.total` to the number of steps that fit the stage's time."""
        completed_fraction = max(event.done / event.total, self._budget.get_elapsed_fraction())
        self._budget.update_estimate(completed_fraction)
        return dataclasses.replace(event, total=round(event.done / completed_fraction))

    def _report_progress(self, event: Progress) -> None:
        self._progress(dataclasses.replace(event, remaining_seconds=self._budget.get_remaining_seconds()))

    def _validate_model(self, event: Progress) -> Checkpoint:
        start_time = time.monotonic()
        model = Model(self._model.info, self._trainer.get_weights())
        scoring_event = Progress(event.done, event.total, "Scoring the model")
        scores = self._split.evaluate_model(
            model, self._settings.device, lambda _: self._report_progress(scoring_event)
        )
        self._scoring_seconds = time.monotonic() - start_time  # the first scoring included imports
        self._reserve_scoring_time()
        checkpoint = Checkpoint(event.done, model.weights, scores)
        metrics = (*(scores[name] for name in self._spec.metric_names), -scores.get("loss", 0))
        self._tracker.add_candidate(checkpoint, metrics)
        self._history.append(metrics)
        if self._settings.early_stopping and event.done < event.total and has_plateaued(self._history):
            self.stop_reason = self.stop_reason or StopReason.PLATEAU
        return checkpoint

    def _train_folds(self) -> Iterator[tuple[Model, Sequence[Sample]]]:
        """For each fold, the model after a short run on it, and its validation samples."""
        budget = self._budget
        for index, fold in enumerate(self._folds):
            objective = self._split.task.create_objective(fold.training, self._model, self._report_progress)
            trainer = Trainer(objective, self._model, self._settings)
            remaining_count = len(self._folds) - index
            self._reserve_scoring_time()
            budget.reserved_seconds *= remaining_count / len(self._folds)
            budget.start_stage(1 / remaining_count)
            self._train_fold(trainer, f"Cross-validating, run {index + 1} of {len(self._folds)}")
            yield Model(self._model.info, trainer.get_weights()), fold.validation

    def _train_fold(self, trainer: Trainer, message: str) -> None:
        """End at the main run's position in the schedule, so that a stopped run is judged as one."""

        def report_step(event: Progress) -> None:
            assert isinstance(event, TrainProgress)
            self._budget.apply_stop_timeout()
            self._report_progress(Progress(event.done, self._apply_budget(event).total, message))

        trainer.run_steps(
            math.ceil(FOLD_STEP_FRACTION * self.completed_steps),
            span=(0.0, self._completed_fraction),
            progress=report_step,
            should_stop=lambda _: self._budget.get_elapsed_fraction() >= 1,
            get_elapsed_fraction=self._budget.get_elapsed_fraction,
        )
