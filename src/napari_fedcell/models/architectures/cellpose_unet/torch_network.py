"""The U-Net as a PyTorch module."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from napari_fedcell.models.architectures.cellpose_unet.layout import (
    NORM_EPSILON,
    STANDARD_WIDTHS,
    UPSAMPLING_MATRIX,
    ConvUnit,
    UNetLayout,
)
from napari_fedcell.models.convolution import apply_convolution


class UNet(nn.Module):
    """Maps images (batch, 2, y, x) to flows and cell logit (batch, 3, y, x)."""

    def __init__(self, widths: Sequence[int] = STANDARD_WIDTHS) -> None:
        super().__init__()
        self.layout = UNetLayout(widths)
        for unit in self.layout.iter_units():
            self._add_layer(unit.norm, nn.BatchNorm2d(unit.in_channels, NORM_EPSILON, momentum=0.05))
            self._add_layer(
                unit.conv,
                nn.Conv2d(
                    unit.in_channels, unit.out_channels, unit.kernel_size, padding=unit.kernel_size // 2
                ),
            )
            if unit.style:
                self._add_layer(unit.style, nn.Linear(self.layout.style_size, unit.in_channels))

    def _add_layer(self, path: str, layer: nn.Module) -> None:
        *parent_names, name = path.split(".")
        parent: nn.Module = self
        for parent_name in parent_names:
            if not hasattr(parent, parent_name):
                parent.add_module(parent_name, nn.Module())
            parent = parent.get_submodule(parent_name)
        parent.add_module(name, layer)

    def forward(self, images: Tensor) -> Tensor:
        return self.layout.forward(_TorchOperations(self), images)


class _TorchOperations:
    def __init__(self, network: nn.Module) -> None:
        self._get_layer = network.get_submodule

    def apply_unit(self, unit: ConvUnit, x: Tensor, style: Tensor | None) -> Tensor:
        if unit.style:
            x = x + self._get_layer(unit.style)(style)[:, :, None, None]
        x = self._get_layer(unit.norm)(x)
        x = x.relu_() if unit.relu else x
        conv = self._get_layer(unit.conv)
        if not unit.upsamples:
            return apply_convolution(conv, x)
        weight = conv.get_parameter("weight")
        bias = conv.get_parameter("bias")
        upsampling = weight.new_tensor(UPSAMPLING_MATRIX)
        kernel = torch.einsum("ya,oiab,xb->ioyx", upsampling, weight, upsampling)
        layout = torch.contiguous_format if kernel.is_mps else torch.channels_last  # pytorch#175189
        kernel = kernel.contiguous(memory_format=layout)
        return functional.conv_transpose2d(x, kernel, bias, stride=2, padding=1)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def downsample(self, x: Tensor) -> Tensor:
        return functional.max_pool2d(x, 2)

    def upsample(self, x: Tensor) -> Tensor:
        return functional.interpolate(x, scale_factor=2)

    def compute_style(self, x: Tensor) -> Tensor:
        return functional.normalize(x.mean((2, 3), dtype=torch.float32))
