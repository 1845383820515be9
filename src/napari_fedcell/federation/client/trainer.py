"""A lab's local training, for any task, in real and simulated labs alike."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from napari_fedcell.errors import FedcellError
from napari_fedcell.federation.protocol.codec import create_upload_codec
from napari_fedcell.federation.protocol.messages import (
    ClientMetrics,
    ClientReply,
    MessageKind,
    RoundConfig,
    Scores,
)
from napari_fedcell.federation.protocol.plan import FederationPlan
from napari_fedcell.federation.protocol.updates import ModelUpdate, ParameterLayout
from napari_fedcell.models.architectures.convnext_unet.architecture import ConvNextArchitecture
from napari_fedcell.models.model import Model, Weights
from napari_fedcell.utils.progress import ProgressCallback, ignore_progress

if TYPE_CHECKING:
    from napari_fedcell.training.loop import Trainer, TrainingObjective

MIN_STEP_FRACTION = 0.25
"""Of `local_steps`, even over the time budget. Beside a far smaller update, the others would be outliers."""


@dataclass(frozen=True)
class LocalTrainingResult:
    weights: Weights
    loss: float
    label_fit: float | None = None
    squared_gradients: Weights = field(default_factory=dict)


class ClientTrainer:
    """Turns the global weights and a round's configuration into a `ModelUpdate`.

    The local optimiser's state persists between rounds. A round's batches depend only on the plan's seed,
    `seed_salt` and the round number, so a restarted lab draws the same ones. Only training imports torch.

    Parameters
    ----------
    create_objective : callable
        Builds the `TrainingObjective` of the lab's training samples for a model.
    sample_count : int
        The number of training samples.
    seed_salt : int
        Distinguishes this lab's random numbers from the other labs'.
    device : str
    threads : int, optional
    """

    def __init__(
        self,
        create_objective: Callable[[Model, ProgressCallback], "TrainingObjective"],
        sample_count: int,
        seed_salt: int = 0,
        device: str = "auto",
        threads: int | None = None,
    ) -> None:
        self.sample_count = sample_count
        self.data_digest = ""
        """Of the training samples, if a change of them may start another cycle. It is never sent."""
        self.retry_index = 0
        """Selects other batches, for a round whose previous update must not be summed again."""
        self._create_objective = create_objective
        self._seed_salt = seed_salt
        self._device = device
        self._threads = threads
        self._cached_trainer: tuple[FederationPlan, Trainer] | None = None
        self._cached_scores: tuple[str, Scores] | None = None

    def create_reply(
        self,
        model: Model,
        config: RoundConfig,
        plan: FederationPlan,
        progress: ProgressCallback = ignore_progress,
    ) -> ClientReply:
        """Return the scores of `model` and, if `config` requests training, the encoded update."""
        if config.kind == MessageKind.EVALUATE:
            scores = self.get_scores(model, progress)
            return ClientReply(ClientMetrics(round=config.round, model=model.digest, scores=scores))
        update, metrics = self.compute_update(model, config, plan, progress)
        return ClientReply(metrics, create_upload_codec(plan, model.weights).encode_update(update))

    def compute_update(
        self,
        model: Model,
        config: RoundConfig,
        plan: FederationPlan,
        progress: ProgressCallback = ignore_progress,
    ) -> tuple[ModelUpdate, ClientMetrics]:
        """Train one round, starting from the global `model`.

        Returns
        -------
        update : ModelUpdate
            The trained parameters minus the global ones, in the plan's encoding and within its bound.
        metrics : ClientMetrics
            The scores of `model`, and the sample count, loss and label fit of this round's training.

        Raises
        ------
        FedcellError
            If the loss or the update is not finite.
        """
        metrics = ClientMetrics(
            round=config.round, model=model.digest, scores=self.get_scores(model, progress)
        )
        sample_count = min(self.sample_count, config.max_samples or self.sample_count)
        result = self.train_round(model, plan, config.round, sample_count / self.sample_count, progress)
        update = ModelUpdate.from_weights(model.weights, result.weights, plan.encoding)
        if not np.isfinite([result.loss, update.compute_norm(), *update.statistics]).all():
            raise FedcellError(
                f"Training diverged in round {config.round}: the loss or the weights contain NaN or "
                f"infinity with learning_rate={plan.learning_rate:g}, so nothing was sent."
            )
        if plan.strategy.needs_sensitivity:
            update = update.attach_sensitivities(model.weights, result.squared_gradients)
        update, summary = update.clip_and_summarise(ParameterLayout(model.weights), plan.max_rms_delta)
        fields = {"samples": sample_count, "loss": result.loss, "fit": result.label_fit, "summary": summary}
        return update, metrics.model_copy(update=fields)

    def get_scores(self, model: Model, progress: ProgressCallback) -> Scores:
        """`evaluate_model`, cached for the latest model."""
        if self._cached_scores is None or self._cached_scores[0] != model.digest:
            self._cached_scores = model.digest, self.evaluate_model(model, progress)
        return self._cached_scores[1]

    def evaluate_model(self, model: Model, progress: ProgressCallback) -> Scores:
        """Return the scores on the lab's validation data, the primary one first; empty without such data."""
        return {}

    def train_round(
        self,
        model: Model,
        plan: FederationPlan,
        round_number: int,
        epoch_fraction: float,
        progress: ProgressCallback,
    ) -> LocalTrainingResult:
        """Train the plan's local steps, with each epoch shortened to `epoch_fraction` of its steps."""
        steps_per_epoch = math.ceil(epoch_fraction * self.get_trainer(model, plan, progress).steps_per_epoch)
        step_count = plan.count_local_steps(steps_per_epoch)
        if plan.local_epochs:
            return self.train_steps(model, plan, round_number, step_count, progress)
        deadline = time.monotonic() + plan.local_seconds

        def is_over_budget(steps_done: int) -> bool:
            return steps_done >= MIN_STEP_FRACTION * plan.local_steps and time.monotonic() >= deadline

        return self.train_steps(model, plan, round_number, step_count, progress, is_over_budget)

    def train_steps(
        self,
        model: Model,
        plan: FederationPlan,
        round_number: int,
        step_count: int,
        progress: ProgressCallback,
        should_stop: Callable[[int], bool] | None = None,
    ) -> LocalTrainingResult:
        """Train on this round's interval of one learning-rate schedule that spans a cycle."""
        trainer = self._reset_trainer(model, plan, round_number, progress)
        span = plan.get_schedule_span(round_number)
        loss = trainer.run_steps(step_count, span=span, progress=progress, should_stop=should_stop)
        squared_gradients = trainer.get_squared_gradients() if plan.strategy.needs_sensitivity else {}
        label_fit = trainer.objective.compute_label_fit()
        return LocalTrainingResult(trainer.get_weights(), loss, label_fit, squared_gradients)

    def get_trainer(
        self, model: Model, plan: FederationPlan, progress: ProgressCallback = ignore_progress
    ) -> "Trainer":
        """The training loop for `plan`. The first call prepares the training data."""
        if self._cached_trainer is None or self._cached_trainer[0] != plan:
            self._cached_trainer = plan, self._create_trainer(model, plan, progress)
        return self._cached_trainer[1]

    def _create_trainer(self, model: Model, plan: FederationPlan, progress: ProgressCallback) -> "Trainer":
        from napari_fedcell.tasks.cells.anchoring import AnchoredTrainer
        from napari_fedcell.training.loop import Trainer

        if plan.privacy:
            raise FedcellError("This trainer adds no noise, so it cannot follow a plan with `privacy`.")
        settings = plan.create_train_settings(device=self._device, threads=self._threads)
        is_anchored = plan.anchoring and model.info.architecture == ConvNextArchitecture.name
        trainer_class = AnchoredTrainer if is_anchored else Trainer
        return trainer_class(self._create_objective(model, progress), model, settings)

    def _reset_trainer(
        self, model: Model, plan: FederationPlan, round_number: int, progress: ProgressCallback
    ) -> "Trainer":
        trainer = self.get_trainer(model, plan, progress)
        trainer.set_weights(model.weights)
        trainer.set_seed(plan.seed, self._seed_salt, round_number, self.retry_index)
        return trainer
