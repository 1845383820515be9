"""The tables of cells, images and conditions, as CSV files or a workbook."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pandas as pd

from napari_fedcell.analysis.tables import build_comparison_tables
from napari_fedcell.io.tables import write_table, write_workbook
from napari_fedcell.measurement.export_context import ExportContext
from napari_fedcell.reporting.exporters.comparison import compute_comparison


def export_csv(context: ExportContext) -> Iterator[Path]:
    if context.is_requested:
        for path in context.measurements.write_tables(context.manifest.directory, context.prefix):
            context.manifest.add_entry(path, context.format_name)
            yield path
    else:
        for name, table in _get_cell_tables(context).items():
            yield context.write_file(f"{context.prefix}{name}.csv", partial(write_table, table=table))


def export_statistics(context: ExportContext) -> Iterator[Path]:
    for name, table in _get_condition_tables(context).items():
        yield context.write_file(f"{name}.csv", partial(write_table, table=table))


def export_workbook(context: ExportContext) -> Iterator[Path]:
    sheets = _get_cell_tables(context) | _get_condition_tables(context)
    yield context.write_file(f"{context.prefix}cells.xlsx", partial(write_workbook, sheets=sheets))


def _get_cell_tables(context: ExportContext) -> dict[str, pd.DataFrame]:
    measurements = context.measurements
    tables = {"cells": measurements.cells, "summary": measurements.compute_summary()}
    if measurements.has_tracks:
        tables["tracks"] = measurements.compute_tracks()
    return tables | ({"removed_cells": measurements.removed_cells} if len(measurements.removed_cells) else {})


def _get_condition_tables(context: ExportContext) -> dict[str, pd.DataFrame]:
    comparison = compute_comparison(context.measurements, context.manifest)
    return build_comparison_tables(comparison) if comparison else {}
