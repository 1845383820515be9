"""`fedcell evaluate`: score predicted masks against true ones."""

import json
import math
from pathlib import Path
from typing import Annotated

import typer


def register_command(app: typer.Typer) -> None:
    app.command()(evaluate)


def evaluate(
    truth_dir: Annotated[Path, typer.Argument(help="The directory of true masks. Images in it are ignored.")],
    predicted_dir: Annotated[
        Path, typer.Argument(help="The directory of predicted masks of the same names.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print the means as one JSON object.")] = False,
    table: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write each image's scores to a .csv or .xlsx file.")
    ] = None,
) -> None:
    """Score predicted masks against true ones, as means over images."""
    from napari_fedcell.cli._console import show_progress_bar
    from napari_fedcell.measurement.evaluation import evaluate_directories

    with show_progress_bar() as progress:
        evaluation = evaluate_directories(truth_dir, predicted_dir, progress)
    if unpaired := evaluation.unmatched_predictions:
        typer.echo(
            f"Note: {len(unpaired)} of the predictions, such as '{unpaired[0]}', have no truth.", err=True
        )
    for message in evaluation.failures:
        typer.echo(f"Failed: {message}", err=True)
    means = evaluation.mean_scores
    if as_json:
        typer.echo(json.dumps({name: None if math.isnan(value) else value for name, value in means.items()}))
    else:
        typer.echo(f"{'images':<24}{len(evaluation.scores):>8}")
        typer.echo("\n".join(f"{name:<24}{value:8.4f}" for name, value in means.items()))
    if table:
        evaluation.write_scores(table)
    raise typer.Exit(1 if evaluation.failures else 0)
