"""Selecting the best of several models by validation score. Of equal scores, the later one wins."""

import math
from collections.abc import Iterable, Mapping
from statistics import fmean, stdev
from typing import Any, Generic, Protocol, TypeVar

from napari_fedcell.models.model import Weights

CandidateT = TypeVar("CandidateT")
ROLLBACK_STANDARD_ERRORS = 2.0
SINGLE_CLIENT_STANDARD_ERROR = 0.025  # assumed; consecutive rounds of one small lab differ by as much


class Score(Protocol):
    """A number, or a tuple of numbers in order of priority. Higher is better."""

    def __ge__(self, other: Any, /) -> bool: ...


class BestModelTracker(Generic[CandidateT]):
    """Holds the best candidate so far: a model, a round number or whatever stands for one."""

    def __init__(self) -> None:
        self.best: CandidateT | None = None
        self._best_score: Score | None = None

    def add_candidate(self, candidate: CandidateT, score: Score) -> None:
        if self._best_score is None or score >= self._best_score:
            self.best = candidate
            self._best_score = score


def select_best(scored_candidates: Iterable[tuple[CandidateT, Score]]) -> CandidateT | None:
    """The candidate with the highest score, or None if there is none."""
    tracker = BestModelTracker[CandidateT]()
    for candidate, score in scored_candidates:
        tracker.add_candidate(candidate, score)
    return tracker.best


def select_best_round(
    scores_by_round: Mapping[int, Mapping[str, float]], min_client_count: int
) -> int | None:
    """The latest round, unless an earlier one's gain over it exceeds `ROLLBACK_STANDARD_ERRORS`.

    Small labs score a few cells each, so the highest mean is mostly noise. Two rounds are compared on the
    clients that scored both, or one would win through a weak client's absence. With fewer than
    `min_client_count` of those the latest wins, since a published selection must not reveal their scores.
    """
    if not scores_by_round:
        return None
    latest_round = max(scores_by_round)
    latest_scores = scores_by_round[latest_round]
    discounted_gains = []
    for number, scores in sorted(scores_by_round.items()):
        gains = [score - latest_scores[name] for name, score in scores.items() if name in latest_scores]
        if len(gains) >= min_client_count:
            standard_error = (
                stdev(gains) / math.sqrt(len(gains)) if len(gains) > 1 else SINGLE_CLIENT_STANDARD_ERROR
            )
            penalty = 0.0 if number == latest_round else ROLLBACK_STANDARD_ERRORS * standard_error
            discounted_gains.append((number, fmean(gains) - penalty))
    return select_best(discounted_gains)


def interpolate_weights(start: Weights, end: Weights, fraction: float) -> Weights:
    return {name: start[name] + fraction * (end[name] - start[name]) for name in end}
