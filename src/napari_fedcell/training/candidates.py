"""The models among which a lab selects after a federation, and the rule that selects one."""

from collections.abc import Mapping
from enum import StrEnum

from napari_fedcell.training.comparison import ModelComparison

STANDARD_ERRORS_PER_INTERVAL = 2 * 1.96
SWITCHING_STANDARD_ERRORS = 1.0
STRIP_STANDARD_ERRORS = 2.0


class Candidate(StrEnum):
    """The values are the titles that users see."""

    DEFAULT = "Before (your default)"
    ALONE = "Alone"
    GLOBAL = "Global"
    TUNED = "Global, tuned"
    GLOBAL_TUNED_BLEND = "Blend: global, tuned"
    ALONE_TUNED_BLEND = "Blend: alone, tuned"

    @property
    def is_joined(self) -> bool:
        """Whether the candidate derives from the global model."""
        return self not in (Candidate.DEFAULT, Candidate.ALONE)


def select_candidate(
    preferred: Candidate, comparisons: Mapping[Candidate, ModelComparison], *, has_strips: bool = False
) -> Candidate:
    """Return `preferred`, unless a candidate's gain over it exceeds `SWITCHING_STANDARD_ERRORS`.

    The highest of several noisy scores is mostly the one with the largest error, so each gain is reduced by
    its uncertainty first. Strips resemble the rest of their images, which training alone overfits, so with
    `has_strips` its gains are reduced by `STRIP_STANDARD_ERRORS`.
    """
    discounted_gains = {preferred: 0.0}
    for candidate, comparison in comparisons.items():
        lower, upper = comparison.interval
        is_favoured = has_strips and candidate in (Candidate.ALONE, Candidate.ALONE_TUNED_BLEND)
        error_count = STRIP_STANDARD_ERRORS if is_favoured else SWITCHING_STANDARD_ERRORS
        penalty = error_count * (upper - lower) / STANDARD_ERRORS_PER_INTERVAL
        discounted_gains[candidate] = comparison.after - comparison.before - penalty
    return max(discounted_gains, key=discounted_gains.__getitem__)
