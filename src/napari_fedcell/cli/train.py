"""`fedcell train`: fine-tune a model on labelled images."""

import time
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from napari_fedcell.cli import _tasks


def register_command(app: typer.Typer) -> None:
    app.command()(train)


def train(
    data_dir: Annotated[Path, typer.Argument(help="Images beside their masks, or a project's directory.")],
    out: Annotated[Path, Option(metavar="MODEL_FILE", help="Where the new model goes.")],
    model: Annotated[
        str | None,
        Option(metavar="NAME_OR_FILE", help="The model to start from; by default, the last chosen."),
    ] = None,
    epochs: Annotated[int | None, Option(metavar="N", help="Passes over the images; 100 for cells.")] = None,
    minutes: Annotated[
        float | None, Option(metavar="N", help="Finish within this time, scoring included.")
    ] = None,
    threads: Annotated[
        int | None, Option(metavar="N", help="Use at most this many processor threads.")
    ] = None,
    early_stopping: Annotated[bool, Option(help="Stop when the held-out scores no longer improve.")] = True,
    channels: Annotated[
        str | None, Option(metavar="CELL[,NUCLEUS]", help="By name, or counted from 0.")
    ] = None,
    axes: Annotated[str | None, Option(metavar="TCZYX", help="A letter for each axis of the images.")] = None,
    learning_rate: Annotated[float | None, Option(help="At its peak; 0.001 for cells.")] = None,
    seed: Annotated[int, Option(help="The same seed gives the same model on one computer.")] = 0,
    device: Annotated[str, Option(metavar="auto|cpu|cuda|mps", help="Where the network runs.")] = "auto",
    task: _tasks.TaskOption = None,
    classes: _tasks.ClassesOption = None,
    network: _tasks.NetworkOption = None,
) -> None:
    """Train a model on your own labelled images. Ctrl+C stops, and keeps the best model so far."""
    start_time = time.monotonic()  # the imports take seconds
    from napari_fedcell.cli._console import show_progress_bar
    from napari_fedcell.cli._models import load_model_with_licence
    from napari_fedcell.cli._signals import handle_interrupt
    from napari_fedcell.image.image import parse_channels
    from napari_fedcell.tasks.initial_model import ModelFactory, select_initial_model
    from napari_fedcell.tasks.local_training import create_train_settings, train_on_directory
    from napari_fedcell.training.budget import TimeBudget
    from napari_fedcell.training.loop import TrainProgress
    from napari_fedcell.utils.progress import Progress
    from napari_fedcell.utils.text import format_duration, format_primary_score

    fields = {
        "epochs": epochs,
        "minutes": minutes,
        "threads": threads,
        "early_stopping": early_stopping,
        "learning_rate": learning_rate,
        "seed": seed,
        "device": device,
    }
    initial_model = select_initial_model(
        task,
        bool(model),
        _tasks.parse_network_options(classes, network),
        lambda: load_model_with_licence(model),
    )
    settings = create_train_settings(
        initial_model, **{key: value for key, value in fields.items() if value is not None}
    )
    origin = "a new network" if isinstance(initial_model, ModelFactory) else initial_model.info.name
    budget = TimeBudget(start_time, settings.minutes)
    has_trained = False

    def request_stop() -> None:
        if budget.stop_event.is_set() or not has_trained:
            raise KeyboardInterrupt
        budget.stop_event.set()

    with show_progress_bar() as update_bar, handle_interrupt(request_stop):
        is_stop_reported = False

        def report_progress(event: Progress) -> None:
            nonlocal has_trained, is_stop_reported
            update_bar(event)
            has_trained = has_trained or isinstance(event, TrainProgress)
            if budget.stop_event.is_set() and not is_stop_reported:  # a signal handler must not print
                print("Stopping, and comparing the best model so far. Another Ctrl+C discards it.")
                is_stop_reported = True
            if isinstance(event, TrainProgress) and event.scores:
                score = format_primary_score(event.scores, 3)
                line = f"Step {event.done:,} of {event.total:,}: held-out {score}"
                if event.remaining_seconds and not is_stop_reported:
                    line += f", about {format_duration(event.remaining_seconds)} left"
                print(line, flush=True)

        result = train_on_directory(
            data_dir,
            initial_model,
            settings,
            output_path=out,
            channels=parse_channels(channels),
            axes=axes,
            budget=budget,
            on_data_described=lambda lines: typer.echo("\n".join([f"Starting from: {origin}", *lines])),
            progress=report_progress,
        )
    typer.echo(f"{result.format_summary()}\nWrote {out}")
    if budget.stop_event.is_set():
        raise typer.Exit(130)  # so that a script does not continue after Ctrl+C
