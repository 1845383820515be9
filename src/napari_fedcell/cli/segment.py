"""`fedcell segment`: images in, label images and tables out."""

import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from napari_fedcell.cli._comparison import CompareOption, print_comparison
from napari_fedcell.cli._design import ExperimentOptions
from napari_fedcell.cli._option_groups import expand_option_groups
from napari_fedcell.cli._tracking import FrameIntervalOption
from napari_fedcell.measurement import ELONGATION_THRESHOLD
from napari_fedcell.measurement.export import format_export_help


def register_command(app: typer.Typer) -> None:
    app.command()(expand_option_groups(segment))


def segment(
    *,
    inputs: Annotated[
        list[Path], typer.Argument(metavar="IMAGE_OR_DIR...", help="Images, or directories of them.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="Where the masks and tables go.")],
    model: Annotated[
        str | None,
        Option(
            metavar="NAME_OR_FILE",
            help="By default, the model of the results in --out, else the one last chosen.",
        ),
    ] = None,
    diameter: Annotated[str, Option(metavar="PX|auto", help="The typical cell's size in pixels.")] = "auto",
    channels: Annotated[
        str | None, Option(metavar="CELL[,NUCLEUS]", help="By name, or counted from 0.")
    ] = None,
    axes: Annotated[str | None, Option(metavar="TCZYX", help="A letter for each axis of the images.")] = None,
    pixel_size: Annotated[float | None, Option(metavar="UM", help="Overrides the files' pixel size.")] = None,
    device: Annotated[str, Option(metavar="auto|cpu|cuda|mps", help="Where the network runs.")] = "auto",
    flow_threshold: Annotated[float | None, Option(help="Higher keeps more odd shapes; 0 keeps all.")] = None,
    cell_threshold: Annotated[float | None, Option(help="Lower gives more and larger cells.")] = None,
    min_size: Annotated[int | None, Option(metavar="PIXELS", help="Drop cells of a smaller area.")] = None,
    volume: Annotated[
        str | None,
        Option(metavar="orthogonal|stitch", help="For Z-stacks. By default, chosen by spacing and depth."),
    ] = None,
    project: Annotated[
        str | None, Option(metavar="max", help="Segment the maximum projection of each Z-stack.")
    ] = None,
    elongation_threshold: Annotated[
        float, Option(help="The spindle index above which a cell is elongated.")
    ] = ELONGATION_THRESHOLD,
    compare: CompareOption = None,
    experiment: ExperimentOptions,
    nuclei: Annotated[
        bool, Option("--nuclei", help="Also segment the nuclear channel, and measure nucleus and cytoplasm.")
    ] = False,
    track: Annotated[
        bool,
        Option("--track", help="Also follow the cells through each time-lapse, as 'fedcell track' does."),
    ] = False,
    frame_interval: FrameIntervalOption = None,
    export: Annotated[
        str,
        Option(
            metavar="FORMATS",
            help=format_export_help("labels", "csv"),
        ),
    ] = "",
) -> None:
    """Segment and measure images. Run it again to finish a batch that was stopped."""
    from napari_fedcell.batch.model_selection import load_batch_model
    from napari_fedcell.batch.runner import segment_files
    from napari_fedcell.cli._console import show_progress_bar
    from napari_fedcell.cli._models import load_model_with_licence
    from napari_fedcell.image.image import parse_channels
    from napari_fedcell.segmentation.settings import SegmentSettings

    fields = {
        "diameter": diameter,
        "channels": parse_channels(channels),
        "device": device,
        "flow_threshold": flow_threshold,
        "cell_threshold": cell_threshold,
        "min_size": min_size,
        "volume": volume,
        "project": project,
    }
    settings = SegmentSettings.model_validate(
        {key: value for key, value in fields.items() if value is not None}
    )
    batch_model = None if model else load_batch_model(inputs, out)
    selected_model = batch_model or load_model_with_licence(model)
    origin = " (as for the earlier results; --model chooses another)" if batch_model else ""
    typer.echo(f"Model: {selected_model.info.name}{origin}")
    try:
        with show_progress_bar() as progress:
            result = segment_files(
                inputs,
                out,
                selected_model,
                settings,
                axes=axes,
                pixel_size=pixel_size,
                elongation_threshold=elongation_threshold,
                formats=export.split(","),
                recursive=experiment.recursive,
                pattern=experiment.pattern,
                design=experiment.design,
                reference=experiment.reference,
                nuclei=nuclei,
                track=track,
                frame_interval=frame_interval,
                filters=experiment.filters or (),
                compare_by=compare,
                replicate=experiment.replicate,
                group_by=experiment.group_by,
                model_path=Path(model) if model and os.path.isfile(model) else None,  # noqa: PTH113
                progress=progress,
            )
    except KeyboardInterrupt:
        typer.echo("Stopped. The finished images are kept: run the same command to do the rest.", err=True)
        raise
    for line in result.format_summary():
        typer.echo(line)
    for failure in result.failures:
        typer.echo(f"Error: {failure.message}", err=True)
    if result.images:
        print_comparison(result.collect_measurements(), out, compare)
    raise typer.Exit(1 if result.failures else 0)
