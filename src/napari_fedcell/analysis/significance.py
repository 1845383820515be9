"""The test of one condition against the reference, on one value for each independent sample."""

import math
import warnings
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
import pandas as pd

CONFIDENCE_LEVEL = 0.95
_UPPER_QUANTILE = (1 + CONFIDENCE_LEVEL) / 2
_RELATIVE_ROUNDING_ERROR = 1e-12


class TTest(StrEnum):
    PAIRED = "paired"
    WELCH = "welch"


@dataclass(frozen=True)
class Contrast:
    """A condition minus the reference, from `n` and `reference_n` samples. NaN marks what is undefined."""

    difference: float
    n: int
    reference_n: int
    test: TTest | None = None
    ci_low: float = math.nan
    ci_high: float = math.nan
    p: float = math.nan
    t: float = math.nan
    df: float = math.nan
    cohens_d: float = math.nan
    cohens_d_ci_low: float = math.nan
    cohens_d_ci_high: float = math.nan


def compare_replicates(values: pd.Series, reference: pd.Series) -> Contrast:
    """Test two series that are indexed by replicate, as pairs if they share most of their replicates.

    With fewer shared replicates, pairing would discard most of the data, and Welch's test is conservative.
    """
    shared = values.index.intersection(reference.index)
    if len(shared) >= 2 and 2 * len(shared) > min(len(values), len(reference)):
        return run_paired_test(values[shared].to_numpy(), reference[shared].to_numpy())
    return run_welch_test(
        values.to_numpy(), reference.to_numpy(), limit_df=is_unbalanced(len(values), len(reference))
    )


def is_unbalanced(n: int, reference_n: int) -> bool:
    """Whether Welch's estimated degrees of freedom give too many false positives: 9% for 2 against 8."""
    return max(n, reference_n) >= 2 * min(n, reference_n)


def compute_difference(values: np.ndarray, reference: np.ndarray) -> Contrast:
    """The difference of the means, without a test."""
    difference = values.mean() - reference.mean() if len(values) and len(reference) else math.nan
    return Contrast(difference, len(values), len(reference))


def run_paired_test(values: np.ndarray, reference: np.ndarray) -> Contrast:
    """The paired t-test. Cohen's d is in standard deviations of the differences."""
    sd = np.std(values - reference, ddof=1)
    standard_error = sd / math.sqrt(len(values))
    return _test_difference(values, reference, TTest.PAIRED, sd, standard_error, len(values) - 1)


def run_welch_test(values: np.ndarray, reference: np.ndarray, *, limit_df: bool = False) -> Contrast:
    """Welch's t-test. With `limit_df`, the degrees of freedom are at most those for equal variances."""
    counts = np.array([len(values), len(reference)])
    if counts.min() < 2:
        return compute_difference(values, reference)
    variances = np.array([values.var(ddof=1), reference.var(ddof=1)])
    df = _compute_welch_df(variances, counts)
    if limit_df:
        df = min(df, _compute_welch_df(np.ones(2), counts))
    standard_error = math.sqrt((variances / counts).sum())
    return _test_difference(values, reference, TTest.WELCH, math.sqrt(variances.mean()), standard_error, df)


def adjust_p_values(p_values: pd.Series) -> pd.Series:
    """Holm's correction over the values that are not NaN."""
    adjusted = p_values.astype(float)
    is_tested = adjusted.notna()
    if is_tested.sum() > 1:
        with warnings.catch_warnings():  # importing statsmodels changes the warning filters
            from statsmodels.stats.multitest import multipletests

        adjusted[is_tested] = multipletests(adjusted[is_tested].to_numpy(), method="holm")[1]
    return adjusted


def compute_margin(standard_error: np.ndarray | float, df: np.ndarray | float) -> np.ndarray:
    """Half the width of the confidence interval."""
    from scipy import special

    return np.asarray(special.stdtrit(df, _UPPER_QUANTILE) * standard_error)


def _compute_welch_df(variances: np.ndarray, counts: np.ndarray) -> float:
    terms = variances / counts
    return float(1 / ((terms / terms.sum()) ** 2 / (counts - 1)).sum()) if terms.any() else math.nan


def _test_difference(
    values: np.ndarray, reference: np.ndarray, test: TTest, sd: float, standard_error: float, df: float
) -> Contrast:
    from scipy import special

    untested = compute_difference(values, reference)
    if not sd > _RELATIVE_ROUNDING_ERROR * max(abs(values.mean()), abs(reference.mean())):
        return untested
    difference = untested.difference
    t = difference / standard_error
    margin = float(compute_margin(standard_error, df))
    noncentralities = special.nctdtrinc(df, [_UPPER_QUANTILE, 1 - _UPPER_QUANTILE], t)
    d_low, d_high = noncentralities * standard_error / sd
    return Contrast(
        difference,
        len(values),
        len(reference),
        test,
        ci_low=difference - margin,
        ci_high=difference + margin,
        p=2 * special.stdtr(df, -abs(t)),
        t=t,
        df=df,
        cohens_d=difference / sd,
        cohens_d_ci_low=d_low,
        cohens_d_ci_high=d_high,
    )
