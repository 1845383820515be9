"""The options and the output that `segment` and `measure` share for comparing conditions."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from napari_fedcell.measurement.results import Measurements

CompareOption = Annotated[
    str | None,
    typer.Option(
        metavar="COLUMN",
        help="Compare conditions by this column of cells.csv or summary.csv. By default, the spindle index.",
    ),
]
ReferenceOption = Annotated[
    str | None,
    typer.Option(
        metavar="CONDITION",
        help="The condition that the others are compared with. By default the first input named, else "
        "one with a name such as control, else the first by name.",
    ),
]
ReplicateOption = Annotated[
    str,
    typer.Option(
        metavar="image|COLUMN",
        help="What is an independent sample: by default the design's replicate, else each image or, for "
        "example, each well.",
        show_default=False,
    ),
]
GroupByOption = Annotated[
    str,
    typer.Option(
        metavar="auto|none|COLUMN",
        help="A second factor, such as dose. Conditions are compared at each of its levels.",
    ),
]


def print_comparison(measurements: "Measurements", output_directory: Path, compare_by: str | None) -> None:
    """Print the comparison that was exported to `output_directory`. `compare_by` requires conditions."""
    from napari_fedcell.analysis.text import format_comparison
    from napari_fedcell.measurement.conditions import check_comparable
    from napari_fedcell.measurement.manifest import ExportManifest
    from napari_fedcell.reporting.exporters.comparison import compute_comparison

    if comparison := compute_comparison(measurements, ExportManifest(output_directory)):
        typer.echo(format_comparison(comparison))
    elif compare_by:
        check_comparable(measurements.compute_summary(), compare_by)
