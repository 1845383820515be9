"""A typical image of each condition, with its outlines and a scale bar."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke

from napari_fedcell.analysis.comparison import ConditionComparison
from napari_fedcell.measurement.results import ImageLabels, Measurements
from napari_fedcell.measurement.shapes import is_calibrated
from napari_fedcell.reporting.figures import find_edges, read_preview
from napari_fedcell.reporting.style import (
    PLAIN_TEXT,
    SMALL_TEXT,
    add_caption,
    assign_condition_colours,
    shorten_name,
    wrap_name,
)

MAX_EXAMPLES = 12
_MAX_SIZE_PIXELS = 600
_OUTLINE_RGB = (240, 228, 66)
_PANEL_INCHES = 2.3


def plot_example_images(measurements: Measurements, comparison: ConditionComparison) -> Figure | None:
    """For each group, the image whose value is nearest the group's median. None if there is no image."""
    names = select_typical_images(comparison)
    names = names[names.isin([*measurements.label_loaders])]
    results = {group: measurements.label_loaders[name]() for group, name in names.head(MAX_EXAMPLES).items()}
    if not results:
        return None
    results = {group: _select_channel(result, comparison.measure) for group, result in results.items()}
    previews = {group: read_preview(result, _MAX_SIZE_PIXELS) for group, result in results.items()}
    planes = [plane for plane, _ in previews.values() if plane is not None]
    display_range = _compute_display_range(planes)
    column_count = min(len(results), 4 if len(results) > 9 or len(results) in (7, 8) else 3)
    row_count = math.ceil(len(results) / column_count)
    width = min(7.2, _PANEL_INCHES * column_count)
    aspect = float(np.clip(max(np.divide(*labels.shape) for _, labels in previews.values()), 0.4, 1.5))
    figure = Figure((width, 0.4 + (0.45 + aspect * width / column_count) * row_count), layout="constrained")
    colours = assign_condition_colours(comparison)
    cells = measurements.cells
    for index, (group, (plane, labels)) in enumerate(previews.items()):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        retained = cells.loc[(cells["image"] == names[group]) & (cells["frame"] == 0), "label"]
        rgb = _render_outlines(plane, np.where(np.isin(labels, retained), labels, 0), display_range)
        _draw_image(axes, rgb, results[group])
        axes.spines[:].set(color=colours[comparison.table.at[group, "condition"]], linewidth=2.5)
        axes.set_title(wrap_name(comparison.format_group(group), 28, 56), **PLAIN_TEXT)
        axes.set_xlabel(shorten_name(names[group], 32), color="0.3", **SMALL_TEXT)
    reference = shorten_name(comparison.reference, 60)
    caption = f"Reference: {reference}. Each image is the nearest to its group's median"
    caption += ", and all have one display range." if planes else "; only its masks are shown."
    if channel_names := {_get_channel_name(result) for result in results.values()} - {""}:
        caption += f" Channel: {shorten_name(', '.join(sorted(channel_names)), 60)}."
    if len(names) > len(results):
        caption += f" The first {len(results)} of {len(names)} groups."
    add_caption(figure, caption)
    return figure


def select_typical_images(comparison: ConditionComparison) -> pd.Series:
    """The name of the image nearest its group's median, by group."""
    images = comparison.per_image
    distances = (images["value"] - images.groupby("group")["value"].transform("median")).abs()
    return images.loc[distances.groupby(images["group"]).idxmin()].set_index("group")["image"]


def choose_scale_bar_length(image_width: float) -> float:
    """The largest of 1, 2 and 5 times a power of ten that is at most 30% of `image_width`."""
    limit = 0.3 * image_width
    power = 10.0 ** math.floor(math.log10(limit))
    return max(factor * power for factor in (0.5, 1, 2, 5) if factor * power <= limit)


def _select_channel(result: ImageLabels, measure: str) -> ImageLabels:
    """Show the channel that `measure` is an intensity of, and otherwise the segmented one."""
    names = result.image.channel_labels if result.image else ()
    indices = [index for index, name in enumerate(names) if measure.endswith(f"_{name}")]
    return (
        replace(result, channels=(max(indices, key=lambda index: len(names[index])),)) if indices else result
    )


def _get_channel_name(result: ImageLabels) -> str:
    """The name of the displayed channel; empty if the image has only one, or none was chosen."""
    if result.image is None or len(result.image.channel_labels) < 2 or not result.channels:
        return ""
    channel = result.channels[0]
    return channel if isinstance(channel, str) else result.image.channel_labels[channel]


def _compute_display_range(planes: list[np.ndarray]) -> tuple[float, float]:
    values = np.concatenate([np.zeros(0), *(plane[np.isfinite(plane)] for plane in planes)])
    if not values.size:
        return 0, 1
    low, high = np.percentile(values, (0.5, 99.8))
    return low, high if high > low else max(values.max(), low + 1)


def _render_outlines(
    plane: np.ndarray | None, labels: np.ndarray, display_range: tuple[float, float]
) -> np.ndarray:
    low, high = display_range
    grey = 0.4 * (labels != 0) if plane is None else np.nan_to_num((plane - low) / (high - low)).clip(0, 1)
    rgb = np.repeat((255 * grey).astype(np.uint8)[..., np.newaxis], 3, axis=-1)
    rgb[find_edges(labels) & (labels != 0)] = _OUTLINE_RGB
    return rgb


def _draw_image(axes: Axes, rgb: np.ndarray, result: ImageLabels) -> None:
    """Show `rgb` in the units of the calibration, so that non-square pixels are not distorted."""
    has_scale = is_calibrated(result.pixel_size)
    height = result.labels.shape[-2] * (result.pixel_size["Y"] if has_scale else 1)
    width = result.labels.shape[-1] * (result.pixel_size["X"] if has_scale else 1)
    axes.imshow(rgb, extent=(0, width, height, 0), interpolation="none")
    axes.set(xticks=[], yticks=[], xlim=(0, width), ylim=(height, 0))
    length = choose_scale_bar_length(width)
    right = 0.95 * width
    y = 0.95 * height
    outline = [withStroke(linewidth=4, foreground="black")]
    axes.plot(
        [right - length, right], [y, y], color="white", lw=2.5, solid_capstyle="butt", path_effects=outline
    )
    axes.annotate(
        f"{length:g} {'µm' if has_scale else 'px'}",
        (right - length / 2, y),
        (0, 4),
        textcoords="offset points",
        ha="center",
        va="bottom",
        color="white",
        bbox={"facecolor": "black", "alpha": 0.6, "linewidth": 0, "pad": 1},
        **PLAIN_TEXT,
    )
