"""`fedcell status`"""

import json
from pathlib import Path
from typing import Annotated

import typer


def register_command(app: typer.Typer) -> None:
    app.command()(status)


def status(
    state_dir: Annotated[Path, typer.Argument(help="The server's state directory.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print everything as one JSON object.")] = False,
) -> None:
    """Show a federation's labs, rounds and refused updates, and verify its audit log."""
    from napari_fedcell.cli._status import format_audit_line, format_status_lines
    from napari_fedcell.errors import FedcellError
    from napari_fedcell.federation.server.state import StateDirectory
    from napari_fedcell.federation.server.status import get_status_page_url, read_status

    state = StateDirectory(state_dir)
    server_status = read_status(state)
    link_lines = (
        ["", f"Live page (keep the link to yourself): {get_status_page_url(state.load_config())}"]
        if server_status.running
        else []
    )
    verification = state.audit_log.verify_chain()
    if as_json:
        typer.echo(
            json.dumps(server_status.model_dump(mode="json") | {"audit_log": verification.model_dump()})
        )
    else:
        typer.echo(
            "\n".join([*format_status_lines(server_status), "", format_audit_line(verification), *link_lines])
        )
    if verification.broken_line:
        raise FedcellError(
            f"{state.audit_log.path} was changed: the hash of line {verification.broken_line} does not match "
            "that line and those before it. Compare it with a backup."
        )
