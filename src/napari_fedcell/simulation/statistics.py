"""Means over a study's scores, and paired bootstrap intervals of their differences."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

BOOTSTRAP_RESAMPLE_COUNT = 10_000
AveragingUnit = Literal["sites", "cases"]


@dataclass(frozen=True)
class PairedDifference:
    difference: float
    low: float
    high: float
    """The bounds of the 95% confidence interval."""
    cases: int


def compute_group_means(
    scores: pd.DataFrame, keys: list[str], columns: list[str], average: AveragingUnit
) -> pd.DataFrame:
    """Means for each value of `keys`, with equal weight for each site or each case."""
    levels = [["site", "case"], *([["site"]] if average == "sites" else []), []]
    for level in levels:
        scores = (
            scores.groupby(list(dict.fromkeys([*keys, *level])), sort=False)[columns].mean().reset_index()
        )
    return scores


def bootstrap_paired_difference(
    model_rows: pd.DataFrame, baseline_rows: pd.DataFrame, score: str, average: AveragingUnit
) -> PairedDifference | None:
    """Return `model_rows` minus `baseline_rows` over their common seeds and cases, or None.

    Seeds and labs are averaged first. Within each site the sources are resampled, then each source's cases.
    So the interval covers the sampling variance of the test set, and not the variance between seeds.
    """
    keys = ["site", "source", "case"]
    first, second = (rows.groupby(["seed", *keys])[score].mean() for rows in (model_rows, baseline_rows))
    differences = (first - second).dropna().groupby(keys).mean()
    if differences.empty:
        return None
    rng = np.random.default_rng(0)
    sites = differences.groupby("site")
    weights = sites.size() if average == "cases" else None
    means = [
        _resample_means([source_rows.to_numpy() for _, source_rows in site.groupby("source")], rng)
        for _, site in sites
    ]
    low, high = np.percentile(np.average(means, 0, weights), (2.5, 97.5))
    return PairedDifference(
        float(np.average(sites.mean(), 0, weights)), float(low), float(high), len(differences)
    )


def _resample_means(sources: list[np.ndarray], rng: np.random.Generator) -> np.ndarray:
    values = np.concatenate(sources)
    sizes = np.array(list(map(len, sources)))
    starts = np.cumsum(sizes) - sizes
    sums = np.zeros(BOOTSTRAP_RESAMPLE_COUNT)
    counts = np.zeros(BOOTSTRAP_RESAMPLE_COUNT)
    for _ in sources:
        source_indices = rng.integers(len(sources), size=BOOTSTRAP_RESAMPLE_COUNT)
        counts += sizes[source_indices]
        for index in range(sizes.max()):
            (active,) = np.nonzero(sizes[source_indices] > index)
            sums[active] += values[
                starts[source_indices[active]] + rng.integers(sizes[source_indices[active]])
            ]
    return sums / counts
