"""List the hypotheses worth scoring. Events other than a link are sought only around unexplained cells."""

import numpy as np

from napari_fedcell.tracking.cells import compute_squared_norms
from napari_fedcell.tracking.detection import Detections
from napari_fedcell.tracking.hypotheses import MAX_GAP, Event, Hypotheses, concatenate_hypotheses
from napari_fedcell.tracking.link_model import compute_step_squares, measure_links
from napari_fedcell.tracking.repair_proposals import propose_merges, propose_splits
from napari_fedcell.tracking.search import CellIndex, list_pairs, unite_pairs
from napari_fedcell.tracking.sequence_model import SequenceModel

_CANDIDATE_COUNT = 10
_SEARCH_DISTANCE_STEPS = 4
_MIN_IOU = 0.1
_OVERLAP_WEIGHT = 2.5

_MAX_DAUGHTER_SIZE_RATIO = 5


class HypothesisGenerator:
    """Proposes and scores hypotheses with the current parameters of `model`."""

    def __init__(self, detections: Detections, model: SequenceModel) -> None:
        self._model = model
        self._cells = cells = model.cells
        search_distance = _SEARCH_DISTANCE_STEPS * model.links.step.scales.max()
        nearest = model.index.find_nearest(
            cells.frames + 1, cells.centroids, _CANDIDATE_COUNT, search_distance
        )
        overlap_pairs = detections.overlap_pairs.T
        self._pairs = unite_pairs(
            list_pairs(np.arange(len(cells)), nearest), overlap_pairs[:, detections.overlap_ious > _MIN_IOU]
        )
        self._features = measure_links(cells, self._pairs[0], cells, self._pairs[1])
        self._pair_keys = np.append(self._pairs[0] * len(cells) + self._pairs[1], len(cells) ** 2)
        is_listed = detections.overlap_ious > _MIN_IOU
        self._ious = np.zeros(self._pairs.shape[1])
        self._ious[self._find_pairs(overlap_pairs[:, is_listed])] = detections.overlap_ious[is_listed]
        self._typical_iou = 0.0
        self._is_open_source = np.zeros(len(cells), bool)
        self._is_open_target = np.zeros(len(cells), bool)

    def propose_hypotheses(self) -> Hypotheses:
        """All hypotheses, starting with the links between nearby cells of consecutive frames."""
        model = self._model
        scores = model.links.compute_log_densities(self._features, model.predict_velocities(*self._pairs))
        scores += self._score_overlaps(self._ious)
        nearby_links = self._model.create_hypotheses(
            Event.LINK, self._pairs[:1], self._pairs[1:], scores, -np.inf
        )
        open_sources = np.flatnonzero(self._is_open_source)
        open_targets = np.flatnonzero(self._is_open_target)
        source_index = CellIndex(self._cells, open_sources)
        target_index = CellIndex(self._cells, open_targets)
        isolated = np.flatnonzero(self._is_open_source & self._is_open_target)
        distant_links = self._propose_distant_links(open_sources, target_index)
        artefact_scores = model.log_rates[Event.ARTEFACT] + model.appearance_scores[isolated]
        return concatenate_hypotheses(
            [
                nearby_links,
                distant_links,
                self._propose_divisions(open_sources, open_targets, target_index),
                *propose_splits(model, open_targets, source_index, target_index),
                *propose_merges(model, distant_links),
                self._model.create_hypotheses(
                    Event.ARTEFACT, isolated[None], isolated[None], artefact_scores
                ),
            ]
        )

    def mark_open_cells(self, probabilities: np.ndarray) -> None:
        """Mark the cells without a probable link that has an ordinary step and change of size."""
        model = self._model
        weights = probabilities[: len(self._ious)]
        self._typical_iou = self._ious @ weights / (weights.sum() + 1)
        step_squares = compute_step_squares(self._features, model.predict_velocities(*self._pairs))
        is_ordinary = model.links.step.compute_squared_distances(step_squares) < 12
        is_ordinary &= np.abs(self._features.size_changes - model.links.growth) < 0.25
        sources, targets = self._pairs[:, is_ordinary & (weights > 0.9)]
        self._is_open_source = np.bincount(sources, minlength=len(self._cells)) == 0
        self._is_open_target = np.bincount(targets, minlength=len(self._cells)) == 0
        self._is_open_source &= self._cells.frames < self._cells.frames[-1]
        self._is_open_target &= self._cells.frames > self._cells.frames[0]

    def _find_pairs(self, pairs: np.ndarray) -> np.ndarray:
        """The index of each pair among the nearby pairs, or -1."""
        keys = pairs[0] * len(self._cells) + pairs[1]
        indices = np.searchsorted(self._pair_keys, keys)
        return np.where(self._pair_keys[indices] == keys, indices, -1)

    def _score_overlaps(self, ious: np.ndarray | float) -> np.ndarray | float:
        """Overlap counts in proportion to how much linked cells usually overlap."""
        return _OVERLAP_WEIGHT * self._typical_iou * (ious - self._typical_iou)

    def _predict_positions(self, rows: np.ndarray, gap: int) -> np.ndarray:
        return self._cells.centroids[rows] + gap * self._model.forward_velocities[rows]

    def _propose_distant_links(self, open_sources: np.ndarray, target_index: CellIndex) -> Hypotheses:
        """Links beyond the search distance, and across gaps."""
        cells = self._cells
        frames = cells.frames[open_sources]
        nearest = [
            target_index.find_nearest(
                frames + gap, self._predict_positions(open_sources, gap), 6 if gap < 3 else 3
            )
            for gap in range(1, MAX_GAP + 1)
        ]
        pairs = list_pairs(open_sources, np.hstack(nearest))
        pairs = pairs[:, self._find_pairs(pairs) < 0]
        gaps = cells.frames[pairs[1]] - cells.frames[pairs[0]]
        scores = (
            self._model.score_links(*pairs)
            + self._model.score_misses(gaps)
            + self._score_overlaps(0) * (gaps == 1)
        )
        return self._model.create_hypotheses(Event.LINK, pairs[:1], pairs[1:], scores)

    def _propose_divisions(
        self, open_sources: np.ndarray, open_targets: np.ndarray, target_index: CellIndex
    ) -> Hypotheses:
        cells = self._cells
        model = self._model
        # A parent can have an ordinary link to one daughter, as a condensed nucleus or a budding yeast does.
        nearest_sources = model.index.find_nearest(
            cells.frames[open_targets] - 1, cells.centroids[open_targets], 3
        )
        parents = np.union1d(open_sources, nearest_sources[nearest_sources >= 0])
        positions = self._predict_positions(parents, 1)
        candidates = np.hstack(
            [
                model.index.find_nearest(cells.frames[parents] + 1, positions, _CANDIDATE_COUNT),
                target_index.find_nearest(cells.frames[parents] + 2, positions, 2),
            ]
        )
        first_columns, second_columns = np.triu_indices(candidates.shape[1], 1)
        is_open = self._is_open_target[candidates]
        is_valid = (candidates >= 0) & (cells.sizes[candidates] < 1.5 * cells.sizes[parents, None])
        rows, columns = np.nonzero(
            (is_open[:, first_columns] | is_open[:, second_columns])
            & is_valid[:, first_columns]
            & is_valid[:, second_columns]
        )
        daughters = np.array(
            [candidates[rows, first_columns[columns]], candidates[rows, second_columns[columns]]]
        )
        sizes = cells.sizes[daughters]
        centroids = (cells.centroids.take(daughters, 0) * (sizes / sizes.sum(axis=0))[:, :, None]).sum(axis=0)
        max_distances = (
            _SEARCH_DISTANCE_STEPS * model.divisions.step.scales[0] + cells.major_radii[parents[rows]] / 2
        )
        is_near = compute_squared_norms(centroids - positions.take(rows, 0)) < max_distances**2
        is_near &= sizes.max(axis=0) < _MAX_DAUGHTER_SIZE_RATIO * sizes.min(axis=0)
        parents = parents[rows[is_near]]
        daughters = daughters[:, is_near]
        return self._model.create_hypotheses(
            Event.DIVISION, parents[None], daughters, model.score_divisions(parents, *daughters)
        )
