"""Scoring a trained arm, and the record of its results."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from napari_fedcell.datasets.dataset import Sample
from napari_fedcell.datasets.splits import group_by_site, group_samples
from napari_fedcell.models.model import Model
from napari_fedcell.reporting.figures import encode_png
from napari_fedcell.simulation.arm_setup import get_external_sites
from napari_fedcell.simulation.arm_training import ArmTrainer
from napari_fedcell.simulation.data import StudyData, subsample_by_site
from napari_fedcell.simulation.study import EXTERNAL_SITES_SUFFIX, PERSONALISED_SUFFIX, ArmKind, Study
from napari_fedcell.tasks.base import SampleEvaluation
from napari_fedcell.tasks.cells.task import evaluate_with_automatic_diameter
from napari_fedcell.tasks.registry import load_task
from napari_fedcell.utils.progress import ProgressCallback
from napari_fedcell.utils.storage import VersionedRecord, write_bytes

CURVE_SAMPLE_COUNT = 14
MAX_THUMBNAIL_COUNT = 8
THUMBNAIL_SIZE_PIXELS = 256
TableRow = dict[str, Any]
EvaluationCache = dict[tuple[str, Sample], SampleEvaluation]
"""By model digest and sample."""


class ArmResult(VersionedRecord):
    arm: str
    seed: int
    versions: dict[str, str]
    engine: str
    device: str
    threads: int
    steps: int
    seconds: float
    processor_seconds: float
    """CPU time of this process, which excludes Ray's workers."""
    megabytes: float
    network: dict[str, Any]
    kept_round: int
    rounds: list[TableRow]
    curve: list[TableRow]
    scores: list[TableRow]
    pictures: dict[str, dict[str, str]]
    """File names, by model and `get_thumbnail_key`."""


def get_evaluation_samples(study: Study, data: StudyData) -> list[Sample]:
    return getattr(data, study.score_on)


