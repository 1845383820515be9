"""The statistics of a study of lesions, with the patient as the unit."""

import warnings
from collections.abc import Sequence

import pandas as pd
from scipy import stats

from napari_fedcell.reporting.report import ReportSection
from napari_fedcell.tasks.base import ModelPair


def build_lesion_sections(scores: pd.DataFrame, pairs: Sequence[ModelPair]) -> dict[str, ReportSection]:
    by_patient = scores.groupby(["model", "site", "source"], sort=False)["dice"].mean()
    models = {name: group.droplevel("model") for name, group in by_patient.groupby("model", sort=False)}
    with warnings.catch_warnings(action="ignore"):  # too few patients give no p, which the tables show
        summaries = [
            {"model": name, "patients": len(dice), "mean": dice.mean(), "sd": dice.std()}
            | _test_site_differences(dice)
            for name, dice in models.items()
        ]
        tests = [
            {"model": pair.model, "against": pair.against, "site": pair.title}
            | _test_paired_differences(models[pair.model] - models[pair.against], pair.sites)
            for pair in pairs
            if pair.model in models and pair.against in models
        ]
    text = "A patient's scans and seeds are averaged first. The one-way ANOVA asks whether the sites differ."
    return {
        "patients": ReportSection("Dice by patient", text, table=pd.DataFrame(summaries)),
        "t-tests": ReportSection("Paired t-tests", "Two-sided, and not adjusted.", table=pd.DataFrame(tests)),
    }


def _test_site_differences(dice: pd.Series) -> dict[str, float]:
    sites = [group.to_numpy() for _, group in dice.groupby("site")]
    if len(sites) < 2:
        return {}
    result = stats.f_oneway(*sites)
    return {"ANOVA F": result.statistic, "ANOVA p": result.pvalue}


def _test_paired_differences(differences: pd.Series, sites: Sequence[str]) -> dict[str, float]:
    values = differences[differences.index.isin(sites, "site")].dropna()
    result = stats.ttest_1samp(values, 0)
    return {"patients": len(values), "difference": values.mean(), "t": result.statistic, "p": result.pvalue}
