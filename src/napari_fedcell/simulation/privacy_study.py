"""The study `cells-privacy`: what differential privacy costs one lab, and what it hides."""

import hashlib
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from napari_fedcell.datasets.dataset import Dataset, Sample
from napari_fedcell.errors import FedcellError
from napari_fedcell.federation.client.dataset_trainer import DatasetTrainer
from napari_fedcell.federation.client.private_trainer import PrivateDatasetTrainer
from napari_fedcell.federation.privacy.accounting import PrivacyLedger
from napari_fedcell.federation.protocol.plan import FederationPlan
from napari_fedcell.models.built_in import DEFAULT_MODEL_NAME
from napari_fedcell.models.model import Model
from napari_fedcell.models.store import load_model
from napari_fedcell.tasks.base import DatasetRequest
from napari_fedcell.tasks.dataset_split import DatasetSplit
from napari_fedcell.tasks.registry import load_task
from napari_fedcell.utils.progress import ProgressCallback
from napari_fedcell.utils.settings_files import apply_overrides
from napari_fedcell.utils.storage import Settings, VersionedRecord, validate_model

QUICK_SAMPLE_COUNT = 4


class PrivacyStudy(Settings):
    model: str = DEFAULT_MODEL_NAME
    channels: tuple[int | str, ...] = Field(default=(), max_length=2)
    epsilons: tuple[float, ...] = Field(default=(1, 3, 8), min_length=1, max_length=20)
    image_counts: tuple[Annotated[int, Field(ge=2)], ...] = Field(default=(10, 20), max_length=20)
    """The subsets that train besides all images. The remaining images are the audit's non-members."""
    repeats: int = Field(default=2, ge=1, le=100)
    """Of each private arm, whose noise cannot be seeded."""
    plan: dict[str, Any] = Field(default_factory=dict)
    privacy: dict[str, Any] = Field(default_factory=dict)
    is_trial: bool = False

    def create_plan(self, epsilon: float | None) -> FederationPlan:
        privacy = None if epsilon is None else self.privacy | {"epsilon": epsilon}
        fields = (
            {"local_epochs": 1, "anchoring": False} | self.plan | {"privacy": privacy, "strategy": "fedavg"}
        )
        return validate_model(FederationPlan, fields, "In the study's plan, ")


class PrivacyArm(Settings):
    image_count: int
    """0 for the starting model."""
    epsilon: float | None = None
    independent_files: bool = False
    repeat: int = 0

    @property
    def protected_unit(self) -> str:
        if self.epsilon is None:
            return "none"
        return "file" if self.independent_files else "source image"

    def describe_settings(self) -> str:
        privacy = f"epsilon {self.epsilon:g} for each {self.protected_unit}" if self.epsilon else "no privacy"
        return f"{self.image_count} images, {privacy}"


class PrivacyResult(VersionedRecord):
    arm: PrivacyArm
    source_count: int | None
    spent_epsilon: float | None
    test_scores: list[float]
    """The AP50 of each test image."""
    losses: list[float]
    """Of every training image, of which the first `arm.image_count` trained. Empty if all did."""


