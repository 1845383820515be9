from collections import Counter

import pandas as pd
import pytest

from napari_fedcell.datasets.dataset import Sample
from napari_fedcell.datasets.splits import assign_folds
from napari_fedcell.errors import FedcellError


def test_folds_keep_sources_whole_and_balance_sites_and_classes():
    samples = [
        Sample(
            f"{site}{category}{index}",
            None,
            "",
            "",
            site=site,
            source=f"{category}{index // 2}",
            category=category,
        )
        for site in "AB"
        for category in "xy"
        for index in range(12)
    ]
    fold_indices = assign_folds(samples, 3)
    assert len({(sample.site, sample.source, index) for sample, index in fold_indices.items()}) == 24
    counts = Counter((sample.site, sample.category, index) for sample, index in fold_indices.items())
    assert set(counts.values()) == {4}
    assert assign_folds(samples[::-1], 3) == fold_indices


def test_cross_validation_scores_each_case_once_and_pools_the_folds(create_runner, tmp_path):
    runner = create_runner("folds=2", "seeds=[1,2]", 'without=["alone"]', 'average="cases"')
    runner.run_arms(["start"])
    assert "2 of 2 folds are pooled" in runner.write_report().read_text("utf-8")
    scores = pd.read_csv(tmp_path / "out" / "scores.csv")
    assert len(scores) == len(scores.drop_duplicates(["site", "source"])) == len(runner.data.samples) == 15
    summary = pd.read_csv(tmp_path / "out" / "summary.csv").set_index(["site", "score"])
    assert summary["mean"]["all sites", "loss"] == pytest.approx(
        scores.groupby(["site", "case"])["loss"].mean().mean(), rel=1e-4
    )
    assert summary["sd"].isna().all()
    with pytest.raises(FedcellError, match="was run with another"):
        create_runner("folds=3", "seeds=[1,2]").run_arms(["start"])


def test_more_folds_than_sources_are_refused(create_runner):
    with pytest.raises(FedcellError, match=r"folds=16 needs .* has 15"):
        create_runner("folds=16")
