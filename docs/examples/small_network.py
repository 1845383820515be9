"""A complete architecture. It is registered by an entry in `models/architectures/registry.py`."""

from typing import TYPE_CHECKING

from napari_fedcell.models.architectures.base import FLOW_OUTPUT_CHANNELS, INPUT_CHANNELS, Architecture

if TYPE_CHECKING:
    from torch import nn

    from napari_fedcell.models.model import ModelInfo


class SmallNetwork(Architecture):
    name = "small-network"
    description = "a two-layer convolutional network"

    def build_network(self, info: "ModelInfo") -> "nn.Module":
        from torch import nn

        return nn.Sequential(
            nn.Conv2d(INPUT_CHANNELS, 16, 9, padding=4),
            nn.ReLU(),
            nn.Conv2d(16, FLOW_OUTPUT_CHANNELS, 9, padding=4),
        )
