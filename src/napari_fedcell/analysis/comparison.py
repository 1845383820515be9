"""Compare conditions with the replicate as the unit, since its cells and images are not independent."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np
import pandas as pd

from napari_fedcell.analysis import significance
from napari_fedcell.analysis.replicates import (
    AnalysisUnit,
    average_frames,
    average_images,
    convert_to_text,
    find_grouping_factors,
    get_level_key,
)
from napari_fedcell.measurement import AUTOMATIC_GROUPING, REPLICATE_COLUMN
from napari_fedcell.measurement.conditions import (
    DEFAULT_MEASURE,
    check_comparable,
    check_grouping,
    choose_reference,
    find_cell_column,
    get_natural_key,
    parse_factor_names,
)
from napari_fedcell.measurement.morphology import format_column_title
from napari_fedcell.measurement.results import Measurements

_PLATE_COLUMNS = ("plate", "well")
_TRACK_COLUMNS = {"track_id", "start_frame"}


@dataclass(frozen=True, eq=False)
class ConditionComparison:
    """Conditions compared by one measure.

    A group is a condition at one level of each of `factors`. The column `group` is its row in `table`.

    Attributes
    ----------
    unit
        What counts as an independent sample. None if no replicate is known, and nothing is then tested.
    is_cell_weighted
        Whether a replicate's value is the mean over its cells, and not over its images.
    row_noun
        What the column `cells` counts: "cell", or "track" if a table of tracks is compared.
    is_time_lapse
        Whether a cell is counted in each of several frames.
    points
        The `value` of each cell, or of each image if `cell_column` is None.
    per_image, replicates
        The `value` of each image, and of each replicate of each group.
    table
        A row for each group.
    tests
        A row for each group that is not the reference's, with its `reference_group`.
    omitted_images
        The images that have no condition, or no replicate although others have one.
    missing_value_counts
        The number of cells whose `cell_column` is empty, for each condition that has any.
    """

    measure: str
    title: str
    reference: str
    unit: AnalysisUnit | None
    replicate_column: str
    factors: list[str]
    cell_column: str | None
    is_cell_weighted: bool
    row_noun: str
    is_time_lapse: bool
    points: pd.DataFrame
    per_image: pd.DataFrame
    replicates: pd.DataFrame
    table: pd.DataFrame
    tests: pd.DataFrame
    omitted_images: list[str]
    missing_value_counts: dict[str, int]

    def format_levels(self, group: int) -> str:
        """The group's levels, such as "dose 10, time 24"; empty without factors."""
        levels = {name: self.table.at[group, name] for name in self.factors}
        return ", ".join(f"{name} {level}" for name, level in levels.items() if level)

    def format_group(self, group: int) -> str:
        levels = self.format_levels(group)
        return str(self.table.at[group, "condition"]) + (f" ({levels})" if levels else "")


def compare_measurements(
    measurements: Measurements,
    measure: str = DEFAULT_MEASURE,
    *,
    replicate: str = REPLICATE_COLUMN,
    group_by: str = AUTOMATIC_GROUPING,
) -> ConditionComparison:
    summary, cells = measurements.get_compared_tables(measure)
    return compare_conditions(
        summary,
        measure,
        measurements.reference,
        cells=cells,
        replicate=replicate,
        group_by=group_by,
        design_factors=measurements.design_factors,
    )


