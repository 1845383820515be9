"""The likelihood of each event in one sequence, with every parameter estimated from that sequence."""

from dataclasses import replace

import numpy as np

from napari_fedcell.tracking.cells import Cells, compute_squared_norms
from napari_fedcell.tracking.detection import Detections
from napari_fedcell.tracking.distributions import create_student_t, fit_log_rate
from napari_fedcell.tracking.division_model import DivisionModel, create_division_prior, measure_divisions
from napari_fedcell.tracking.hypotheses import COLUMN_COUNT, MIN_GAIN, Event, Hypotheses
from napari_fedcell.tracking.link_model import create_link_prior, measure_links
from napari_fedcell.tracking.search import CellIndex
from napari_fedcell.tracking.velocity import fit_velocities

_PRIOR_EVENT_RATES = {Event.DIVISION: 0.02, Event.SPLIT: 0.005, Event.MERGE: 0.005, Event.ARTEFACT: 0.005}
_PRIOR_MISS_RATE = 0.01
_PRIOR_END_RATES = (0.003, 0.05, 0.1, 0.02, 0.1, 0.3)
"""In the interior, near the border and on the border; then the same for small cells."""
_MIN_ROD_ELONGATION = 1.55  # in 2D, a length of 2.4 widths
_NEIGHBOUR_COUNT = 6
_MAX_FIT_SAMPLE_COUNT = 10_000
_MIN_FIT_PROBABILITY = 0.01


