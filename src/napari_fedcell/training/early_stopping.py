"""Detecting that the validation scores no longer improve."""

from collections.abc import Sequence

MAX_VALIDATIONS_WITHOUT_IMPROVEMENT = 3


def has_plateaued(history: Sequence[Sequence[float]]) -> bool:
    """Whether no metric has exceeded its earlier maximum in the latest validations.

    Each item of `history` has one validation's metrics, the primary one first; higher is better. All of them
    count, because AP50 saturates while outlines still improve. A new network can score 0 for a long time
    before it learns, so a primary metric of 0 is no plateau.
    """
    earlier = history[:-MAX_VALIDATIONS_WITHOUT_IMPROVEMENT]
    latest = history[-MAX_VALIDATIONS_WITHOUT_IMPROVEMENT:]
    if not earlier or not latest[-1][0] > 0:
        return False
    maxima = [max(values) for values in zip(*earlier, strict=True)]
    return all(value <= maximum for metrics in latest for value, maximum in zip(metrics, maxima, strict=True))