def compare_conditions(
    summary: pd.DataFrame,
    measure: str = DEFAULT_MEASURE,
    reference: str | None = None,
    *,
    cells: pd.DataFrame | None = None,
    replicate: str = REPLICATE_COLUMN,
    group_by: str = AUTOMATIC_GROUPING,
    design_factors: Sequence[str] = (),
) -> ConditionComparison:
    """Compare each condition with `reference` by a column of `summary` or of `cells`.

    `summary` has a row for each image and frame. `replicate` names its column of independent samples.
    `group_by` is "auto" (those of `design_factors` that subdivide a condition), "none", or column names
    separated by commas.
    """
    cell_column = find_cell_column(cells, measure)
    check_comparable(summary, measure, cells)
    check_grouping(summary, replicate, group_by)
    candidates = parse_factor_names(group_by)
    if group_by == AUTOMATIC_GROUPING:
        candidates = [name for name in design_factors if name != replicate]
    design = _read_design(summary, replicate, candidates)
    is_included = design["condition"] != ""
    unit = None
    if (is_included & (design["replicate"] != "")).any():
        unit = AnalysisUnit.IMAGE if replicate == AnalysisUnit.IMAGE else AnalysisUnit.REPLICATE
        is_included &= design["replicate"] != ""
    frames = design[is_included]
    reference = choose_reference(design.loc[design["condition"] != "", "condition"], reference)
    factors = candidates
    if group_by == AUTOMATIC_GROUPING:
        factors = find_grouping_factors(frames, candidates)
    groups = _list_groups(design[design["condition"] != ""], factors, reference)
    frames = frames.merge(groups.reset_index(names="group"), on=[*groups]).set_axis(frames.index)
    missing_value_counts = _count_missing_values(frames, cells, cell_column)
    points, frames = _attach_values(frames, summary, cells, measure, cell_column)
    is_cell_weighted = unit is AnalysisUnit.REPLICATE and bool(cell_column or measure == "elongated_fraction")
    keys = ["group", "replicate", "image", *(name for name in _PLATE_COLUMNS if name in frames)]
    per_image = average_frames(frames.assign(weight=frames["cells"]), keys)
    per_image = per_image[per_image["value"].notna()].sort_values("group", kind="stable")
    if not is_cell_weighted:
        per_image = per_image.assign(weight=1.0)
    replicates = average_images(per_image, ["group", "replicate"])
    replicates = replicates.sort_values(["group", "replicate"], key=_get_sort_keys, ignore_index=True)
    samples = replicates if unit else per_image
    table = _summarise_groups(groups, per_image, samples, unit)
    return ConditionComparison(
        measure=measure,
        title=format_column_title(summary, cell_column or measure),
        reference=reference,
        unit=unit,
        replicate_column=replicate,
        factors=factors,
        cell_column=cell_column,
        is_cell_weighted=is_cell_weighted,
        row_noun="track" if cells is not None and set(cells) >= _TRACK_COLUMNS else "cell",
        is_time_lapse=bool(summary["image"].duplicated().any()),
        points=points,
        per_image=per_image,
        replicates=replicates,
        table=table,
        tests=_test_groups(groups, samples, reference, unit),
        omitted_images=design.loc[~is_included, "image"].unique().tolist(),
        missing_value_counts=missing_value_counts,
    )


def _read_design(summary: pd.DataFrame, replicate: str, factors: Sequence[str]) -> pd.DataFrame:
    """The design columns as text, with the column `replicate` as "replicate"."""
    names = ["condition", "image", *factors, *(name for name in _PLATE_COLUMNS if name in summary)]
    design = pd.DataFrame({name: convert_to_text(summary[name]) for name in names})
    return design.assign(replicate=convert_to_text(summary[replicate]) if replicate in summary else "")


def _list_groups(design: pd.DataFrame, factors: list[str], reference: str) -> pd.DataFrame:
    """The groups by level, and within a level the reference first."""
    rows = sorted(
        design[["condition", *factors]].drop_duplicates().itertuples(index=False, name=None),
        key=lambda row: ([(level != "", get_level_key(level)) for level in row[1:]], row[0] != reference),
    )
    return pd.DataFrame(rows, columns=["condition", *factors], dtype=object)


def _count_missing_values(
    frames: pd.DataFrame, cells: pd.DataFrame | None, cell_column: str | None
) -> dict[str, int]:
    if cells is None or cell_column is None:
        return {}
    image_names = convert_to_text(cells.loc[~np.isfinite(cells[cell_column].astype(float)), "image"])
    conditions = image_names.map(dict(zip(frames["image"], frames["condition"], strict=True)))
    return {str(name): int(count) for name, count in conditions.value_counts(sort=False).items()}


