"""The loss of a network that predicts flows, outlines and cell sizes."""

import torch
from torch import Tensor
from torch.nn import functional

from napari_fedcell.segmentation.masks import FLOW_SCALE

THIN_PART_WEIGHT = 1.0
CELL_PIXEL_WEIGHT = 1.5  # at 1, faint margins are omitted, and masks of long cells are too narrow


def compute_boundary_losses(outputs: Tensor, targets: Tensor) -> Tensor:
    """The weighted loss of each pixel, (N, Y, X).

    `outputs` is (N, 5, Y, X). So is `targets`: flow in y, flow in x, the fraction of the pixel that cells
    cover, the label, and the log of the cell size relative to the working size.
    """
    flows, coverage, labels, log_sizes = targets.split([2, 1, 1, 1], 1)
    is_cell = (labels > 0).float()
    is_boundary = (_dilate_maps(labels, 3) != -_dilate_maps(-labels, 3)).float()
    # Small cells weigh more. Dilation weighs both sides of an outline alike, so masks do not grow or shrink.
    weights = _dilate_maps(is_cell * (-log_sizes).exp().clamp(0.4, 2), 7)
    weights = torch.where(weights > 0, weights, 0.7)
    is_thin = is_cell * (1 - _dilate_maps(1 - _dilate_maps(1 - is_cell, 5), 7))

    expected = torch.cat([FLOW_SCALE * flows, coverage, is_boundary, log_sizes], 1)
    losses = _sum_output_losses(outputs, expected, CELL_PIXEL_WEIGHT)
    return (weights * (1 + THIN_PART_WEIGHT * is_thin))[:, 0] * losses


def compute_distillation_losses(outputs: Tensor, teacher_outputs: Tensor) -> Tensor:
    """The loss of each pixel, (N, Y, X), minimal where `outputs` equals `teacher_outputs`."""
    flows, logits, log_sizes = teacher_outputs.split([2, 2, 1], 1)
    return _sum_output_losses(outputs, torch.cat([flows, logits.sigmoid(), log_sizes], 1), 1.0)


def _sum_output_losses(outputs: Tensor, expected: Tensor, cell_pixel_weight: float) -> Tensor:
    """`expected` has the channels of `outputs`, with probabilities in place of the two logits."""
    flow_losses = (outputs[:, :2] - expected[:, :2]).square().mean(1) / 2
    cell_losses = functional.binary_cross_entropy_with_logits(
        outputs[:, 2], expected[:, 2], reduction="none", pos_weight=outputs.new_tensor(cell_pixel_weight)
    )
    boundary_losses = functional.binary_cross_entropy_with_logits(
        outputs[:, 3], expected[:, 3], reduction="none"
    )
    size_losses = functional.smooth_l1_loss(outputs[:, 4], expected[:, 4], reduction="none", beta=0.1)
    return 0.6 * flow_losses + 2 * cell_losses + boundary_losses + size_losses * (expected[:, 2] > 0.5)


def _dilate_maps(maps: Tensor, size: int) -> Tensor:
    maps = functional.max_pool2d(maps, (size, 1), 1, (size // 2, 0))
    return functional.max_pool2d(maps, (1, size), 1, (0, size // 2))
