"""Cell segmentation for the training loop: Cellpose's targets, augmentation and loss."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from napari_fedcell.datasets.labelled_images import (
    LabelledImage,
    compute_median_diameter,
    count_crops_per_image,
)
from napari_fedcell.errors import FedcellError
from napari_fedcell.models.model import Model
from napari_fedcell.models.network import build_network
from napari_fedcell.segmentation.masks import FLOW_SCALE
from napari_fedcell.segmentation.normalisation import normalise_intensity
from napari_fedcell.segmentation.targets import compute_target_flows
from napari_fedcell.tasks.registry import get_task_name
from napari_fedcell.training.settings import TrainSettings
from napari_fedcell.utils.progress import Progress, ProgressCallback, ignore_progress

LABEL_FIT_CROP_COUNT = 32
INPUT_SLICE = slice(0, 2)
FLOW_SLICE = slice(2, 4)
CELL_MASK_INDEX = 4
IGNORE_MASK_INDEX = 5


@dataclass(frozen=True)
class _PreparedImage:
    layers: Tensor
    """Image, flows, cell mask and the pixels to ignore: (6, Y, X), in half precision to save memory."""
    diameter: float
    crop_centres: np.ndarray
    """Points (N, 2) to centre crops on: half in the reviewed region, half on its cells."""


def _prepare_image(image: LabelledImage, diameter: float) -> _PreparedImage:
    is_reviewed = np.ones(image.labels.shape, bool) if image.region is None else image.region
    is_cell = image.labels > 0
    layers = np.zeros((6, *is_cell.shape), np.float16)
    layers[: len(image.plane)] = normalise_intensity(image.plane).clip(-1e4, 1e4)
    layers[FLOW_SLICE] = compute_target_flows(image.relabel_sequentially())
    layers[CELL_MASK_INDEX] = is_cell
    layers[IGNORE_MASK_INDEX] = ~is_reviewed
    rng = np.random.default_rng(0)
    flat_indices = [
        rng.choice(np.flatnonzero(mask), 2000) for mask in (is_reviewed, is_reviewed & is_cell) if mask.any()
    ]
    points = np.column_stack(np.unravel_index(np.concatenate(flat_indices), is_cell.shape))
    return _PreparedImage(torch.from_numpy(layers), image.diameter or diameter, points)


class CellObjective:
    """Labelled images, from which crops are sampled at the network's cell size."""

    def __init__(
        self, images: Sequence[LabelledImage], model: Model, progress: ProgressCallback = ignore_progress
    ) -> None:
        self.check_model(model)
        self.diameter = compute_median_diameter(images)
        self._network_diameter = model.info.diameter
        self._flow_products: deque[Tensor] = deque(maxlen=LABEL_FIT_CROP_COUNT)
        self._samples = []
        for index, image in enumerate(images):
            progress(Progress(index, len(images), "Preparing the images"))
            self._samples.append(_prepare_image(image, self.diameter))

    def check_model(self, model: Model) -> None:
        if get_task_name(model.info) != "cells":
            raise FedcellError(f"'{model.info.name}' is not a model for cells.")

    @property
    def sample_count(self) -> int:
        return len(self._samples)

    def create_network(self, model: Model) -> nn.Module:
        return build_network(model)

    def count_examples_per_epoch(self, settings: TrainSettings) -> int:
        return self.sample_count * count_crops_per_image(settings.crop_size)

    def sample_scale(self, rng: np.random.Generator) -> float:
        """How large a crop shows its cells, relative to the network's cell size."""
        return rng.uniform(0.75, 1.25)

    def sample_example(
        self, index: int, settings: TrainSettings, rng: np.random.Generator, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        centre, axes = self.sample_crop_transform(index, settings, rng)
        return self.extract_example(index, centre, axes, settings.crop_size, device)

    def extract_example(
        self, index: int, centre: np.ndarray, axes: np.ndarray, crop_size: int, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        crop = sample_crop(self._samples[index].layers, centre, axes, crop_size, device)
        rotation = axes / np.linalg.norm(axes[0])
        crop[FLOW_SLICE] = torch.tensordot(crop.new_tensor(rotation.T), crop[FLOW_SLICE], 1)
        return crop[INPUT_SLICE], crop[FLOW_SLICE.start :]

    def sample_crop_transform(
        self, index: int, settings: TrainSettings, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """The centre and half axes of a crop with a random position, angle, handedness and scale."""
        sample = self._samples[index]
        scale = self._network_diameter / sample.diameter * self.sample_scale(rng)
        angle = rng.uniform(0, 2 * math.pi)
        rotation = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        rotation[:, 1] *= rng.choice((-1, 1))
        half_extent = settings.crop_size / scale / 2
        image_centre = np.array(sample.layers.shape[1:]) / 2
        max_offset = np.maximum(image_centre - 0.7 * half_extent, 0)  # most of a crop lies inside the image
        centre = (rng.choice(sample.crop_centres) + rng.uniform(-half_extent, half_extent, 2) / 2).clip(
            image_centre - max_offset, image_centre + max_offset
        )
        return centre, rotation * half_extent

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The mean of `compute_pixel_losses` over the reviewed pixels."""
        is_reviewed = targets[:, 3] == 0
        target_flows = targets[:, :2]
        flows = outputs[:, :2].detach() * is_reviewed[:, None]
        self._flow_products.extend(
            torch.stack([flows * target_flows, flows**2, target_flows**2], 1).sum((2, 3, 4))
        )
        losses = self.compute_pixel_losses(outputs, targets)
        min_pixel_count = is_reviewed[0].numel() // 4  # a small region must weigh less than a whole crop
        return (
            (losses * is_reviewed).sum((1, 2)) / is_reviewed.sum((1, 2)).clamp(min=min_pixel_count)
        ).mean()

    def compute_pixel_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return compute_flow_losses(outputs, targets[:, :2], targets[:, 2] > 0.5)

    def compute_label_fit(self) -> float | None:
        """The correlation of the network's flows with the labels' on the last crops, if they had cells.

        It is near 0 for masks that were mixed up or shifted, whatever the network has learned. The loss
        cannot tell them from correct labels on unfamiliar images, whose lab gains most from a federation.
        """
        if not self._flow_products:
            return None
        product, predicted_square, target_square = torch.stack(list(self._flow_products)).sum(0)
        self._flow_products.clear()
        fit = product / (predicted_square * target_square).sqrt()
        return round(fit.clamp(-1, 1).item(), 3) if fit.isfinite() else None


def compute_flow_losses(outputs: Tensor, target_flows: Tensor, is_cell: Tensor) -> Tensor:
    """Half the squared flow error plus the cell mask's cross-entropy: (N, Y, X) from outputs (N, 3, Y, X)."""
    flow_losses = (outputs[:, :2] - FLOW_SCALE * target_flows).square().mean(1) / 2
    return flow_losses + functional.binary_cross_entropy_with_logits(
        outputs[:, 2], is_cell.float(), reduction="none"
    )


def compute_image_loss(image: LabelledImage, outputs: np.ndarray) -> float:
    """The training loss of `outputs` (3, Y, X) over the reviewed part of `image`, at its own resolution."""
    arrays = (outputs, compute_target_flows(image.relabel_sequentially()), image.labels > 0)
    losses = compute_flow_losses(*(torch.tensor(array)[None] for array in arrays))[0].numpy()
    return float(losses.mean(where=True if image.region is None else image.region))


def sample_crop(
    layers: Tensor,
    centre: np.ndarray,
    axes: np.ndarray,
    size: int,
    device: torch.device,
    mode: str = "bilinear",
) -> Tensor:
    """Resample the square whose point (y, x) in -1..1 lies at `centre + axes @ (y, x)`; 0 outside."""
    half_extent = np.abs(axes).sum(1) + 1
    start = np.maximum(centre - half_extent, 0).astype(int)
    stop = np.ceil(centre + half_extent).astype(int)
    window = layers[None, :, start[0] : stop[0], start[1] : stop[1]].to(device).float()
    half_size = np.array(window.shape[2:]) / 2
    affine = np.column_stack([axes[:, ::-1], centre - start - half_size]) / half_size[:, None]
    grid = functional.affine_grid(window.new_tensor(affine[None, ::-1].copy()), [1, 1, size, size], False)
    return functional.grid_sample(window, grid, mode, align_corners=False)[0]
