"""Estimating the cell diameter with a network that predicts only flows.

At a wrong scale, a network's flows contradict the outlines that they lead to. So small crops are segmented
at a few diameters, and the most consistent one is selected. Cells down to half the expected size are
measured accurately, so one trial is often enough.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from napari_fedcell.segmentation.masks import Flows, cluster_flow_endpoints, compute_flow_errors
from napari_fedcell.segmentation.probability import convert_to_probabilities
from napari_fedcell.segmentation.settings import SegmentSettings

PROBE_SIZE_DIAMETERS = 5.3
INITIAL_DIAMETER_PIXELS = 30.0
FALLBACK_DIAMETERS = (80.0, 16.0)
MIN_ESTIMATE_PIXELS = 9.0
MAX_ESTIMATE_PIXELS = 200.0
MAX_FLOW_ERROR = SegmentSettings().flow_threshold
MIN_AREA_PIXELS = SegmentSettings().min_size
SMALL_CELL_SIZE_FACTOR = 1.2
MAX_DIAMETER_PER_WIDTH = 1.4
MIN_ROD_FACTOR = 0.7
SMALL_TRIAL_PREFERENCE = 0.3  # exponent; a trial that is far too large takes a colony for a cell
CONFIDENCE_THRESHOLD = 0.2
SIMILARITY_TOLERANCE_OCTAVES = 0.4  # networks are trained on sizes that vary as much
MAX_OVERSIZE = 0.8  # octaves by which a trial may exceed the cells' size and still measure it
MAX_FINAL_MISMATCH = 0.55  # octaves; less is not worth a second pass over the image
REFINEMENT_FACTOR = 1.15  # a larger trial sees more cells


@dataclass(frozen=True)
class DiameterCandidate:
    """The result of a trial segmentation at `input_diameter`, in pixels."""

    input_diameter: float
    measured_diameter: float
    """The typical diameter of the consistent cells."""
    confidence: float
    """From 0 to 1: the fraction of the foreground that lies in such cells, and less if they are few."""

    @property
    def is_confident(self) -> bool:
        return self.confidence > CONFIDENCE_THRESHOLD

    @property
    def needs_second_pass(self) -> bool:
        """Whether a pass over the whole image clearly shows cells of another size than `input_diameter`."""
        return self.is_confident and not is_similar_diameter(
            self.input_diameter, self.measured_diameter, MAX_FINAL_MISMATCH
        )

    @property
    def ranking_score(self) -> float:
        agreement = math.exp(
            -((_compute_octave_distance(self.input_diameter, self.measured_diameter) / 2) ** 2)
        )
        return self.confidence * agreement / self.input_diameter**SMALL_TRIAL_PREFERENCE


def is_similar_diameter(first: float, second: float, octaves: float = SIMILARITY_TOLERANCE_OCTAVES) -> bool:
    return _compute_octave_distance(first, second) < octaves


def score_flows(crop_flows: Sequence[Flows]) -> DiameterCandidate:
    """Summarise the flows of one or more crops that were predicted at one diameter."""
    areas, sizes, weights, is_interior_cell = np.concatenate(
        [_measure_consistent_cells(flows) for flows in crop_flows], axis=1
    )
    input_diameter = crop_flows[0].diameter
    if not areas.size:
        return DiameterCandidate(input_diameter, input_diameter, 0.0)
    foreground = sum(float(convert_to_probabilities(flows.field[2]).sum()) for flows in crop_flows)
    confidence = areas @ weights / foreground * weights.sum() / (weights.sum() + 5)
    measured_diameter = np.clip(
        _compute_typical_size(sizes, is_interior_cell > 0), MIN_ESTIMATE_PIXELS, MAX_ESTIMATE_PIXELS
    )
    return DiameterCandidate(input_diameter, round(float(measured_diameter), 1), float(confidence))


def _compute_typical_size(sizes: np.ndarray, is_interior_cell: np.ndarray) -> float:
    if is_interior_cell.sum() < 3:  # cells that an edge cuts look smaller than they are
        return float(np.percentile(sizes, 75))
    # Among mixed sizes the small cells decide: they are lost when too small, the large ones seldom.
    # Weighting by size keeps fragments from passing for those.
    sorted_sizes = np.sort(sizes[is_interior_cell])
    small, median = sorted_sizes[
        np.searchsorted(sorted_sizes.cumsum(), np.array([0.2, 0.5]) * sorted_sizes.sum())
    ]
    return float(min(median, SMALL_CELL_SIZE_FACTOR * small))


def _measure_consistent_cells(flows: Flows) -> np.ndarray:
    """Of each consistent cell: area, size, a weight that falls with flow error, and if no edge cuts it."""
    labels = cluster_flow_endpoints(flows, 0.0)
    areas = np.bincount(labels.ravel())
    errors = compute_flow_errors(labels, flows)
    is_consistent = (areas >= MIN_AREA_PIXELS) & (areas <= flows.max_cell_area) & (errors < MAX_FLOW_ERROR)
    is_interior_cell = np.isin(
        np.arange(len(areas)), [*labels[[0, -1]].flat, *labels[:, [0, -1]].flat], invert=True
    )
    return np.array([areas, _measure_sizes(labels, areas), 1 - errors / MAX_FLOW_ERROR, is_interior_cell])[
        :, is_consistent
    ]


def _measure_sizes(labels: np.ndarray, areas: np.ndarray) -> np.ndarray:
    """By label, the equivalent diameter; less for rods, which merge when they are shown too thin."""
    values = labels.astype(np.float32)
    is_interior = (cv2.morphologyEx(values, cv2.MORPH_GRADIENT, np.ones((2, 2))) == 0) & (labels > 0)
    distances = cv2.distanceTransform(is_interior.view(np.uint8), cv2.DIST_L2, 5)
    radii = np.zeros(len(areas), np.float32)
    np.maximum.at(radii, labels[is_interior], distances[is_interior])
    diameters = np.sqrt(4 / math.pi * areas)
    return np.clip(MAX_DIAMETER_PER_WIDTH * (2 * radii + 1), MIN_ROD_FACTOR * diameters, diameters)


def search_diameter(
    score_diameter: Callable[[float], DiameterCandidate], prior: float | None, max_oversize: float
) -> float:
    """Try diameters until a confident trial measures about its input, and return the best measurement.

    `prior` is the model's own cell size. It is tried first, and its score counts double.
    A trial ends the search if its cells are at most `max_oversize` octaves smaller than it expected.
    """
    candidates: list[DiameterCandidate] = []

    def get_best_candidate() -> DiameterCandidate:
        return max(
            candidates,
            key=lambda candidate: candidate.ranking_score * (2 if candidate.input_diameter == prior else 1),
        )

    def has_converged() -> bool:
        return (
            get_best_candidate().is_confident
            and -max_oversize
            < math.log2(get_best_candidate().measured_diameter / get_best_candidate().input_diameter)
            < SIMILARITY_TOLERANCE_OCTAVES
        )

    def try_diameter(diameter: float) -> None:
        if not candidates or not (
            has_converged()
            or any(is_similar_diameter(diameter, candidate.input_diameter) for candidate in candidates)
        ):
            candidates.append(score_diameter(diameter))

    for diameter in (prior or INITIAL_DIAMETER_PIXELS, INITIAL_DIAMETER_PIXELS, *FALLBACK_DIAMETERS):
        try_diameter(diameter)
        if get_best_candidate().confidence > CONFIDENCE_THRESHOLD / 2:
            try_diameter(REFINEMENT_FACTOR * get_best_candidate().measured_diameter)
    try_diameter(REFINEMENT_FACTOR * get_best_candidate().measured_diameter)
    return (
        prior
        if prior and is_similar_diameter(get_best_candidate().measured_diameter, prior)
        else get_best_candidate().measured_diameter
    )


def _compute_octave_distance(first: float, second: float) -> float:
    return abs(math.log2(first / second))
