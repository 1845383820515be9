"""Ronneberger's U-Net on binary masks, with padding and batch normalisation. A component is a cell."""

from itertools import pairwise

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from napari_fedcell.models.architectures.base import INPUT_CHANNELS
from napari_fedcell.tasks.cells.baselines.base import BaselineObjective, BaselineTask

LEVEL_COUNT = 5


def _build_double_convolution(input_channels: int, output_channels: int) -> nn.Module:
    layers = [
        (
            nn.Conv2d(size, output_channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(output_channels),
            nn.ReLU(inplace=True),
        )
        for size in (input_channels, output_channels)
    ]
    return nn.Sequential(*layers[0], *layers[1])


class PlainUNet(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        widths = [width * 2**level for level in range(LEVEL_COUNT)]
        self.down = nn.ModuleList(
            _build_double_convolution(*sizes) for sizes in pairwise([INPUT_CHANNELS, *widths])
        )
        self.enlarge = nn.ModuleList(
            nn.ConvTranspose2d(*sizes, 2, stride=2) for sizes in pairwise(widths[::-1])
        )
        self.up = nn.ModuleList(_build_double_convolution(*sizes) for sizes in pairwise(widths[::-1]))
        self.output = nn.Conv2d(width, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            skips.append(block(functional.max_pool2d(skips[-1], 2, ceil_mode=True) if skips else x))
        x = skips.pop()
        for enlarge, block, skip in zip(self.enlarge, self.up, reversed(skips), strict=True):
            x = block(torch.cat([skip, enlarge(x)[..., : skip.shape[2], : skip.shape[3]]], 1))
        return self.output(x)


class PlainUNetObjective(BaselineObjective):
    architecture = "plain-unet"

    @staticmethod
    def build_network(width: int) -> nn.Module:
        return PlainUNet(width)

    @staticmethod
    def decode_labels(output: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        is_cell = cv2.resize(output[0], shape[::-1]) > 0
        return cv2.connectedComponents(is_cell.view(np.uint8), connectivity=4)[1]

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        is_cell = (targets[:, 2] > 0.5).float()
        is_reviewed = (targets[:, 3] == 0).float()
        return functional.binary_cross_entropy_with_logits(outputs[:, 0], is_cell, is_reviewed)


TASK = BaselineTask(PlainUNetObjective)
