"""Strategies with momentum on the server."""

from typing import Literal

import numpy as np
from pydantic import Field

from napari_fedcell.federation.strategies.base import OptimizerState, RoundContext, Strategy
from napari_fedcell.training.schedule import compute_learning_rate_factor


class FedAvgM(Strategy):
    name: Literal["fedavgm"] = "fedavgm"
    momentum: float = Field(default=0.6, ge=0, lt=1)
    rate: float = Field(default=1.0, gt=0, le=10)
    nesterov: bool = True

    def compute_server_step(
        self, deltas: np.ndarray, state: OptimizerState, context: RoundContext
    ) -> tuple[np.ndarray, OptimizerState]:
        velocity = self.momentum * state.get("velocity", 0) + deltas
        direction = deltas + self.momentum * velocity if self.nesterov else velocity
        return self.rate * direction, {"velocity": velocity}


class BlockMomentum(Strategy):
    """Momentum that compensates for averaging: the mean of N updates is only 1/N of their sum.

    This is Chen and Huo's blockwise model-update filtering (2016), with Nesterov's step.
    """

    name: Literal["block-momentum"] = "block-momentum"
    max_momentum: float = Field(default=0.9, ge=0, lt=1)
    local_momentum: float = Field(default=0.3, ge=0, lt=1)
    """The momentum of the labs' optimisers. It is low, because its lag adds to the server's."""

    by_sensitivity: bool = True
    """Adam moves every parameter by a similar distance, even if a lab's loss barely depends on it. In a plain
    mean, that noise masks the signal of the one lab whose loss does."""

    @property
    def needs_sensitivity(self) -> bool:
        return self.by_sensitivity

    def get_client_settings(self) -> dict[str, float | bool]:
        return {"momentum": self.local_momentum}

    def compute_client_weights(self, sample_counts: np.ndarray) -> np.ndarray:
        return np.ones(len(sample_counts))  # a larger lab's update already has a larger norm

    def compute_server_step(
        self, deltas: np.ndarray, state: OptimizerState, context: RoundContext
    ) -> tuple[np.ndarray, OptimizerState]:
        # Momentum needs later rounds to correct it, so it is limited by the round count.
        momentum = min(1 - 1 / min(context.client_count, context.round_count), self.max_momentum)
        # The velocity excludes the labs' learning rate, so that its contribution decays with that rate.
        rate_factor = compute_learning_rate_factor((context.round_number - 0.5) / context.round_count)
        velocity = momentum * state.get("velocity", 0) + deltas / rate_factor
        return deltas + momentum * rate_factor * velocity, {"velocity": velocity}
