"""A study's CSV files and its one-page report."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import imagecodecs
import pandas as pd

from napari_fedcell.datasets.splits import group_samples
from napari_fedcell.io.tables import write_table
from napari_fedcell.reporting.figures import save_figure
from napari_fedcell.reporting.report import ReportImage, ReportSection, write_report
from napari_fedcell.simulation import plots
from napari_fedcell.simulation.arm_results import (
    ArmResult,
    create_thumbnail,
    get_evaluation_samples,
    get_thumbnail_key,
    select_thumbnail_samples,
)
from napari_fedcell.simulation.arm_setup import get_external_sites
from napari_fedcell.simulation.data import StudyData
from napari_fedcell.simulation.study import ArmKind, Study
from napari_fedcell.simulation.tables import (
    ALL_SITES,
    SLOWEST_CLIENT_COLUMN,
    StudyTables,
    build_tables,
    expand_comparison,
)
from napari_fedcell.tasks.registry import load_task
from napari_fedcell.utils.text import format_count, format_settings

MAX_EXCLUDED_IMAGES = 6
QUICK_RUN_NOTICE = (
    "This is a trial on a few cases and steps. It shows that the study runs; its figures mean nothing."
)


def write_results(
    study: Study,
    data: StudyData,
    results: Mapping[Path, ArmResult],
    missing: Sequence[str],
    output_directory: Path,
) -> Path:
    """`results` is keyed by arm directory, and `missing` names the unfinished arms."""
    sections = [_build_introduction(study, data, missing)]
    if any(result.scores for result in results.values()):
        tables = build_tables(study, results.values(), data)
        pairs = list(
            dict.fromkeys(
                pair
                for comparison in study.comparisons
                for pair in expand_comparison(comparison, tables.scores, study, data)
            )
        )
        task_sections = load_task(study.task).build_report_sections(
            tables.scores, pairs
        ) | _build_exclusion_sections(study, data)
        for name, table in (
            vars(tables) | {name: section.table for name, section in task_sections.items()}
        ).items():
            write_table(output_directory / f"{name}.csv", table)
        gains = tables.comparisons[tables.comparisons["label"] != ""].dropna(subset="difference")
        if len(gains):
            figure = plots.plot_gains(gains)
            save_figure(figure, output_directory / "gains.png")
            sections.append(
                ReportSection("When joining pays", images=[ReportImage("", figure, is_wide=True)])
            )
        sections += [
            *_build_score_sections(study, tables),
            *task_sections.values(),
            *_build_published_sections(study, tables),
            *_build_curve_sections(tables),
            _build_overlay_section(study, data, results),
            _build_cost_section(study, tables),
            _build_settings_section(study, data, results),
        ]
    report_path = output_directory / "report.html"
    write_report(report_path, f"Trial: {study.title}" if study.is_trial else study.title, sections)
    return report_path


def _build_introduction(study: Study, data: StudyData, missing: Sequence[str]) -> ReportSection:
    parts = {
        name: pd.Series([sample.site for sample in samples]).value_counts()
        for name, samples in data.splits.items()
        if samples
    }
    counts = pd.DataFrame(parts).fillna(0).astype(int).sort_index().rename_axis("site")
    lines = [
        QUICK_RUN_NOTICE if study.is_trial else "",
        " ".join(study.description.split()),
        *load_task(study.task).describe_samples(data.samples),
        f"Scores are on the {study.score_on} cases, as means over {study.average}, "
        f"with {format_count(len(study.seeds), 'seed')}.",
        _describe_folds(study),
        _describe_diameter(study),
        "Each seed has one site, so the spread over seeds includes that of the sites."
        if study.one_site_per_seed
        else "",
        f"Not finished, so left out: {', '.join(missing)}." if missing else "",
    ]
    return ReportSection("The study", "\n".join(filter(None, lines)), table=counts.reset_index())


def _describe_folds(study: Study) -> str:
    if study.folds == 1:
        return ""
    fold_count = len({seed % study.folds for seed in study.seeds})
    return (
        f"Cross-validation by patient or source: each seed tests one fold, and the scores of {fold_count} of "
        f"{study.folds} folds are pooled. The table shows the first seed's split."
    )


def _describe_diameter(study: Study) -> str:
    if study.automatic_diameter:
        return "Every image was segmented at the automatic diameter."
    return "Every image was segmented at the diameter of its own labels." if study.task == "cells" else ""


def _build_exclusion_sections(study: Study, data: StudyData) -> dict[str, ReportSection]:
    if not data.excluded:
        return {}
    task = load_task(study.task)
    causes = group_samples(data.excluded, lambda sample: sample.exclusion_category)
    images = []
    for cause, samples in causes.items():
        thumbnails = {
            sample.name: create_thumbnail(task.render_ground_truth(sample))
            for sample in samples[:MAX_EXCLUDED_IMAGES]
            if sample.data is not None
        }
        if thumbnails:
            images.append(ReportImage(cause, plots.plot_image_grid(thumbnails), is_wide=True))
    text = "; ".join(
        f"{cause}: {format_count(len(samples), task.sample_noun)}" for cause, samples in causes.items()
    )
    table = pd.DataFrame(
        [
            {"site": sample.site, "case": sample.name, "why": sample.exclusion_reason}
            for sample in data.excluded
        ]
    )
    return {"removed": ReportSection("Removed before the split", f"{text}.", images, table)}


def _pivot_means(summary: pd.DataFrame, rows: str, columns: str) -> pd.DataFrame:
    """Means, each with its standard deviation over seeds if there are several."""
    spreads = summary["sd"].map(lambda sd: "" if pd.isna(sd) else f" ± {sd:.3f}")
    formatted = summary.assign(text=summary["mean"].map("{:.3f}".format) + spreads)
    table = formatted.pivot(index=rows, columns=columns, values="text")
    return table.loc[formatted[rows].unique(), formatted[columns].unique()].reset_index(allow_duplicates=True)


def _build_score_sections(study: Study, tables: StudyTables) -> Iterator[ReportSection]:
    summary = tables.summary
    primary_metrics = load_task(study.task).primary_metrics
    overall = summary[summary["site"] == ALL_SITES]
    primary_rows = pd.concat(overall[overall["score"] == name] for name in primary_metrics)
    text = "After a ± stands the standard deviation over seeds. " if summary["sd"].notna().any() else ""
    if (tables.scores["lab"] != "").any():
        text += "Labs' own models are each scored on the lab's own site."
    yield ReportSection("Scores", text, table=_pivot_means(primary_rows, "model", "score"))
    pairs = tables.comparisons
    if len(pairs):
        signed = (
            pairs[["difference", "low", "high", "target"]]
            .map("{:+.3f}".format, na_action="ignore")
            .astype("string")
        )
        formatted = pairs[["model", "against", "site", "score"]].assign(
            difference=signed["difference"],
            **{
                "95% interval": signed["low"] + "\N{NO-BREAK SPACE}to\N{NO-BREAK SPACE}" + signed["high"],
                "target, at least": signed["target"],
            },
            verdict=pairs["verdict"],
        )
        text = (
            "Paired bootstrap over each site's sources and their cases. It excludes the variance "
            "between seeds, and a site with one source speaks for that source only."
        )
        yield ReportSection("Differences", text, table=formatted)
    if len(tables.targets):
        yield ReportSection("Other targets", table=tables.targets)
    by_site = summary[(summary["site"] != ALL_SITES) & (summary["score"] == primary_metrics[0])]
    if by_site["site"].nunique() > 1:
        yield ReportSection(f"{primary_metrics[0]} by site", table=_pivot_means(by_site, "site", "model"))
    yield ReportSection("All scores", table=_pivot_means(overall, "score", "model"))


def _build_published_sections(study: Study, tables: StudyTables) -> Iterator[ReportSection]:
    if study.published:
        means = tables.summary[tables.summary["site"] == ALL_SITES].set_index(["model", "score"])["mean"]
        rows = [
            {
                "model": model,
                "score": score,
                "ours": means.get((model, score)),
                "paper, on other data": f"{value:g}",
            }
            for model, scores in study.published.scores.items()
            for score, value in scores.items()
        ]
        text = f"{' '.join(study.published.source.split())}\nCompare the gaps between models, not the levels."
        yield ReportSection("Beside the paper", text, table=pd.DataFrame(rows))


def _build_curve_sections(tables: StudyTables) -> Iterator[ReportSection]:
    rounds = tables.rounds
    if rounds.empty:
        return
    keys = ["arm", "seed", "round"]
    steps = "Steps, summed over labs"
    sums = (
        rounds.assign(loss=rounds["loss"] * rounds["steps"])
        .groupby(keys, sort=False)[["loss", "steps"]]
        .sum()
    )
    losses = sums.assign(
        loss=sums["loss"] / sums["steps"], steps=sums.groupby(["arm", "seed"])["steps"].cumsum()
    )
    images = [
        ReportImage(
            "Training loss", plots.plot_curves(losses.reset_index(), "arm", "steps", "loss", (steps, "Loss"))
        )
    ]
    if len(tables.curves):
        figure = plots.plot_curves(
            tables.curves, "arm", "steps", "value", (steps, tables.curves["score"].iloc[0])
        )
        images.append(ReportImage("Score on validation cases", figure))
    yield ReportSection("Curves", images=images)
    by_lab = [
        ReportImage(arm, plots.plot_curves(rows, "lab", "round", "loss", ("Round", "Loss")))
        for arm, rows in rounds.groupby("arm", sort=False)
        if rows["lab"].nunique() > 1
    ]
    if by_lab:
        yield ReportSection("Each lab's training loss", images=by_lab)
    rejected = rounds[rounds["left_out"] != ""]
    if len(rejected):
        yield ReportSection("Updates that the server refused", table=rejected[[*keys, "lab", "left_out"]])


def _build_overlay_section(study: Study, data: StudyData, results: Mapping[Path, ArmResult]) -> ReportSection:
    images = []
    results = {
        directory: result
        for directory, result in results.items()
        if result.seed % study.folds == study.seeds[0] % study.folds
    }
    for sample in select_thumbnail_samples(get_evaluation_samples(study, data)):
        thumbnails = {"the labels": create_thumbnail(load_task(study.task).render_ground_truth(sample))}
        for directory, result in results.items():
            for model, files in result.pictures.items():
                if model not in thumbnails and get_thumbnail_key(sample) in files:
                    thumbnails[model] = imagecodecs.png_decode(
                        (directory / files[get_thumbnail_key(sample)]).read_bytes()
                    )
        images.append(
            ReportImage(f"{sample.site}: {sample.name}", plots.plot_image_grid(thumbnails), is_wide=True)
        )
    return ReportSection("Overlays", "The middle case of each site and class, with the first seed.", images)


def _build_cost_section(study: Study, tables: StudyTables) -> ReportSection:
    costs = tables.costs[tables.costs["steps"] > 0].groupby("arm", sort=False)
    if not len(costs):
        return ReportSection("Time and bytes", "No arm has trained.")
    table = (
        costs[["steps", "seconds", SLOWEST_CLIENT_COLUMN, "megabytes"]]
        .mean()
        .rename(columns={SLOWEST_CLIENT_COLUMN: "slowest lab, s a round"})
    )
    table = table.join(costs[["engine", "device", "threads"]].first())
    networks = {
        arm.name: repr((study.get_task_name(arm), study.get_network_options(arm))) for arm in study.arms
    }
    central = {networks[arm.name]: arm.name for arm in study.arms if arm.kind == ArmKind.CENTRAL}
    reference_arms = {name: central.get(network) for name, network in networks.items()}
    table.insert(
        2, "times central's", table["seconds"] / table.index.map(reference_arms).map(table["seconds"])
    )
    text = (
        "Seconds are wall time for preparing, training, combining and saving, without the study's scoring. "
        "Megabytes are the weights that would travel, both ways, summed over labs. "
        "The reference is the last central arm with the same network."
    )
    return ReportSection("Time and bytes", text, table=table.reset_index())


def _build_settings_section(
    study: Study, data: StudyData, results: Mapping[Path, ArmResult]
) -> ReportSection:
    rows = []
    for arm in study.arms:
        plan = study.create_plan(arm, 0)
        row = {"arm": arm.name, "kind": arm.kind, "start": arm.start or study.model}
        if arm.kind != ArmKind.UNTRAINED:
            crops = f" of {plan.crop_size} px" if load_task(plan.task).uses_crop_size else ""
            row |= {"batch": f"{plan.batch_size}{crops}", "rate": f"{plan.learning_rate:g}"}
        arm_results = [result for result in results.values() if result.arm == arm.name]
        if arm_results and arm_results[0].network:
            row["network"] = format_settings(arm_results[0].network)
        if plan.task_spec.keeps_best:
            row["best round"] = ", ".join(str(result.kept_round) for result in arm_results)
        if arm.kind == ArmKind.FEDERATED:
            row |= {"strategy": plan.strategy.name, "rounds": str(plan.rounds)}
        if arm.outside:
            row["without"] = ", ".join(get_external_sites(arm, data))
        rows.append(row)
    versions = dict.fromkeys(
        f"{name} {version}" for result in results.values() for name, version in result.versions.items()
    )
    text = f"Each arm's directory has all its settings in settings.json.\nVersions: {', '.join(versions)}."
    return ReportSection("Settings", text, table=pd.DataFrame(rows))
