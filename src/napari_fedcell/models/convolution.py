"""A faster backward pass for 3 x 3 convolutions on processors without AVX-512, as in most laptops.

There, oneDNN takes two to three times as long for the weights' gradient as for the convolution itself.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

PIXELS_PER_CHUNK = 20_000  # nine passes over them stay in the cache


def apply_convolution(layer: nn.Module, x: Tensor) -> Tensor:
    weight = layer.get_parameter("weight")
    is_faster = weight.shape[-1] == 3 and x.shape[1] >= 32 and x.shape[-1] >= 24
    if is_faster and x.requires_grad and x.is_cpu and torch.backends.cpu.get_cpu_capability() == "AVX2":
        return MatmulBackwardConv2d.apply(x, weight, layer.bias)
    return layer(x)


class MatmulBackwardConv2d(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return functional.conv2d(x, weight, bias, padding=1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        flipped_weight = weight.flip(2, 3).transpose(0, 1).contiguous(memory_format=torch.channels_last)
        chunk_size = max(1, PIXELS_PER_CHUNK // x[0, 0].numel())
        row_stride = x.shape[-1] + 2
        tap_gradients = weight.new_zeros(9, *weight.shape[:2])
        for inputs, outputs in zip(x.split(chunk_size), gradient.split(chunk_size), strict=True):
            # Padded and flattened, each of the kernel's taps is a constant offset.
            inputs = functional.pad(inputs.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1)).flatten(0, 2)
            outputs = functional.pad(outputs.permute(0, 2, 3, 1), (0, 0, 0, 2, 0, 2)).flatten(0, 2)
            outputs = outputs[: -2 * row_stride - 2]
            for tap, total in enumerate(tap_gradients):
                total.addmm_(outputs.T, inputs.narrow(0, tap // 3 * row_stride + tap % 3, len(outputs)))
        weight_gradient = tap_gradients.permute(1, 2, 0).unflatten(2, (3, 3))
        return (
            functional.conv2d(gradient, flipped_weight, padding=1),
            weight_gradient,
            gradient.sum((0, 2, 3)),
        )
