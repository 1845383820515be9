"""A lab's labelled data, split for training and validation. Local and federated training both use it."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Generic

from napari_fedcell.datasets.dataset import Dataset, Sample, SampleT, compute_pixel_digest
from napari_fedcell.datasets.labelled_images import LabelledImage
from napari_fedcell.datasets.splits import Fold
from napari_fedcell.datasets.strips import Strip, StripsByChecksum, plan_strips, split_at_strip
from napari_fedcell.image.image import Channels
from napari_fedcell.models.model import Model, ModelInfo
from napari_fedcell.models.training_record import read_fingerprints
from napari_fedcell.tasks.base import DatasetRequest, Task
from napari_fedcell.tasks.registry import get_task_name, load_task
from napari_fedcell.utils.progress import ProgressCallback, ignore_progress

if TYPE_CHECKING:
    from napari_fedcell.training.loop import TrainingObjective


class DatasetSplit(Generic[SampleT]):
    """A dataset bound to its task.

    Parameters
    ----------
    task_name
        A key of `TASK_SPECS`.
    dataset
        The usable samples.
    fingerprints
        Of the samples that the initial model trained on, which would favour it in validation.
    """

    def __init__(self, task_name: str, dataset: Dataset[SampleT], fingerprints: Collection[int] = ()) -> None:
        self.task_name = task_name
        self.task: Task[SampleT] = load_task(task_name)
        self.samples = dataset.samples
        self._dataset = dataset
        self._fingerprints = fingerprints
        self._folds: Sequence[Fold[Sample[SampleT]]] = ()
        split = self.task.split_samples(self.samples, fingerprints)
        self.training = split.training
        self.validation = split.validation
        self._strips: dict[int, Strip] = {}

    @property
    def has_strips(self) -> bool:
        return bool(self._strips)

    @property
    def unseen_validation(self) -> Sequence[Sample[SampleT]]:
        """The part of `validation` that the initial model has not trained on."""
        trained = set(self._fingerprints) - set(self._strips)
        return [sample for sample in self.validation if trained.isdisjoint(_get_checksums([sample]))]

    def discard_validation(self) -> None:
        """Train on all samples."""
        self.training = self.samples
        self.validation = []

    def hold_out_regions(self, previous: StripsByChecksum | None = None) -> None:
        """If no image is held out, hold out a strip of each. A federation cannot be rerun for each fold.

        `previous` has the strips of earlier rounds, which take precedence over the fingerprints.
        """
        images = [sample.data for sample in self.samples if isinstance(sample.data, LabelledImage)]
        if self.validation or not images:
            return
        strips = plan_strips(images, {**dict.fromkeys(self._fingerprints), **(previous or {})})
        training: list[Sample] = []
        validation: list[Sample] = []
        samples: Sequence[Sample] = self.samples
        for sample, image in zip(samples, images, strict=True):
            strip = strips[image.checksum]
            training_part, validation_part = split_at_strip(image, strip)
            training.append(replace(sample, data=training_part))
            if strip and validation_part:
                validation.append(replace(sample, data=validation_part))
                self._strips[image.checksum] = strip
        self.training = training
        self.validation = validation

    def get_training_strips(self) -> StripsByChecksum:
        return {checksum: self._strips.get(checksum) for checksum in _get_checksums(self.training)}

    def compute_training_digest(self) -> str:
        """It changes with the pixels, labels or reviewed regions that train, and not with their names."""
        digests = []
        for sample in self.training:
            region = sample.data.region if isinstance(sample.data, LabelledImage) else None
            region_digest = "" if region is None else compute_pixel_digest(region)
            digests.append(sample.digest + sample.label_digest + region_digest)
        return hashlib.sha256(" ".join(sorted(digests)).encode()).hexdigest()

    @staticmethod
    def has_trained_on(info: ModelInfo, samples: Sequence[Sample]) -> bool:
        return not read_fingerprints(info).isdisjoint(_get_checksums(samples))

    def prepare_cross_validation(self) -> Sequence[Fold[Sample[SampleT]]]:
        """If `validation` is too small to compare models on, train on all samples and return folds."""
        if not self._folds:
            self._folds = self.task.create_folds(self.samples, self.validation, self._fingerprints)
        if self._folds:
            self.discard_validation()
        return self._folds

    def describe_data(self) -> list[str]:
        """What trains, what is held out and what is excluded. It names files, so it stays in the lab."""
        lines = self.task.describe_split(self.samples, self.validation, bool(self._folds))
        return [*lines, *self._dataset.warnings]

    def create_objective(self, model: Model, progress: ProgressCallback) -> "TrainingObjective":
        return self.task.create_objective(self.training, model, progress)

    def evaluate_model(self, model: Model, device: str, progress: ProgressCallback) -> dict[str, float]:
        """Mean scores over `validation`, which must not be empty."""
        return self.task.evaluate_model(model, self.validation, device, progress)

    def adapt_model_info(self, info: ModelInfo) -> ModelInfo:
        """`info` with the prediction defaults that suit `training`."""
        return self.task.adapt_model_info(info, replace(self._dataset, samples=self.training))


def _get_checksums(samples: Sequence[Sample]) -> list[int]:
    return [sample.data.checksum for sample in samples if isinstance(sample.data, LabelledImage)]


def load_dataset_split(
    directory: Path,
    info: ModelInfo,
    channels: Channels = (),
    axes: str | None = None,
    progress: ProgressCallback = ignore_progress,
) -> DatasetSplit:
    """The data in `directory`, read as the model `info` needs them."""
    task_name = get_task_name(info)
    request = DatasetRequest(directory, info.settings, info, channels, axes)
    return DatasetSplit(
        task_name, load_task(task_name).load_dataset(request, progress), read_fingerprints(info)
    )
