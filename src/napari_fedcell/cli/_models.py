"""Loading a model on the terminal, shared by the commands."""

import typer

from napari_fedcell.cli._console import show_progress_bar
from napari_fedcell.models.model import Model
from napari_fedcell.models.store import find_model, get_default_model_name, load_model


def load_model_with_licence(name_or_file: str | None) -> Model:
    """Load a model. Before a published one is fetched, show its licence terms."""
    entry = find_model(name_or_file or get_default_model_name())
    if entry is None or entry.path:
        return load_model(name_or_file)
    print_licence(entry.name)
    with show_progress_bar() as progress:
        return load_model(name_or_file, progress)


def print_licence(name: str) -> None:
    if (entry := find_model(name)) and entry.licence:
        typer.echo(f"Licence of '{entry.name}': {entry.licence}", err=True)
