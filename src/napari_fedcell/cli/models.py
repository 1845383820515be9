"""`fedcell models`: list, fetch, add, choose, rename, export and remove models."""

from pathlib import Path
from typing import Annotated

import typer

ModelNameArgument = Annotated[str, typer.Argument(metavar="NAME", help="A name from 'fedcell models list'.")]

commands = typer.Typer(help="List, fetch, add, choose, rename and export models.", no_args_is_help=True)


def register_command(app: typer.Typer) -> None:
    app.add_typer(commands, name="models")


@commands.command("list")
def print_models() -> None:
    """Show the models with their origin and scores. A * marks the default."""
    from napari_fedcell.models.published import CELLPOSE_LICENCE_TEXT
    from napari_fedcell.models.store import list_models
    from napari_fedcell.utils.text import format_primary_score

    models = list_models()
    width = max(len(model.name) for model in models)
    for model in models:
        details = [model.origin]
        if score := format_primary_score(model.scores):
            details.append(score)
        if model.path is None:
            details.append("not downloaded")
        typer.echo(f"{'*' if model.is_default else ' '} {model.name:<{width}}  {'; '.join(details)}")
    typer.echo(f"\nCellpose 3's models: {CELLPOSE_LICENCE_TEXT}")


@commands.command("get")
def fetch_model(
    name: ModelNameArgument,
    file: Annotated[
        Path | None, typer.Option(help="Take it from this file instead of downloading it.")
    ] = None,
) -> None:
    """Fetch one of Cellpose 3's published models, such as cyto3."""
    from napari_fedcell.cli._models import load_model_with_licence, print_licence
    from napari_fedcell.models.store import import_published_model, require_model

    name = require_model(name).name
    if file:
        print_licence(name)
        import_published_model(name, file)
    else:
        load_model_with_licence(name)
    typer.echo(f"'{name}' is ready, and is kept in {require_model(name).path}")


@commands.command("add")
def add_model_file(
    file: Annotated[Path, typer.Argument(help="A model file, or a Cellpose 3 or Cellpose-SAM checkpoint.")],
    name: Annotated[
        str | None, typer.Option(help="What to call it. By default, as the file is called.")
    ] = None,
) -> None:
    """Copy a model into the store, so that it can be chosen by name."""
    from napari_fedcell.models.store import add_model, read_verified_model

    typer.echo(f"Stored as '{add_model(read_verified_model(file), name or file.stem)}'.")


@commands.command("use")
def use_model(name: ModelNameArgument) -> None:
    """Make a model the default, fetching it if need be."""
    from napari_fedcell.cli._models import load_model_with_licence
    from napari_fedcell.models.store import require_model, set_default_model

    name = require_model(name).name
    load_model_with_licence(name)
    set_default_model(name)
    typer.echo(f"'{name}' is now the default model.")


@commands.command("rename")
def rename_stored_model(
    name: ModelNameArgument,
    new_name: Annotated[str, typer.Argument(metavar="NEW_NAME", help="A name that no other model has.")],
) -> None:
    """Give one of your own models another name."""
    from napari_fedcell.models.store import rename_model

    typer.echo(f"Renamed '{name}' to '{rename_model(name, new_name)}'.")


@commands.command("export")
def export_model_file(
    name: ModelNameArgument,
    file: Annotated[
        Path, typer.Argument(help=".safetensors: a model file. .pt: for Cellpose 3. .zip: for BioImage.IO.")
    ],
) -> None:
    """Write a model to a file, for another lab, Cellpose 3 or BioImage.IO."""
    from napari_fedcell.cli._models import load_model_with_licence
    from napari_fedcell.models.store import export_model

    typer.echo(f"Wrote {file}, {export_model(load_model_with_licence(name), file)}.")


@commands.command("remove")
def delete_model(name: ModelNameArgument) -> None:
    """Delete a model from the store permanently."""
    from napari_fedcell.models.store import remove_model

    remove_model(name)
    typer.echo(f"Removed '{name}'.")
