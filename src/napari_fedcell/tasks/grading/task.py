"""Grading as a task: its samples, network, scores and predictions."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from torch import nn

from napari_fedcell.datasets.dataset import Exclusion, Sample, compute_pixel_digest, create_excluded_sample
from napari_fedcell.errors import FedcellError
from napari_fedcell.models.model import Model, ModelInfo
from napari_fedcell.models.network import initialise_model, prepare_for_inference
from napari_fedcell.reporting.report import ReportSection
from napari_fedcell.tasks.base import ModelPair, NetworkOptions, SampleEvaluation, Task
from napari_fedcell.tasks.built_in_specs import GRADING_SPEC
from napari_fedcell.tasks.grading import heat_map, quality
from napari_fedcell.tasks.grading.dataset import ImageEntry, open_dataset
from napari_fedcell.tasks.grading.frozen import CachedClassifier, FeatureObjective
from napari_fedcell.tasks.grading.network import (
    GradingSettings,
    build_classifier,
    build_pretrained_classifier,
)
from napari_fedcell.tasks.grading.objective import GradingObjective, TissueTile, classify_tiles
from napari_fedcell.tasks.grading.slides import SLIDE_SUFFIXES, TILE_IMAGE_SUFFIXES, open_tiling
from napari_fedcell.tasks.grading.statistics import build_grading_sections
from napari_fedcell.tasks.prediction import PredictFunction, Prediction
from napari_fedcell.utils.progress import Progress, ProgressCallback
from napari_fedcell.utils.storage import validate_model
from napari_fedcell.utils.text import format_count

MAX_TRAINING_TILES = 30_000
MAX_TILES_PER_SLIDE = 100  # or one slide would outweigh a hundred patients
TileSample = Sample[TissueTile]


class GradingTask(Task[TissueTile]):
    metric_names: tuple[str, ...] = ("accuracy", "loss")
    primary_metrics: tuple[str, ...] = ("accuracy",)
    sample_noun = "tile"
    input_suffixes: tuple[str, ...] = (*TILE_IMAGE_SUFFIXES, *SLIDE_SUFFIXES)

    def load_samples(
        self, directory: Path, options: NetworkOptions, progress: ProgressCallback
    ) -> list[TileSample]:
        settings = _parse_settings(options)
        tile_count = 0
        samples: list[TileSample] = []
        with open_dataset(directory, settings.classes, progress) as entries:
            for index, entry in enumerate(entries):
                progress(Progress(index, len(entries), "Reading and checking the tiles"))
                image_samples = list(_read_samples(entry, settings))
                samples += image_samples
                tile_count += sum(sample.data is not None for sample in image_samples)
                if tile_count > MAX_TRAINING_TILES:
                    raise FedcellError(
                        f"{directory} holds over {MAX_TRAINING_TILES:,} tiles. Train on a subset."
                    )
        return samples

    def mark_duplicates(self, samples: list[TileSample]) -> list[TileSample]:
        """The first of some near-duplicates stays usable, unless their classes differ."""
        usable = [sample for sample in samples if not sample.exclusion]
        details = {}
        for index, original_index in quality.find_duplicates([sample.data.pixels for sample in usable]):
            duplicate = usable[index]
            original = usable[original_index]
            details[duplicate] = f"of {original.name}"
            if duplicate.category != original.category:
                details[original] = f"of {duplicate.name}, in another class"
        return [
            replace(sample, exclusion=Exclusion(quality.Defect.DUPLICATE, details[sample]))
            if sample in details
            else sample
            for sample in samples
        ]

    def describe_samples(self, samples: Sequence[TileSample]) -> list[str]:
        counts = sorted(Counter(sample.category for sample in samples).items())
        patients = format_count(len({sample.source for sample in samples}), "case")
        classes = ", ".join(f"{name} {count:,}" for name, count in counts)
        text = f"{format_count(len(samples), 'tile')} of {patients}: {classes}."
        slide_tile_count = sum(sample.file_name != sample.name for sample in samples)
        if slide_tile_count:
            text += f" Of them, {slide_tile_count:,} are cut from slides,"
            text += f" at most {MAX_TILES_PER_SLIDE} from each."
        return [text]

    def create_model_info(self, options: NetworkOptions, samples: Sequence[TileSample]) -> ModelInfo:
        categories = sorted({sample.category for sample in samples})
        settings = _parse_settings({**options, "classes": options.get("classes") or categories})
        if len(settings.classes) < 2:
            raise FedcellError("Grading needs at least two classes. Name them, as in --classes A,B,C.")
        if samples and (missing := set(settings.classes) - set(categories)):
            raise FedcellError(f"There is no usable tile of the class '{min(missing)}' to train on.")
        return ModelInfo(
            name="pretrained",
            architecture=GRADING_SPEC.architecture,
            settings=settings.model_dump(mode="json"),
        )

    def create_model(self, options: NetworkOptions, seed: int, samples: Sequence[TileSample] = ()) -> Model:
        info = self.create_model_info(options, samples)
        return initialise_model(
            info, partial(build_pretrained_classifier, _parse_settings({**options, **info.settings})), seed
        )

    def build_network(self, info: ModelInfo) -> nn.Module:
        return build_classifier(_parse_settings(info.settings))

    def estimate_activation_size(self, info: ModelInfo, crop_size: int) -> int:
        return 16 * sum(size**2 for size in _parse_settings(info.settings).stream_sizes)

    def create_objective(
        self, samples: Sequence[TileSample], model: Model, progress: ProgressCallback
    ) -> GradingObjective:
        settings = _parse_settings(model.info.settings)
        objective_type = FeatureObjective if settings.frozen else GradingObjective
        return objective_type(
            [sample.data for sample in samples], _get_class_indices(samples, settings, model), settings
        )

    def compute_steps_per_epoch(
        self, samples: Sequence[TileSample], crop_size: int, batch_size: int
    ) -> float:
        return len(samples) / batch_size

    def evaluate_samples(
        self, model: Model, samples: Sequence[TileSample], device: str, progress: ProgressCallback
    ) -> Iterator[SampleEvaluation]:
        settings = _parse_settings(model.info.settings)
        predictions = _classify_samples(model, settings, samples, device)
        class_indices = _get_class_indices(samples, settings, model)
        for index, sample in enumerate(samples):
            progress(Progress(index, len(samples), "Scoring the model"))
            probabilities = next(predictions)
            predicted = settings.classes[probabilities.argmax()]
            loss = -math.log(max(probabilities[class_indices[index]], 1e-9))
            yield SampleEvaluation(
                {"accuracy": float(predicted == sample.category), "loss": loss},
                partial(_add_caption, sample.data.pixels, predicted),
                {
                    "truth": sample.category,
                    "predicted": predicted,
                    "magnification": sample.data.magnification,
                },
            )

    def render_ground_truth(self, sample: TileSample) -> np.ndarray:
        return sample.data.pixels if sample.exclusion else _add_caption(sample.data.pixels, sample.category)

    def build_report_sections(
        self, scores: pd.DataFrame, pairs: Sequence[ModelPair]
    ) -> dict[str, ReportSection]:
        return build_grading_sections(scores)

    def get_input_name(self, path: Path) -> str | None:
        return None if path.stem.endswith(heat_map.HEAT_MAP_SUFFIX) else path.stem

    def create_predict_function(self, model: Model, device: str) -> PredictFunction:
        network = prepare_for_inference(self.build_network(model.info), model.weights, device)
        return partial(_predict_file, network, _parse_settings(model.info.settings))


def _parse_settings(options: NetworkOptions) -> GradingSettings:
    return validate_model(GradingSettings, options, "In the network's settings, ")


def _classify_samples(
    model: Model, settings: GradingSettings, samples: Sequence[TileSample], device: str
) -> Iterator[np.ndarray]:
    if settings.frozen:
        classifier = CachedClassifier(settings, model)
        prepare_for_inference(classifier, model.weights, device)
        return classifier.classify_tiles(sample.data for sample in samples)
    network = prepare_for_inference(build_classifier(settings), model.weights, device)
    return classify_tiles(network, settings, (sample.data.pixels for sample in samples))


def _get_class_indices(samples: Sequence[TileSample], settings: GradingSettings, model: Model) -> list[int]:
    if unknown := {sample.category for sample in samples} - set(settings.classes):
        raise FedcellError(
            f"'{model.info.name}' has no class '{min(unknown)}': {', '.join(settings.classes)}."
        )
    return [settings.classes.index(sample.category) for sample in samples]


def _read_samples(entry: ImageEntry, settings: GradingSettings) -> Iterator[TileSample]:
    if entry.exclusion:
        yield create_excluded_sample(entry.name, entry.exclusion)
        return
    with open_tiling(entry.path, settings.tile_micrometres) as tiling:
        count = len(tiling.tile_positions)
        if not count:
            yield create_excluded_sample(entry.name, Exclusion(quality.Defect.NO_TISSUE))
        selected_indices = np.linspace(0, count - 1, min(count, MAX_TILES_PER_SLIDE), dtype=int)
        for row, column in tiling.tile_positions[selected_indices]:
            pixels = tiling.read_tile(row, column)
            is_single_tile = tiling.grid_shape == (1, 1)
            yield Sample(
                entry.name if is_single_tile else f"{entry.name}, row {row}, column {column}",
                TissueTile(pixels, entry.magnification),
                compute_pixel_digest(pixels),
                entry.grade,
                source=entry.case_id,
                file_name=entry.name,
                category=entry.grade,
                exclusion=quality.detect_defect(pixels),
            )


def _predict_file(
    network: nn.Module, settings: GradingSettings, path: Path, progress: ProgressCallback
) -> Prediction:
    with open_tiling(path, settings.tile_micrometres) as tiling:
        defects: list[Exclusion | None] = []

        def iter_usable_tiles() -> Iterator[np.ndarray]:
            for index, position in enumerate(tiling.tile_positions):
                progress(Progress(index, len(tiling.tile_positions), "Grading the tiles"))
                pixels = tiling.read_tile(*position)
                defects.append(quality.detect_defect(pixels))
                if not defects[-1]:
                    yield pixels

        predictions = list(classify_tiles(network, settings, iter_usable_tiles()))
    if not predictions:
        raise FedcellError(
            f"{path} cannot be graded ({defects[0] if defects else quality.Defect.NO_TISSUE})."
        )
    probabilities = np.full((len(defects), len(settings.classes)), np.nan, np.float32)
    probabilities[[defect is None for defect in defects]] = predictions
    reasons = [str(defect or "") for defect in defects]
    grade_map = heat_map.HeatMap(path.stem, settings.classes, tiling, probabilities, reasons)
    row = grade_map.compute_summary()
    return Prediction(
        row,
        f"{row['grade']}, from {format_count(len(predictions), 'tile')}",
        grade_map.create_layers,
        grade_map.create_writers(),
        grade_map.create_legend(),
    )


def _add_caption(pixels: np.ndarray, text: str) -> np.ndarray:
    image = cv2.resize(pixels, (224, 224))
    image[-26:] = 255
    caption = text.encode("ascii", "replace").decode()[-22:]
    return cv2.putText(image, caption, (4, 216), cv2.FONT_HERSHEY_SIMPLEX, 0.55, (0, 0, 0), 1, cv2.LINE_AA)


TASK = GradingTask()
