"""Selecting a lab's own model after a federation. Real and simulated labs share `select_lab_model`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from napari_fedcell.datasets.dataset import Sample
from napari_fedcell.measurement.metrics import average_scores
from napari_fedcell.models.model import LineageStep, Model
from napari_fedcell.tasks.base import SampleEvaluation, Task
from napari_fedcell.tasks.dataset_split import DatasetSplit
from napari_fedcell.training.candidates import Candidate, select_candidate
from napari_fedcell.training.comparison import ModelComparison
from napari_fedcell.training.model_selection import interpolate_weights
from napari_fedcell.training.settings import TrainSettings
from napari_fedcell.utils.progress import Progress, ProgressCallback, ignore_progress
from napari_fedcell.utils.text import format_count

if TYPE_CHECKING:
    from napari_fedcell.training.loop import TrainingObjective

# These bound the selection's duration, whatever the size of the lab and the plan.
MAX_TUNING_STEPS = 30
MAX_ALONE_STEPS = 80
MAX_SCORED_SAMPLES = 6

BLEND_PARENTS = {
    Candidate.GLOBAL_TUNED_BLEND: (Candidate.GLOBAL, Candidate.TUNED),
    Candidate.ALONE_TUNED_BLEND: (Candidate.ALONE, Candidate.TUNED),
}


@dataclass(frozen=True)
class CandidateEvaluations:
    """Each candidate's predictions for the same held-out `samples`. Empty if there are none."""

    task: Task
    samples: Sequence[Sample]
    by_candidate: Mapping[Candidate, Sequence[SampleEvaluation]] = field(default_factory=dict)

    def average_scores(self, candidate: Candidate) -> dict[str, float]:
        """The means of the task's primary metrics; empty if `candidate` was not scored."""
        scores = [evaluation.scores for evaluation in self.by_candidate.get(candidate, ())]
        return {name: average_scores(scores)[name] for name in self.task.primary_metrics} if scores else {}

    def compare_candidates(self, baseline: Candidate, candidate: Candidate) -> ModelComparison:
        return self.task.compare_evaluations(
            self.samples, self.by_candidate[baseline], self.by_candidate[candidate]
        )


@dataclass(frozen=True)
class LabModelSelection:
    """The outcome of `select_lab_model`.

    Attributes
    ----------
    model
        The winner's model. With `is_refitted`, it has also trained on the held-out strips.
    joined
        The candidate that represents joining: the winner if it is joined, and else the preferred one.
    is_default_biased
        Whether the default model has trained on the held-out samples, which excludes it from winning.
    """

    model: Model
    winner: Candidate
    joined: Candidate
    evaluations: CandidateEvaluations
    alone_step_count: int = 0
    is_default_biased: bool = False
    is_refitted: bool = False


