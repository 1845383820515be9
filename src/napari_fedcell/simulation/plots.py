"""The figures of a study's report."""

import math
import textwrap
from collections.abc import Mapping

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from napari_fedcell.utils.text import SCORE_TITLES

MAX_LEGEND_ENTRIES = 16
_COLOURS = matplotlib.colormaps["tab20"](np.r_[0:20:2, 1:20:2])


def plot_curves(table: pd.DataFrame, line: str, x: str, y: str, titles: tuple[str, str]) -> Figure:
    """A line for each value of the column `line`: the mean over seeds, in a band of their range."""
    figure = Figure((6, 3.4), layout="constrained")
    axes = figure.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(xlabel=titles[0], ylabel=titles[1])
    groups = table.groupby(line, sort=False)
    handles = [_plot_line(axes, rows.groupby("round"), x, y, index) for index, (_, rows) in enumerate(groups)]
    if 1 < len(groups) <= MAX_LEGEND_ENTRIES:
        names = [_format_label(name, 28) for name, _ in groups]
        figure.legend(handles, names, loc="outside right upper", frameon=False, fontsize=7.5)
    return figure


def _plot_line(
    axes: Axes, by_round: "pd.api.typing.DataFrameGroupBy", x: str, y: str, index: int
) -> matplotlib.artist.Artist:
    colour = _COLOURS[index % len(_COLOURS)]
    x_values = by_round[x].mean()
    axes.fill_between(x_values, by_round[y].min(), by_round[y].max(), color=colour, alpha=0.15, linewidth=0)
    return axes.plot(x_values, by_round[y].mean(), ".-", color=colour, linewidth=1.2, markersize=3)[0]


def plot_gains(comparisons: pd.DataFrame) -> Figure:
    """A bar for each row's `difference`, named by its `label`, with the interval from `low` to `high`."""
    figure = Figure((7, 1 + 0.42 * len(comparisons)), layout="constrained")
    axes = figure.add_subplot()
    positions = np.arange(len(comparisons))
    colours = np.select([comparisons["low"] > 0, comparisons["high"] < 0], ["#56b4e9", "#e69f00"], "#cccccc")
    axes.barh(positions, comparisons["difference"], 0.6, color=colours)
    axes.hlines(positions, comparisons["low"], comparisons["high"], color="black", linewidth=1)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(positions, [_format_label(label, 40) for label in comparisons["label"]], fontsize=9)
    axes.secondary_yaxis("right").set_ticks(positions, comparisons["difference"].map("{:+.3f}".format))
    axes.locator_params(axis="x", nbins=5)
    axes.invert_yaxis()
    axes.spines[["top", "left"]].set_visible(False)
    axes.tick_params(left=False)
    score_titles = ", ".join(SCORE_TITLES.get(name, name) for name in comparisons["score"].unique())
    axes.set_xlabel(f"Gain in {score_titles}, with its 95% interval")
    return figure


def plot_image_grid(images: Mapping[str, np.ndarray], column_count: int = 6) -> Figure:
    """Plot images in a grid, with their keys as titles."""
    rows = math.ceil(len(images) / column_count)
    first = next(iter(images.values()))
    figure = Figure(
        (1.7 * column_count, rows * (1.65 * first.shape[0] / max(first.shape[:2]) + 0.4)),
        layout="constrained",
    )
    for position, (title, image) in enumerate(images.items(), 1):
        axes = figure.add_subplot(rows, column_count, position)
        axes.imshow(image, interpolation="none")
        axes.set_title(_format_label(title, 26), fontsize=8)
        axes.set_axis_off()
    return figure


def _format_label(text: str, width: int) -> str:
    """Wrap the text and escape Matplotlib's math syntax."""
    return textwrap.fill(text, width).replace("$", r"\$")
