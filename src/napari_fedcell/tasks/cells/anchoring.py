"""Training the generalist's network on one kind of image, with less forgetting of the others."""

import math
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from napari_fedcell.models.devices import create_autocast_context
from napari_fedcell.models.model import Model, ModelInfo
from napari_fedcell.tasks.cells.replay import compute_replay_loss, sample_replay_crop
from napari_fedcell.training.loop import Trainer, TrainingObjective, create_parameter_groups
from napari_fedcell.training.optimisers import AdamW, Optimiser, ParameterGroup
from napari_fedcell.training.settings import TrainSettings

SUBSPACES_PATH = Path(__file__).with_name("input_subspaces.safetensors")
"""By weight name, the principal directions (fan-in, rank) of that layer's inputs on many kinds of image.

The columns are orthogonal. A column's squared norm is the fraction of its direction that is removed.
"""
DAMPED_RATE_FACTOR = 2.0
UNDAMPED_RATE_FACTOR = 0.4  # biases and normalisation, which change the output for every image
CROPS_PER_REPLAYED_CROP = 8
REPLAY_WEIGHT = 0.5  # of the mean replay loss, relative to the mean loss on the lab's images


class AnchoredTrainer(Trainer):
    """Adds replayed crops to each batch, and damps each update along its layer's principal inputs.

    Replay adds only to the gradient, so the loss and the label fit describe the lab's own images.
    Damping both the gradient and Adam's step equals Adam on reparametrised weights, so it still descends.
    """

    def __init__(self, objective: TrainingObjective, model: Model, settings: TrainSettings) -> None:
        super().__init__(objective, model, settings)
        parameters = dict(self.network.named_parameters())
        self._subspaces = {parameters[name]: basis for name, basis in _read_subspaces(self.device).items()}

    def _create_optimiser(self, info: ModelInfo) -> Optimiser:
        groups = [
            ParameterGroup(parameters, group.rate_factor * rate_factor)
            for group in create_parameter_groups(self.network, info)
            for rate_factor, parameters in (
                (DAMPED_RATE_FACTOR, [item for item in group.parameters if item.ndim > 1]),
                (UNDAMPED_RATE_FACTOR, [item for item in group.parameters if item.ndim == 1]),
            )
        ]
        return AdamW(groups, self.settings.momentum, self.settings.weight_decay)

    def _compute_step_gradients(self) -> float:
        loss = super()._compute_step_gradients()
        crop_count = math.ceil(self.settings.batch_size / CROPS_PER_REPLAYED_CROP)
        for _ in range(crop_count):  # one at a time, which never needs more memory than a micro-batch
            inputs = sample_replay_crop(self.settings.crop_size, self._rng)[None]
            inputs = inputs.to(self.device, memory_format=self._layout)
            with create_autocast_context(self.device):
                replay_loss = compute_replay_loss(self.network, inputs)
            (REPLAY_WEIGHT / crop_count * replay_loss).backward()
        for parameter, basis in self._subspaces.items():
            assert parameter.grad is not None
            _subtract_components(parameter.grad, parameter.grad.flatten(1) @ basis, basis)
        return loss

    def _run_step(self, step_number: int, learning_rate: float) -> float:
        before = [parameter.detach().flatten(1) @ basis for parameter, basis in self._subspaces.items()]
        loss = super()._run_step(step_number, learning_rate)
        for (parameter, basis), coefficients in zip(self._subspaces.items(), before, strict=True):
            weight = parameter.detach()
            _subtract_components(weight, weight.flatten(1) @ basis - coefficients, basis)
        return loss


def _subtract_components(tensor: Tensor, coefficients: Tensor, basis: Tensor) -> None:
    tensor.sub_((coefficients @ basis.T).view(tensor.shape))


@cache
def _read_subspaces(device: torch.device) -> dict[str, Tensor]:
    return {name: basis.to(device, torch.float32) for name, basis in load_file(SUBSPACES_PATH).items()}
