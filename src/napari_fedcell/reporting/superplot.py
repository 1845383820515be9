"""The SuperPlot of a comparison (Lord et al., J Cell Biol 2020): cells, replicate means and the tests."""

import math
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from napari_fedcell.analysis.comparison import ConditionComparison
from napari_fedcell.analysis.replicates import AnalysisUnit
from napari_fedcell.analysis.significance import TTest
from napari_fedcell.analysis.text import TEST_TITLES, format_p_value, format_range
from napari_fedcell.measurement import GOLDEN_RATIO_CONJUGATE
from napari_fedcell.measurement.conditions import get_natural_key
from napari_fedcell.reporting.style import (
    FONT_SIZE,
    PLAIN_TEXT,
    SMALL_TEXT,
    add_caption,
    assign_condition_colours,
    shorten_name,
    wrap_name,
)
from napari_fedcell.utils.text import format_count

MAX_POINTS = 20_000
MAX_POINTS_PER_GROUP = 2000
_MAX_VECTOR_POINTS = 3000
_MAX_BRACKETED_GROUPS = 12
_MAX_GROUPS_PER_ROW = 48
_MARKERS = "os^Dvp<>"
_HALF_WIDTH = 0.36
_BRACKET_SPACING = 0.085


@dataclass(frozen=True, eq=False)
class SuperPlot:
    """`points` has the `image`, `frame` and `label` of each small dot. `label` is NA for an image's dot."""

    figure: Figure
    points: pd.DataFrame

    def locate_points(self) -> pd.DataFrame:
        """`points` with `x` and `y` as fractions of the figure, from its top left corner."""
        self.figure.draw_without_rendering()  # applies the layout
        positions = self.points[["position", "value"]].to_numpy(float, copy=True)
        for row, indices in self.points.groupby("row").indices.items():
            transform = self.figure.axes[row].transData - self.figure.transFigure
            positions[indices] = transform.transform(positions[indices])
        return self.points[["image", "frame", "label", "value"]].assign(
            x=positions[:, 0], y=1 - positions[:, 1]
        )

    def find_point(self, x: float, y: float, tolerance_inches: float = 0.08) -> pd.Series | None:
        """The row of `locate_points` that is nearest to (`x`, `y`), if it is within the tolerance."""
        points = self.locate_points()
        width, height = self.figure.get_size_inches()
        distances = np.hypot((points["x"] - x) * width, (points["y"] - y) * height)
        return points.loc[distances.idxmin()] if (distances <= tolerance_inches).any() else None


def plot_superplot(
    comparison: ConditionComparison, size_inches: tuple[float, float] | None = None
) -> SuperPlot:
    """Draw the comparison. Many groups are wrapped into rows, and many cells are subsampled."""
    group_count = len(comparison.table)
    row_count = math.ceil(group_count / _MAX_GROUPS_PER_ROW)
    row_length = math.ceil(group_count / row_count)
    is_compact = group_count > _MAX_BRACKETED_GROUPS
    default_size = (7.2, 1.4 + 1.9 * row_count) if is_compact else (min(7.2, 1.9 + 0.8 * group_count), 4.0)
    figure = Figure(size_inches or default_size, layout="constrained")
    points = _spread_points(_sample_points(comparison.points, group_count))
    points = points.assign(row=points["group"] // row_length)
    colours = comparison.table["condition"].map(assign_condition_colours(comparison))
    markers = _assign_markers(comparison)
    limits = _compute_limits(points["value"], comparison.replicates["value"])
    for row in range(row_count):
        axes = figure.add_subplot(row_count, 1, row + 1)
        groups = range(row * row_length, min(group_count, (row + 1) * row_length))
        _draw_points(
            axes, points[points["row"] == row], colours, len(points), is_cell=bool(comparison.cell_column)
        )
        _draw_replicates(axes, comparison, groups, colours, markers, size=7 if is_compact else 42)
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=FONT_SIZE)
        axes.set(xlim=(groups.start - 0.6, groups.start + row_length - 0.4), ylim=limits)
        axes.set_ylabel(wrap_name(comparison.title, 22 if is_compact else 38), **PLAIN_TEXT)
        if is_compact:
            _label_compact_groups(axes, comparison, groups)
        else:
            _label_groups(axes, comparison, figure.get_figwidth())
            _draw_brackets(axes, comparison)
    _draw_legend(figure, comparison, markers)
    add_caption(figure, _format_caption(comparison, len(points), is_compact))
    return SuperPlot(figure, points)


