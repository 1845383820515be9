"""The interface between a cell segmentation network and the rest of the program."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from napari_fedcell.errors import FedcellError

if TYPE_CHECKING:
    from openvino import Node
    from torch import Tensor, nn

    from napari_fedcell.models.model import Model, ModelInfo

INPUT_CHANNELS = 2  # cell, nucleus
FLOW_OUTPUT_CHANNELS = 3  # flow in y, flow in x, cell logit
BOUNDARY_CHANNEL = 3
SIZE_CHANNEL = 4

ActivationStatistics = Mapping[str, np.ndarray]
"""By layer name, the minimum, maximum and mean of each channel of the layer's input: (3, C)."""


@dataclass(frozen=True)
class OpenVinoGraph:
    """A network's output node, and by layer name the input of each layer that may run in int8."""

    output: Node
    quantisable_inputs: dict[str, Node]


class Architecture(ABC):
    """A network that maps normalised tiles (N, 2, Y, X) to Cellpose's flows (N, 3 or more, Y, X).

    A subclass needs `name`, `description` and `build_network`, and an entry in `registry.ARCHITECTURES`.
    Its module imports PyTorch and OpenVINO inside methods only, since segmenting must start without PyTorch.
    """

    name: ClassVar[str]
    """The value of `architecture` in a model file."""
    description: ClassVar[str]
    """How messages and the methods text refer to it, with the article."""
    output_channel_count: ClassVar[int] = FLOW_OUTPUT_CHANNELS
    """3, or 5 with the logit of lying on an outline and the log of the cell size relative to the expected."""
    size_multiple: ClassVar[int] = 8
    """A tile's height and width in pixels are multiples of this."""
    has_fixed_tile_size: ClassVar[bool] = False
    is_scale_invariant: ClassVar[bool] = False
    """If true, the diameter `auto` leaves the image at its own scale."""
    is_trainable: ClassVar[bool] = True
    has_openvino_graph: ClassVar[bool] = False

    @property
    def predicts_boundary_and_size(self) -> bool:
        return self.output_channel_count > SIZE_CHANNEL

    @abstractmethod
    def build_network(self, info: ModelInfo) -> nn.Module:
        """Build the PyTorch module with random weights.

        Parameters
        ----------
        info
            The model's description, whose `widths` may size the network.

        Returns
        -------
        torch.nn.Module
            Maps float32 (N, 2, Y, X) to (N, `output_channel_count`, Y, X). Channels 0 and 1 are unit flows
            along Y and X times 5, and channel 2 is the cell logit.
        """

    def load_network(self, model: Model) -> nn.Module:
        """Build the PyTorch module with the weights of `model`."""
        from napari_fedcell.models.state_dicts import load_weights

        network = self.build_network(model.info)
        load_weights(network, model.weights)
        return network

    def run_network(self, network: nn.Module, tiles: Tensor) -> Tensor:
        """Apply the module to tiles (N, 2, Y, X) for inference."""
        return network(tiles)

    def validate_weights(self, model: Model, source: object) -> None:  # noqa: B027
        """Raise `InvalidContentError`, naming `source`, if the weights do not fit. It imports no PyTorch."""

    def is_size_supported(self, info: ModelInfo) -> bool:
        """Whether a lab agrees to allocate a network of the size that a server describes."""
        return True

    def estimate_activation_size(self, info: ModelInfo, crop_size: int) -> int:
        """The number of values in the largest layer, for one square example of `crop_size` pixels."""
        return 32 * crop_size**2

    def get_learning_rate_factor(self, parameter_name: str) -> float:
        """The parameter's learning rate in fine-tuning, relative to the setting. 0 freezes it."""
        return 1.0

    def is_trained_privately(self, parameter_name: str) -> bool:
        """Whether differentially private training changes the parameter. Each one adds noise."""
        return parameter_name.endswith(".bias")

    def is_cellpose3_compatible(self, info: ModelInfo) -> bool:
        """Whether Cellpose 3 can load the state dict, so that the model can be exported for it."""
        return False

    def is_cellpose3_checkpoint(self, info: ModelInfo) -> bool:
        """Whether the model is an unchanged Cellpose 3 checkpoint, whose results should be reproduced."""
        return False

    def build_openvino_graph(
        self, model: Model, image: Node, statistics: ActivationStatistics
    ) -> OpenVinoGraph:
        """Build the inference graph, if `has_openvino_graph`.

        Parameters
        ----------
        model
            The weights.
        image
            The input node, float32 (1, 2, Y, X).
        statistics
            Measured on `create_calibration_tiles`. The layers that it names run in int8; it may be empty.
        """
        raise FedcellError(f"The architecture '{self.name}' has no OpenVINO graph.")

    def create_calibration_tiles(self, size: int) -> np.ndarray:
        """Deterministic inputs (N, 2, `size`, `size`) that cover the activations of real images."""
        raise FedcellError(f"The architecture '{self.name}' has no int8 calibration.")

    def get_min_int8_pixel_count(self, info: ModelInfo) -> float:
        """The number of tile pixels from which int8 saves more time than checking its accuracy costs."""
        return 50_000
