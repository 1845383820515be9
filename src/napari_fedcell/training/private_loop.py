"""The training loop with differentially private gradients (DP-SGD: Abadi et al., 2016)."""

import math
import secrets
from collections.abc import Sequence
from itertools import compress

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from napari_fedcell.models.model import Model, ModelInfo
from napari_fedcell.training.loop import Trainer, TrainingObjective
from napari_fedcell.training.optimisers import GradientDescent, ParameterGroup
from napari_fedcell.training.settings import TrainSettings

CLIPPING_NORM = 0.01  # below nearly every gradient's norm, so that all sources contribute equally
NOISE_TERM_COUNT = 4  # one floating-point Gaussian can be inverted (Holohan and Braghin, 2021)


def sample_secure_uniform(count: int) -> np.ndarray:
    """Values in the open interval (0, 1), from the operating system's cryptographic generator."""
    integers = np.frombuffer(secrets.token_bytes(8 * count), np.uint64) >> np.uint64(12)
    return (integers + 0.5) / 2**52


def sample_secure_normal(count: int) -> np.ndarray:
    terms = ndtri(sample_secure_uniform(NOISE_TERM_COUNT * count)).reshape(NOISE_TERM_COUNT, count)
    return terms.sum(0) / np.sqrt(NOISE_TERM_COUNT)


class PrivateTrainer(Trainer):
    """Each step is one Poisson-subsampled Gaussian mechanism, whose unit is a source image.

    A source's gradient is the mean over `settings.batch_size` of its crops. The optimiser has no state, so
    a discarded run leaves no trace once the weights are set again. The reported loss is always 0.

    Parameters
    ----------
    source_objectives
        One for each source, so that no statistic of one source affects another's examples.
    sample_rate
        The probability that a step uses a source.
    noise_multiplier
        The standard deviation of the noise, relative to `CLIPPING_NORM`.
    """

    def __init__(
        self,
        source_objectives: Sequence[TrainingObjective],
        model: Model,
        settings: TrainSettings,
        sample_rate: float,
        noise_multiplier: float,
    ) -> None:
        if not settings.freeze_statistics:
            raise ValueError("Private training needs freeze_statistics=True.")
        super().__init__(source_objectives[0], model, settings)
        self._source_objectives = source_objectives
        self._sample_rate = sample_rate
        self._noise_multiplier = noise_multiplier

    def _create_optimiser(self, info: ModelInfo) -> GradientDescent:
        architecture = info.get_architecture()
        for name, parameter in self.network.named_parameters():
            parameter.requires_grad = architecture.is_trained_privately(name)
        parameters = [parameter for parameter in self.network.parameters() if parameter.requires_grad]
        # The loop scales the noisy gradient to norm 1, so the learning rate becomes the RMS change.
        rate_factor = math.sqrt(sum(parameter.numel() for parameter in parameters))
        return GradientDescent([ParameterGroup(parameters, rate_factor)])

    def _compute_step_gradients(self) -> float:
        """The noisy sum is not divided by the source count, which is private."""
        sizes = [parameter.numel() for parameter in self._parameters]
        total = torch.from_numpy(self._noise_multiplier * sample_secure_normal(sum(sizes)))
        is_sampled = sample_secure_uniform(len(self._source_objectives)) < self._sample_rate
        for objective in compress(self._source_objectives, is_sampled):
            total += self._compute_clipped_gradient(objective)
        for parameter, gradient in zip(self._parameters, total.split(sizes), strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(gradient.view(parameter.shape))
        return 0.0

    def _compute_clipped_gradient(self, objective: TrainingObjective) -> Tensor:
        """In units of `CLIPPING_NORM`, so its norm is at most 1."""
        self.objective = objective
        # With one seeded stream, a source's presence would change the crops of all later sources.
        self.set_seed(secrets.randbits(128))
        torch.manual_seed(secrets.randbits(63))
        super()._compute_step_gradients()
        parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters]
        gradient = torch.cat([part.flatten() for part in parts]).cpu().double()
        gradient = gradient.nan_to_num(0, 0, 0)  # an error would reveal that this source exists
        return gradient / gradient.norm().clamp(min=CLIPPING_NORM)
