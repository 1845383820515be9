"""Fine-tuning a network that predicts outlines and cell sizes besides the flows."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from napari_fedcell.datasets.labelled_images import LabelledImage
from napari_fedcell.models.model import Model
from napari_fedcell.segmentation.cell_sizes import WORKING_SIZE, measure_cell_sizes, measure_typical_size
from napari_fedcell.tasks.cells.boundary_loss import compute_boundary_losses
from napari_fedcell.tasks.cells.objective import CellObjective, sample_crop
from napari_fedcell.utils.progress import ProgressCallback, ignore_progress

WIDE_SCALE_PROBABILITY = 0.15  # keeps the size output valid at the scales that estimate the diameter
WIDE_SCALE_RANGE = (0.4, 2.5)


class BoundaryCellObjective(CellObjective):
    """Its targets are those of `CellObjective`, then the label and the log of the relative cell size."""

    def __init__(
        self, images: Sequence[LabelledImage], model: Model, progress: ProgressCallback = ignore_progress
    ) -> None:
        super().__init__(images, model, progress)
        self._labels = []
        self._log_sizes = []
        for index, image in enumerate(images):
            labels = image.relabel_sequentially()
            self._labels.append(torch.from_numpy(labels[None]))
            self._log_sizes.append(torch.from_numpy(np.log(measure_cell_sizes(labels))).float())
            if labels.any():
                diameter = measure_typical_size(labels) * model.info.diameter / WORKING_SIZE
                self._samples[index] = replace(self._samples[index], diameter=diameter)

    def sample_scale(self, rng: np.random.Generator) -> float:
        if rng.random() < WIDE_SCALE_PROBABILITY:
            return math.exp(rng.uniform(*np.log(WIDE_SCALE_RANGE)))
        return super().sample_scale(rng)

    def extract_example(
        self, index: int, centre: np.ndarray, axes: np.ndarray, crop_size: int, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        inputs, targets = super().extract_example(index, centre, axes, crop_size, device)
        labels = sample_crop(self._labels[index], centre, axes, crop_size, device, "nearest")
        pixel_step = 2 * float(np.linalg.norm(axes[0])) / crop_size
        # The transition at an outline stays one crop pixel wide where the image is enlarged.
        targets[2] = ((targets[2] - 0.5) / min(pixel_step, 1) + 0.5).clamp(0, 1)
        log_sizes = self._log_sizes[index].to(device)[labels.long()] - math.log(pixel_step * WORKING_SIZE)
        return inputs, torch.cat([targets, labels, log_sizes * (labels > 0)])

    def compute_pixel_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return compute_boundary_losses(outputs, targets[:, [0, 1, 2, 4, 5]])