def create_privacy_study(overrides: Sequence[str], quick: bool) -> PrivacyStudy:
    quick_fields = {
        "is_trial": True,
        "epsilons": [1, 8],
        "image_counts": [QUICK_SAMPLE_COUNT // 2],
        "repeats": 1,
        "plan": {"rounds": 1, "crop_size": 64, "batch_size": 4},
    }
    fields = apply_overrides(quick_fields if quick else {}, overrides)
    return validate_model(PrivacyStudy, fields, "The study is not valid: ")


class PrivacyStudyRunner:
    """Trains each arm with a real lab's trainer. The server's mean of one update is that update."""

    def __init__(
        self, study: PrivacyStudy, site: Path, device: str, threads: int | None, progress: ProgressCallback
    ) -> None:
        self._study = study
        self._device = device
        self._threads = threads
        self._progress = progress
        self._plans = {epsilon: study.create_plan(epsilon) for epsilon in (None, *study.epsilons)}
        self._task = load_task("cells")
        self._model = load_model(study.model)
        self._training = self._load_samples(site / "train")
        self._test = self._load_samples(site / "test")
        if {sample.digest for sample in self._training} & {sample.digest for sample in self._test}:
            raise FedcellError(f"{site / 'train'} and {site / 'test'} contain the same image.")

    def run_arms(self, output_directory: Path, log_message: Callable[[str], None]) -> list[PrivacyResult]:
        """Results in `output_directory` are reused if the study, the model and the data are the same."""
        data_digests = [(sample.digest, sample.label_digest) for sample in (*self._training, *self._test)]
        results = []
        for arm in self._list_arms():
            inputs = (arm, self._plans[arm.epsilon], self._model.digest, data_digests)
            path = (
                output_directory / "arms" / f"{hashlib.sha256(ascii(inputs).encode()).hexdigest()[:16]}.json"
            )
            if not path.exists():
                self._run_arm(arm).write_json(path)
            results.append(PrivacyResult.read_json(path))
            log_message(f"{arm.describe_settings()}: AP50 {np.mean(results[-1].test_scores):.3f}")
        return results

    def _load_samples(self, directory: Path) -> list[Sample]:
        """In a seeded random order, so that members and non-members are exchangeable."""
        if not directory.is_dir():
            raise FedcellError(f"{directory} is missing. This study needs one site with train/ and test/.")
        request = DatasetRequest(directory, info=self._model.info, channels=self._study.channels)
        samples = list(self._task.load_dataset(request, self._progress).samples)
        samples = [samples[index] for index in np.random.default_rng(0).permutation(len(samples))]
        if self._study.is_trial:
            return [self._task.shrink_sample(sample) for sample in samples[:QUICK_SAMPLE_COUNT]]
        return samples

    def _list_arms(self) -> list[PrivacyArm]:
        study = self._study
        total_count = len(self._training)
        subset_counts = sorted({count for count in study.image_counts if count < total_count})
        arms = [PrivacyArm(image_count=count) for count in (0, *subset_counts, total_count)]
        for repeat in range(study.repeats):
            arms += [
                PrivacyArm(image_count=total_count, epsilon=epsilon, independent_files=by_file, repeat=repeat)
                for by_file in (False, True)
                for epsilon in study.epsilons
            ]
            arms += [
                PrivacyArm(
                    image_count=count, epsilon=max(study.epsilons), independent_files=True, repeat=repeat
                )
                for count in subset_counts
            ]
        return arms

    def _run_arm(self, arm: PrivacyArm) -> PrivacyResult:
        model = self._model
        plan = self._plans[arm.epsilon]
        source_count = spent_epsilon = None
        if plan.privacy:
            with tempfile.TemporaryDirectory() as directory:
                trainer = PrivateDatasetTrainer(
                    self._create_split(arm),
                    PrivacyLedger(Path(directory, "ledger.json")),
                    independent_files=arm.independent_files,
                    device=self._device,
                    threads=self._threads,
                )
                model = self._train_model(trainer, plan)
                source_count = len(trainer.sources)
                spent_epsilon = trainer.ledger.compute_spent_epsilon(plan.privacy.delta)
        elif arm.image_count:
            model = self._train_model(
                DatasetTrainer(self._create_split(arm), self._device, self._threads), plan
            )
        has_non_members = arm.image_count < len(self._training)
        return PrivacyResult(
            arm=arm,
            source_count=source_count,
            spent_epsilon=spent_epsilon,
            test_scores=self._evaluate_model(model, self._test, "ap50"),
            losses=self._evaluate_model(model, self._training, "loss") if has_non_members else [],
        )

    def _create_split(self, arm: PrivacyArm) -> DatasetSplit:
        split = DatasetSplit("cells", Dataset(self._training[: arm.image_count]))
        split.discard_validation()
        return split

    def _train_model(self, trainer: DatasetTrainer, plan: FederationPlan) -> Model:
        model = self._model
        for round_number in range(1, plan.rounds + 1):
            model = Model(
                model.info, trainer.train_round(model, plan, round_number, 1, self._progress).weights
            )
        return model

    def _evaluate_model(self, model: Model, samples: Sequence[Sample], metric: str) -> list[float]:
        evaluations = self._task.evaluate_samples(model, samples, self._device, self._progress)
        return [evaluation.scores[metric] for evaluation in evaluations]
