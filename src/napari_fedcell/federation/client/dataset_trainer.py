"""The `ClientTrainer` of a real lab, which trains and validates on a `DatasetSplit`."""

import math
import os
import zlib
from collections.abc import Callable

from napari_fedcell.errors import FedcellError
from napari_fedcell.federation.client.hold_out_record import load_federated_split
from napari_fedcell.federation.client.options import ClientOptions
from napari_fedcell.federation.client.trainer import ClientTrainer
from napari_fedcell.federation.protocol.messages import Scores
from napari_fedcell.federation.protocol.plan import FederationPlan
from napari_fedcell.models.model import Model, ModelInfo
from napari_fedcell.models.store import load_model
from napari_fedcell.tasks.dataset_split import DatasetSplit
from napari_fedcell.tasks.lab_model import LabModelSelection, select_lab_model
from napari_fedcell.tasks.registry import TASK_SPECS, get_task_name, load_task
from napari_fedcell.utils.progress import ProgressCallback, ignore_progress
from napari_fedcell.utils.text import format_name_list

MAX_PARAMETERS = 120_000_000
MAX_ACTIVATION_ELEMENTS = 100_000_000  # per batch
MAX_LISTED_NAMES = 200


class DatasetTrainer(ClientTrainer):
    """With `offered_info`, it rejects any model with other network settings than those consented to."""

    def __init__(
        self,
        split: DatasetSplit,
        device: str = "auto",
        threads: int | None = None,
        offered_info: ModelInfo | None = None,
    ) -> None:
        self._split = split
        self._offered_info = offered_info
        self._metric_names = TASK_SPECS[split.task_name].metric_names
        self._sample_names = [sample.name for sample in split.training]
        seed_salt = zlib.crc32(ascii(self._sample_names).encode())
        super().__init__(split.create_objective, len(split.training), seed_salt, device, threads)
        self.data_digest = split.compute_training_digest()

    def describe_data(self) -> list[str]:
        """Which data train and which are held out. It names files, so it is never sent."""
        names = format_name_list(self._sample_names, MAX_LISTED_NAMES)
        return [*self._split.describe_data(), f"These will train: {names}."]

    def estimate_round_seconds(self, info: ModelInfo, plan: FederationPlan) -> float:
        """Extrapolate from one timed step on a randomly initialised network."""
        from napari_fedcell.models.network import initialise_model

        _check_parameter_count(info)
        _check_batch_memory(info, plan)
        task = load_task(plan.task)
        random_model = initialise_model(info, lambda: task.build_network(info))
        return self._measure_round_seconds(random_model, plan)

    def _measure_round_seconds(self, model: Model, plan: FederationPlan) -> float:
        timing_plan = plan.model_copy(update={"learning_rate": 1e-6})
        trainer = self._create_trainer(model, timing_plan, ignore_progress)
        seconds = trainer.measure_step_seconds() * plan.count_local_steps(trainer.steps_per_epoch)
        return seconds if plan.local_epochs else min(seconds, plan.local_seconds)

    def select_model(
        self,
        model: Model,
        plan: FederationPlan,
        round_count: int,
        load_start_model: Callable[[], Model | None],
        progress: ProgressCallback,
    ) -> LabModelSelection:
        """Select the lab's own model, given the global `model` after `round_count` rounds."""
        self._check_network_settings(model)
        self._cached_trainer = None  # frees the memory of the rounds' optimiser
        step_count = self._count_local_steps(plan, round_count) if plan.tuning else 0
        if step_count:
            _check_batch_memory(model.info, plan)
        is_for_cells = model.info.is_for_cells  # other tasks have no default, and start untrained
        needs_start_model = is_for_cells and step_count and self._split.unseen_validation
        return select_lab_model(
            self._split,
            model,
            plan.create_train_settings(device=self._device, threads=self._threads),
            tuning_step_count=math.ceil(plan.tuning * step_count),
            alone_step_count=step_count,
            start_model=load_start_model() if needs_start_model else None,
            default_model=load_model(None, progress) if is_for_cells else None,
            progress=progress,
        )

    def _count_local_steps(self, plan: FederationPlan, round_count: int) -> int:
        steps_per_epoch = self._split.task.compute_steps_per_epoch(
            self._split.training, plan.crop_size, plan.batch_size
        )
        return min(round_count, plan.rounds) * plan.count_local_steps(math.ceil(steps_per_epoch))

    def evaluate_model(self, model: Model, progress: ProgressCallback) -> Scores:
        # Every received model is evaluated before it is trained, so this check covers training too.
        self._check_network_settings(model)
        if not self._split.validation:
            return {}
        scores = self._split.evaluate_model(model, self._device, progress)
        return {name: round(scores[name], 4) for name in self._metric_names}

    def adapt_model_info(self, info: ModelInfo) -> ModelInfo:
        """Return `info` with the prediction defaults for this lab's data."""
        return self._split.adapt_model_info(info)

    def _check_network_settings(self, model: Model) -> None:
        if self._offered_info and model.info.settings != self._offered_info.settings:
            raise FedcellError("The server has sent another network than it offered: the settings differ.")


def _check_batch_memory(info: ModelInfo, plan: FederationPlan) -> None:
    activation_size = load_task(plan.task).estimate_activation_size(info, plan.crop_size)
    if plan.batch_size * activation_size > MAX_ACTIVATION_ELEMENTS:
        raise FedcellError(
            f"Batches with batch_size={plan.batch_size} and crop_size={plan.crop_size} would not fit "
            "in a lab's memory. Ask the operator for a smaller batch_size."
        )


def _check_parameter_count(info: ModelInfo) -> None:
    """Reject a network that would exhaust the lab's memory, without allocating it."""
    import torch

    task = load_task(get_task_name(info))
    with torch.device("meta"):
        parameter_count = sum(parameter.numel() for parameter in task.build_network(info).parameters())
    if parameter_count > MAX_PARAMETERS:
        raise FedcellError(
            f"The server offers a network of {parameter_count:,} parameters. The limit is {MAX_PARAMETERS:,}."
        )


def load_dataset_trainer(
    options: ClientOptions, info: ModelInfo, progress: ProgressCallback = ignore_progress
) -> DatasetTrainer:
    return DatasetTrainer(load_split(options, info, progress), options.device, options.threads, info)


def load_split(
    options: ClientOptions, info: ModelInfo, progress: ProgressCallback, *, is_private: bool = False
) -> DatasetSplit:
    """Load `options.data` as the model `info` needs them."""
    if options.threads:
        os.environ["OMP_NUM_THREADS"] = str(options.threads)  # for evaluation; training sets it separately
    if not info.is_for_cells:  # a cell network's size is bounded by its file's
        _check_parameter_count(info)
    return load_federated_split(options, info, progress, is_private=is_private)
