"""Strategies with an adaptive optimiser on the server."""

import math
from typing import Literal

import numpy as np
from pydantic import Field

from napari_fedcell.federation.strategies.base import OptimizerState, RoundContext, Strategy


class _AdaptiveStrategy(Strategy):
    """Reddi et al., Adaptive Federated Optimization, with the arithmetic of Flower's strategies."""

    rate: float = Field(default=0.01, gt=0, le=1)
    beta_1: float = Field(default=0.9, ge=0, lt=1)
    beta_2: float = Field(default=0.99, ge=0, lt=1)
    tau: float = Field(default=1e-3, ge=1e-9, le=1)

    def _compute_adaptive_step(
        self, deltas: np.ndarray, state: OptimizerState, second_moment: np.ndarray, rate: float
    ) -> tuple[np.ndarray, OptimizerState]:
        first_moment = self.beta_1 * state.get("mean", 0) + (1 - self.beta_1) * deltas
        return rate * first_moment / (np.sqrt(second_moment) + self.tau), {
            "mean": first_moment,
            "spread": second_moment,
        }


class FedAdam(_AdaptiveStrategy):
    name: Literal["fedadam"] = "fedadam"

    def compute_server_step(
        self, deltas: np.ndarray, state: OptimizerState, context: RoundContext
    ) -> tuple[np.ndarray, OptimizerState]:
        second_moment = self.beta_2 * state.get("spread", 0) + (1 - self.beta_2) * deltas**2
        bias_correction = math.sqrt(1 - self.beta_2 ** (context.round_number + 1)) / (
            1 - self.beta_1 ** (context.round_number + 1)
        )
        return self._compute_adaptive_step(deltas, state, second_moment, self.rate * bias_correction)


class FedYogi(_AdaptiveStrategy):
    name: Literal["fedyogi"] = "fedyogi"

    def compute_server_step(
        self, deltas: np.ndarray, state: OptimizerState, context: RoundContext
    ) -> tuple[np.ndarray, OptimizerState]:
        second_moment = state.get("spread", 0)
        squared_deltas = deltas**2
        second_moment = second_moment - (1 - self.beta_2) * squared_deltas * np.sign(
            second_moment - squared_deltas
        )
        return self._compute_adaptive_step(deltas, state, second_moment, self.rate)
