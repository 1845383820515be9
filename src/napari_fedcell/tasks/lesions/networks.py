"""The two networks, from MONAI's blocks, and the settings that a model's file holds for them."""

import io
import math
from abc import ABC, abstractmethod
from contextlib import redirect_stdout
from itertools import pairwise
from typing import Annotated

import numpy as np
import torch
from monai.networks.blocks import UnetResBlock
from monai.networks.layers import Norm
from monai.networks.nets import BasicUNet
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from napari_fedcell.utils.storage import Settings

MIN_FEATURE_MAP_SIZE = 4
MAX_STAGES = 6
LESION_PRIOR_LOGIT = -4.0  # few voxels are lesion, and a new network need not spend steps learning that
PatchSize = Annotated[int, Field(ge=16, le=256, multiple_of=16)]


class LesionSettings(Settings, ABC):
    width: int = Field(default=16, ge=2, le=64)
    """Channels at the finest level."""
    voxel_size: float = Field(default=2.0, ge=0.5, le=10)
    """In mm. Scans are resampled to it."""
    patch: tuple[int, ...]

    @property
    def patch_shape_3d(self) -> tuple[int, ...]:
        """The patch as (slices, rows, columns)."""
        return (1, *self.patch)[-3:]

    def get_inference_patch(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The sliding window for a volume of `shape`."""
        return self.patch

    @abstractmethod
    def build_network(self) -> nn.Module:
        """Maps (batch, 1, *patch) to logits of the same shape."""


class VolumeSettings(LesionSettings):
    patch: tuple[PatchSize, PatchSize, PatchSize] = (32, 64, 64)

    def build_network(self) -> nn.Module:
        return StuNet(self.width, self.patch)


class SliceSettings(LesionSettings):
    patch: tuple[Annotated[PatchSize, Field(ge=32)], Annotated[PatchSize, Field(ge=32)]] = (112, 112)

    def get_inference_patch(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """A slice up to 25% larger than the patch is one window, for a quarter of the work of four."""
        return tuple(
            16 * math.ceil(size / 16) if patch < size <= 1.25 * patch else patch
            for size, patch in zip(shape[1:], self.patch, strict=True)
        )

    def build_network(self) -> nn.Module:
        widths = [*(self.width * 2**level for level in range(5)), self.width]
        with redirect_stdout(io.StringIO()):  # it prints its widths
            network = BasicUNet(2, 1, 1, widths, act=("relu", {"inplace": True}), norm="batch", bias=False)
        nn.init.constant_(network.get_parameter("final_conv.bias"), LESION_PRIOR_LOGIT)
        return network


class StuNet(nn.Module):
    """STU-Net (Huang et al., 2023): nnU-Net with residual blocks, and upsampling without weights.

    As in nnU-Net, the patch decides the stages. At width 16 with six stages it is STU-Net-S.
    """

    def __init__(self, width: int, patch: tuple[int, ...]) -> None:
        super().__init__()
        strides = [(1, 1, 1)]
        size = np.array(patch)
        while len(strides) < MAX_STAGES:
            can_halve = (size >= 2 * MIN_FEATURE_MAP_SIZE) & (size % 2 == 0)
            if not can_halve.any():
                break
            strides.append(tuple((1 + can_halve).tolist()))
            size //= strides[-1]
        widths = [width * 2 ** min(stage, 4) for stage in range(len(strides))]
        self.down = nn.ModuleList(map(_build_residual_block, [1, *widths], widths, strides))
        self.narrow = nn.ModuleList(nn.Conv3d(*sizes, 1) for sizes in pairwise(widths[::-1]))
        self.up = nn.ModuleList(_build_residual_block(2 * size, size) for size in widths[-2::-1])
        self.output = nn.Conv3d(width, 1, 1)
        nn.init.constant_(self.output.get_parameter("bias"), LESION_PRIOR_LOGIT)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for block in self.down:
            x = block(x)
            skips.append(x)
        for narrow, block, skip in zip(self.narrow, self.up, reversed(skips[:-1]), strict=True):
            # Narrowing before the nearest-neighbour upsampling gives the same for an eighth of the work.
            x = block(torch.cat([functional.interpolate(narrow(x), skip.shape[2:]), skip], 1))
        return self.output(x)


class _InstanceNorm(nn.GroupNorm):
    """As a group for each channel, since that kernel keeps the channels last."""

    def __init__(self, num_features: int) -> None:
        super().__init__(num_features, num_features)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.float()).to(x.dtype)  # in bfloat16 it would take half of a step


Norm.add_factory_callable("fedcell_instance", lambda dimensions: _InstanceNorm)


def _build_residual_block(
    input_channels: int, output_channels: int, stride: tuple[int, ...] = (1, 1, 1)
) -> nn.Module:
    return UnetResBlock(3, input_channels, output_channels, 3, stride, "fedcell_instance")
