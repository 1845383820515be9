"""A lab's trainer under a plan with differential privacy."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from napari_fedcell.datasets.dataset import Sample
from napari_fedcell.datasets.sources import group_source_images
from napari_fedcell.errors import FedcellError
from napari_fedcell.federation.client.dataset_trainer import DatasetTrainer, load_split
from napari_fedcell.federation.client.options import ClientOptions
from napari_fedcell.federation.client.state import get_privacy_ledger
from napari_fedcell.federation.client.trainer import LocalTrainingResult
from napari_fedcell.federation.privacy.accounting import PrivacyLedger, compute_round_charge
from napari_fedcell.federation.protocol.messages import ClientMetrics, ClientReply, RoundConfig
from napari_fedcell.federation.protocol.plan import FederationPlan, PrivacySettings
from napari_fedcell.models.model import Model, ModelInfo
from napari_fedcell.tasks.dataset_split import DatasetSplit
from napari_fedcell.tasks.lab_model import LabModelSelection
from napari_fedcell.utils.progress import ProgressCallback, ignore_progress
from napari_fedcell.utils.text import format_count, format_name_list

if TYPE_CHECKING:
    from napari_fedcell.training.loop import Trainer

CROPS_PER_SOURCE = 4
REPORTED_SAMPLE_COUNT = 1  # the true count is private
PUBLIC_METRICS = {"round", "model", "samples", "summary"}  # `summary` is computed from the noisy update


class PrivateDatasetTrainer(DatasetTrainer):
    """All that it sends is computed from noisy gradients, and is in `ledger` before it is returned.

    Whether a sample is in `split.training`, and with which region, must depend on its own source alone.
    """

    def __init__(
        self, split: DatasetSplit, ledger: PrivacyLedger, *, independent_files: bool = False, **options: Any
    ) -> None:
        super().__init__(split, **options)
        self.sample_count = REPORTED_SAMPLE_COUNT
        self.data_digest = ""
        self.ledger = ledger
        sources = group_source_images(split.training, independent_files=independent_files)
        # The scale of a source's crops comes from its own cells.
        self.sources = [source for source in sources if any(sample.data.areas.size for sample in source)]
        self._empty_names = [source[0].name for source in sources if source not in self.sources]
        self._independent_files = independent_files

    def describe_data(self) -> list[str]:
        count = format_count(len(self.sources), "source image")
        lines = [f"For differential privacy, they count as {count}. With few, the noise outweighs them."]
        if not self._independent_files:
            lines.append(
                "Files whose names differ only in a final _NUMBER count as crops of one source image. If "
                "they are not, join with 'Files are independent images' or --independent-files."
            )
        if self._empty_names:
            lines.append(f"Left out, as source images without cells: {format_name_list(self._empty_names)}.")
        return [*super().describe_data(), *lines]

    def create_reply(
        self,
        model: Model,
        config: RoundConfig,
        plan: FederationPlan,
        progress: ProgressCallback = ignore_progress,
    ) -> ClientReply:
        reply = super().create_reply(model, config, plan, progress)
        return ClientReply(
            ClientMetrics(**reply.metrics.model_dump(include=PUBLIC_METRICS)), reply.update_bytes
        )

    def select_model(
        self,
        model: Model,
        plan: FederationPlan,
        round_count: int,
        load_start_model: Callable[[], Model | None],
        progress: ProgressCallback,
    ) -> LabModelSelection:
        """Always loads the starting model, so that the request does not depend on the lab's data."""
        start_model = load_start_model()
        return super().select_model(model, plan, round_count, lambda: start_model, progress)

    def train_round(
        self,
        model: Model,
        plan: FederationPlan,
        round_number: int,
        epoch_fraction: float,
        progress: ProgressCallback,
    ) -> LocalTrainingResult:
        """Take a fixed number of steps. An interrupted round leaves no trace, so it is not charged."""
        privacy = _get_privacy(plan)
        charge = compute_round_charge(privacy, plan.rounds)
        self.ledger.check_budget(charge, privacy)
        trainer = self.get_trainer(model, plan, progress)
        trainer.set_weights(model.weights)
        trainer.run_steps(charge.step_count, span=plan.get_schedule_span(round_number), progress=progress)
        self.ledger.add_charge(charge, privacy)
        return LocalTrainingResult(trainer.get_weights(), loss=0.0)

    def _measure_round_seconds(self, model: Model, plan: FederationPlan) -> float:
        privacy = _get_privacy(plan)
        trainer = self._create_private_trainer(model, plan, self.sources[:1], 1.0, ignore_progress)
        gradient_count = privacy.steps_per_round * privacy.sample_rate * len(self.sources)
        return trainer.measure_step_seconds() * gradient_count

    def _create_trainer(self, model: Model, plan: FederationPlan, progress: ProgressCallback) -> "Trainer":
        return self._create_private_trainer(
            model, plan, self.sources, _get_privacy(plan).sample_rate, progress
        )

    def _create_private_trainer(
        self,
        model: Model,
        plan: FederationPlan,
        sources: Sequence[Sequence[Sample]],
        sample_rate: float,
        progress: ProgressCallback,
    ) -> "Trainer":
        from napari_fedcell.training.private_loop import PrivateTrainer

        privacy = _get_privacy(plan)
        settings = plan.create_train_settings(
            device=self._device,
            threads=self._threads,
            learning_rate=privacy.learning_rate,
            batch_size=CROPS_PER_SOURCE,
        )
        objectives = [self._split.task.create_objective(source, model, progress) for source in sources]
        noise_multiplier = compute_round_charge(privacy, plan.rounds).noise_multiplier
        return PrivateTrainer(objectives, model, settings, sample_rate, noise_multiplier)


def _get_privacy(plan: FederationPlan) -> PrivacySettings:
    if plan.privacy is None:
        raise FedcellError("This lab has agreed to differential privacy, which the plan lacks.")
    return plan.privacy


def load_private_trainer(
    options: ClientOptions, info: ModelInfo, progress: ProgressCallback = ignore_progress
) -> PrivateDatasetTrainer:
    return PrivateDatasetTrainer(
        load_split(options, info, progress, is_private=True),
        get_privacy_ledger(),
        independent_files=options.independent_files,
        device=options.device,
        threads=options.threads,
        offered_info=info,
    )
