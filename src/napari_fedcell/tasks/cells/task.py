"""Cell segmentation as a `Task`."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from pydantic import Field

from napari_fedcell.datasets.dataset import Dataset, Sample, compute_pixel_digest
from napari_fedcell.datasets.labelled_images import (
    LabelledImage,
    compute_median_diameter,
    count_crops_per_image,
    describe_labelled_images,
    split_validation,
)
from napari_fedcell.datasets.splits import Fold
from napari_fedcell.measurement.metrics import METRIC_NAMES, compute_metrics
from napari_fedcell.measurement.morphology import measure_cells
from napari_fedcell.models.model import Model, ModelInfo
from napari_fedcell.segmentation.segmenter import Segmenter
from napari_fedcell.segmentation.settings import SegmentSettings
from napari_fedcell.segmentation.tiles import find_highest_contrast_window
from napari_fedcell.tasks.base import DatasetRequest, ModelPair, NetworkOptions, SampleEvaluation, Task
from napari_fedcell.tasks.cells.folds import create_folds, is_sufficient_hold_out
from napari_fedcell.tasks.cells.loading import CellDatasetLoader, load_labelled_images
from napari_fedcell.tasks.cells.scoring import (
    PairedPredictions,
    compare_labels,
    evaluate_cell_model,
    predict_labelled_images,
    restrict_to_reviewed_region,
)
from napari_fedcell.tasks.dataset_split import DatasetSplit
from napari_fedcell.training.comparison import ModelComparison, PairedEvaluation
from napari_fedcell.utils.progress import Progress, ProgressCallback
from napari_fedcell.utils.storage import Settings, validate_model

if TYPE_CHECKING:
    from torch import nn

    from napari_fedcell.reporting.report import ReportSection
    from napari_fedcell.training.loop import TrainingObjective

ELONGATED_FRACTION_THRESHOLD = 0.2
QUICK_RUN_CROP_PIXELS = 256
COUNT_COLUMNS = ("cells", "elongated", "true_cells", "true_elongated")
CellSample = Sample[LabelledImage]


class CellNetworkSettings(Settings):
    width: int = Field(default=32, ge=2, le=128)
    """Channels at the finest level."""


def parse_network_width(options: NetworkOptions) -> int:
    return validate_model(CellNetworkSettings, options, "In the network's settings, ").width


class CellTask(Task[LabelledImage]):
    metric_names: tuple[str, ...] = (*METRIC_NAMES, "loss", *COUNT_COLUMNS)
    primary_metrics: tuple[str, ...] = ("ap50", "pq", "dice")
    reads_metadata_table = False
    uses_crop_size = True

    def load_samples(
        self, directory: Path, options: NetworkOptions, progress: ProgressCallback
    ) -> list[CellSample]:
        return _create_samples(load_labelled_images(directory, options.get("channels", ()), progress))

    def load_dataset(self, request: DatasetRequest, progress: ProgressCallback) -> Dataset[LabelledImage]:
        loader = CellDatasetLoader(request.directory, request.channels, request.axes, request.info)
        samples = _create_samples(loader.load_images(progress))
        return Dataset(samples, loader.warnings, loader.channels)

    def split_samples(self, samples: Sequence[CellSample], fingerprints: Collection[int]) -> Fold[CellSample]:
        by_image = {sample.data: sample for sample in samples}
        training, validation = split_validation(_get_images(samples), fingerprints)
        return Fold([by_image[image] for image in training], [by_image[image] for image in validation])

    def create_folds(
        self, samples: Sequence[CellSample], validation: Sequence[CellSample], fingerprints: Collection[int]
    ) -> list[Fold[CellSample]]:
        if is_sufficient_hold_out(_get_images(validation)):
            return []
        folds = create_folds(_get_images(samples), fingerprints)
        return [Fold(_create_samples(fold.training), _create_samples(fold.validation)) for fold in folds]

    def describe_split(
        self, samples: Sequence[CellSample], validation: Sequence[CellSample], is_cross_validated: bool
    ) -> list[str]:
        return describe_labelled_images(
            _get_images(samples), _get_images(validation), is_cross_validated=is_cross_validated
        )

    def adapt_model_info(self, info: ModelInfo, training_data: Dataset[LabelledImage]) -> ModelInfo:
        images = _get_images(training_data.samples)
        changes = {
            "channels": training_data.channels,
            "trained_diameter": compute_median_diameter(images),
            "learned": tuple(sorted({*info.learned, *(image.checksum for image in images)})),
        }
        return info.model_copy(update=changes)

    def shrink_sample(self, sample: CellSample) -> CellSample:
        image = sample.data
        labels = image.labels if image.region is None else image.labels * image.region
        window = find_highest_contrast_window((labels > 0)[None].astype(np.float32), QUICK_RUN_CROP_PIXELS)
        region = None if image.region is None else image.region[window]
        return replace(
            sample, data=LabelledImage(image.name, image.plane[:, *window], image.labels[window], region)
        )

    def get_class_label(self, sample: CellSample) -> str:
        cell_count, elongated_count = _count_cells(sample.data.labels)
        return "elongated" if elongated_count > ELONGATED_FRACTION_THRESHOLD * cell_count else "circular"

    def create_model_info(self, options: NetworkOptions, samples: Sequence[CellSample]) -> ModelInfo:
        return ModelInfo(
            name="untrained", widths=tuple(parse_network_width(options) * 2**level for level in range(4))
        )

    def build_network(self, info: ModelInfo) -> "nn.Module":
        return info.get_architecture().build_network(info)

    def estimate_activation_size(self, info: ModelInfo, crop_size: int) -> int:
        return info.get_architecture().estimate_activation_size(info, crop_size)

    def create_objective(
        self, samples: Sequence[CellSample], model: Model, progress: ProgressCallback
    ) -> "TrainingObjective":
        from napari_fedcell.tasks.cells.boundary_objective import BoundaryCellObjective
        from napari_fedcell.tasks.cells.objective import CellObjective

        if model.info.get_architecture().predicts_boundary_and_size:
            return BoundaryCellObjective(_get_images(samples), model, progress)
        return CellObjective(_get_images(samples), model, progress)

    def compute_steps_per_epoch(
        self, samples: Sequence[CellSample], crop_size: int, batch_size: int
    ) -> float:
        return len(samples) * count_crops_per_image(crop_size) / batch_size

    def evaluate_samples(
        self, model: Model, samples: Sequence[CellSample], device: str, progress: ProgressCallback
    ) -> Iterator[SampleEvaluation]:
        from napari_fedcell.tasks.cells.objective import compute_image_loss

        images = _get_images(samples)
        predictions = predict_labelled_images(model, images, device, progress)
        for image, (truth, predicted, flows) in zip(images, predictions, strict=True):
            yield evaluate_prediction(image, truth, predicted, loss=compute_image_loss(image, flows.field))

    def evaluate_model(
        self, model: Model, samples: Sequence[CellSample], device: str, progress: ProgressCallback
    ) -> dict[str, float]:
        """Without the loss and the cell counts, which only a study needs."""
        return evaluate_cell_model(model, _get_images(samples), device, progress)

    def compare_models(
        self,
        baseline: Model,
        candidates: Iterable[tuple[Model, Sequence[CellSample]]],
        device: str,
        progress: ProgressCallback,
    ) -> PairedEvaluation | None:
        """Cell by cell, so that a few images suffice."""
        predictions = PairedPredictions()
        for candidate, validation in candidates:
            predictions.add_images(baseline, candidate, _get_images(validation), device, progress)
        return predictions.summarise_evaluation()

    def compare_evaluations(
        self,
        samples: Sequence[CellSample],
        before: Sequence[SampleEvaluation],
        after: Sequence[SampleEvaluation],
    ) -> ModelComparison:
        pairs = zip(before, after, strict=True)
        labels = [(*old.labels, new.labels[1]) for old, new in pairs if old.labels and new.labels]
        return compare_labels(labels)

    def render_ground_truth(self, sample: CellSample) -> np.ndarray:
        truth, _ = restrict_to_reviewed_region(sample.data, sample.data.labels)
        return _render_overlay(sample.data.plane, truth)

    def build_report_sections(
        self, scores: pd.DataFrame, pairs: Sequence[ModelPair]
    ) -> dict[str, "ReportSection"]:
        from napari_fedcell.reporting.report import ReportSection  # imports Matplotlib

        counts = scores.groupby("model", sort=False)[list(COUNT_COLUMNS)].mean()
        counts.loc["the labels"] = counts.iloc[0][["true_cells", "true_elongated"] * 2].to_numpy()
        table = {
            "cells an image": counts["cells"],
            "elongated, %": 100 * counts["elongated"] / counts["cells"],
        }
        text = (
            "These are over all images together. A cell is elongated if its spindle index is above 3. "
            "Cells that an edge cuts are counted too."
        )
        return {
            "counts": ReportSection("Cell counts and shapes", text, table=pd.DataFrame(table).reset_index())
        }


def evaluate_with_automatic_diameter(
    model: Model, samples: Sequence[CellSample], device: str, progress: ProgressCallback
) -> Iterator[SampleEvaluation]:
    """Segment with the default settings, as a user without labels does."""
    segmenter = Segmenter(model, device)
    for index, image in enumerate(_get_images(samples)):
        progress(Progress(index, len(samples), "Scoring the model"))
        predicted = segmenter.segment_plane(image.plane, SegmentSettings()).labels
        yield evaluate_prediction(image, *restrict_to_reviewed_region(image, predicted))


def evaluate_prediction(
    image: LabelledImage, truth: np.ndarray, predicted: np.ndarray, **extra_scores: float
) -> SampleEvaluation:
    counts = zip(COUNT_COLUMNS, _count_cells(predicted) + _count_cells(truth), strict=True)
    return SampleEvaluation(
        compute_metrics(truth, predicted) | extra_scores | dict(counts),
        partial(_render_overlay, image.plane, predicted),
        labels=(truth, predicted),
    )


def _render_overlay(plane: np.ndarray, labels: np.ndarray) -> np.ndarray:
    from napari_fedcell.reporting.figures import render_overlay  # training does not need Matplotlib

    return render_overlay(plane, labels)


def _count_cells(labels: np.ndarray) -> tuple[int, int]:
    phenotypes = measure_cells(labels, has_outlines=False)["phenotype"]
    return len(phenotypes), int((phenotypes == "elongated").sum())


def _get_images(samples: Iterable[CellSample]) -> list[LabelledImage]:
    return [sample.data for sample in samples]


def _create_samples(images: Iterable[LabelledImage]) -> list[CellSample]:
    return [
        Sample(
            image.name,
            image,
            compute_pixel_digest(image.plane),
            compute_pixel_digest(image.labels),
            file_name=image.file_name,
        )
        for image in images
    ]


def split_labelled_images(images: Iterable[LabelledImage]) -> DatasetSplit[LabelledImage]:
    """The split of images that are already in memory."""
    return DatasetSplit("cells", Dataset(_create_samples(images)))


TASK = CellTask()
