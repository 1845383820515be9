"""`fedcell measure`: tables of cell shape from masks."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from napari_fedcell.cli._comparison import CompareOption
from napari_fedcell.cli._design import ExperimentOptions
from napari_fedcell.cli._measurements import MaskOptions, MasksArgument, measure_masks, write_results
from napari_fedcell.cli._option_groups import expand_option_groups
from napari_fedcell.measurement.export import format_export_help, validate_formats


def register_command(app: typer.Typer) -> None:
    app.command()(expand_option_groups(measure))


def measure(
    *,
    masks: MasksArgument,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The directory for cells.csv and summary.csv.")],
    mask_options: MaskOptions,
    compare: CompareOption = None,
    experiment: ExperimentOptions,
    export: Annotated[
        str,
        typer.Option(
            metavar="FORMATS",
            help=format_export_help("csv", "ctc", "geff"),
        ),
    ] = "",
) -> None:
    """Measure each cell's area, axes, spindle index and intensity."""
    from napari_fedcell.batch.run_record import read_batch_options
    from napari_fedcell.io.backup import Backup
    from napari_fedcell.measurement.mask_files import complete_inputs

    experiment = replace(experiment, filters=experiment.filters or list(read_batch_options(masks).filters))
    formats = validate_formats(["csv", *export.split(","), "figures" if compare else ""])
    inputs = complete_inputs(masks, out, recursive=experiment.recursive)
    measurements = measure_masks(inputs, mask_options, experiment)
    write_results(measurements, Backup(out), formats, experiment, compare)
    raise typer.Exit(1 if measurements.failures else 0)
