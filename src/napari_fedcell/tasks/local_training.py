"""Training on one lab's data, and comparing the new model with the initial one."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from napari_fedcell.image.image import Channels
from napari_fedcell.models.card import SCORE_SAMPLE_KEY
from napari_fedcell.models.checkpoint import back_up_existing_model, check_model_output
from napari_fedcell.models.model import LineageStep, Model
from napari_fedcell.models.training_record import save_fingerprints
from napari_fedcell.tasks.base import DatasetRequest
from napari_fedcell.tasks.dataset_split import DatasetSplit, load_dataset_split
from napari_fedcell.tasks.initial_model import ModelFactory
from napari_fedcell.tasks.registry import TASK_SPECS, get_task_name, load_task
from napari_fedcell.tasks.training_run import TrainingRun
from napari_fedcell.training.budget import TimeBudget
from napari_fedcell.training.comparison import ModelComparison
from napari_fedcell.training.settings import TrainSettings
from napari_fedcell.utils.progress import ProgressCallback, ignore_progress
from napari_fedcell.utils.storage import validate_model
from napari_fedcell.utils.text import format_count
from napari_fedcell.utils.thread_pools import limit_threads

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingResult:
    """The outcome of a training.

    Attributes
    ----------
    model
        The trained model.
    initial_scores, final_scores
        Mean scores of the initial and the trained model on held-out data; None without any.
    comparison
        The difference between the two, with its 95% interval.
    notes
        More sentences on the run and the held-out data. They are not stored in the model.
    """

    model: Model
    initial_scores: dict[str, float] | None
    final_scores: dict[str, float] | None
    comparison: ModelComparison | None
    notes: Sequence[str] = ()

    def format_summary(self) -> str:
        if self.comparison is None:
            return " ".join(["There are too few labels to compare the new model with the old.", *self.notes])
        return " ".join([self.comparison.describe(), *self.notes])


def create_train_settings(start: Model | ModelFactory, **overrides: Any) -> TrainSettings:
    """The defaults of the model's task, updated with `overrides`."""
    task_name = start.task_name if isinstance(start, ModelFactory) else get_task_name(start.info)
    plan = TASK_SPECS[task_name].plan_defaults
    defaults = {name: plan[name] for name in TrainSettings.model_fields if name in plan}
    if "rounds" in plan and "local_epochs" in plan:
        defaults["epochs"] = plan["rounds"] * plan["local_epochs"]
    return validate_model(TrainSettings, defaults | overrides)


def train_on_directory(
    directory: Path,
    start: Model | ModelFactory,
    settings: TrainSettings,
    *,
    output_path: Path | None = None,
    channels: Channels = (),
    axes: str | None = None,
    budget: TimeBudget | None = None,
    on_data_described: Callable[[list[str]], object] = lambda lines: None,
    progress: ProgressCallback = ignore_progress,
) -> TrainingResult:
    """Train on a directory or project. `on_data_described` is called before the first step.

    `budget` is for a caller that can stop the run, or whose clock for `settings.minutes` started earlier.
    """
    budget = budget or TimeBudget(time.monotonic(), settings.minutes)
    if output_path:
        check_model_output(output_path)
    if isinstance(start, Model):
        split = load_dataset_split(directory, start.info, channels, axes, progress)
        model = start
    else:
        request = DatasetRequest(directory, start.options, channels=channels, axes=axes)
        split = DatasetSplit(start.task_name, load_task(start.task_name).load_dataset(request, progress))
        model = start.create_model(settings.seed, split.samples)
    split.prepare_cross_validation()
    on_data_described(split.describe_data())
    name = output_path.stem if output_path else directory.resolve().name
    result = train_model(split, model, settings, name=name, budget=budget, progress=progress)
    if output_path:
        back_up_existing_model(output_path, result.model)
        result.model.write_file(output_path)
        logger.info("Wrote the model to %s", output_path)
    return result


def train_model(
    split: DatasetSplit,
    model: Model,
    settings: TrainSettings,
    *,
    name: str,
    budget: TimeBudget | None = None,
    progress: ProgressCallback = ignore_progress,
) -> TrainingResult:
    """Each step reports a `TrainProgress`, some with validation scores."""
    budget = budget or TimeBudget(time.monotonic(), settings.minutes)
    with limit_threads(settings.threads):
        run = TrainingRun(split, model, settings, budget, progress)
        checkpoint = run.train_model()
        evaluation = run.compare_models(checkpoint)
    initial_scores = run.initial_scores
    final_scores = checkpoint.scores
    if evaluation and not split.validation:
        initial_scores = evaluation.baseline_scores
        final_scores = evaluation.candidate_scores

    epochs = run.format_epochs(run.completed_steps)
    description = f"{epochs} on {len(split.training)} of the lab's {split.task.sample_noun}s"
    if checkpoint.step < run.completed_steps:
        description += f", kept at its best after {run.format_epochs(checkpoint.step)}"
    notes = list(evaluation.notes) if evaluation else []
    if run.stop_reason:
        notes.append(f"Training ended after {epochs} {run.stop_reason}.")
    settings_record = settings.model_dump(exclude={"device", "threads"})
    if evaluation:
        sample = format_count(
            evaluation.comparison.sample_count, f"held-out {evaluation.comparison.sample_noun}"
        )
        settings_record[SCORE_SAMPLE_KEY] = sample if split.validation else f"cross-validated on {sample}"
    step = LineageStep(
        kind="trained",
        description=description,
        scores=final_scores or {},
        settings=settings_record,
    )
    info = split.adapt_model_info(model.derive_model(checkpoint.weights, step, name=name).info)
    save_fingerprints(info)
    return TrainingResult(
        Model(info, checkpoint.weights),
        initial_scores,
        final_scores,
        comparison=evaluation.comparison if evaluation else None,
        notes=notes,
    )
