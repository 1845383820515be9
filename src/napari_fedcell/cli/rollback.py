"""`fedcell rollback`"""

import sys
from pathlib import Path
from typing import Annotated

import typer


def register_command(app: typer.Typer) -> None:
    app.command()(rollback)


def rollback(
    state_dir: Annotated[Path, typer.Argument(help="The state directory of a server that is stopped.")],
    number: Annotated[int, typer.Argument(metavar="ROUND", help="0 is the starting model.")],
) -> None:
    """Make an earlier round's model the global one, and discard the rounds after it."""
    from napari_fedcell.federation.server.state import StateDirectory

    if sys.stdin.isatty():
        typer.confirm(f"Discard all rounds after round {number}?", abort=True)
    StateDirectory(state_dir).roll_back(number)
    typer.echo(f"Round {number} is now the last one. 'fedcell serve' carries on from there.")
