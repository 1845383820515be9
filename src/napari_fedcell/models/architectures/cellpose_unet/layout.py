"""Cellpose 3's residual U-Net, described once for every runtime.

PyTorch (training, GPUs) and OpenVINO (segmenting on a CPU) each supply five operations, and `forward`
wires them. Weight names are Cellpose's, so that checkpoints pass both ways unchanged.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

import numpy as np

from napari_fedcell.models.architectures.base import FLOW_OUTPUT_CHANNELS, INPUT_CHANNELS

STANDARD_WIDTHS = (32, 64, 128, 256)
NORM_EPSILON = 1e-5
UPSAMPLING_MATRIX = np.array([[0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]], np.float32)
"""Upsampling an image by 2 and convolving it with the 3 x 3 kernel K is a transposed convolution of stride 2
with M @ K @ M.T for this matrix M, which takes 4/9 of the arithmetic."""

Tensor = TypeVar("Tensor")


@dataclass(frozen=True)
class ConvUnit:
    """Add the style (if `style` names a dense layer), normalise, rectify, upsample by 2, convolve."""

    norm: str
    conv: str
    in_channels: int
    out_channels: int
    kernel_size: int = 3
    relu: bool = True
    style: str | None = None
    upsamples: bool = False


@dataclass(frozen=True)
class ResidualBlock:
    """Two residual pairs of units; the first pair's shortcut is a projection."""

    projection: ConvUnit
    units: tuple[ConvUnit, ...]


class TensorOperations(Protocol[Tensor]):
    """What a runtime supplies. Images are (batch, channel, y, x)."""

    def apply_unit(self, unit: ConvUnit, x: Tensor, style: Tensor | None) -> Tensor: ...
    def add(self, a: Tensor, b: Tensor) -> Tensor: ...
    def downsample(self, x: Tensor) -> Tensor: ...
    def upsample(self, x: Tensor) -> Tensor: ...
    def compute_style(self, x: Tensor) -> Tensor:
        """The mean over y and x, scaled to length 1."""


def _create_block(
    name: str, in_channels: int, out_channels: int, *, has_style: bool, upsamples: bool = False
) -> ResidualBlock:
    units = []
    for index in range(4):
        path = f"{name}.conv.conv_{index}"
        style = None
        if has_style and index:
            style = f"{path}.full"
            path = f"{path}.conv"
        units.append(
            ConvUnit(
                f"{path}.0", f"{path}.2", out_channels if index else in_channels, out_channels, style=style
            )
        )
    units[0] = replace(units[0], upsamples=upsamples)
    return ResidualBlock(
        ConvUnit(f"{name}.proj.0", f"{name}.proj.1", in_channels, out_channels, 1, relu=False), tuple(units)
    )


class UNetLayout:
    """The blocks of a U-Net with the given channel count at each of its four levels."""

    def __init__(self, widths: Sequence[int]) -> None:
        encoder_inputs = (INPUT_CHANNELS, *widths)
        decoder_inputs = (*widths[1:], widths[-1])
        levels = list(enumerate(widths))
        self.style_size = widths[-1]
        self.encoder_blocks = [
            _create_block(f"downsample.down.res_down_{i}", encoder_inputs[i], n, has_style=False)
            for i, n in levels
        ]
        self.decoder_blocks = [
            _create_block(
                f"upsample.up.res_up_{i}", decoder_inputs[i], n, has_style=True, upsamples=i < len(widths) - 1
            )
            for i, n in levels
        ]
        self.output = ConvUnit("output.0", "output.2", widths[0], FLOW_OUTPUT_CHANNELS, 1)

    def iter_units(self) -> Iterator[ConvUnit]:
        for block in (*self.encoder_blocks, *self.decoder_blocks):
            yield from (block.projection, *block.units)
        yield self.output

    def forward(self, ops: TensorOperations[Tensor], x: Tensor) -> Tensor:
        def apply_remaining_units(
            block: ResidualBlock, shortcut: Tensor, x: Tensor, style: Tensor | None
        ) -> Tensor:
            _, second, third, fourth = block.units
            x = ops.add(shortcut, ops.apply_unit(second, x, style))
            return ops.add(x, ops.apply_unit(fourth, ops.apply_unit(third, x, style), style))

        skips: list[Tensor] = []
        for block in self.encoder_blocks:
            x = ops.downsample(x) if skips else x
            x = apply_remaining_units(
                block,
                ops.apply_unit(block.projection, x, None),
                ops.apply_unit(block.units[0], x, None),
                None,
            )
            skips.append(x)
        style = ops.compute_style(x)
        for block in reversed(self.decoder_blocks):
            # A 1 x 1 convolution commutes with upsampling, and costs a quarter before it.
            shortcut = ops.apply_unit(block.projection, x, None)
            if block.units[0].upsamples:
                shortcut = ops.upsample(shortcut)
            x = apply_remaining_units(
                block, shortcut, ops.add(ops.apply_unit(block.units[0], x, None), skips.pop()), style
            )
        return ops.apply_unit(self.output, x, None)


def get_weight_shapes(widths: Sequence[int]) -> dict[str, tuple[int, ...]]:
    layout = UNetLayout(widths)
    shapes: dict[str, tuple[int, ...]] = {}
    for unit in layout.iter_units():
        for part in ("weight", "bias", "running_mean", "running_var"):
            shapes[f"{unit.norm}.{part}"] = (unit.in_channels,)
        shapes[f"{unit.conv}.weight"] = (
            unit.out_channels,
            unit.in_channels,
            unit.kernel_size,
            unit.kernel_size,
        )
        shapes[f"{unit.conv}.bias"] = (unit.out_channels,)
        if unit.style:
            shapes[f"{unit.style}.weight"] = (unit.in_channels, layout.style_size)
            shapes[f"{unit.style}.bias"] = (unit.in_channels,)
    return shapes


def pad_to_standard_widths(weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Append channels that are always zero, which changes neither the outputs nor the style's norm."""
    padded = {}
    for name, shape in get_weight_shapes(STANDARD_WIDTHS).items():
        padded[name] = np.full(shape, name.endswith(".running_var"), np.float32)
        padded[name][tuple(map(slice, weights[name].shape))] = weights[name]
    return padded


def fold_batch_norm(weights: Mapping[str, np.ndarray], norm: str) -> tuple[np.ndarray, np.ndarray]:
    """A normalisation layer as the scale and shift of each channel."""
    scale = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + NORM_EPSILON)
    return scale, weights[f"{norm}.bias"] - scale * weights[f"{norm}.running_mean"]


def zero_untrained_nucleus_channel(weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Make a network that only ever saw an empty nuclear channel ignore that channel.

    Its variance there is nearly zero, so real nuclei would be amplified 300 times and dominate the cell
    channel. The output for an empty channel is unchanged, and training can still learn to use the channel.
    """
    first = UNetLayout((1, 1, 1, 1)).encoder_blocks[0]
    weights = dict(weights)
    for norm in (first.projection.norm, first.units[0].norm):
        variance = weights[f"{norm}.running_var"]
        if variance[1] < variance[0] / 100:
            shift = fold_batch_norm(weights, norm)[1][1]
            for part, value in {
                "weight": 0,
                "bias": shift,
                "running_mean": 0,
                "running_var": variance[0],
            }.items():
                weights[f"{norm}.{part}"] = np.array([weights[f"{norm}.{part}"][0], value], np.float32)
    return weights