def _attach_values(
    frames: pd.DataFrame,
    summary: pd.DataFrame,
    cells: pd.DataFrame | None,
    measure: str,
    cell_column: str | None,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The points to plot, and `frames` with each frame's `value` and number of `cells`."""
    columns = [name for name in ("group", "replicate", "image", *_PLATE_COLUMNS) if name in frames]
    frames = frames[columns].assign(frame=summary.get("frame", 0))
    if cells is None or cell_column is None:
        frames = frames.assign(value=summary[measure].astype(float), cells=summary.get("shape_cells", 1))
        points = frames.loc[frames["value"].notna(), ["group", "image", "frame", "value"]]
        return points.assign(label=pd.NA), frames
    keys = ["image", "frame"]
    points = cells[[*keys, "label"]].assign(value=cells[cell_column].astype(float))
    points = points[np.isfinite(points["value"])].merge(frames[[*keys, "group"]], on=keys)
    means = points.groupby(keys)["value"].agg(value="mean", cells="count")
    frames = frames.join(means, on=keys)
    return points, frames.assign(cells=frames["cells"].fillna(0).astype(int))


def _get_sort_keys(column: pd.Series) -> pd.Series:
    return column.map(get_natural_key) if column.name == "replicate" else column


def _summarise_groups(
    groups: pd.DataFrame, per_image: pd.DataFrame, samples: pd.DataFrame, unit: AnalysisUnit | None
) -> pd.DataFrame:
    statistics = samples.groupby("group")["value"].agg(n="count", mean="mean", sd="std").reindex(groups.index)
    counts = per_image.groupby("group").agg(images=("value", "count"), cells=("cells", "sum"))
    counts = counts.reindex(groups.index, fill_value=0)
    n = statistics["n"].fillna(0).astype(int)
    margin = significance.compute_margin(statistics["sd"] / np.sqrt(n), n - 1) if unit else np.nan
    columns = {
        "images": counts["images"],
        "mean": statistics["mean"],
        "sd": statistics["sd"],
        "ci_low": statistics["mean"] - margin,
        "ci_high": statistics["mean"] + margin,
        "replicates": n if unit else np.nan,
        "cells": counts["cells"],
    }
    return groups.assign(**columns)


def _test_groups(
    groups: pd.DataFrame, samples: pd.DataFrame, reference: str, unit: AnalysisUnit | None
) -> pd.DataFrame:
    values = dict(iter(samples.set_index("replicate").groupby("group")["value"]))
    no_values = pd.Series([], dtype=float)
    rows = []
    for group, reference_group in _find_reference_groups(groups, reference).items():
        contrast = _test_group(values.get(group, no_values), values.get(reference_group, no_values), unit)
        rows.append({"group": group, "reference_group": reference_group} | asdict(contrast))
    tests = pd.DataFrame(rows).astype({"reference_group": "Int64"})
    return tests.assign(p_adjusted=significance.adjust_p_values(tests["p"]))


def _find_reference_groups(groups: pd.DataFrame, reference: str) -> dict[int, int | None]:
    """For each other group, the reference's group at the same levels.

    A factor is ignored if the reference has only one level of it, such as dose 0.
    """
    is_reference = groups["condition"] == reference
    factors = [name for name in groups.columns[1:] if groups.loc[is_reference, name].nunique() > 1]
    levels = [tuple(row) for row in groups[factors].to_numpy()]
    reference_by_levels = {levels[group]: group for group in groups.index[is_reference]}
    return {group: reference_by_levels.get(levels[group]) for group in groups.index[~is_reference]}


def _test_group(values: pd.Series, reference: pd.Series, unit: AnalysisUnit | None) -> significance.Contrast:
    if unit is AnalysisUnit.REPLICATE:
        return significance.compare_replicates(values, reference)
    if unit is AnalysisUnit.IMAGE:
        return significance.run_welch_test(values.to_numpy(), reference.to_numpy())
    return significance.compute_difference(values.to_numpy(), reference.to_numpy())
