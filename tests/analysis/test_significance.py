import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.weightstats import CompareMeans, DescrStatsW

from napari_fedcell.analysis.significance import adjust_p_values, compare_replicates


def draw_replicates(names, seed, mean=0):
    return pd.Series(np.random.default_rng(seed).normal(mean, 1, len(names)), list(names))


@pytest.mark.parametrize(("names", "reference_names"), [("abc", "def"), ("abc", "defgh"), ("abcd", "cdef")])
def test_welch_test_matches_scipy_and_statsmodels(names, reference_names):
    values = draw_replicates(names, 0, mean=2)
    reference = draw_replicates(reference_names, 1)
    contrast = compare_replicates(values, reference)
    expected = stats.ttest_ind(values, reference, equal_var=False)
    assert contrast.test == "welch"
    assert [contrast.t, contrast.df, contrast.p] == pytest.approx(
        [expected.statistic, expected.df, expected.pvalue]
    )
    interval = CompareMeans(DescrStatsW(values), DescrStatsW(reference)).tconfint_diff(usevar="unequal")
    assert [contrast.ci_low, contrast.ci_high] == pytest.approx(interval)


@pytest.mark.parametrize("mean", [0, 2, -30])
def test_paired_test_uses_the_shared_replicates(mean):
    values = draw_replicates("dcbx", 0, mean)
    reference = draw_replicates("abcd", 1)
    contrast = compare_replicates(values, reference)
    differences = (values - reference).dropna()
    t, p, df = DescrStatsW(differences).ttest_mean()
    assert (contrast.test, contrast.n) == ("paired", 3)
    assert [contrast.t, contrast.p, contrast.df] == pytest.approx([t, p, df])
    assert contrast.cohens_d == pytest.approx(differences.mean() / differences.std())
    noncentralities = np.sqrt(3) * np.array([contrast.cohens_d_ci_low, contrast.cohens_d_ci_high])
    assert stats.nct.cdf(t, df, noncentralities) == pytest.approx([0.975, 0.025], abs=1e-5)


def test_holms_correction_counts_only_the_tested_comparisons():
    adjusted = adjust_p_values(pd.Series([0.04, np.nan, 0.01, 0.03]))
    assert adjusted.tolist() == pytest.approx([0.06, np.nan, 0.03, 0.06], nan_ok=True)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.sets(st.integers(0, 9), min_size=2), st.sets(st.integers(0, 9), min_size=2), st.floats(1e-6, 1e6))
def test_p_is_independent_of_the_unit_and_of_the_direction(names, reference_names, scale):
    values = draw_replicates(names, 0, mean=1)
    reference = draw_replicates(reference_names, 1)
    contrast = compare_replicates(values, reference)
    assert compare_replicates(scale * reference, scale * values).p == pytest.approx(contrast.p)
    assert (contrast.p < 0.05) == (contrast.ci_low * contrast.ci_high > 0)
