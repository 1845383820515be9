"""The figures, the HTML report and the methods paragraph."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from napari_fedcell.measurement.export_context import ExportContext
from napari_fedcell.reporting.exporters.comparison import compute_comparison
from napari_fedcell.reporting.figures import FIGURE_FORMATS, save_figure
from napari_fedcell.reporting.report import write_report
from napari_fedcell.reporting.sections import build_report_sections, create_figures, format_methods
from napari_fedcell.utils.storage import write_bytes


def export_figures(context: ExportContext) -> Iterator[Path]:
    comparison = compute_comparison(context.measurements, context.manifest)
    for name, figure in create_figures(context.measurements, comparison).items():
        figure.draw_without_rendering()
        figure.set_layout_engine(None)  # the layout is computed once, and not for each format
        for extension in FIGURE_FORMATS:
            # In a subdirectory, where a batch does not read them as input images.
            yield context.write_file(
                f"figures/{context.prefix}{name}.{extension}", partial(save_figure, figure)
            )


def export_report(context: ExportContext) -> Iterator[Path]:
    measurements = context.measurements
    title = f"Cell shape: {next(iter(measurements.frame_counts))}" if context.prefix else "Cell shape report"
    sections = list(build_report_sections(measurements, compute_comparison(measurements, context.manifest)))
    yield context.write_file(
        f"{context.prefix}report.html", partial(write_report, title=title, sections=sections)
    )


def export_methods(context: ExportContext) -> Iterator[Path]:
    comparison = compute_comparison(context.measurements, context.manifest)
    content = f"{format_methods(context.measurements, comparison)}\n".encode()
    yield context.write_file(f"{context.prefix}methods.txt", partial(write_bytes, content=content))
