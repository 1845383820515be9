"""`fedcell track`: masks of a time-lapse in, tracks and their tables out."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from napari_fedcell.cli._design import ExperimentOptions
from napari_fedcell.cli._measurements import MaskOptions, MasksArgument, measure_masks, write_results
from napari_fedcell.cli._option_groups import expand_option_groups
from napari_fedcell.cli._tracking import FrameIntervalOption
from napari_fedcell.measurement.export import format_export_help, validate_formats


def register_command(app: typer.Typer) -> None:
    app.command()(expand_option_groups(track))


def track(
    *,
    masks: MasksArgument,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where NAME_tracks.tif and the tables go.")],
    frame_interval: FrameIntervalOption = None,
    mask_options: MaskOptions,
    compare: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN",
            help="Compare conditions by this column of tracks.csv or cells.csv. By default, mean_speed.",
        ),
    ] = None,
    experiment: ExperimentOptions,
    export: Annotated[str, typer.Option(metavar="FORMATS", help=format_export_help("csv", "figures"))] = "",
) -> None:
    """Follow cells through time-lapses, and measure their speed, lineage and shape."""
    from napari_fedcell.batch.output_directory import lock_output_directory
    from napari_fedcell.batch.run_record import read_batch_options
    from napari_fedcell.batch.tracks import SequenceTracker
    from napari_fedcell.io.backup import Backup
    from napari_fedcell.measurement.mask_files import complete_inputs

    batch_options = read_batch_options(masks)
    experiment = replace(experiment, filters=experiment.filters or list(batch_options.filters))
    formats = validate_formats(["csv", "figures", *export.split(",")], has_tracks=True)
    backup = Backup(out)
    tracker = SequenceTracker(
        batch_options.frame_interval if frame_interval is None else frame_interval, backup
    )
    inputs = complete_inputs(masks, out, recursive=experiment.recursive)
    with lock_output_directory(out):
        measurements = measure_masks(inputs, mask_options, experiment, tracker)
        write_results(measurements, backup, formats, experiment, compare)
    raise typer.Exit(1 if measurements.failures else 0)
