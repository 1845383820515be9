"""A complete task, which tells the images in DATA/sharp from those in DATA/blurred.

Install it in a package of your own, with this in its pyproject.toml. It is then `--task focus`.

    [project.entry-points."napari_fedcell.tasks"]
    focus = "focus:SPEC"

Every command imports the module of `SPEC`, so torch is imported only inside the methods that need it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np

from napari_fedcell.datasets.dataset import Sample, compute_pixel_digest
from napari_fedcell.io.readers import read_image
from napari_fedcell.models.model import Model, ModelInfo
from napari_fedcell.segmentation.normalisation import normalise_intensity
from napari_fedcell.tasks.base import NetworkOptions, SampleEvaluation, Task
from napari_fedcell.tasks.spec import TaskSpec
from napari_fedcell.training.settings import TrainSettings
from napari_fedcell.utils.progress import ProgressCallback

if TYPE_CHECKING:
    import torch

SPEC = TaskSpec(
    import_path="focus:TASK",
    architecture="focus-net",
    purpose="detect blurred images",
    network_description="a small CNN",
    metric_names=("accuracy",),
)
CLASSES = ("sharp", "blurred")
IMAGE_SIZE = 64
CHANNEL_COUNT = 8


@dataclass
class FocusObjective:
    """The `TrainingObjective`: what the training loop needs."""

    samples: Sequence[Sample]

    @property
    def sample_count(self) -> int:
        return len(self.samples)

    def create_network(self, model: Model) -> torch.nn.Module:
        return TASK.build_network(model.info)

    def count_examples_per_epoch(self, settings: TrainSettings) -> int:
        return len(self.samples)

    def sample_example(
        self, index: int, settings: TrainSettings, rng: np.random.Generator, device: torch.device
    ) -> tuple[torch.Tensor, torch.Tensor]:
        import torch

        sample = self.samples[index]
        rotated = torch.tensor(sample.data, device=device).rot90(int(rng.integers(4)))
        return rotated[None], torch.tensor(CLASSES.index(sample.category), device=device)

    def compute_loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        from torch.nn import functional

        return functional.cross_entropy(outputs, targets)

    def compute_label_fit(self) -> None:
        return None


class FocusTask(Task[np.ndarray]):
    """What `fedcell train`, a federation and a study need."""

    metric_names = ("accuracy",)
    primary_metrics = ("accuracy",)

    def load_samples(
        self, directory: Path, options: NetworkOptions, progress: ProgressCallback
    ) -> list[Sample]:
        samples = []
        for category in CLASSES:
            for path in sorted((directory / category).glob("*.png")):
                plane = normalise_intensity(read_image(path).plane())[0]
                pixels = cv2.resize(plane, (IMAGE_SIZE, IMAGE_SIZE))
                sample = Sample(
                    name=f"{category}/{path.name}",
                    data=pixels,
                    digest=compute_pixel_digest(pixels),
                    label_digest=category,
                    source=path.stem,
                    category=category,
                )
                samples.append(sample)
        return samples

    def create_model_info(self, options: NetworkOptions, samples: Sequence[Sample]) -> ModelInfo:
        return ModelInfo(name="untrained", architecture=SPEC.architecture)

    def build_network(self, info: ModelInfo) -> torch.nn.Module:
        from torch import nn

        encoder = nn.Conv2d(1, CHANNEL_COUNT, 3), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten()
        return nn.Sequential(*encoder, nn.Linear(CHANNEL_COUNT, len(CLASSES)))

    def estimate_activation_size(self, info: ModelInfo, crop_size: int) -> int:
        return CHANNEL_COUNT * IMAGE_SIZE**2

    def create_objective(
        self, samples: Sequence[Sample], model: Model, progress: ProgressCallback
    ) -> FocusObjective:
        return FocusObjective(samples)

    def compute_steps_per_epoch(self, samples: Sequence[Sample], crop_size: int, batch_size: int) -> float:
        return len(samples) / batch_size

    def evaluate_samples(
        self, model: Model, samples: Sequence[Sample], device: str, progress: ProgressCallback
    ) -> Iterator[SampleEvaluation]:
        import torch

        from napari_fedcell.models.network import prepare_for_inference

        network = prepare_for_inference(self.build_network(model.info), model.weights, "cpu")
        for sample in samples:
            predicted = CLASSES[network(torch.tensor(sample.data)[None, None]).argmax()]
            scores = {"accuracy": float(predicted == sample.category)}
            yield SampleEvaluation(scores, partial(self.render_ground_truth, sample))

    def render_ground_truth(self, sample: Sample) -> np.ndarray:
        return cv2.cvtColor((255 * sample.data.clip(0, 1)).astype(np.uint8), cv2.COLOR_GRAY2RGB)


TASK = FocusTask()
