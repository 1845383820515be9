"""The figures of tracks: shape over time, trajectories from a common origin, and lineage trees."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from napari_fedcell.analysis.comparison import ConditionComparison
from napari_fedcell.analysis.replicates import convert_to_text
from napari_fedcell.measurement.morphology import filter_border_cells, format_column_unit
from napari_fedcell.measurement.results import Measurements
from napari_fedcell.measurement.tracks import TRACK_KEYS, select_tracked_cells
from napari_fedcell.reporting.style import (
    CONDITION_COLOURS,
    FONT_SIZE,
    PLAIN_TEXT,
    SMALL_TEXT,
    add_caption,
    assign_condition_colours,
    shorten_name,
    wrap_name,
)
from napari_fedcell.utils.text import format_count

TRACK_FIGURE_CAPTIONS = {
    "spindle_index_over_time": "Spindle index over time",
    "trajectories": "Trajectories",
    "lineage": "Lineage trees",
}
MAX_GROUPS = 12
MAX_TRAJECTORIES = 200  # in each panel
MAX_LINEAGE_TRACKS = 120
_MAX_LABELLED_TRACKS = 80
_DEFAULT_COLOUR = CONDITION_COLOURS[1]
_LINE_STYLES = ("-", "--", ":", "-.")


def create_track_figures(
    measurements: Measurements, comparison: ConditionComparison | None
) -> dict[str, Figure]:
    """The figures by name. One whose axes would mix units is omitted."""
    cells = _assign_groups(select_tracked_cells(measurements.cells), comparison)
    if cells.empty:
        return {}
    titles = {
        group: comparison.format_group(group) if comparison else "" for group in cells["group"].unique()
    }
    colours = dict.fromkeys(titles, _DEFAULT_COLOUR)
    if comparison:
        condition_colours = assign_condition_colours(comparison)
        colours = {group: condition_colours[comparison.table.at[group, "condition"]] for group in titles}
    figures = {}
    if cells["time_unit"].nunique() == 1:
        shape_cells = filter_border_cells(cells, measurements.include_border)
        unit = comparison.replicate_column if comparison and comparison.unit else None
        figures["spindle_index_over_time"] = _plot_time_course(shape_cells, titles, colours, unit)
    if cells["unit"].nunique() == 1:
        figures["trajectories"] = _plot_trajectories(cells, titles, colours)
    if comparison and len(comparison.table) > MAX_GROUPS:
        for figure in figures.values():
            figure.suptitle(f"The first {MAX_GROUPS} of {len(comparison.table):,} groups", **PLAIN_TEXT)
    figures["lineage"] = _plot_lineages(measurements.cells, measurements.compute_tracks())
    return figures


def _assign_groups(cells: pd.DataFrame, comparison: ConditionComparison | None) -> pd.DataFrame:
    """Add the comparison's `group` and `sample`, for at most `MAX_GROUPS` groups."""
    if comparison is None:
        return cells.assign(group=0, sample="")
    images = comparison.per_image.set_index("image")
    names = convert_to_text(cells["image"])
    cells = cells.assign(group=names.map(images["group"]), sample=names.map(images["replicate"]))
    return cells[cells["group"] < MAX_GROUPS].astype({"group": int})


def _choose_time_scale(cells: pd.DataFrame) -> tuple[float, str]:
    """The divisor of the `time` column, and the axis title."""
    if not (cells["time_unit"] == "s").any():
        return 1, "Frame"
    for seconds, unit in ((3600, "h"), (60, "min")):
        if cells["time"].max() >= 3 * seconds:
            return seconds, f"Time ({unit})"
    return 1, "Time (s)"


def _style_axes(axes: Any, x_title: str, y_title: str) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=FONT_SIZE)
    axes.set_xlabel(x_title, **PLAIN_TEXT)
    axes.set_ylabel(y_title, **PLAIN_TEXT)


def _plot_time_course(
    cells: pd.DataFrame, titles: dict[int, str], colours: dict[int, str], unit: str | None
) -> Figure:
    figure = Figure((5.6, 3.4), layout="constrained")
    axes = figure.add_subplot()
    divisor, time_title = _choose_time_scale(cells)
    # Acquisitions differ slightly in their intervals, so times are binned at the longest.
    interval = (cells["time"] / cells["frame"]).max()
    times = (cells["time"] / interval).round() * interval / divisor
    means = cells.assign(time=times).groupby(["group", "sample", "time"])["spindle_index"].mean()
    colour_counts: dict[str, int] = defaultdict(int)
    lines = {}
    for group, group_means in means.groupby(level="group"):
        samples = group_means.droplevel("group").unstack("sample")
        colour = colours[group]
        style: dict[str, Any] = {
            "color": colour,
            "linestyle": _LINE_STYLES[colour_counts[colour] % len(_LINE_STYLES)],
        }
        colour_counts[colour] += 1
        if samples.shape[1] > 1:
            axes.plot(samples.index, samples.to_numpy(), linewidth=0.6, alpha=0.5, **style)
        # A mean over the remaining samples would jump where one of them ends.
        (line,) = axes.plot(samples.index, samples.mean(axis="columns", skipna=False), linewidth=2, **style)
        lines[line] = wrap_name(titles[group], 24, 48) + (f" (n = {samples.shape[1]})" if unit else "")
    if any(titles.values()) and lines:
        legend = figure.legend([*lines], [*lines.values()], loc="outside right upper", frameon=False)
        for text in legend.get_texts():
            text.update(PLAIN_TEXT)
    _style_axes(axes, time_title, "Spindle index")
    caption = f"Thin lines: the mean over the cells of each {unit}. Thick lines: their mean, while all last."
    add_caption(figure, caption if unit else "The mean over the cells at each time.")
    return figure


