"""Cellpose-SAM checkpoints, run by Cellpose 4's own network class."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

import numpy as np

from napari_fedcell.errors import FedcellError
from napari_fedcell.models.architectures.base import Architecture
from napari_fedcell.utils.extras import import_extra

if TYPE_CHECKING:
    from torch import Tensor, nn

    from napari_fedcell.models.model import Model, ModelInfo


class CellposeSam(Architecture):
    name = "cellpose-sam"
    description = "a Cellpose-SAM network"
    has_fixed_tile_size = True
    is_scale_invariant = True
    is_trainable = False

    def build_network(self, info: ModelInfo) -> nn.Module:
        """`CellposeModel` is not used: it substitutes a missing file, and ignores missing layers."""
        logging.getLogger("cellpose.vit").setLevel(logging.ERROR)  # it warns of an optional package on import
        return import_extra("cellpose.vit", "sam", f"The Cellpose-SAM model '{info.name}'").CPSAM()

    def load_network(self, model: Model) -> nn.Module:
        import torch

        with torch.device("meta"):  # avoids allocating 1.2 GB of random weights
            network = self.build_network(model.info)
        depth = len({name.split(".")[2] for name in model.weights if name.startswith("encoder.blocks.")})
        del network.encoder.blocks[max(depth, 1) :]  # type: ignore[union-attr, operator]
        state = {
            name: torch.from_numpy(np.require(array, requirements="W"))
            for name, array in model.weights.items()
        }
        state["diam_mean"] = state["diam_labels"] = torch.tensor([model.info.diameter])
        try:
            network.load_state_dict(state, assign=True)
        except RuntimeError as error:
            raise FedcellError(
                f"'{model.info.name}' is a Cellpose 4 checkpoint, but its layers are not those of "
                "Cellpose-SAM. Cellpose-DINO models are not supported."
            ) from error
        return network

    def run_network(self, network: nn.Module, tiles: Tensor) -> Tensor:
        import torch

        # Attention over one tile saturates any device, and needs much memory.
        return torch.cat([network(tile[None])[0] for tile in tiles])
