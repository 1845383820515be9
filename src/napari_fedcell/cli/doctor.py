"""`fedcell doctor`"""

from typing import Annotated

import typer


def register_command(app: typer.Typer) -> None:
    app.command()(doctor)


def doctor(
    invite: Annotated[
        list[str] | None, typer.Argument(metavar="[INVITE]", help="Try its server, without redeeming it.")
    ] = None,
) -> None:
    """Check this installation, and explain how to fix each problem."""
    from napari_fedcell.doctor import Severity, run_diagnostics
    from napari_fedcell.utils.versions import get_installed_versions

    versions = get_installed_versions("napari", "flwr")
    typer.echo(", ".join(f"{name} {version}" for name, version in versions.items()))
    has_problems = False
    for result in run_diagnostics("".join(invite or ())):
        is_problem = result.severity is Severity.PROBLEM
        has_problems |= is_problem
        state = result.severity.upper() if is_problem else result.severity
        typer.echo(f"{state:<8}{result.topic:<12}{result.message}")
    raise typer.Exit(has_problems)
