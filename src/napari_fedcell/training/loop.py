"""The training loop that local, federated and simulated training share."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from napari_fedcell.errors import FedcellError
from napari_fedcell.models.devices import create_autocast_context, reduce_batch_size, select_device
from napari_fedcell.models.model import Model, ModelInfo, Weights
from napari_fedcell.models.network import (
    choose_training_layout,
    extract_weights,
    load_weights,
    make_norm_inputs_contiguous,
)
from napari_fedcell.training.optimisers import ADAM_BETA2, AdamW, Optimiser, ParameterGroup
from napari_fedcell.training.schedule import compute_learning_rate_factor
from napari_fedcell.training.settings import TrainSettings
from napari_fedcell.utils.progress import Progress, ProgressCallback, ignore_progress

MICRO_BATCH_PIXELS = 100_000  # the activations of more pixels exceed the CPU cache
MAX_GRADIENT_NORM = 1.0  # with frozen statistics, nothing else damps the first steps on unfamiliar images


class TrainingObjective(Protocol):
    """What the training loop needs from a task: a network, examples and a loss."""

    @property
    def sample_count(self) -> int:
        """The number of training samples."""

    def create_network(self, model: Model) -> nn.Module:
        """The network of `model`. The loop loads its weights."""

    def count_examples_per_epoch(self, settings: TrainSettings) -> int:
        """The number of examples in one epoch."""

    def sample_example(
        self, index: int, settings: TrainSettings, rng: np.random.Generator, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        """An augmented input (C, [Z,] Y, X) of sample `index` and its target, both on `device`."""

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The scalar mean loss of a batch. The first axis of both arguments is the batch."""

    def compute_label_fit(self) -> float | None:
        """From -1 to 1, the agreement of the latest outputs with their targets; None if undefined."""


@dataclass(frozen=True)
class TrainProgress(Progress):
    """A finished step, with its loss and, where the model was validated there, its scores."""

    loss: float
    scores: dict[str, float] = field(default_factory=dict)


def create_parameter_groups(network: nn.Module, info: ModelInfo) -> list[ParameterGroup]:
    """Group the parameters by the architecture's learning rate factor, and freeze those where it is 0."""
    groups: dict[float, list[nn.Parameter]] = {}
    for name, parameter in network.named_parameters():
        factor = info.get_architecture().get_learning_rate_factor(name) if info.is_for_cells else 1.0
        if factor and parameter.requires_grad:
            groups.setdefault(factor, []).append(parameter)
        else:
            parameter.requires_grad = False
    return [ParameterGroup(parameters, factor) for factor, parameters in groups.items()]