def select_lab_model(
    split: DatasetSplit,
    global_model: Model,
    settings: TrainSettings,
    *,
    tuning_step_count: int,
    alone_step_count: int = 0,
    start_model: Model | None = None,
    default_model: Model | None = None,
    progress: ProgressCallback = ignore_progress,
) -> LabModelSelection:
    """Train the candidates on `split.training`, and select one on `split.unseen_validation`.

    Parameters
    ----------
    split
        The split that the lab used in the rounds, so that `global_model` has not seen its validation data.
    tuning_step_count
        Steps from `global_model`, limited to `MAX_TUNING_STEPS`. With 0 it is neither tuned nor blended.
    alone_step_count
        Steps from `start_model`, the federation's round 0, limited to `MAX_ALONE_STEPS`.
    default_model
        The model that the lab uses now.
    """
    samples = split.unseen_validation[:MAX_SCORED_SAMPLES]
    tuning_step_count = min(tuning_step_count, MAX_TUNING_STEPS)
    alone_step_count = min(alone_step_count, MAX_ALONE_STEPS) if start_model and samples else 0
    train_model = partial(_train_model, settings=settings, progress=progress)

    models = {Candidate.GLOBAL: global_model}
    if default_model:
        models[Candidate.DEFAULT] = default_model
    if tuning_step_count or alone_step_count:
        objective = split.create_objective(global_model, progress)
    if tuning_step_count:
        message = "Tuning the global model"
        models[Candidate.TUNED] = train_model(objective, global_model, tuning_step_count, message)
    if start_model and alone_step_count:
        message = "Training alone, for comparison"
        models[Candidate.ALONE] = train_model(objective, start_model, alone_step_count, message)

    candidates = [candidate for candidate in Candidate if set(_get_parents(candidate)) <= set(models)]
    by_candidate = {}
    for index, candidate in enumerate(candidates if samples else ()):
        event = Progress(index, len(candidates), "Scoring the models")
        report_progress = partial(_replace_event, progress, event)
        model = _build_candidate(candidate, models)
        by_candidate[candidate] = list(
            split.task.evaluate_samples(model, samples, settings.device, report_progress)
        )
    evaluations = CandidateEvaluations(split.task, samples, by_candidate)

    preferred = Candidate.GLOBAL_TUNED_BLEND if tuning_step_count else Candidate.GLOBAL
    is_default_biased = default_model is not None and split.has_trained_on(default_model.info, samples)
    excluded = {preferred, Candidate.DEFAULT} if is_default_biased else {preferred}
    comparisons = {
        candidate: evaluations.compare_candidates(preferred, candidate)
        for candidate in by_candidate
        if candidate not in excluded
    }
    winner = select_candidate(preferred, comparisons, has_strips=split.has_strips)

    # Strips are a large part of a small lab's labels, so the winner's last training is repeated with them.
    refit_sources = {Candidate.TUNED: global_model, Candidate.ALONE: models.get(Candidate.ALONE)}
    is_refitted = False
    for parent in _get_parents(winner) if split.has_strips and tuning_step_count else ():
        if source := refit_sources.get(parent):
            objective = split.task.create_objective(split.samples, source, progress)
            models[parent] = train_model(objective, source, tuning_step_count, "Training on all cells")
            is_refitted = True
    joined = winner if winner.is_joined else preferred
    model = _build_candidate(winner, models)
    return LabModelSelection(
        model, winner, joined, evaluations, alone_step_count, is_default_biased, is_refitted
    )


def _get_parents(candidate: Candidate) -> tuple[Candidate, ...]:
    return BLEND_PARENTS.get(candidate, (candidate,))


def _build_candidate(candidate: Candidate, models: Mapping[Candidate, Model]) -> Model:
    """Blends are built on demand, to save memory. They have the lineage of the tuned model."""
    if candidate not in BLEND_PARENTS:
        return models[candidate]
    other, tuned = (models[parent] for parent in BLEND_PARENTS[candidate])
    *ancestors, step = tuned.info.lineage
    description = f"{step.description}, averaged with the model '{BLEND_PARENTS[candidate][0]}'"
    lineage = (*ancestors, step.model_copy(update={"description": description}))
    weights = interpolate_weights(other.weights, tuned.weights, 0.5)
    return Model(tuned.info.model_copy(update={"lineage": lineage}), weights)


def _train_model(
    objective: "TrainingObjective",
    model: Model,
    step_count: int,
    message: str,
    *,
    settings: TrainSettings,
    progress: ProgressCallback,
) -> Model:
    from napari_fedcell.training.loop import Trainer

    trainer = Trainer(objective, model, settings)
    trainer.run_steps(step_count, progress=lambda event: progress(Progress(event.done, event.total, message)))
    description = f"{format_count(step_count, 'step')} on {objective.sample_count} of the lab's images"
    return model.derive_model(trainer.get_weights(), LineageStep(kind="trained", description=description))


def _replace_event(progress: ProgressCallback, replacement: Progress, _: Progress) -> None:
    progress(replacement)
