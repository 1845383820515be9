"""Replay against forgetting: distillation from the generalist on synthetic images of many kinds."""

from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from napari_fedcell.models.architectures.base import INPUT_CHANNELS
from napari_fedcell.models.built_in import BUILT_IN_MODELS, DEFAULT_MODEL_NAME
from napari_fedcell.models.checkpoint import read_model
from napari_fedcell.models.network import build_network
from napari_fedcell.tasks.cells.boundary_loss import compute_distillation_losses

MOSAIC_PATH = Path(__file__).with_name("replay.png")
"""A square of tiles for each input channel, one above the other."""
TILE_SIZE = 96
ZERO_CODE = 24  # the zero point and scale of its 8-bit quantisation
CODES_PER_UNIT = 112


def compute_replay_loss(network: nn.Module, inputs: Tensor) -> Tensor:
    """The mean loss, which is minimal where `network` has the generalist's output."""
    with torch.no_grad():
        teacher_outputs = _load_generalist(inputs.device)(inputs)
    return compute_distillation_losses(network(inputs).float(), teacher_outputs.float()).mean()


def sample_replay_crop(crop_size: int, rng: np.random.Generator) -> Tensor:
    """A normalised crop (2, Y, X) that starts at a tile's corner, randomly rotated and flipped."""
    mosaic = _read_mosaic()
    top, left = TILE_SIZE * rng.integers((mosaic.shape[-1] - crop_size) // TILE_SIZE + 1, size=2)
    codes = np.rot90(mosaic[:, top : top + crop_size, left : left + crop_size], int(rng.integers(4)), (1, 2))
    codes = codes[:, :: rng.choice((-1, 1))]
    return torch.from_numpy((codes.astype(np.float32, order="C") - ZERO_CODE) / CODES_PER_UNIT)


@cache
def _read_mosaic() -> np.ndarray:
    with Image.open(MOSAIC_PATH) as image:
        return np.asarray(image).reshape(INPUT_CHANNELS, image.width, image.width)


@cache
def _load_generalist(device: torch.device) -> nn.Module:
    with torch.random.fork_rng(devices=[]):  # initialisation must not advance the training's stream
        return build_network(read_model(BUILT_IN_MODELS[DEFAULT_MODEL_NAME].path)).to(device).eval()
