"""Copying weights between PyTorch modules and NumPy arrays."""

import numpy as np
import torch
from torch import nn

from napari_fedcell.errors import FedcellError


def extract_weights(network: nn.Module) -> dict[str, np.ndarray]:
    """A copy of the parameters and statistics, without the integer step counters."""
    state = sorted(network.state_dict().items())
    return {
        name: value.float().numpy(force=True).copy() for name, value in state if value.is_floating_point()
    }


def load_weights(network: nn.Module, weights: dict[str, np.ndarray]) -> None:
    counters = {name: value for name, value in network.state_dict().items() if not value.is_floating_point()}
    try:
        network.load_state_dict(counters | {name: torch.tensor(array) for name, array in weights.items()})
    except RuntimeError as error:
        raise FedcellError(
            "The model is damaged: its weights do not fit the network that it describes."
        ) from error
