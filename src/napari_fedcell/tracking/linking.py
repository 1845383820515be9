"""Link the detections of a sequence into tracks, estimating the costs from the sequence itself."""

from collections.abc import Sequence

import numpy as np

from napari_fedcell.tracking.corrections import Correction, resolve_corrections
from napari_fedcell.tracking.detection import Detections
from napari_fedcell.tracking.hypotheses import MAX_GAP, Event, Hypotheses
from napari_fedcell.tracking.proposals import HypothesisGenerator
from napari_fedcell.tracking.sequence_model import SequenceModel
from napari_fedcell.tracking.solver import compute_probabilities, select_hypotheses
from napari_fedcell.tracking.tracks import Lineage, Tracks, assemble_tracks
from napari_fedcell.utils.progress import Progress, ProgressCallback, ignore_progress

_MAX_ITERATION_COUNT = 10
_CONVERGED_FRACTION = 0.0005
_MAX_FRAGMENT_FRAME_COUNT = 3


def link_cells(
    detections: Detections,
    corrections: Sequence[Correction] = (),
    progress: ProgressCallback = ignore_progress,
) -> Tracks:
    """Find the most probable tracks that agree with `corrections`. No pixels are read."""
    constraints = resolve_corrections(corrections, detections)
    count = len(detections.cells)
    lineage = Lineage(np.full(count, -1), np.full(count, -1), np.full((count, MAX_GAP - 1), -1))
    if count:
        model = SequenceModel(detections)
        hypotheses, probabilities = _estimate_hypotheses(detections, model, progress)
        if constraints.sources:
            hypotheses = hypotheses.select_rows(~_find_conflicts(hypotheses, constraints.sources))
            probabilities = compute_probabilities(hypotheses.slots, hypotheses.gains)
        is_selected = select_hypotheses(hypotheses.slots, hypotheses.gains, probabilities)
        _record_events(lineage, hypotheses.select_rows(is_selected))
        _detach_transient_daughters(lineage.sources, detections, model.is_near_border)
        lineage.sources[list(constraints.sources)] = list(constraints.sources.values())
    return assemble_tracks(detections, lineage, constraints.rejected)


def _estimate_hypotheses(
    detections: Detections, model: SequenceModel, progress: ProgressCallback
) -> tuple[Hypotheses, np.ndarray]:
    """Expectation-maximisation: alternate between estimating the probabilities and the parameters."""
    generator = HypothesisGenerator(detections, model)
    previous_successors = np.zeros(len(detections.cells))
    for iteration in range(_MAX_ITERATION_COUNT):
        progress(Progress(iteration, _MAX_ITERATION_COUNT, "Linking cells"))
        hypotheses = generator.propose_hypotheses()
        probabilities = compute_probabilities(hypotheses.slots, hypotheses.gains)
        probable = np.flatnonzero(probabilities > 0.5)
        successors = np.zeros(len(detections.cells))
        successors[hypotheses.sources[probable, 0]] = hypotheses.targets[probable].sum(axis=1)
        if iteration > 1 and np.mean(successors != previous_successors) <= _CONVERGED_FRACTION:
            break
        previous_successors = successors
        if iteration:  # the first iteration has only links, which would bias the fit
            model.fit_parameters(hypotheses, probabilities)
        generator.mark_open_cells(probabilities)
    return hypotheses, probabilities


def _find_conflicts(hypotheses: Hypotheses, required_sources: dict[int, int]) -> np.ndarray:
    """Mark the hypotheses that use a link's end that a correction determines, or that repair such a cell.

    The link into a cut stays in the problem and is removed afterwards. Otherwise the cell before the cut
    would take the next best successor, which may be the same track one frame later.
    """
    joined = {target: source for target, source in required_sources.items() if source >= 0}
    is_conflict = np.isin(hypotheses.sources, list(joined.values())) | np.isin(
        hypotheses.targets, list(joined)
    )
    is_repair = np.isin(hypotheses.events, [Event.SPLIT, Event.MERGE])[:, None]
    is_conflict |= is_repair & np.isin(hypotheses.targets, list(required_sources))
    return np.count_nonzero(is_conflict, axis=1) > 0


def _detach_transient_daughters(
    sources: np.ndarray, detections: Detections, is_near_border: np.ndarray
) -> None:
    """A daughter that soon vanishes inside the field was a fragment, so the other continues the parent."""
    cells = detections.cells
    targets = np.flatnonzero(sources >= 0)
    successor_counts = np.bincount(sources[targets], minlength=len(cells))
    successors = np.arange(len(cells))
    continuations = targets[successor_counts[sources[targets]] == 1]
    successors[sources[continuations]] = continuations
    daughters = targets[successor_counts[sources[targets]] == 2]
    ends = daughters
    for _ in range(_MAX_FRAGMENT_FRAME_COUNT - 1):
        ends = successors[ends]
    is_transient = (successor_counts[ends] == 0) & (cells.frames[ends] < detections.frame_count - 1)
    transient = daughters[is_transient & ~is_near_border[ends]]
    transient = transient[np.argsort(cells.sizes[transient])]
    sources[transient[np.unique(sources[transient], return_index=True)[1]]] = -1


def _record_events(lineage: Lineage, selected: Hypotheses) -> None:
    def get_columns(event: Event) -> tuple[np.ndarray, np.ndarray]:
        return selected.sources[selected.events == event].T, selected.targets[selected.events == event].T

    sources, targets = get_columns(Event.LINK)
    lineage.sources[targets[0]] = sources[0]
    sources, targets = get_columns(Event.DIVISION)
    lineage.sources[targets[:2]] = sources[0]
    sources, targets = get_columns(Event.SPLIT)
    previous = sources[0]
    for first, second in zip(targets[1::2], targets[2::2], strict=True):
        is_split = first >= 0
        lineage.sources[first[is_split]] = previous[is_split]
        lineage.fragments[first[is_split]] = second[is_split]
        previous = np.where(is_split, first, previous)
    lineage.sources[targets[0]] = previous
    sources, targets = get_columns(Event.MERGE)
    lineage.sources[targets[:2]] = sources[:2]
    lineage.hosts[targets[:2]] = targets[2 : MAX_GAP + 1].T
