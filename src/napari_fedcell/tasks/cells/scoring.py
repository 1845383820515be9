"""How well a model segments labelled images."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from napari_fedcell.datasets.labelled_images import LabelledImage
from napari_fedcell.image.overlap import compute_overlap
from napari_fedcell.measurement.metrics import average_scores, compute_metrics
from napari_fedcell.measurement.shape_bias import SpindleIndexSamples
from napari_fedcell.models.model import Model
from napari_fedcell.segmentation.masks import Flows, compute_masks
from napari_fedcell.segmentation.segmenter import Segmenter
from napari_fedcell.segmentation.settings import MIN_DIAMETER_PIXELS, SegmentSettings
from napari_fedcell.training.comparison import (
    MIN_SAMPLE_COUNT,
    ModelComparison,
    PairedEvaluation,
    compare_outcomes,
)
from napari_fedcell.utils.progress import Progress, ProgressCallback, ignore_progress
from napari_fedcell.utils.text import format_count

SATURATED_AP50 = 0.9


def evaluate_cell_model(
    model: Model,
    images: Sequence[LabelledImage],
    device: str = "auto",
    progress: ProgressCallback = ignore_progress,
) -> dict[str, float]:
    """Every metric as a mean over the images, each segmented at the diameter of its own labels."""
    return average_scores(
        [
            compute_metrics(truth, predicted)
            for truth, predicted, _ in predict_labelled_images(model, images, device, progress)
        ]
    )


class PairedPredictions:
    """Collects how a baseline and a candidate segment the same held-out cells."""

    def __init__(self) -> None:
        self.baseline_scores: list[dict[str, float]] = []
        self.candidate_scores: list[dict[str, float]] = []
        self._outcomes: dict[int, list[np.ndarray]] = {50: [], 75: []}
        self._cell_count = 0
        self._spindle_indices = SpindleIndexSamples()

    def add_images(
        self,
        baseline: Model,
        candidate: Model,
        images: Sequence[LabelledImage],
        device: str,
        progress: ProgressCallback,
    ) -> None:
        predictions = [
            predict_labelled_images(model, images, device, progress) for model in (baseline, candidate)
        ]
        for (truth, before, _), (_, after, _) in zip(*predictions, strict=True):
            self.add_labels(truth, before, after)

    def add_labels(self, truth: np.ndarray, before: np.ndarray, after: np.ndarray) -> None:
        if not truth.any():
            return
        self.baseline_scores.append(compute_metrics(truth, before))
        self.candidate_scores.append(compute_metrics(truth, after))
        self._spindle_indices.add_pair(truth, after, {})
        self._cell_count += np.unique(truth[truth > 0]).size
        for percent, clusters in self._outcomes.items():
            clusters.append(_tabulate_outcomes(truth, before, after, percent / 100))

    def compare_models(self) -> ModelComparison | None:
        """By AP50, or by AP75 where both models find nearly every cell and only outlines can differ."""
        if not self._cell_count:
            return None
        comparison = compare_outcomes(self._outcomes[50], "AP50", self._cell_count, "cell")
        if SATURATED_AP50 <= comparison.before <= comparison.after and not comparison.is_better:
            return compare_outcomes(self._outcomes[75], "AP75", self._cell_count, "cell")
        return comparison

    def summarise_evaluation(self) -> PairedEvaluation | None:
        comparison = self.compare_models()
        if comparison is None:
            return None
        return PairedEvaluation(
            average_scores(self.baseline_scores),
            average_scores(self.candidate_scores),
            comparison,
            self._describe_shape_bias(),
        )

    def _describe_shape_bias(self) -> list[str]:
        """Overlap scores do not show masks that are systematically too round or too thin."""
        bias = self._spindle_indices.compute_bias()["spindle_index_bias"]
        if len(self._spindle_indices.truth) < MIN_SAMPLE_COUNT or math.isnan(bias):
            return []
        cells = format_count(len(self._spindle_indices.truth), "labelled cell")
        return [f"The mean spindle index of its masks differs by {bias:+.1%} from that of {cells}."]


def compare_labels(images: Sequence[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> ModelComparison:
    """Compare by AP50. Each image has its true labels, then the baseline's and the candidate's."""
    clusters = [_tabulate_outcomes(*labels, 0.5) for labels in images if labels[0].any()]
    cell_count = sum(np.unique(truth[truth > 0]).size for truth, _, _ in images)
    return compare_outcomes(clusters, "AP50", cell_count, "cell")


def _tabulate_outcomes(
    truth: np.ndarray, before: np.ndarray, after: np.ndarray, min_iou: float
) -> np.ndarray:
    """Rows for `compare_outcomes`: one for each true cell, and one for each false cell in the background."""
    columns = []
    background_predictions = []
    for predicted in (before, after):
        overlap = compute_overlap(truth, predicted)
        matches = np.zeros(len(overlap.first_labels))
        denominators = np.ones(len(overlap.first_labels))
        assigned: set[int] = set()
        for pair in np.argsort(-overlap.iou, kind="stable"):
            cell = overlap.first_indices[pair]
            if overlap.second_indices[pair] in assigned:
                continue
            assigned.add(overlap.second_indices[pair])
            if overlap.iou[pair] >= min_iou and not matches[cell]:
                matches[cell] = 1
            else:  # a false positive on a cell is not independent of that cell's outcome
                denominators[cell] += 1
        columns += [matches, denominators]
        unassigned = np.delete(overlap.second_labels, list(assigned))
        background_predictions.append(predicted * np.isin(predicted, unassigned))
    false_positives = compute_overlap(background_predictions[0], background_predictions[1])
    shared_count = int((false_positives.iou > 0.5).sum())
    counts = [
        len(false_positives.first_labels) - shared_count,
        len(false_positives.second_labels) - shared_count,
        shared_count,
    ]
    background_rows = np.repeat([[0, 1, 0, 0], [0, 0, 0, 1], [0, 1, 0, 1]], counts, axis=0)
    return np.vstack([np.column_stack(columns), background_rows])


def count_reviewed_cells(images: Sequence[LabelledImage]) -> int:
    labels = (
        image.labels if image.region is None else _restrict_labels(image.labels, image.region)
        for image in images
    )
    return sum(np.unique(plane[plane > 0]).size for plane in labels)


def predict_labelled_images(
    model: Model, images: Sequence[LabelledImage], device: str, progress: ProgressCallback
) -> Iterator[tuple[np.ndarray, np.ndarray, Flows]]:
    """Of each image's reviewed part, the true and the predicted labels; and the network's flows."""
    segmenter = Segmenter(model, device)
    for index, image in enumerate(images):
        progress(Progress(index, len(images), "Scoring the model"))
        flows = segmenter.predict_flows(image.plane, get_ground_truth_diameter(image, model))
        yield *restrict_to_reviewed_region(image, compute_masks(flows, SegmentSettings())), flows


def get_ground_truth_diameter(image: LabelledImage, model: Model) -> float:
    return max(image.diameter or model.info.trained_diameter or model.info.diameter, MIN_DIAMETER_PIXELS)


def restrict_to_reviewed_region(image: LabelledImage, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The true and the predicted labels, where the true ones are complete."""
    if image.region is None:
        return image.labels, predicted
    return _restrict_labels(image.labels, image.region), _restrict_labels(predicted, image.region)


def _restrict_labels(labels: np.ndarray, region: np.ndarray) -> np.ndarray:
    """The parts inside the region of the cells that lie mostly there."""
    values, index, areas = np.unique(labels, return_inverse=True, return_counts=True)
    mostly_inside = 2 * np.bincount(index[region], minlength=len(values)) >= areas
    return labels * (mostly_inside[index] & region)
