"""A heat map of each plate, with the mean of each well."""

import math
from typing import cast

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from napari_fedcell.analysis.comparison import ConditionComparison
from napari_fedcell.analysis.replicates import average_images
from napari_fedcell.measurement.conditions import get_natural_key
from napari_fedcell.measurement.design.wells import ROW_NAMES
from napari_fedcell.reporting.style import FONT_SIZE, PLAIN_TEXT, add_caption, shorten_name, wrap_name

MAX_PLATES = 12
_PLATE_SHAPES = ((2, 3), (3, 4), (4, 6), (6, 8), (8, 12), (16, 24), (32, 48))


def plot_plate_maps(comparison: ConditionComparison) -> Figure | None:
    """The plates on one colour scale, or None if no image has a well."""
    wells = _average_wells(comparison)
    if wells.empty:
        return None
    last_row, last_column = wells[["row", "column"]].max()
    shape = next(shape for shape in _PLATE_SHAPES if last_row < shape[0] and last_column < shape[1])
    all_names = sorted(set(wells["plate"]), key=get_natural_key)
    names = all_names[:MAX_PLATES]
    column_count = min(len(names), 3 if shape[1] <= 12 else 2)
    row_count = math.ceil(len(names) / column_count)
    plate_width = min(4.4, 6.2 / column_count)
    size = (1 + plate_width * column_count, 0.4 + (0.3 + 0.64 * plate_width) * row_count)
    figure = Figure(size, layout="compressed")
    colours = colormaps["viridis"].with_extremes(bad="0.93")
    scale = ScalarMappable(Normalize(wells["value"].min(), wells["value"].max()), colours)
    for index, name in enumerate(names):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        _draw_plate(axes, wells[wells["plate"] == name], shape, scale, plate_width)
        axes.set_title(shorten_name(name, 32), **PLAIN_TEXT)
    colour_bar = figure.colorbar(scale, ax=figure.axes, aspect=14 * row_count)
    colour_bar.set_label(wrap_name(comparison.title, 26 * row_count), **PLAIN_TEXT)
    colour_bar.ax.tick_params(labelsize=FONT_SIZE)
    caption = (
        f"Mean of each well. Dots: the reference, {shorten_name(comparison.reference, 30)}. Grey: no value."
    )
    if len(all_names) > len(names):
        caption += f" The first {len(names)} of {len(all_names)} plates."
    add_caption(figure, caption)
    return figure


def _average_wells(comparison: ConditionComparison) -> pd.DataFrame:
    """The `plate`, `row`, `column`, `value` and `is_reference` of each well."""
    images = comparison.per_image
    if "well" not in images:
        return pd.DataFrame()
    parts = images["well"].str.extract(r"^([A-Za-z]{1,2})(\d{1,2})$")
    images = images.assign(
        row=pd.Index(ROW_NAMES).get_indexer(parts[0].fillna("").astype(str).str.upper()),
        column=parts[1].fillna(0).astype(int) - 1,
        is_reference=images["group"].map(comparison.table["condition"]) == comparison.reference,
    )
    images = images[(images["row"] >= 0) & images["column"].between(0, _PLATE_SHAPES[-1][1] - 1)]
    plates = pd.Series("", images.index, dtype=object)
    if "plate" in images:
        plates = "Plate " + images["plate"]
    # Wells of one name in several replicates or groups are on different plates, or at different times.
    if comparison.replicate_column != "image" and _has_mixed_wells(images, plates, "replicate"):
        plates = plates + f" {comparison.replicate_column.capitalize()} " + images["replicate"]
    if _has_mixed_wells(images, plates, "group"):
        levels = images["group"].map(comparison.format_levels)
        is_level_enough = not _has_mixed_wells(images, plates + levels, "group")
        plates = plates + " " + (levels if is_level_enough else images["group"].map(comparison.format_group))
    return average_images(images.assign(plate=plates.str.strip()), ["plate", "row", "column", "is_reference"])


def _has_mixed_wells(images: pd.DataFrame, plates: pd.Series, column: str) -> bool:
    return bool((images.groupby([plates, "row", "column"])[column].nunique() > 1).any())


def _draw_plate(
    axes: Axes, wells: pd.DataFrame, shape: tuple[int, int], scale: ScalarMappable, width_inches: float
) -> None:
    row_count, column_count = shape
    values = np.full(shape, np.nan)
    values[wells["row"], wells["column"]] = wells["value"]
    x_edges = np.arange(column_count + 1) - 0.5
    y_edges = np.arange(row_count + 1) - 0.5
    axes.pcolormesh(
        x_edges,
        y_edges,
        values,
        cmap=scale.cmap,
        norm=cast(Normalize, scale.norm),
        edgecolors="white",
        linewidth=0.4,
    )
    reference = wells[wells["is_reference"]]
    well_size_points = 72 * width_inches / column_count
    axes.scatter(
        reference["column"],
        reference["row"],
        s=min(0.35 * well_size_points, 6) ** 2,
        color="white",
        edgecolors="black",
        linewidths=0.4,
    )
    step = math.ceil(9 / well_size_points)
    axes.set_xticks(range(0, column_count, step), map(str, range(1, column_count + 1, step)))
    axes.set_yticks(range(0, row_count, step), ROW_NAMES[:row_count:step])
    axes.tick_params(length=0, labelsize=FONT_SIZE - 2, labeltop=True, labelbottom=False)
    axes.spines[:].set_visible(False)
    axes.set(aspect="equal", ylim=(row_count - 0.5, -0.5), xlim=(-0.5, column_count - 0.5))