def _plot_trajectories(cells: pd.DataFrame, titles: dict[int, str], colours: dict[int, str]) -> Figure:
    column_count = min(len(titles), 2 if len(titles) == 4 else 3)
    row_count = math.ceil(len(titles) / column_count)
    figure = Figure((1 + 2.2 * column_count, 0.8 + 2.4 * row_count), layout="constrained")
    positions = cells[["position_x", "position_y"]]
    offsets = positions - cells.groupby(TRACK_KEYS)[[*positions]].transform("first")
    limit = 1.05 * offsets.abs().to_numpy().max() or 1
    unit = format_column_unit(cells, "displacement")
    for index, (group, group_cells) in enumerate(cells.groupby("group")):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        points = offsets.loc[group_cells.index].to_numpy()
        paths = [points[rows] for rows in group_cells.groupby(TRACK_KEYS).indices.values() if len(rows) > 1]
        shown = paths[:: max(1, math.ceil(len(paths) / MAX_TRAJECTORIES))]
        axes.add_collection(LineCollection(shown, colors=colours[group], linewidths=0.6, alpha=0.7))
        end_x, end_y = np.reshape([path[-1] for path in shown], (-1, 2)).T
        axes.scatter(end_x, end_y, s=5, color=colours[group])
        axes.set(xlim=(-limit, limit), ylim=(limit, -limit), aspect="equal")
        count_text = format_count(len(paths), "track")
        count_text = count_text if len(shown) == len(paths) else f"{len(shown):,} of {count_text}"
        axes.set_title(f"{wrap_name(titles[group], 28, 56)}\n{count_text}".strip(), **PLAIN_TEXT)
        _style_axes(axes, f"x ({unit})", f"y ({unit})")
    add_caption(figure, "Each track starts at the origin, and a dot marks its end.")
    return figure


def _plot_lineages(cells: pd.DataFrame, tracks: pd.DataFrame) -> Figure:
    """The largest lineages of the image that has the most divisions."""
    name = tracks.groupby("image", sort=False)["divides"].sum().idxmax()
    tracks = tracks[tracks["image"] == name]
    cells = cells[cells["image"] == name]
    lineages = tracks.groupby("lineage_id")["frames"].agg(["size", "sum"])
    sizes = lineages.sort_values(["size", "sum"], ascending=False)["size"]
    if tracks["divides"].any():
        sizes = sizes[sizes > 1]
    roots = sizes.index[: max(1, (sizes.cumsum() <= MAX_LINEAGE_TRACKS).sum())]
    rows = _assign_tree_rows(tracks, roots)
    divisor, time_title = _choose_time_scale(cells)
    times = cells.groupby("track_id")["time"].agg(["min", "max"]) / divisor
    parents = tracks.set_index("track_id")["parent_track_id"]
    figure = Figure((5.6, min(9, 1.6 + 0.11 * max(rows.values()))), layout="constrained")
    axes = figure.add_subplot()
    for track_id, row in rows.items():
        start, end = times.loc[track_id]
        points = [(start, row), (end, row)]
        if (parent := parents[track_id]) in rows:
            points[:0] = [(times.at[parent, "max"], rows[parent]), (times.at[parent, "max"], row)]
        axes.plot(*zip(*points, strict=True), color=_DEFAULT_COLOUR, linewidth=1)
        if len(rows) <= _MAX_LABELLED_TRACKS:
            axes.text(end, row, f"\N{NO-BREAK SPACE}{track_id}", va="center", **SMALL_TEXT)
    _style_axes(axes, time_title, "")
    axes.spines["left"].set_visible(False)
    axes.set(yticks=[], ylim=(max(rows.values()) + 1, -1))
    add_caption(
        figure,
        f"{shorten_name(name, 60)}: {len(roots):,} of {format_count(len(lineages), 'lineage')}, the largest "
        "first. A line is a track, and a fork is a division.",
    )
    return figure


def _assign_tree_rows(tracks: pd.DataFrame, roots: pd.Index) -> dict[int, float]:
    """Consecutive rows for the leaves. A parent is midway between its children."""
    children = tracks.groupby("parent_track_id")["track_id"].agg(list).to_dict()
    preorder = []
    stack = list(roots[::-1])
    while stack:
        preorder.append(stack.pop())
        stack += children.get(preorder[-1], [])[::-1]
    leaves = [track_id for track_id in preorder if track_id not in children]
    rows = {track_id: float(row) for row, track_id in enumerate(leaves)}
    for track_id in reversed(preorder):
        if track_id in children:
            rows[track_id] = float(np.mean([rows[child] for child in children[track_id]]))
    return rows
