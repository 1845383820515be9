"""`fedcell labs`"""

from pathlib import Path
from typing import Annotated

import typer


def register_command(app: typer.Typer) -> None:
    app.command()(labs)


def labs(
    state_dir: Annotated[Path, typer.Argument(help="The server's state directory.")],
    revoke: Annotated[str | None, typer.Option(metavar="LAB_NAME", help="Shut this lab out at once.")] = None,
) -> None:
    """List a federation's labs, or revoke one."""
    from napari_fedcell.cli._status import format_client_lines
    from napari_fedcell.federation.server.client_registry import ClientRegistry
    from napari_fedcell.federation.server.state import StateDirectory
    from napari_fedcell.federation.server.status import read_status

    state = StateDirectory(state_dir)
    if revoke is not None:
        typer.echo(f"Revoked '{ClientRegistry(state).revoke_client(revoke)}'.")
    else:
        typer.echo("\n".join(format_client_lines(read_status(state))))
