"""A complete export format: a table of the cells' centroids.

Save it in napari_fedcell/reporting/exporters/, and add this line to napari_fedcell/measurement/export.py:

    register_format("centroids", "Centroids", f"{_PACKAGE}.centroids:export_centroids")

`--export centroids` then writes it, and the commands' help and the panels' Export menu list it.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from napari_fedcell.io.tables import write_table
from napari_fedcell.measurement.export_context import ExportContext


def export_centroids(context: ExportContext) -> Iterator[Path]:
    table = context.measurements.cells[["centroid_y", "centroid_x", "image", "frame", "label"]]
    yield context.write_file(f"{context.prefix}centroids.csv", partial(write_table, table=table))