class Trainer:
    """A network with its optimiser, kept between runs so that a federation's rounds continue one training."""

    def __init__(self, objective: TrainingObjective, model: Model, settings: TrainSettings) -> None:
        self.objective = objective
        self.settings = settings
        self.device = select_device(settings.device)
        if settings.threads:
            torch.set_num_threads(settings.threads)
        self.network: nn.Module = objective.create_network(model).to(self.device)
        self._layout = choose_training_layout(self.network, self.device)
        if self.device.type == "mps":
            make_norm_inputs_contiguous(self.network)
        self.network.to(memory_format=self._layout)
        self._optimiser = self._create_optimiser(model.info)
        self._parameters = self._optimiser.parameters
        self.set_seed(settings.seed)
        self._micro_batch_size = settings.batch_size
        if self.device.type == "cpu" and settings.freeze_statistics:  # examples are then independent
            self._micro_batch_size = min(
                max(1, MICRO_BATCH_PIXELS // settings.crop_size**2), settings.batch_size
            )
        self.set_weights(model.weights)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.objective.count_examples_per_epoch(self.settings) / self.settings.batch_size)

    def set_weights(self, weights: Weights) -> None:
        load_weights(self.network, weights)
        self._initial_parameters = (
            [p.detach().clone() for p in self._parameters] if self.settings.proximal_mu else []
        )

    def get_weights(self) -> Weights:
        return extract_weights(self.network)

    def set_seed(self, *seed: int) -> None:
        """Start a new stream of examples, which depends on nothing but `seed`."""
        self._rng = np.random.default_rng(seed)
        self._sample_indices = self._iter_shuffled_indices()
        self._torch_seeds = self._rng.spawn(1)[0]

    def get_squared_gradients(self) -> Weights:
        """Each parameter's mean over the recent steps, as the optimiser has it. They sum to at most 1."""
        return {
            name: (state["exp_avg_sq"] / (1 - ADAM_BETA2 ** state["step"].item())).numpy(force=True)
            for name, parameter in self.network.named_parameters()
            if (state := self._optimiser.state.get(parameter))
        }

    def get_optimiser_state(self) -> Weights:
        """Views that are valid until the next step."""
        return {
            f"{index}.{name}": value.numpy(force=True)
            for index, parameter in enumerate(self._parameters)
            for name, value in self._optimiser.state.get(parameter, {}).items()
        }

    def load_optimiser_state(self, arrays: Weights) -> None:
        self._optimiser.state.clear()
        for key, array in arrays.items():
            index, name = key.split(".")
            parameter = self._parameters[int(index)]
            value = torch.tensor(array, device=self.device)
            if name != "step":  # the fused optimiser needs them laid out like their parameter
                value = torch.empty_like(parameter).copy_(value)
            self._optimiser.state.setdefault(parameter, {})[name] = value

    def run_steps(
        self,
        step_count: int,
        *,
        span: tuple[float, float] = (0.0, 1.0),
        progress: ProgressCallback = ignore_progress,
        should_stop: Callable[[int], bool] | None = None,
        get_elapsed_fraction: Callable[[], float] = lambda: 0.0,
    ) -> float:
        """Run `step_count` steps over the interval `span` of the schedule. Returns the mean loss.

        `should_stop` is called with the number of finished steps, and can end the run early.
        `get_elapsed_fraction` returns the used part of a time budget. The schedule never lags behind it.
        """
        self.network.train()
        for layer in self.network.modules():
            if self.settings.freeze_statistics and isinstance(layer, nn.modules.batchnorm._BatchNorm):
                layer.eval()
        losses = []
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self._torch_seeds.integers(2**63))  # for dropout and PyTorch's augmentations
            for step in range(step_count):
                step_position = max(step + 0.5, get_elapsed_fraction() * step_count)
                position = span[0] + (span[1] - span[0]) * step_position / step_count
                learning_rate = self.settings.learning_rate * compute_learning_rate_factor(position)
                losses.append(self._run_step(step + 1, learning_rate))
                progress(TrainProgress(step + 1, step_count, "Training", losses[-1]))
                if should_stop and should_stop(step + 1):
                    break
        return sum(losses) / max(len(losses), 1)

    def measure_step_seconds(self) -> float:
        """Run two steps, which change the weights, and return the duration of the second."""
        self.run_steps(1)  # the first step includes allocation
        start_time = time.perf_counter()
        self.run_steps(1)
        return time.perf_counter() - start_time

    def _create_optimiser(self, info: ModelInfo) -> Optimiser:
        groups = create_parameter_groups(self.network, info)
        return AdamW(groups, self.settings.momentum, self.settings.weight_decay)

    def _iter_shuffled_indices(self) -> Iterator[int]:
        while True:
            yield from self._rng.permutation(self.objective.sample_count).tolist()

    def _compute_step_gradients(self) -> float:
        """Set each parameter's gradient from the next batch, and return its loss."""
        examples = [
            self.objective.sample_example(next(self._sample_indices), self.settings, self._rng, self.device)
            for _ in range(self.settings.batch_size)
        ]
        inputs, targets = (torch.stack(part) for part in zip(*examples, strict=True))
        return self._compute_gradients(inputs.contiguous(memory_format=self._layout), targets)

    def _run_step(self, step_number: int, learning_rate: float) -> float:
        loss = self._compute_step_gradients()
        for parameter, initial in zip(self._parameters, self._initial_parameters, strict=False):
            assert parameter.grad is not None
            parameter.grad.add_(parameter.detach() - initial, alpha=self.settings.proximal_mu)
        norm = nn.utils.clip_grad_norm_(
            self._parameters, MAX_GRADIENT_NORM, foreach=self.device.type != "mps"
        )
        if not math.isfinite(loss + norm.item()):
            raise FedcellError(
                f"Training diverged at step {step_number}: the loss or its gradient is not finite with "
                f"learning_rate={self.settings.learning_rate:g}. The previous model is unchanged. "
                "Try a lower learning rate."
            )
        self._optimiser.apply_gradients(learning_rate)
        return loss

    def _compute_gradients(self, inputs: Tensor, targets: Tensor) -> float:
        """Back-propagate a batch, in smaller micro-batches after each out-of-memory error."""
        while True:
            self._optimiser.clear_gradients()
            try:
                total_loss = 0.0
                for micro_batch, target in zip(
                    inputs.split(self._micro_batch_size), targets.split(self._micro_batch_size), strict=True
                ):
                    with create_autocast_context(self.device):
                        outputs = self.network(micro_batch)
                    loss = self.objective.compute_loss(outputs.float(), target) * (
                        len(micro_batch) / len(inputs)
                    )
                    loss.backward()
                    total_loss += loss.item()
                return total_loss
            except RuntimeError as error:
                self._micro_batch_size = reduce_batch_size(self._micro_batch_size, error)
