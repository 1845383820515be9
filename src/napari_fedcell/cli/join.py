"""`fedcell join`, and `pause`, `resume` and `leave`, which control it from another terminal."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

if TYPE_CHECKING:
    from napari_fedcell.federation.client.state import ControlFlag


def register_command(app: typer.Typer) -> None:
    for command in (join, pause, resume, leave):
        app.command()(command)


def join(
    data: Annotated[Path, Option(help="The directory of labelled images.")],
    invite: Annotated[list[str] | None, Argument(metavar="[INVITE]", help="Only the first time.")] = None,
    channels: Annotated[str, Option(metavar="CELL[,NUCLEUS]", help="By number from 0, or by name.")] = "",
    axes: Annotated[str | None, Option(metavar="TZCYX", help="For stacks that do not state them.")] = None,
    yes: Annotated[
        bool, Option("--yes", help="Agree to the plan as it is now, without being asked.")
    ] = False,
    as_agreed: Annotated[
        bool, Option("--as-agreed", help="Ask only if the plan or data selection changed.")
    ] = False,
    save_consent: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the consent sheet to this text file.")
    ] = None,
    share_name: Annotated[
        bool, Option("--share-name", help="Let the other labs see this lab's name.")
    ] = False,
    independent_files: Annotated[
        bool,
        Option("--independent-files", help="For differential privacy: no two files are crops of one image."),
    ] = False,
    one_round: Annotated[bool, Option("--one-round", help="Take part in one round only.")] = False,
    stay: Annotated[bool, Option("--stay", help="Stay connected, and train whenever rounds follow.")] = False,
    threads: Annotated[int | None, Option(help="Use at most this many processor threads.")] = None,
    hours: Annotated[
        str | None, Option(metavar="19:00-07:00", help="Train only at this time of day.")
    ] = None,
    max_hours: Annotated[float | None, Option(help="Leave after this many hours.")] = None,
    device: Annotated[str, Option(metavar="auto|cpu|cuda|mps")] = "auto",
) -> None:
    """Train in a federation until its rounds are done. The images stay here."""
    from napari_fedcell.cli._federation import TerminalFrontend, print_result
    from napari_fedcell.cli._signals import create_stop_event

    stop_event = create_stop_event()

    from napari_fedcell.federation.client.client import run_client
    from napari_fedcell.federation.client.options import ClientOptions
    from napari_fedcell.image.image import parse_channels

    options = ClientOptions.model_validate(
        {
            "data": data,
            "invite": "".join(invite or ()),
            "channels": parse_channels(channels),
            "axes": axes,
            "as_agreed": as_agreed,
            "share_name": share_name,
            "independent_files": independent_files,
            "one_round": one_round,
            "stay": stay,
            "threads": threads,
            "hours": hours,
            "max_hours": max_hours,
            "device": device,
        }
    )
    print_result(run_client(options, TerminalFrontend(yes, save_consent), stop_event))
    if stop_event.is_set():
        raise typer.Exit(130)


def pause() -> None:
    """Stop this lab's training at the next step, until `fedcell resume`."""
    _set_flag("pause", True, "Paused. Carry on with: fedcell resume")


def resume() -> None:
    """Let a paused lab train again."""
    _set_flag("pause", False, "Resumed.")


def leave() -> None:
    """End this lab's part in the federation. It can join again without a new invite."""
    from napari_fedcell.federation.client import state as client_state

    if client_state.Membership.has_current() and not client_state.is_client_running():
        client_state.Membership.load_or_create().revoke_consent()
        typer.echo("This lab has left, and is asked before it trains again.")
    else:
        _set_flag("leave", True, "This lab leaves at its next step.")


def _set_flag(name: "ControlFlag", is_set: bool, message: str) -> None:
    from napari_fedcell.errors import FedcellError
    from napari_fedcell.federation.client import state as client_state

    if not client_state.is_client_running():
        raise FedcellError("This lab is not taking part in a federation just now.")
    client_state.set_control_flag(name, is_set)
    typer.echo(message)
