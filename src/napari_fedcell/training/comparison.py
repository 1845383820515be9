"""The one rule that decides whether a model is better than a baseline: a paired bootstrap interval."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from napari_fedcell.utils.storage import Settings
from napari_fedcell.utils.text import format_count

MIN_SAMPLE_COUNT = 10
RESAMPLE_COUNT = 4000
PRIOR_COUNT = 1
"""Pseudo-observations for each model. Without them, a few samples that agree give too narrow an interval."""
PRIOR_OUTCOMES = np.array([[1, 1, 0, 1], [0, 1, 1, 1]])


class ModelComparison(Settings):
    """The scores of a baseline and a candidate on the same held-out samples."""

    score_title: str
    before: float
    after: float
    interval: tuple[float, float]
    """The 95% interval of `after - before`."""
    sample_count: int
    sample_noun: str

    @property
    def is_better(self) -> bool:
        return self.sample_count >= MIN_SAMPLE_COUNT and self.interval[0] > 0

    @property
    def is_worse(self) -> bool:
        return self.sample_count >= MIN_SAMPLE_COUNT and self.interval[1] < 0

    def describe(self, subject: str = "The new model") -> str:
        if self.is_better:
            verdict = f"{subject} is better"
        elif self.is_worse:
            verdict = f"{subject} is worse"
        elif self.sample_count < MIN_SAMPLE_COUNT:
            verdict = f"{subject} cannot be judged on fewer than {MIN_SAMPLE_COUNT} {self.sample_noun}s"
        else:
            verdict = f"{subject} shows no clear difference"
        lower, upper = self.interval
        return (
            f"{verdict}: {self.score_title} went from {self.before:.3f} to {self.after:.3f} on "
            f"{format_count(self.sample_count, f'held-out {self.sample_noun}')} "
            f"(95% interval of the change: {lower:+.2f} to {upper:+.2f})."
        )


@dataclass(frozen=True)
class PairedEvaluation:
    """A comparison with both models' mean scores, and `notes` on the data that must stay in the lab."""

    baseline_scores: dict[str, float]
    candidate_scores: dict[str, float]
    comparison: ModelComparison
    notes: Sequence[str] = ()


def compare_outcomes(
    clusters: Sequence[np.ndarray], score_title: str, sample_count: int, sample_noun: str
) -> ModelComparison:
    """Compare two models by a Bayesian bootstrap over the clusters, and over the rows within each.

    A cluster is an image or a patient. Each of its rows has one sample's contribution to the numerator and
    the denominator of the baseline's score, then to those of the candidate's. Scores are means over clusters.
    """
    rng = np.random.default_rng(0)
    scores = []
    differences = []
    for cluster in clusters:
        scores.append(_compute_scores(cluster.sum(0)))
        outcomes, counts = np.unique(cluster, axis=0, return_counts=True)
        concentrations = np.append(counts, [PRIOR_COUNT / len(clusters)] * len(PRIOR_OUTCOMES))
        weights = rng.dirichlet(concentrations, RESAMPLE_COUNT)
        resampled = _compute_scores(weights @ np.vstack([outcomes, PRIOR_OUTCOMES]))
        differences.append(resampled[:, 1] - resampled[:, 0])
    cluster_weights = rng.dirichlet(np.ones(len(clusters)), RESAMPLE_COUNT)
    lower, upper = np.quantile((cluster_weights * np.transpose(differences)).sum(1), (0.025, 0.975))
    before, after = np.mean(scores, axis=0)
    return ModelComparison(
        score_title=score_title,
        before=before,
        after=after,
        interval=(min(lower, after - before), max(upper, after - before)),
        sample_count=sample_count,
        sample_noun=sample_noun,
    )


def _compute_scores(sums: np.ndarray) -> np.ndarray:
    return sums[..., ::2] / sums[..., 1::2]
