"""The plot and summary of many images' measurements, for the Measure and Experiment panels."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from napari_fedcell.analysis.comparison import compare_measurements
from napari_fedcell.analysis.text import format_comparison
from napari_fedcell.errors import FedcellError
from napari_fedcell.measurement import REPLICATE_COLUMN
from napari_fedcell.measurement.conditions import DEFAULT_MEASURE, find_cell_column, list_comparable_measures
from napari_fedcell.measurement.morphology import format_column_title
from napari_fedcell.measurement.provenance import MixedModelsWarning
from napari_fedcell.measurement.results import Measurements
from napari_fedcell.measurement.tracks import TRACK_MEASURES

if TYPE_CHECKING:
    from napari_fedcell.reporting.superplot import SuperPlot

FIGURE_SIZE_INCHES = (3.7, 3.2)
MAX_DISPLAYED_FAILURES = 3


@dataclass(frozen=True, eq=False)
class ComparisonResult:
    """`superplot` is None for a single condition, whose figure is a histogram."""

    measurements: Measurements
    measure: str
    measure_by_title: dict[str, str]
    figure_png: bytes
    summary: str
    superplot: "SuperPlot | None"


def plot_measurements(
    measurements: Measurements, measure: str, replicate: str = REPLICATE_COLUMN, *, hint: str = ""
) -> ComparisonResult:
    """`hint` follows the summary of a single condition. An unavailable `measure` gives the default."""
    from napari_fedcell.reporting import figures, sections
    from napari_fedcell.reporting.superplot import plot_superplot

    if not measurements.frame_counts:
        message = "\n".join(measurements.failures[:MAX_DISPLAYED_FAILURES])
        raise FedcellError(message or "There is no image to plot: all are excluded.")
    per_image = measurements.compute_summary()
    names = list_comparable_measures(per_image)
    measure_by_title = {format_column_title(per_image, name): name for name in names}
    summarised_columns = {find_cell_column(measurements.cells, name): name for name in names}
    for name in list_comparable_measures(measurements.cells):
        if name not in summarised_columns:
            measure_by_title.setdefault(format_column_title(per_image, name), name)
    if measurements.has_tracks:
        measure_by_title |= {format_column_title(measurements.cells, name): name for name in TRACK_MEASURES}
    if measure not in measure_by_title.values():
        measure = summarised_columns.get(measure, DEFAULT_MEASURE)
    superplot = None
    if measurements.has_conditions:
        comparison = compare_measurements(measurements, measure, replicate=replicate)
        superplot = plot_superplot(comparison, FIGURE_SIZE_INCHES)
        figure = superplot.figure
        warnings = [note for note in measurements.notes if isinstance(note, MixedModelsWarning)]
        summary = "\n".join([*warnings, format_comparison(comparison)])
    else:
        figure = sections.create_figures(measurements, None)["spindle_index"]
        summary = f"{measurements.format_counts()} {hint}"
    figure.set_size_inches(*FIGURE_SIZE_INCHES)
    figure_png = figures.encode_figure(figure, "png")
    return ComparisonResult(measurements, measure, measure_by_title, figure_png, summary, superplot)
