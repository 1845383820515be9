"""What a set of measurements shows: its figures, its methods and the sections of its report."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from napari_fedcell.analysis.comparison import ConditionComparison
from napari_fedcell.analysis.text import format_comparison, format_statistics_methods
from napari_fedcell.measurement.methods import format_methods_paragraph
from napari_fedcell.measurement.morphology import filter_border_cells, format_column_title
from napari_fedcell.measurement.results import Measurements
from napari_fedcell.measurement.tracks import TRACKING_METHODS_TEXT, describe_tracks
from napari_fedcell.reporting.example_images import plot_example_images
from napari_fedcell.reporting.figures import plot_histogram, render_preview
from napari_fedcell.reporting.plate_map import plot_plate_maps
from napari_fedcell.reporting.report import ReportImage, ReportSection
from napari_fedcell.reporting.superplot import plot_superplot
from napari_fedcell.reporting.track_figures import TRACK_FIGURE_CAPTIONS, create_track_figures
from napari_fedcell.utils.text import format_count

_MAX_LISTED_CONDITIONS = 12
_COMPARISON_CAPTIONS = {"conditions": "SuperPlot", "plate": "Plate heat map", "examples": "Example images"}
MAX_OVERLAYS = 12
_OVERLAY_SIZE_PIXELS = 1000
_SUMMARY_COLUMNS = (
    *(
        "condition",
        "replicate",
        "image",
        "frame",
        "cells",
        "border_cells",
        "elongated_cells",
        "elongated_fraction",
    ),
    *("mean_spindle_index", "mean_area", "unit"),
)


def create_figures(measurements: Measurements, comparison: ConditionComparison | None) -> dict[str, Figure]:
    """The histograms and the comparison's figures, by name. Areas in µm² and in pixels are never mixed."""
    columns = ["spindle_index"] if measurements.cells["unit"].nunique() > 1 else ["spindle_index", "area"]
    figures = {
        column: plot_histogram(
            measurements.cells,
            column,
            elongation_threshold=measurements.elongation_threshold,
            include_border=measurements.include_border,
        )
        for column in columns
    }
    if measurements.has_tracks:
        figures |= create_track_figures(measurements, comparison)
    if comparison is None:
        return figures
    comparison_figures = {
        "conditions": plot_superplot(comparison).figure,
        "plate": plot_plate_maps(comparison),
        "examples": plot_example_images(measurements, comparison),
    }
    return figures | {name: figure for name, figure in comparison_figures.items() if figure}


def format_methods(measurements: Measurements, comparison: ConditionComparison | None) -> str:
    text = measurements.methods_text or format_methods_paragraph(
        pixel_size=measurements.pixel_size,
        elongation_threshold=measurements.elongation_threshold,
        include_border=measurements.include_border,
    )
    statistics = format_statistics_methods(comparison) if comparison else []
    if measurements.has_tracks:
        text += f" {TRACKING_METHODS_TEXT}"
    return " ".join([text, *_describe_removed_cells(measurements), *statistics])


def _describe_removed_cells(measurements: Measurements) -> Iterator[str]:
    """A sentence for each filter and each reason of exclusion, with its count in each condition."""
    for reason, counts in measurements.count_removed_cells().groupby("reason", sort=False):
        total_text = format_count(counts["cells"].sum(), "cell")
        details = ", ".join(
            f"{row.cells:,} in '{row.condition}'" for row in counts.itertuples() if row.condition
        )
        if len(counts) > _MAX_LISTED_CONDITIONS:
            details = f"up to {counts['cells'].max():,} in each of {len(counts):,} conditions"
        suffix = f": {details}" if measurements.has_conditions and details else ""
        yield f"The analysis omits {total_text} ({reason}){suffix}."


def build_report_sections(
    measurements: Measurements, comparison: ConditionComparison | None
) -> Iterator[ReportSection]:
    figures = create_figures(measurements, comparison)
    plots = [
        ReportImage(caption, figures.pop(name), is_wide=name != "conditions" or len(comparison.table) > 4)
        for name, caption in _COMPARISON_CAPTIONS.items()
        if comparison and name in figures
    ]
    track_plots = [
        ReportImage(caption, figures.pop(name), is_wide=True)
        for name, caption in TRACK_FIGURE_CAPTIONS.items()
        if name in figures
    ]
    histograms = [
        ReportImage(format_column_title(measurements.cells, name), figure) for name, figure in figures.items()
    ]
    yield ReportSection("Cell shape", _format_headline(measurements), histograms)
    if measurements.has_tracks:
        yield ReportSection("Tracks", describe_tracks(measurements.compute_tracks()), track_plots)
    if comparison:
        yield ReportSection("Conditions", format_comparison(comparison), plots)
    if len(measurements.removed_cells):
        yield ReportSection(
            "Excluded cells", table=measurements.count_removed_cells().rename(columns=str.capitalize)
        )
    if overlays := _render_overlays(measurements):
        subset_text = (
            f" Shown are {len(overlays)} of the images."
            if len(overlays) < len(measurements.frame_counts)
            else ""
        )
        yield ReportSection(
            "Overlays", f"Circular cells are blue, and elongated cells orange.{subset_text}", overlays
        )
    yield ReportSection(
        "Images", table=_build_summary_table(measurements), formats={"Elongated fraction": ".3f"}
    )
    if problems := measurements.failures + measurements.notes:
        yield ReportSection("Problems", "\n".join(problems))
    yield ReportSection("Methods", format_methods(measurements, comparison))


def _format_headline(measurements: Measurements) -> str:
    cells = measurements.cells
    shape_cells = filter_border_cells(measurements.cells, measurements.include_border)
    text = measurements.format_counts()
    if not measurements.include_border and (border_count := cells["touches_border"].sum()):
        text += f" The border cuts {border_count:,}; they are left out of the shape statistics."
    if len(shape_cells):
        elongated = shape_cells["phenotype"] == "elongated"
        text += (
            f" Of the {len(shape_cells):,} measured, {elongated.sum():,} ({elongated.mean():.1%}) "
            f"are elongated, and the median spindle index is {shape_cells['spindle_index'].median():.2f}."
        )
    return text


def _interleave_conditions(measurements: Measurements) -> Iterable[str]:
    """The first image of each condition, then the second of each, and so on."""
    names = pd.Series([*measurements.label_loaders], dtype=object)
    ranks = names.groupby(names.map(lambda name: measurements.conditions.get(name, ""))).cumcount()
    return names.iloc[np.argsort(ranks.to_numpy(), kind="stable")]


def _render_overlays(measurements: Measurements) -> list[ReportImage]:
    overlays = []
    for name in islice(_interleave_conditions(measurements), MAX_OVERLAYS):
        result = replace(
            measurements.label_loaders[name](), cells=measurements.cells[measurements.cells["image"] == name]
        )
        parts = [text for axis, text in (("T", "first frame"), ("Z", "middle plane")) if axis in result.axes]
        condition = [measurements.conditions[name]] if measurements.has_conditions and "/" not in name else []
        overlays.append(
            ReportImage(
                ", ".join([name, *condition, *parts]),
                render_preview(result, _OVERLAY_SIZE_PIXELS, "phenotype"),
            )
        )
    return overlays


def _build_summary_table(measurements: Measurements) -> pd.DataFrame:
    summary = measurements.compute_summary()
    is_redundant = {"frame": not summary["frame"].any(), "unit": summary["unit"].nunique() < 2}
    table = summary[[name for name in _SUMMARY_COLUMNS if name in summary and not is_redundant.get(name)]]
    return table.rename(columns=lambda name: format_column_title(summary, name))