def select_thumbnail_samples(samples: Sequence[Sample]) -> list[Sample]:
    """Return the middle sample of each site and class."""
    groups = group_samples(samples, get_thumbnail_key)
    return [group[len(group) // 2] for group in groups.values()][:MAX_THUMBNAIL_COUNT]


def get_thumbnail_key(sample: Sample) -> str:
    return f"{sample.site}, {sample.category}" if sample.category else sample.site


def create_thumbnail(image: np.ndarray) -> np.ndarray:
    factor = min(1, THUMBNAIL_SIZE_PIXELS / max(image.shape[:2]))
    return cv2.resize(image, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)


class ArmEvaluator:
    """`cache` keeps the evaluations of untrained models, which are the same for every seed."""

    def __init__(
        self,
        study: Study,
        data: StudyData,
        trainer: ArmTrainer,
        device: str,
        progress: ProgressCallback,
        cache: EvaluationCache,
    ) -> None:
        self._cache = cache
        self._study = study
        self._data = data
        self._trainer = trainer
        self._device = device
        self._progress = progress
        self._setup = trainer.setup
        self._task = load_task(trainer.setup.task_name)
        self.thumbnail_files: dict[str, dict[str, str]] = {}

    def compute_score_rows(
        self, global_model: Model | None, client_models: Sequence[Model | None], directory: Path
    ) -> Iterator[TableRow]:
        """Yield a row for each model and sample. A client's model is scored on the client's site."""
        name = self._setup.arm.name
        all_samples = get_evaluation_samples(self._study, self._data)
        unused_samples = self._find_unused_samples(all_samples)
        samples = [sample for sample in all_samples if sample not in unused_samples]
        entries = [(name, "", global_model, samples)]
        client_model_name = name + PERSONALISED_SUFFIX if global_model else name
        for client, model in zip(self._setup.clients, client_models, strict=False):
            partition = client.partition
            entries.append(
                (client_model_name, partition.client_name, model, _filter_by_site(samples, partition.site))
            )
        if self._setup.arm.scores_outside:
            external_sites = get_external_sites(self._setup.arm, self._data)
            candidates = [*self._data.train, *self._data.validation]
            if self._study.score_on == "test":
                candidates += self._data.test
            external_samples = [sample for sample in candidates if sample.site in external_sites]
            external_samples += subsample_by_site(
                unused_samples, self._study.max_outside_cases or len(unused_samples)
            )
            entries.append((name + EXTERNAL_SITES_SUFFIX, "", global_model, external_samples))
        thumbnail_samples = select_thumbnail_samples(all_samples)
        for model_name, client_name, model, selected_samples in entries:
            if not (model and selected_samples):
                continue
            results = self._evaluate_samples(model, selected_samples)
            for sample, result in zip(selected_samples, results, strict=False):
                key = get_thumbnail_key(sample)
                if sample in thumbnail_samples and key not in self.thumbnail_files.setdefault(model_name, {}):
                    file_name = f"picture-{sum(map(len, self.thumbnail_files.values()))}.png"
                    write_bytes(
                        directory / file_name, encode_png(create_thumbnail(result.render_prediction()))
                    )
                    self.thumbnail_files[model_name][key] = file_name
                row_keys = {
                    "model": model_name,
                    "lab": client_name,
                    "site": sample.site,
                    "source": sample.source,
                }
                if global_model and client_name:
                    row_keys["choice"] = model.info.name
                yield row_keys | {"case": sample.name} | result.extra_columns | result.scores

    def _find_unused_samples(self, samples: Sequence[Sample]) -> list[Sample]:
        """The samples of the sites that the study leaves out with this seed."""
        if not (self._study.sites or self._study.one_site_per_seed):
            return []
        sites = self._study.select_sites(group_by_site(self._data.train), self._setup.plan.seed)
        return [sample for sample in samples if sample.site not in sites]

    def _evaluate_samples(self, model: Model, samples: Sequence[Sample]) -> Iterable[SampleEvaluation]:
        evaluate = self._task.evaluate_samples
        if self._study.automatic_diameter:
            evaluate = evaluate_with_automatic_diameter
        if self._setup.arm.kind != ArmKind.UNTRAINED:
            return evaluate(model, samples, self._device, self._progress)
        missing = [sample for sample in samples if (model.digest, sample) not in self._cache]
        for sample, result in zip(
            missing, evaluate(model, missing, self._device, self._progress), strict=False
        ):
            self._cache[model.digest, sample] = result
        return [self._cache[model.digest, sample] for sample in samples]

    def compute_learning_curve(self, initial_model: Model, rounds: Sequence[TableRow]) -> Iterator[TableRow]:
        """Yield the primary metric on validation samples, initially and after each of `curve_rounds`."""
        setup = self._setup
        samples = (
            self._data.validation
            if setup.keeps_best
            else subsample_by_site(self._data.validation, CURVE_SAMPLE_COUNT)
        )
        if not (samples and setup.curve_rounds):
            return
        samples_by_client = (
            [_filter_by_site(samples, client.partition.site) for client in setup.clients]
            if setup.arm.kind == ArmKind.ALONE
            else [samples]
        )
        for round_number in (0, *setup.curve_rounds):
            values = [
                result.scores[self._task.primary_metrics[0]]
                for client_index, selected_samples in enumerate(samples_by_client)
                for result in self._evaluate_samples(
                    self._trainer.load_checkpoint(round_number, client_index)
                    if round_number
                    else initial_model,
                    selected_samples,
                )
            ]
            steps = sum(row["steps"] for row in rounds if row["round"] <= round_number)
            yield {
                "round": round_number,
                "steps": steps,
                "score": self._task.primary_metrics[0],
                "value": np.mean(values).item(),
            }


def _filter_by_site(samples: Sequence[Sample], site: str | None) -> list[Sample]:
    return [sample for sample in samples if site in (None, sample.site)]
