"""Randomly transformed crops of the bank's images, computed on the training device."""

import math

import torch
from bank import CENTRE_COUNT
from torch import Tensor
from torch.nn import functional

from napari_fedcell.segmentation.cell_sizes import WORKING_SIZE

SIZE_RANGE = (6.0, 100.0)
WIDE_SCALE_PROBABILITY = 0.3


def draw_uniform(like: Tensor, low: float, high: float) -> Tensor:
    return low + (high - low) * torch.rand_like(like)


def draw_transforms(metadata: Tensor, crop_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each image: the crop's centre (2), its matrix (2, 2), and image pixels per crop pixel."""
    shape = metadata[:, :2]
    size = metadata[:, 2]
    centres = metadata[:, 3:].unflatten(1, (-1, 2))
    target_size = WORKING_SIZE * (0.05 + 0.22 * torch.randn_like(size)).exp()
    wide_size = draw_uniform(size, *map(math.log, SIZE_RANGE)).exp()
    target_size = torch.where(torch.rand_like(size) < WIDE_SCALE_PROBABILITY, wide_size, target_size)
    step = (size / target_size).clamp(0.15, 3.5)

    angle = draw_uniform(size, 0, 4)
    angle = torch.where(torch.rand_like(size) < 0.5, angle.floor(), angle) * math.pi / 2
    sign = torch.where(torch.rand_like(size) < 0.5, -1, 1)
    stretch = (torch.randn_like(size) * torch.where(torch.rand_like(size) < 0.25, 0.22, 0.06)).exp()
    rows = [
        angle.cos() * stretch,
        -angle.sin() * sign * stretch,
        angle.sin() / stretch,
        angle.cos() * sign / stretch,
    ]
    matrix = torch.stack(rows, 1).view(-1, 2, 2) * step[:, None, None]

    half_extent = (step * crop_size / 2)[:, None]
    centre_index = torch.randint(CENTRE_COUNT, (len(size), 1, 1), device=size.device).expand(-1, 1, 2)
    centre = centres.gather(1, centre_index)[:, 0] + half_extent * draw_uniform(shape, -0.6, 0.6)
    max_offset = (shape / 2 - 0.85 * half_extent).abs()
    return torch.clamp(centre, shape / 2 - max_offset, shape / 2 + max_offset), matrix, step


def draw_smooth_fields(like: Tensor, knot_count: int, crop_size: int) -> Tensor:
    knots = torch.randn(len(like), 2, knot_count, knot_count, device=like.device)
    return functional.interpolate(knots, (crop_size, crop_size), mode="bilinear", align_corners=True)


def sample_crops(
    pixels: Tensor, offsets: Tensor, metadata: Tensor, crop_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return images (N, 2, side, side), the mask of pixels on the image, and targets.

    The targets are flow y, flow x, cell coverage, label and log(cell size / WORKING_SIZE).
    """
    centre, matrix, step = draw_transforms(metadata, crop_size)
    matrix = matrix[..., None, None]
    step = step[:, None, None]
    axis = torch.arange(crop_size, device=pixels.device) - (crop_size - 1) / 2
    elastic = (
        draw_smooth_fields(step, 7, crop_size) * (draw_uniform(step, -3, 3).clamp(min=0) * step)[:, None]
    )
    points = centre[..., None, None] + matrix[:, :, 0] * axis[:, None] + matrix[:, :, 1] * axis + elastic
    height, width = metadata[:, :2].long().T[..., None, None]
    y, x = points.unbind(1)
    is_on_image = (y > -0.5) & (y < height - 0.5) & (x > -0.5) & (x < width - 0.5)

    blended = coverage = best_weight = label = log_size = torch.zeros((), device=pixels.device)
    for row in (y.floor(), y.floor() + 1):
        for column in (x.floor(), x.floor() + 1):
            weight = (1 - (row - y).abs()) * (1 - (column - x).abs()) * is_on_image
            index = row.long().clamp(min=0).minimum(height - 1) * width + column.long().clamp(min=0).minimum(
                width - 1
            )
            layers = pixels[offsets[:, None, None] + index].float()
            blended = blended + layers[..., :4] * weight[..., None]
            cell_weight = weight * (layers[..., 4] > 0)
            coverage = coverage + cell_weight
            label = torch.where(cell_weight > best_weight, layers[..., 4], label)
            log_size = torch.where(cell_weight > best_weight, layers[..., 5], log_size)
            best_weight = best_weight.maximum(cell_weight)
    blended = blended.permute(0, 3, 1, 2)
    # The transition at an outline stays one crop pixel wide, and flows keep unit length up to it.
    coverage = ((coverage - 0.5) / step.clamp(max=1) + 0.5).clamp(0, 1)
    flows = matrix[:, 0] * blended[:, 2:3] + matrix[:, 1] * blended[:, 3:4]
    flows = flows / flows.norm(dim=1, keepdim=True).maximum(0.5 * step[:, None]) * coverage[:, None]
    maps = torch.stack([coverage, label * (coverage > 0.5), log_size - (step * WORKING_SIZE).log()], 1)
    return blended[:, :2], is_on_image[:, None], torch.cat([flows, maps], 1)


def augment_intensity(images: Tensor, is_on_image: Tensor) -> Tensor:
    """Random channel roles, gamma, sharpness, polarity, gain, noise and shading."""
    per_image = images[:, :1, :1, :1]
    per_channel = images[:, :, :1, :1]

    def draw_flags(probability: float) -> Tensor:
        return torch.rand_like(per_image) < probability

    def draw_values(low: float, high: float, probability: float) -> Tensor:
        return draw_uniform(per_channel, low, high) * draw_flags(probability)

    cell, nuclear = (images.sign() * images.abs() ** draw_values(-0.45, 0.45, 0.5).exp()).split(1, 1)
    has_nuclear = nuclear.abs().amax((2, 3), keepdim=True) > 0
    cell = torch.where(draw_flags(0.1), 1 - cell, cell)
    is_merged = has_nuclear & draw_flags(0.3)
    nuclear_fraction = draw_uniform(per_image, -0.3, 0.7).clamp(min=0) * is_merged
    cell = torch.lerp(cell, nuclear, nuclear_fraction)
    has_nuclear = has_nuclear & ~is_merged
    # A second channel may also be a copy of the first, or noise.
    filler = torch.where(draw_flags(0.5), cell, 0.5 + 0.2 * torch.randn_like(cell))
    images = torch.cat([cell, torch.where(has_nuclear, nuclear, filler)], 1)
    has_second = has_nuclear | draw_flags(0.05)
    images = torch.where(has_second & draw_flags(0.2), images.flip(1), images)

    blurred = functional.avg_pool2d(functional.avg_pool2d(images, 3, 1, 1), 3, 1, 1)
    images = torch.lerp(images, blurred, draw_values(-0.8, 1, 0.3))
    images = images * draw_values(-0.5, 0.4, 0.6).exp() + draw_values(-0.12, 0.2, 0.5)
    images = images + torch.randn_like(images) * draw_values(0, 0.35, 0.3) ** 2
    images = images * draw_values(-2.0, 1.0, 0.1).exp() + draw_values(0, 0.7, 0.05)  # misleading percentiles
    shading = draw_smooth_fields(images, 3, images.shape[-1])
    images = images * (1 + shading * draw_values(0, 0.2, 0.25)) + shading * draw_values(0, 0.12, 0.2)
    return images * is_on_image * torch.cat([torch.ones_like(has_second), has_second], 1)
