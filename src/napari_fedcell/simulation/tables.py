"""A study's results as tidy tables."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import pandas as pd

from napari_fedcell.simulation.arm_results import ArmResult
from napari_fedcell.simulation.arm_setup import get_external_sites
from napari_fedcell.simulation.data import StudyData
from napari_fedcell.simulation.statistics import bootstrap_paired_difference, compute_group_means
from napari_fedcell.simulation.study import ComparisonSpec, Study, get_arm_name
from napari_fedcell.tasks.base import ModelPair
from napari_fedcell.tasks.registry import load_task

ALL_SITES = "all sites"
SLOWEST_CLIENT_COLUMN = "slowest_lab_seconds_a_round"
_COST_COLUMNS = ["arm", "seed", "steps", "seconds", "processor_seconds", "megabytes", "kept_round"]
_COST_COLUMNS += ["engine", "device", "threads"]


class Verdict(StrEnum):
    NO_TARGET = ""
    MET = "met"
    MISSED = "missed"
    NOT_COMPUTED = "not computed"
    VOID = "does not count"


_VOIDED_VERDICTS = dict.fromkeys((Verdict.MET, Verdict.MISSED), Verdict.VOID)
"""How verdicts change when a precondition is missed."""


@dataclass(frozen=True)
class StudyTables:
    """Each is written as NAME.csv; docs/reference/study-files.md has the columns."""

    scores: pd.DataFrame
    summary: pd.DataFrame
    comparisons: pd.DataFrame
    targets: pd.DataFrame
    rounds: pd.DataFrame
    curves: pd.DataFrame
    costs: pd.DataFrame


def build_tables(study: Study, results: Iterable[ArmResult], data: StudyData) -> StudyTables:
    results = list(results)

    def concatenate_rows(field_name: str) -> pd.DataFrame:
        rows = [
            {"arm": result.arm, "seed": result.seed} | row
            for result in results
            for row in getattr(result, field_name)
        ]
        return pd.DataFrame(rows, columns=None if rows else ["arm", "seed"])

    scores = concatenate_rows("scores")
    rounds = concatenate_rows("rounds")
    costs = pd.DataFrame([result.model_dump(include=set(_COST_COLUMNS)) for result in results])
    if len(rounds):
        slowest = rounds.groupby(["arm", "seed", "round"])["seconds"].max()
        costs = costs[_COST_COLUMNS].join(
            slowest.groupby(["arm", "seed"]).mean().rename(SLOWEST_CLIENT_COLUMN), ["arm", "seed"]
        )
    summary = _build_summary(scores, study)
    comparisons, is_void = _build_comparisons(scores, study, data)
    targets = _build_targets(summary, costs, study)
    return StudyTables(
        scores=scores,
        summary=summary,
        comparisons=comparisons,
        targets=targets.replace({"verdict": _VOIDED_VERDICTS}) if is_void else targets,
        rounds=rounds,
        curves=concatenate_rows("curve"),
        costs=costs,
    )


def _build_summary(scores: pd.DataFrame, study: Study) -> pd.DataFrame:
    names = [name for name in scores.select_dtypes("number") if name != "seed"]
    # A repetition of a cross-validation pools one seed of each fold.
    repetitions = scores.groupby(scores["seed"] % study.folds)["seed"].rank(method="dense")
    scores = scores.assign(seed=repetitions)
    overall = compute_group_means(scores, ["model", "seed"], names, study.average).assign(site=ALL_SITES)
    by_seed = pd.concat(
        [overall, compute_group_means(scores, ["model", "seed", "site"], names, study.average)]
    )
    long = by_seed.melt(["model", "seed", "site"], var_name="score").dropna()
    spread = long.groupby(["model", "site", "score"], sort=False)["value"].agg(
        mean="mean", sd="std", seeds="size"
    )
    return spread.reset_index()


def _build_comparisons(scores: pd.DataFrame, study: Study, data: StudyData) -> tuple[pd.DataFrame, bool]:
    """Return the table, and whether a precondition was missed."""
    rows = [(pair, row) for pair in study.comparisons for row in _compare_models(scores, pair, study, data)]
    is_void = any(pair.is_precondition and row["verdict"] is Verdict.MISSED for pair, row in rows)
    for pair, row in rows:
        if is_void and not pair.is_precondition:
            row["verdict"] = _VOIDED_VERDICTS.get(row["verdict"], row["verdict"])
    columns = ["model", "against", "site", "score", "difference", "low", "high", "cases", "target", "verdict"]
    table = pd.DataFrame([row for _, row in rows], columns=columns)
    return table.assign(label=[pair.label for pair, _ in rows]), is_void


def _build_targets(summary: pd.DataFrame, costs: pd.DataFrame, study: Study) -> pd.DataFrame:
    score = load_task(study.task).primary_metrics[0]
    means = summary[(summary["site"] == ALL_SITES) & (summary["score"] == score)].set_index("model")["mean"]
    seconds = costs.groupby("arm")[SLOWEST_CLIENT_COLUMN].mean() if SLOWEST_CLIENT_COLUMN in costs else {}
    rows = []
    for target in study.targets:
        measure = score
        value = means.get(target.model, math.nan)
        if baseline_arm := target.faster_than:
            measure = f"share of the slowest lab's time saved against {baseline_arm}"
            value = 1 - seconds.get(target.model, math.nan) / seconds.get(baseline_arm, math.nan)
        rows.append((target.model, measure, value, target.at_least, _get_verdict(value, target.at_least)))
    return pd.DataFrame(rows, columns=["model", "measure", "value", "target", "verdict"])


def _get_verdict(value: float, target: float | None) -> Verdict:
    if math.isnan(value):
        return Verdict.NOT_COMPUTED
    if target is None:
        return Verdict.NO_TARGET
    return Verdict.MET if value >= target else Verdict.MISSED


def expand_comparison(
    comparison: ComparisonSpec, scores: pd.DataFrame, study: Study, data: StudyData
) -> list[ModelPair]:
    """Return one pair for all of the comparison's sites or, with `by_site`, one for each site."""
    model_scores = scores[scores["model"] == comparison.model]
    scored_sites = list((scores if model_scores.empty else model_scores)["site"].unique())
    against = next(arm for arm in study.arms if arm.name == get_arm_name(comparison.against))
    requested_sites = get_external_sites(against, data) if comparison.outside_only else comparison.sites
    sites = [site for site in requested_sites if site in scored_sites] or requested_sites or scored_sites
    if comparison.by_site:
        return [
            ModelPair(comparison.model, comparison.against, (site,), site) for site in dict.fromkeys(sites)
        ]
    title = ", ".join(sites) if requested_sites else ALL_SITES
    return [ModelPair(comparison.model, comparison.against, tuple(sites), title)]


def _compare_models(
    scores: pd.DataFrame, comparison: ComparisonSpec, study: Study, data: StudyData
) -> Iterator[dict[str, Any]]:
    for pair in expand_comparison(comparison, scores, study, data):
        rows = scores[scores["site"].isin(pair.sites)]
        model_rows, baseline_rows = (rows[rows["model"] == name] for name in (pair.model, pair.against))
        for score in comparison.scores or load_task(study.task).primary_metrics[:1]:
            target = comparison.at_least
            row = {
                "model": pair.model,
                "against": pair.against,
                "site": pair.title,
                "score": score,
                "target": target,
            }
            difference = (
                bootstrap_paired_difference(model_rows, baseline_rows, score, study.average)
                if score in scores
                else None
            )
            if difference is None:
                yield row | {"verdict": _get_verdict(math.nan, target)}
            else:
                yield row | vars(difference) | {"verdict": _get_verdict(difference.difference, target)}