class SequenceModel:
    """Starts from priors, which `fit_parameters` replaces by estimates from the hypotheses' probabilities."""

    def __init__(self, detections: Detections) -> None:
        cells = detections.cells
        field_size = np.array(detections.frame_shape) * detections.spacing
        self._border_distances = np.minimum(cells.centroids, field_size - cells.centroids).min(axis=1)
        self._frame_count = detections.frame_count
        self._log_cell_density = np.log(np.bincount(cells.frames)[cells.frames] / field_size.prod())
        self.cells = cells = replace(
            cells, centroids=cells.centroids - detections.shifts.cumsum(axis=0)[cells.frames]
        )
        self.index = CellIndex(cells, np.arange(len(cells)))
        self.radius = float(np.median(cells.radii))
        self._neighbours = self.index.find_nearest(cells.frames, cells.centroids, _NEIGHBOUR_COUNT + 1)[:, 1:]

        self._mean_log_size = float(np.median(cells.log_sizes))
        population_prior = create_student_t((0.4, 1), (0.4, cells.shapes.shape[1]))
        self._population = population_prior.fit_scales(
            self._compute_population_squares(cells), np.ones(len(cells)), 0.15
        )
        self._size_population = create_student_t((self._population.scales[0], 1))

        self._link_prior = create_link_prior(cells.ndim, self.radius, self._estimate_step_scale())
        self.links = self._link_prior
        self._is_rod = bool(np.median(cells.major_radii / cells.radii) > _MIN_ROD_ELONGATION)
        self.divisions = self._create_division_prior()
        self.forward_velocities = np.zeros_like(cells.centroids)
        """Each cell's expected step, from its neighbours and its previous step."""
        self._backward_velocities = np.zeros_like(cells.centroids)
        self._fit_rates(
            np.zeros(len(Event)), 0, np.zeros(len(cells)), np.zeros(len(cells)), has_evidence=False
        )

    def predict_velocities(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return self.forward_velocities.take(sources, 0) + self._backward_velocities.take(targets, 0)

    def score_links(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The log likelihood of each link, without the probability of missing the cell during a gap."""
        features = measure_links(self.cells, sources, self.cells, targets)
        return self.links.compute_log_densities(features, self.predict_velocities(sources, targets))

    def score_misses(self, gaps: np.ndarray) -> np.ndarray:
        # A cell that was missed once is often missed again.
        return (gaps > 1) * (self._log_miss_rate + (gaps - 2) * self._log_miss_rate / 2)

    def score_divisions(self, parents: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        features = measure_divisions(self.cells, parents, first, second)
        scores = self.divisions.compute_log_densities(features, self.forward_velocities[parents])
        size_squares = (self.cells.log_sizes[parents][None] - self._mean_log_size) ** 2
        scores -= self._size_population.compute_log_densities(size_squares)
        gaps = np.maximum(self.cells.frames[first], self.cells.frames[second]) - self.cells.frames[parents]
        return scores + self.log_rates[Event.DIVISION] + self.score_misses(gaps)

    def score_morphologies(self, cells: Cells) -> np.ndarray:
        """The log density of each cell's size and shape among all cells of the sequence."""
        return self._population.compute_log_densities(self._compute_population_squares(cells))

    def create_hypotheses(
        self,
        event: Event,
        sources: np.ndarray,
        targets: np.ndarray,
        scores: np.ndarray,
        min_gain: float = MIN_GAIN,
    ) -> Hypotheses:
        """Hypotheses from log likelihoods. `sources` and `targets` have a column for each."""
        gains = scores - self.end_scores[sources].sum(axis=0) - self.start_scores[targets].sum(axis=0)
        selected = np.flatnonzero(gains >= min_gain)

        def pad_columns(rows: np.ndarray) -> np.ndarray:
            padded = np.full((len(selected), COLUMN_COUNT), -1)
            padded[:, : len(rows)] = rows.take(selected, 1).T
            return padded

        return Hypotheses(
            np.full(len(selected), event), pad_columns(sources), pad_columns(targets), gains[selected]
        )

    def fit_parameters(self, hypotheses: Hypotheses, probabilities: np.ndarray) -> None:
        cells = self.cells
        is_probable = probabilities > _MIN_FIT_PROBABILITY
        weights = probabilities[is_probable]
        hypotheses = hypotheses.select_rows(np.flatnonzero(is_probable))
        sources = hypotheses.sources[:, 0]
        targets = hypotheses.targets[:, 0]
        gaps = cells.frames[targets] - cells.frames[sources]
        is_link = hypotheses.events == Event.LINK
        direct = np.flatnonzero(is_link & (gaps == 1))
        sample = direct[:: len(direct) // _MAX_FIT_SAMPLE_COUNT + 1]
        is_division = hypotheses.events == Event.DIVISION
        division_features = measure_divisions(
            cells, sources[is_division], *hypotheses.targets[is_division, :2].T
        )

        link_steps = cells.centroids[targets[direct]] - cells.centroids[sources[direct]]
        self.forward_velocities, self._backward_velocities = fit_velocities(
            cells,
            self._neighbours,
            np.append(sources[direct], sources[is_division]),
            np.append(targets[direct], np.full(is_division.sum(), -1)),
            np.vstack([link_steps, division_features.steps]),
            np.append(weights[direct], weights[is_division]),
            self.links.step.scales.max() ** 2,
        )
        link_features = measure_links(cells, sources[sample], cells, targets[sample])
        velocities = self.predict_velocities(sources[sample], targets[sample])
        self.links = self._link_prior.fit_links(link_features, velocities, weights[sample])

        def compute_unused_probabilities(rows: np.ndarray) -> np.ndarray:
            used = np.bincount(rows.ravel() + 1, np.repeat(weights, rows.shape[1]), len(cells) + 1)[1:]
            return np.maximum(1 - used, 0)

        ends = compute_unused_probabilities(hypotheses.sources)
        starts = compute_unused_probabilities(hypotheses.targets)
        # Only whole daughters that survive are fitted, or the model would learn the segmentation's errors.
        survivals = np.where(cells.frames == self._frame_count - 1, 1, 1 - ends) * ~cells.is_truncated
        division_weights = weights[is_division] * survivals[hypotheses.targets[is_division, :2]].prod(axis=1)
        velocities = self.forward_velocities[sources[is_division]]
        self.divisions = self._create_division_prior().fit_divisions(
            division_features, velocities, division_weights
        )
        event_counts = np.bincount(hypotheses.events, weights, len(Event))
        self._fit_rates(event_counts, weights[is_link & (gaps > 1)].sum(), ends, starts, has_evidence=True)

    def _create_division_prior(self) -> DivisionModel:
        return create_division_prior(
            self.links, self._mean_log_size, self._population.scales[0], is_rod=self._is_rod
        )

    def _compute_population_squares(self, cells: Cells) -> np.ndarray:
        return np.array([(cells.log_sizes - self._mean_log_size) ** 2, cells.elongations**2])

    def _estimate_step_scale(self) -> float:
        """The median distance to the most similar of the nearest cells in the next frame."""
        cells = self.cells
        rows = np.arange(0, len(cells), len(cells) // 2000 + 1)
        nearest = self.index.find_nearest(cells.frames[rows] + 1, cells.centroids[rows], 4)
        squares = compute_squared_norms(cells.centroids[nearest] - cells.centroids[rows, None])
        differences = (2 * (cells.log_sizes[nearest] - cells.log_sizes[rows, None])) ** 2
        differences += compute_squared_norms(cells.shapes[nearest] - cells.shapes[rows, None])
        costs = np.where(nearest >= 0, (squares + self.radius**2) * (differences + 0.05), np.inf)
        squares = squares[np.arange(len(rows)), costs.argmin(axis=1)][nearest[:, 0] >= 0]
        return max(float(np.sqrt(np.median(squares))) if len(squares) else 0, 0.2 * self.radius)

    def _fit_rates(
        self,
        event_counts: np.ndarray,
        miss_count: float,
        ends: np.ndarray,
        starts: np.ndarray,
        *,
        has_evidence: bool,
    ) -> None:
        cells = self.cells
        trial_count = len(cells) * has_evidence
        self.log_rates = {
            event: fit_log_rate(event_counts[event], trial_count, rate)
            for event, rate in _PRIOR_EVENT_RATES.items()
        }
        self._log_miss_rate = fit_log_rate(miss_count, trial_count, _PRIOR_MISS_RATE)
        self.is_near_border = self._border_distances < cells.radii + 2 * self.links.step.scales.max()
        # Debris and fragments come and go far more often than whole cells, so they have rates of their own.
        is_small = cells.log_sizes < self._mean_log_size - 1
        zones = np.where(cells.is_truncated, 2, self.is_near_border) + 3 * is_small

        def fit_zone_rates(probabilities: np.ndarray, excluded_frame: int) -> np.ndarray:
            is_trial = (cells.frames != excluded_frame) & has_evidence
            counts = np.bincount(zones, probabilities * is_trial, len(_PRIOR_END_RATES))
            trial_counts = np.bincount(zones, is_trial, len(_PRIOR_END_RATES))
            return np.array(list(map(fit_log_rate, counts, trial_counts, _PRIOR_END_RATES)))[zones]

        self.appearance_scores = self._log_cell_density + self.score_morphologies(cells)
        self.end_scores = fit_zone_rates(ends, self._frame_count - 1)
        self.start_scores = fit_zone_rates(starts, 0) + self.appearance_scores
