"""PyTorch modules for training and inference: memory layouts and seeded initialisation."""

from collections.abc import Callable, Sequence

import torch
from torch import nn

from napari_fedcell.models.architectures.cellpose_unet.layout import STANDARD_WIDTHS
from napari_fedcell.models.devices import select_device
from napari_fedcell.models.model import Model, ModelInfo, Weights
from napari_fedcell.models.state_dicts import extract_weights, load_weights


def prepare_for_inference(network: nn.Module, weights: Weights, device: str) -> nn.Module:
    load_weights(network, weights)
    return network.to(select_device(device), memory_format=get_memory_format(network)).eval()  # type: ignore[call-overload]


def get_memory_format(network: nn.Module) -> torch.memory_format:
    """The layout in which convolutions are fastest."""
    has_volumes = any(parameter.ndim == 5 for parameter in network.parameters())
    return torch.channels_last_3d if has_volumes else torch.channels_last


def choose_training_layout(network: nn.Module, device: torch.device) -> torch.memory_format:
    """On MPS, BatchNorm's gradients are wrong unless its input is contiguous (pytorch#175189)."""
    return torch.contiguous_format if device.type == "mps" else get_memory_format(network)


def make_norm_inputs_contiguous(network: nn.Module) -> None:
    """Cover the layers whose input a permutation or a slice has given another layout."""
    for layer in network.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())


def build_network(model: Model) -> nn.Module:
    return model.info.get_architecture().load_network(model)


def initialise_model(info: ModelInfo, build: Callable[[], nn.Module], seed: int = 0) -> Model:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return Model(info, extract_weights(build()))


def create_unet_model(widths: Sequence[int] = STANDARD_WIDTHS, seed: int = 0) -> Model:
    """An untrained U-Net."""
    info = ModelInfo(name="untrained", widths=tuple(widths))
    return initialise_model(info, lambda: info.get_architecture().build_network(info), seed)
