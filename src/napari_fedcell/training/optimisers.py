"""Optimisers on PyTorch's functional API. Those of `torch.optim` import its compiler, which takes seconds."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

ADAM_BETA2 = 0.999
ADAM_EPSILON = 1e-8


@dataclass(frozen=True)
class ParameterGroup:
    parameters: list[nn.Parameter]
    rate_factor: float
    """Multiplies the learning rate."""


class Optimiser(ABC):
    def __init__(self, groups: list[ParameterGroup]) -> None:
        self._groups = groups
        self.parameters = [parameter for group in groups for parameter in group.parameters]
        self.state: dict[nn.Parameter, dict[str, Tensor]] = {}

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def apply_gradients(self, learning_rate: float) -> None:
        """Update each parameter that has a gradient."""
        with torch.no_grad():
            for group in self._groups:
                gradients = {item: item.grad for item in group.parameters if item.grad is not None}
                self._update_parameters(gradients, learning_rate * group.rate_factor)

    @abstractmethod
    def _update_parameters(self, gradients: dict[nn.Parameter, Tensor], learning_rate: float) -> None: ...


class GradientDescent(Optimiser):
    """SGD without momentum, whose `state` stays empty."""

    def _update_parameters(self, gradients: dict[nn.Parameter, Tensor], learning_rate: float) -> None:
        for parameter, gradient in gradients.items():
            parameter.add_(gradient, alpha=-learning_rate)


class AdamW(Optimiser):
    """The same updates and state as `torch.optim.AdamW` with `fused=True`."""

    def __init__(self, groups: list[ParameterGroup], beta1: float, weight_decay: float) -> None:
        super().__init__(groups)
        self._beta1 = beta1
        self._weight_decay = weight_decay

    def _update_parameters(self, gradients: dict[nn.Parameter, Tensor], learning_rate: float) -> None:
        for parameter in gradients:
            if parameter not in self.state:
                self.state[parameter] = {
                    "step": parameter.new_zeros((), dtype=torch.float32),
                    "exp_avg": torch.zeros_like(parameter),
                    "exp_avg_sq": torch.zeros_like(parameter),
                }
        states = [self.state[parameter] for parameter in gradients]
        adamw(
            params=list(gradients),
            grads=list(gradients.values()),
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            fused=True,
            amsgrad=False,
            beta1=self._beta1,
            beta2=ADAM_BETA2,
            lr=learning_rate,
            weight_decay=self._weight_decay,
            eps=ADAM_EPSILON,
            maximize=False,
        )
