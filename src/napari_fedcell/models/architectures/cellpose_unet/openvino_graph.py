"""The U-Net as an OpenVINO graph, built straight from the weights so that segmenting needs no PyTorch."""

from collections.abc import Mapping, Sequence

import numpy as np

from napari_fedcell.models.architectures.base import ActivationStatistics, OpenVinoGraph
from napari_fedcell.models.architectures.cellpose_unet.layout import (
    UPSAMPLING_MATRIX,
    ConvUnit,
    UNetLayout,
    fold_batch_norm,
)
from napari_fedcell.models.openvino_runtime import (
    Node,
    create_channel_constant,
    create_constant,
    create_int8_kernel,
    opset,
)

RANGE_HEADROOM = 1.3


def build_graph(
    weights: Mapping[str, np.ndarray], widths: Sequence[int], image: Node, statistics: ActivationStatistics
) -> OpenVinoGraph:
    # A channel that is nearly inactive on the calibration tiles may not be on a real image.
    ranges = {
        name: RANGE_HEADROOM * maxima.clip(maxima.max() / 8 + 1e-6)
        for name, (_, maxima, _) in statistics.items()
    }
    operations = _GraphOperations(weights, ranges)
    output = UNetLayout(widths).forward(operations, image)
    # The first and the last convolution stay in floating point.
    return OpenVinoGraph(output, dict(list(operations.inputs.items())[1:-1]))


class _GraphOperations:
    def __init__(self, weights: Mapping[str, np.ndarray], ranges: Mapping[str, np.ndarray]) -> None:
        self.weights = weights
        self.ranges = ranges
        self.inputs: dict[str, Node] = {}

    def apply_unit(self, unit: ConvUnit, x: Node, style: Node | None) -> Node:
        scale, shift = fold_batch_norm(self.weights, unit.norm)
        kernel = self.weights[f"{unit.conv}.weight"]
        bias = self.weights[f"{unit.conv}.bias"]
        if not unit.relu:
            return _apply_convolution(
                x, create_constant(kernel * scale[:, None, None]), bias + kernel[:, :, 0, 0] @ shift, unit
            )
        if unit.upsamples:
            kernel = _split_by_phase(kernel)
            bias = np.tile(bias, 4)
        limits = self.ranges.get(unit.conv)
        if limits is not None:
            # Every channel uses all 8 bits: its range moves into the kernel.
            scale = scale / limits
            shift = shift / limits
            kernel = kernel * limits[:, None, None]
        offset = create_channel_constant(shift)
        if unit.style:
            dense = self.weights[f"{unit.style}.weight"]
            dense_bias = self.weights[f"{unit.style}.bias"]
            styled = opset.matmul(style, create_constant(dense * scale[:, None]), False, True)
            offset = opset.add(
                opset.reshape(styled, [1, unit.in_channels, 1, 1], False),
                create_channel_constant(shift + scale * dense_bias),
            )
        x = self.inputs[unit.conv] = opset.relu(
            opset.add(opset.multiply(x, create_channel_constant(scale)), offset)
        )
        if limits is None:
            return _apply_convolution(x, create_constant(kernel), bias, unit)
        x = opset.fake_quantize(x, *map(create_constant, (0, 1, 0, 1)), 256)
        step = np.abs(kernel).max(axis=(1, 2, 3), keepdims=True).clip(1e-12) / 127
        return _apply_convolution(x, create_int8_kernel(np.rint(kernel / step), step), bias, unit)

    def add(self, a: Node, b: Node) -> Node:
        return opset.add(a, b)

    def downsample(self, x: Node) -> Node:
        return opset.max_pool(x, [2, 2], [1, 1], [0, 0], [0, 0], [2, 2]).output(0)

    def upsample(self, x: Node) -> Node:
        return opset.interpolate(
            x,
            create_constant([2, 2]),
            "nearest",
            "scales",
            coordinate_transformation_mode="asymmetric",
            nearest_mode="floor",
            axes=[2, 3],
        )

    def compute_style(self, x: Node) -> Node:
        return opset.normalize_l2(opset.reduce_mean(x, [2, 3]), [1], 1e-12, "max")


def _apply_convolution(x: Node, kernel: Node, bias: np.ndarray, unit: ConvUnit) -> Node:
    padding = [unit.kernel_size // 2] * 2
    x = opset.add(
        opset.convolution(x, kernel, [1, 1], padding, padding, [1, 1]), create_channel_constant(bias)
    )
    if unit.upsamples:
        x = opset.slice(opset.depth_to_space(x, "blocks_first", 2), [1, 1], [-1, -1], [1, 1], [2, 3])
    return x


def _split_by_phase(kernel: np.ndarray) -> np.ndarray:
    """A 2 x 2 kernel for each of the four pixels that one becomes; in int8 it is faster than transposing."""
    upsampled = UPSAMPLING_MATRIX @ kernel @ UPSAMPLING_MATRIX.T
    return np.concatenate([upsampled[:, :, y::-2, x::-2] for y in (2, 3) for x in (2, 3)])
