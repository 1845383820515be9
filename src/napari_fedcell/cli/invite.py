"""`fedcell invite`"""

from pathlib import Path
from typing import Annotated

import typer


def register_command(app: typer.Typer) -> None:
    app.command()(invite)


def invite(
    state_dir: Annotated[Path, typer.Argument(help="The server's state directory.")],
    lab_name: str,
    days: Annotated[float, typer.Option(help="How long the invite can be used.")] = 7.0,
) -> None:
    """Print the terms, and an invite that lets one lab in, once."""
    from napari_fedcell.federation.protocol.terms import describe_exposure, describe_terms
    from napari_fedcell.federation.server.client_registry import ClientRegistry
    from napari_fedcell.federation.server.state import StateDirectory

    state = StateDirectory(state_dir)
    registry = ClientRegistry(state)
    code = registry.create_invite(lab_name, days)
    config = state.load_config()
    terms = [
        *describe_terms(config.plan, registry.list_shared_names(lab_name)),
        *describe_exposure(config.plan),
    ]
    # Scripts read the code alone from stdout.
    typer.echo(
        "\n".join(["You are invited to train a shared model with napari-fedcell.", *terms, ""]), err=True
    )
    typer.echo(code)
    address = config.address
    if address.startswith(("127.", "localhost:", "[::1]")):
        advice = "For other labs, first serve with --host 0.0.0.0 --public-address NAME:PORT."
        typer.echo(f"This invite leads to {address}, so it works on this computer only. {advice}", err=True)
