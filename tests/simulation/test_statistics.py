import numpy as np
import pandas as pd
import pytest

from napari_fedcell.simulation.statistics import bootstrap_paired_difference, compute_group_means


def create_score_table(values, sites, sources=None):
    return pd.DataFrame({"seed": 0, "site": sites, "case": range(len(values)), "x": values}).assign(
        source=lambda rows: rows["case"] if sources is None else sources
    )


def test_the_interval_is_paired_and_has_the_theoretical_width():
    rng = np.random.default_rng(0)
    base = rng.normal(0, 10, 400)
    gain = rng.normal(0.5, 1, 400)
    interval = bootstrap_paired_difference(
        create_score_table(base + gain, "a"), create_score_table(base, "a"), "x", "cases"
    )
    assert interval.difference == pytest.approx(gain.mean())
    assert interval.cases == 400
    assert interval.high - interval.low == pytest.approx(2 * 1.96 * gain.std() / 20, rel=0.05)


def test_crops_of_one_source_count_as_one():
    gain = np.repeat(np.random.default_rng(0).normal(0, 1, 50), 8)
    scores = create_score_table(gain, "a", np.arange(400) // 8)
    interval = bootstrap_paired_difference(scores, scores.assign(x=0), "x", "cases")
    assert interval.high - interval.low == pytest.approx(2 * 1.96 * gain.std() / 50**0.5, rel=0.07)


@pytest.mark.parametrize(("average", "expected"), [("sites", 0.5), ("cases", 0.25)])
def test_sites_or_cases_count_the_same(average, expected):
    scores = create_score_table([0, 0, 0, 1], list("aaab"))
    assert compute_group_means(scores, ["seed"], ["x"], average)["x"].item() == expected
    assert bootstrap_paired_difference(scores, scores.assign(x=0), "x", average).difference == expected
