"""The options and the output that `measure` and `track` share."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from napari_fedcell.cli._comparison import print_comparison
from napari_fedcell.cli._design import ExperimentOptions
from napari_fedcell.measurement import ELONGATION_THRESHOLD

if TYPE_CHECKING:
    from napari_fedcell.batch.tracks import SequenceTracker
    from napari_fedcell.io.backup import Backup
    from napari_fedcell.measurement.results import Measurements

MasksArgument = Annotated[
    list[Path],
    typer.Argument(
        metavar="MASK_OR_DIR...", help="Masks, or directories of them. Each directory is a condition."
    ),
]
PixelSizeOption = Annotated[
    float | None, typer.Option(metavar="UM", help="Micrometres a pixel, in place of what the files state.")
]
AxesOption = Annotated[
    str | None, typer.Option(metavar="TZYX", help="The masks' axes, for stacks that do not state them.")
]
ElongationOption = Annotated[
    float, typer.Option(metavar="RATIO", help="A cell with a higher spindle index is elongated.")
]
IncludeBorderOption = Annotated[
    bool, typer.Option("--include-border", help="Let cells cut by the border count in shape summaries.")
]


@dataclass(frozen=True)
class MaskOptions:
    pixel_size: PixelSizeOption = None
    axes: AxesOption = None
    elongation_threshold: ElongationOption = ELONGATION_THRESHOLD
    include_border: IncludeBorderOption = False


def measure_masks(
    inputs: list[Path],
    options: MaskOptions,
    experiment: ExperimentOptions,
    tracker: "SequenceTracker | None" = None,
) -> "Measurements":
    """Measure mask files with a progress bar. With `tracker`, their repaired masks are measured."""
    from napari_fedcell.cli._console import show_progress_bar
    from napari_fedcell.measurement.mask_files import measure_files
    from napari_fedcell.measurement.mask_reading import MaskReader

    with show_progress_bar() as progress:
        return measure_files(
            inputs,
            pixel_size=options.pixel_size,
            axes=options.axes,
            elongation_threshold=options.elongation_threshold,
            include_border=options.include_border,
            recursive=experiment.recursive,
            pattern=experiment.pattern,
            design=experiment.design,
            reference=experiment.reference,
            filters=experiment.filters or (),
            create_reader=partial(tracker.create_reader, progress=progress) if tracker else MaskReader,
            progress=progress,
        )


def write_results(
    measurements: "Measurements",
    backup: "Backup",
    formats: set[str],
    experiment: ExperimentOptions,
    compare: str | None,
) -> None:
    """Print the notes and failures, export into the directory of `backup`, and print the outcome."""
    from napari_fedcell.batch.run_record import update_run_record
    from napari_fedcell.cli._console import show_progress_bar
    from napari_fedcell.measurement.export import COMPARISON_FORMATS, export
    from napari_fedcell.measurement.filters import describe_removed_cells
    from napari_fedcell.measurement.mask_design import store_design_options

    for prefix, messages in (("Note", measurements.notes), ("Failed", measurements.failures)):
        for message in messages:
            typer.echo(f"{prefix}: {message}", err=True)
    if not measurements.frame_counts:
        return
    output_directory = backup.output_directory
    reference = experiment.reference and measurements.reference
    store_design_options(output_directory, experiment.pattern, experiment.design, reference)
    with show_progress_bar() as progress:
        export(
            measurements,
            output_directory,
            formats | COMPARISON_FORMATS if measurements.has_conditions else formats,
            progress,
            compare_by=compare or measurements.get_default_measure(),
            replicate=experiment.replicate,
            group_by=experiment.group_by,
            backup=backup,
        )
    update_run_record(output_directory, experiment.filters or (), measurements.get_reference())
    typer.echo(f"Measured {measurements.format_counts()} The results are in {output_directory}.")
    for line in (
        *measurements.describe_tracks(),
        *describe_removed_cells(measurements),
        *measurements.describe_design(),
        *measurements.describe_reference(),
        *backup.describe_location(),
    ):
        typer.echo(line)
    print_comparison(measurements, output_directory, compare)
