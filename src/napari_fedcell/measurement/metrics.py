"""How well predicted labels match true ones, by pixels and by objects."""

from collections.abc import Mapping, Sequence

import numpy as np

from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import Pixels
from napari_fedcell.image.labels import convert_to_labels
from napari_fedcell.image.overlap import LabelOverlap, compute_overlap

METRIC_NAMES = (
    *("precision", "recall", "accuracy", "dice", "iou"),
    *("dice2", "aji", "aji_plus", "dq", "sq", "pq", "paired_iou", "ap50", "ap75", "ap90", "count_error"),
)


def compute_metrics(truth: Pixels, predicted: Pixels) -> dict[str, float]:
    """Compute all of `METRIC_NAMES` for one image or volume.

    Parameters
    ----------
    truth, predicted
        Label arrays of one shape, (Y, X) or (Z, Y, X).

    Returns
    -------
    dict
        If both are empty, every score is 1 and `count_error` is 0. Otherwise a ratio with a zero
        denominator is 0.
    """
    overlap = compute_overlap(
        convert_to_labels(truth, source="The truth"), convert_to_labels(predicted, source="The prediction")
    )
    true_count = len(overlap.first_labels)
    predicted_count = len(overlap.second_labels)
    count_error = {"count_error": float(abs(true_count - predicted_count))}
    if true_count == predicted_count == 0:
        return dict.fromkeys(METRIC_NAMES, 1.0) | count_error
    return _compute_pixel_scores(overlap) | _compute_object_scores(overlap) | count_error


def average_scores(scores: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """The mean over images of each metric."""
    if not scores:
        raise FedcellError("No image could be scored.")
    return {name: float(np.mean([image_scores[name] for image_scores in scores])) for name in scores[0]}


def _divide_or_zero(numerator: float, denominator: float) -> float:
    return float(numerator / denominator) if denominator else 0.0


def _compute_pixel_scores(overlap: LabelOverlap) -> dict[str, float]:
    true_area = overlap.first_areas.sum()
    predicted_area = overlap.second_areas.sum()
    intersection = overlap.intersection.sum()
    return {
        "precision": _divide_or_zero(intersection, predicted_area),
        "recall": _divide_or_zero(intersection, true_area),
        "accuracy": _divide_or_zero(
            overlap.pixel_count - true_area - predicted_area + 2 * intersection, overlap.pixel_count
        ),
        "dice": _divide_or_zero(2 * intersection, true_area + predicted_area),
        "iou": _divide_or_zero(intersection, true_area + predicted_area - intersection),
    }


def _compute_object_scores(overlap: LabelOverlap) -> dict[str, float]:
    iou = overlap.iou
    assigned = overlap.solve_assignment()
    object_count = len(overlap.first_labels) + len(overlap.second_labels)
    matched = iou[iou > 0.5]
    detection = _divide_or_zero(2 * len(matched), object_count)
    segmentation = _divide_or_zero(matched.sum(), len(matched))
    return {
        "dice2": _divide_or_zero(
            2 * overlap.intersection.sum(), (overlap.union + overlap.intersection).sum()
        ),
        "aji": _compute_aggregated_jaccard(overlap, overlap.find_best_pairs()),
        "aji_plus": _compute_aggregated_jaccard(overlap, assigned),
        "dq": detection,
        "sq": segmentation,
        "pq": detection * segmentation,
        "paired_iou": _divide_or_zero(iou[assigned].sum(), len(assigned)),
        **{
            f"ap{percent}": _compute_average_precision(overlap, iou >= percent / 100)
            for percent in (50, 75, 90)
        },
    }


def _compute_aggregated_jaccard(overlap: LabelOverlap, pairs: np.ndarray) -> float:
    unmatched = (
        np.delete(overlap.first_areas, overlap.first_indices[pairs]).sum()
        + np.delete(overlap.second_areas, overlap.second_indices[pairs]).sum()
    )
    return _divide_or_zero(overlap.intersection[pairs].sum(), overlap.union[pairs].sum() + unmatched)


def _compute_average_precision(overlap: LabelOverlap, is_match: np.ndarray) -> float:
    # From an IoU of 0.5 up an object has one match, unless it is split exactly in half: that counts once.
    match_count = (
        len(np.unique(overlap.first_indices[is_match]))
        + len(np.unique(overlap.second_indices[is_match]))
        - is_match.sum()
    )
    return _divide_or_zero(match_count, len(overlap.first_labels) + len(overlap.second_labels) - match_count)