def _sample_points(points: pd.DataFrame, group_count: int) -> pd.DataFrame:
    """Points at evenly spaced ranks of each group, which preserves its distribution and its extremes."""
    limit = max(2, min(MAX_POINTS_PER_GROUP, MAX_POINTS // group_count))
    points = points.sort_values("value", kind="stable")
    selections = [
        indices[np.linspace(0, len(indices) - 1, min(limit, len(indices))).round().astype(int)]
        for indices in points.groupby("group").indices.values()
    ]
    return points.iloc[np.concatenate(selections) if selections else []].reset_index(drop=True)


def _spread_points(points: pd.DataFrame) -> pd.DataFrame:
    """Add each point's horizontal `position`. A group's width follows its density, as in a violin plot."""
    from scipy.ndimage import gaussian_filter1d

    positions = points["group"].to_numpy(float, copy=True)
    all_values = points["value"].to_numpy()
    for indices in points.groupby("group").indices.values():
        values = all_values[indices]
        offsets = 2 * ((np.arange(len(values)) * GOLDEN_RATIO_CONJUGATE + 0.5) % 1) - 1
        bins = np.rint(63 * (values - values.min()) / (np.ptp(values) or 1)).astype(int)
        density = gaussian_filter1d(np.bincount(bins).astype(float), max(1.5, 30 / math.sqrt(len(values))))
        positions[indices] += _HALF_WIDTH * offsets * density[bins] / density.max()
    return points.assign(position=positions)


def _compute_limits(*columns: pd.Series) -> tuple[float, float]:
    values = np.concatenate([column.to_numpy(float) for column in columns])
    if not len(values):
        return 0, 1
    margin = 0.05 * (np.ptp(values) or abs(values[0]) or 1)
    return values.min() - margin, values.max() + margin


def _assign_markers(comparison: ConditionComparison) -> dict[str, str]:
    """A marker for each replicate, if the replicates are paired and few."""
    names = sorted(set(comparison.replicates["replicate"]), key=get_natural_key)
    is_paired = (comparison.tests["test"] == TTest.PAIRED).any()
    return dict(zip(names, _MARKERS, strict=False)) if is_paired and len(names) <= len(_MARKERS) else {}


def _draw_points(
    axes: Axes, points: pd.DataFrame, colours: pd.Series, total_count: int, *, is_cell: bool
) -> None:
    is_dense = total_count > _MAX_VECTOR_POINTS
    is_crowded = len(points) > 500 * points["group"].nunique()
    size = 2.5 if is_dense else 6
    for colour, selected in points.groupby(points["group"].map(colours)):
        axes.scatter(
            selected["position"],
            selected["value"],
            s=size if is_cell else 2 * size,
            color=colour,
            alpha=0.2 if is_crowded else 0.4,
            linewidths=0,
            rasterized=is_dense,
        )


def _draw_replicates(
    axes: Axes,
    comparison: ConditionComparison,
    groups: range,
    colours: pd.Series,
    markers: dict[str, str],
    size: float,
) -> None:
    """The large dots, and each group's mean and SD. Without replicates there is the mean alone."""
    table = comparison.table.iloc[groups.start : groups.stop]
    axes.hlines(table["mean"], table.index - 0.3, table.index + 0.3, color="black", linewidth=1.2, zorder=2)
    if comparison.unit is None:
        return
    low = table["mean"] - table["sd"]
    high = table["mean"] + table["sd"]
    axes.vlines(table.index, low, high, color="black", linewidth=0.8, zorder=2)
    for ends in (low, high):
        axes.hlines(ends, table.index - 0.08, table.index + 0.08, color="black", linewidth=0.8, zorder=2)
    replicates = comparison.replicates[comparison.replicates["group"].isin(groups)]
    by_group = replicates.groupby("group")["value"]
    counts = by_group.transform("size")
    positions = replicates["group"] + 0.66 * ((by_group.cumcount() + 0.5) / counts - 0.5)
    for marker, selected in replicates.groupby(
        replicates["replicate"].map(lambda name: markers.get(name, "o"))
    ):
        axes.scatter(
            positions[selected.index],
            selected["value"],
            s=size * np.clip(8 / counts[selected.index], 0.3, 1),
            color=selected["group"].map(colours).tolist(),
            marker=marker,
            edgecolors="black",
            linewidths=min(0.6, size / 20),
            zorder=3,
        )


def _label_groups(axes: Axes, comparison: ConditionComparison, width_inches: float) -> None:
    table = comparison.table
    line_length = max(6, int(13 * (width_inches - 0.7) / len(table)))
    labels = []
    for _, row in table.iterrows():
        count_text = f"n = {row['replicates']}" if comparison.unit else format_count(row["images"], "image")
        labels.append(f"{wrap_name(row['condition'], line_length, 4 * line_length)}\n{count_text}")
    axes.set_xticks(table.index, labels, **PLAIN_TEXT)
    if not comparison.factors:
        return
    line_count = max(label.count("\n") + 1 for label in labels)
    for levels, members in groupby(table.index, comparison.format_levels):
        indices = list(members)
        if indices[0]:
            axes.axvline(indices[0] - 0.5, color="0.85", linewidth=0.6, zorder=0)
        axes.annotate(
            wrap_name(levels, line_length * len(indices)),
            (float(np.mean(indices)), 0),
            (0, -12 - 1.25 * FONT_SIZE * line_count),
            xycoords=("data", "axes fraction"),
            textcoords="offset points",
            ha="center",
            va="top",
            fontweight="bold",
            **PLAIN_TEXT,
        )


def _get_reference_means(comparison: ConditionComparison) -> pd.Series:
    table = comparison.table
    return table.loc[table["condition"] == comparison.reference, "mean"]


def _label_compact_groups(axes: Axes, comparison: ConditionComparison, groups: range) -> None:
    labels = [shorten_name(comparison.format_group(group), 28) for group in groups]
    axes.set_xticks(groups, labels, rotation=90, **SMALL_TEXT)
    reference_means = _get_reference_means(comparison)
    if len(reference_means) == 1:
        axes.axhline(reference_means.iloc[0], color="0.4", linestyle="--", linewidth=0.6, zorder=1)
    tests = comparison.tests
    for group in tests.loc[tests["group"].isin(groups) & (tests["p_adjusted"] < 0.05), "group"]:
        axes.text(group, 1, "*", transform=axes.get_xaxis_transform(), ha="center", va="center", **PLAIN_TEXT)


def _draw_brackets(axes: Axes, comparison: ConditionComparison) -> None:
    """A bracket with its p value for each test, on the lowest tier where it overlaps no other."""
    tests = comparison.tests[comparison.tests["p"].notna()]
    brackets: list[tuple[int, int, int, str]] = []
    for test in tests.itertuples():
        left, right = sorted((test.reference_group, test.group))
        tiers = [tier for start, stop, tier, _ in brackets if start <= right and left <= stop]
        text = format_p_value(test.p_adjusted)
        if test.test == TTest.PAIRED and test.n < comparison.table.loc[[left, right], "replicates"].max():
            text += f" ({test.n} pairs)"
        brackets.append((left, right, max(tiers, default=-1) + 1, text))
    if not brackets:
        return
    tier_count = max(tier for _, _, tier, _ in brackets) + 1
    spacing = min(_BRACKET_SPACING, 0.6 / tier_count)
    data_fraction = 1 - spacing * tier_count
    bottom, top = axes.get_ylim()
    axes.set_yticks([tick for tick in axes.get_yticks() if bottom <= tick <= top])
    axes.spines["left"].set_bounds(bottom, top)
    axes.set_ylim(bottom, bottom + (top - bottom) / data_fraction)
    axes.yaxis.label.set_y(data_fraction / 2)
    transform = axes.get_xaxis_transform()
    for left, right, tier, text in brackets:
        y = data_fraction + spacing * (tier + 0.25)
        heights = [y - 0.015, y, y, y - 0.015]
        axes.plot([left, left, right, right], heights, color="black", linewidth=0.7, transform=transform)
        axes.text(
            (left + right) / 2, y + 0.004, text, transform=transform, ha="center", va="bottom", **PLAIN_TEXT
        )


def _draw_legend(figure: Figure, comparison: ConditionComparison, markers: dict[str, str]) -> None:
    if not markers:
        return
    handles = [
        Line2D([], [], marker=marker, color="black", mfc="white", mew=0.6, ls="")
        for marker in markers.values()
    ]
    legend = figure.legend(
        handles,
        [shorten_name(name, 16) for name in markers],
        title=shorten_name(comparison.replicate_column.capitalize(), 16),
        loc="outside right upper",
        frameon=False,
        handletextpad=0.1,
        borderpad=0,
    )
    for text in (*legend.get_texts(), legend.get_title()):
        text.set(**PLAIN_TEXT)


def _format_caption(comparison: ConditionComparison, drawn_count: int, is_compact: bool) -> str:
    total_count = len(comparison.points)
    point_text = format_count(total_count, comparison.row_noun if comparison.cell_column else "image")
    if drawn_count < total_count:
        point_text = f"{drawn_count:,} of {point_text}"
    sentences = [f"Reference: {shorten_name(comparison.reference, 60)}.", f"Small dots: {point_text}."]
    if is_compact and len(_get_reference_means(comparison)) == 1:
        sentences.append("Dashed line: the reference's mean.")
    if comparison.unit is None:
        return " ".join([*sentences, "Lines: means over images. No test: no replicates were stated."])
    unit = "image" if comparison.unit is AnalysisUnit.IMAGE else comparison.replicate_column
    count_text = f" = {format_range(comparison.table['replicates'])}" if is_compact else ""
    sentences.append(f"Large dots: {unit} means (n{count_text}), with their mean ± SD.")
    tests = comparison.tests[comparison.tests["p"].notna()]
    titles = " or ".join(title for test, title in TEST_TITLES.items() if (tests["test"] == test).any())
    if titles:
        adjustment = ", Holm-adjusted" if len(tests) > 1 else ""
        sentences.append(f"{'* p < 0.05' if is_compact else 'p'}: two-sided {titles}{adjustment}.")
    return " ".join(sentences)
