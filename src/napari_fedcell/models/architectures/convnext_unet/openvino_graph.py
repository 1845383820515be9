"""The ConvNeXt U-Net as an OpenVINO graph, built from the weights without PyTorch.

Linear layers are 1 x 1 convolutions and normalisation runs over axis 1: transposing to channels-last around
each block, as PyTorch does, would add half to the time in int8.
"""

from collections.abc import Mapping

import numpy as np

from napari_fedcell.models.architectures.base import ActivationStatistics, OpenVinoGraph
from napari_fedcell.models.architectures.convnext_unet.layout import (
    DECODER_WIDTHS,
    ENCODER_DEPTHS,
    INPUT_GAIN,
    INPUT_MEAN,
    INPUT_RANGE,
    NORM_EPSILON,
)
from napari_fedcell.models.openvino_runtime import (
    Node,
    create_channel_constant,
    create_constant,
    create_int8_kernel,
    opset,
)

RANGE_HEADROOM = 1.5
GELU_MINIMUM = -0.17
MAX_INT8_WEIGHT = 63  # without VNNI, the sum of two products of 8-bit values would saturate 16 bits


class GraphBuilder:
    def __init__(self, weights: Mapping[str, np.ndarray], statistics: ActivationStatistics) -> None:
        self._weights = weights
        self._statistics = statistics
        self._quantisable_inputs: dict[str, Node] = {}

    def build_graph(self, image: Node) -> OpenVinoGraph:
        image = opset.subtract(opset.clamp(image, *INPUT_RANGE), create_constant(INPUT_MEAN))
        image = opset.multiply(image, create_constant(INPUT_GAIN))
        detail = opset.relu(self._apply_layer(image, "detail.0", stride=2, padding=1))
        skips = [self._apply_3x3_layer(detail, "detail.2")]
        x = _standardise_channels(self._apply_layer(image, "stem.0", stride=4))
        x = opset.multiply(x, create_channel_constant(self._weights["stem.1.weight"]))
        x = opset.add(x, create_channel_constant(self._weights["stem.1.bias"]))
        for index, depth in enumerate(ENCODER_DEPTHS):
            stage = f"stages.{index}"
            if index:
                x = self._apply_layer(x, f"{stage}.downsample.1", stride=2, norm=f"{stage}.downsample.0")
            for block_index in range(depth):
                x = self._apply_block(x, f"{stage}.blocks.{block_index}")
            skips.append(x)
        x = skips.pop()
        for index in range(len(DECODER_WIDTHS)):
            x = self._apply_decoder_stage(
                x, skips.pop(), f"decoder.{index}", "" if index else "bottleneck_norm"
            )
        output = _shuffle_pixels(self._apply_layer(x, "head", padding=1))
        return OpenVinoGraph(output, self._quantisable_inputs)

    def _apply_block(self, x: Node, name: str) -> Node:
        kernel = create_constant(self._weights[f"{name}.conv_dw.weight"][:, None])
        residual = opset.group_convolution(x, kernel, [1, 1], [3, 3], [3, 3], [1, 1])
        residual = opset.add(residual, create_channel_constant(self._weights[f"{name}.conv_dw.bias"]))
        residual = self._apply_layer(residual, f"{name}.mlp.fc1", norm=f"{name}.norm", minimum=-np.inf)
        residual = opset.gelu(residual, "erf")
        return opset.add(
            x, self._apply_layer(residual, f"{name}.mlp.fc2", gain=f"{name}.gamma", minimum=GELU_MINIMUM)
        )

    def _apply_decoder_stage(self, x: Node, skip: Node, name: str, norm: str) -> Node:
        x = _shuffle_pixels(self._apply_layer(x, f"{name}.upsample", norm=norm))
        x = opset.add(x, self._apply_layer(skip, f"{name}.skip", norm=f"{name}.skip_norm"))
        residual = self._apply_3x3_layer(opset.relu(x), f"{name}.conv1")
        return opset.add(x, self._apply_3x3_layer(opset.relu(residual), f"{name}.conv2"))

    def _apply_3x3_layer(self, rectified: Node, name: str) -> Node:
        return self._apply_layer(rectified, name, padding=1, minimum=0.0)

    def _apply_layer(
        self,
        x: Node,
        name: str,
        *,
        stride: int = 1,
        padding: int = 0,
        norm: str = "",
        gain: str = "",
        minimum: float | None = None,
    ) -> Node:
        """A convolution, with the preceding `norm` and the following `gain` folded into its kernel.

        A layer with the `minimum` of its input, which is -inf if unknown, may run in int8.
        """
        kernel = self._weights[f"{name}.weight"]
        kernel = kernel.reshape(*kernel.shape, *(1,) * (4 - kernel.ndim))
        bias = self._weights[f"{name}.bias"]
        if norm:
            x = _standardise_channels(x)
            bias = bias + kernel.sum((2, 3)) @ self._weights[f"{norm}.bias"]
            kernel = kernel * self._weights[f"{norm}.weight"][:, None, None]
        if gain:
            kernel = kernel * self._weights[gain][:, None, None, None]
            bias = bias * self._weights[gain]
        if minimum is not None:
            self._quantisable_inputs[name] = x
        if minimum is not None and name in self._statistics:
            x, kernel_node, bias = _quantise_layer(x, kernel, bias, self._statistics[name], minimum)
        else:
            kernel_node = create_constant(kernel)
        x = opset.convolution(x, kernel_node, [stride] * 2, [padding] * 2, [padding] * 2, [1, 1])
        return opset.add(x, create_channel_constant(bias))


def _quantise_layer(
    x: Node, kernel: np.ndarray, bias: np.ndarray, statistics: np.ndarray, minimum: float
) -> tuple[Node, Node, np.ndarray]:
    """Map each input channel's range to 0..1 in 8 bits, and move that range into the kernel and the bias."""
    minima, maxima, means = statistics
    lower = (
        np.full_like(means, minimum) if np.isfinite(minimum) else means + RANGE_HEADROOM * (minima - means)
    )
    span = means + RANGE_HEADROOM * (maxima - means) - lower
    span = span.clip(max(np.median(span), 1e-3))  # a channel that calibration left inactive may not stay so
    limits = map(create_channel_constant, (lower, lower + span))
    x = opset.fake_quantize(x, *limits, create_constant(0), create_constant(1), 256)
    scaled = kernel * span[:, None, None]
    scales = np.abs(scaled).max(axis=(1, 2, 3), keepdims=True).clip(1e-12) / MAX_INT8_WEIGHT
    integers = np.rint(scaled / scales)
    # This bias makes the rounded kernel exact for the mean input.
    bias = bias + kernel.sum((2, 3)) @ means - (integers * scales).sum((2, 3)) @ ((means - lower) / span)
    return x, create_int8_kernel(integers, scales), bias


def _standardise_channels(x: Node) -> Node:
    return opset.mvn(x, opset.constant(np.array([1])), True, NORM_EPSILON, "inside_sqrt")


def _shuffle_pixels(x: Node) -> Node:
    return opset.depth_to_space(x, "depth_first", 2)
