"""The `fedcell` command. Each module registers one command and imports the core only when it runs."""

import importlib
import io
import logging
import sys
from typing import Annotated

import typer

from napari_fedcell import __version__
from napari_fedcell.errors import get_user_message
from napari_fedcell.utils.logs import configure_logging
from napari_fedcell.utils.startup import freeze_imported_objects

COMMANDS = (
    *("demo", "segment", "measure", "track", "evaluate", "train", "models"),
    *("join", "pull"),
    *("serve", "invite", "labs", "status", "rollback"),
    *("simulate", "predict", "doctor"),
)

logger = logging.getLogger(__name__)
app = typer.Typer(
    help="Segment cells, measure their shape, and train a shared model while the images stay in the lab.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.callback()
def _start_logging(
    context: typer.Context,
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Print detailed log messages. Put it before the command.")
    ] = False,
) -> None:
    configure_logging(verbose=verbose)
    if "--help" not in sys.argv:  # writing the log imports pydantic
        # The arguments are omitted, since they may contain an invite.
        logger.info("napari-fedcell %s runs the command '%s'", __version__, context.invoked_subcommand)


for _name in COMMANDS:
    importlib.import_module(f"{__name__}.{_name}").register_command(app)


def main() -> None:
    """Run the command line, and report a user error as one message with exit status 1."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # Windows redirects output in a legacy code page
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    if "demo" not in sys.argv[1:3]:  # it opens napari, whose layers must remain collectable
        freeze_imported_objects()
    try:
        app(prog_name="fedcell")
    except Exception as error:
        message = get_user_message(error)
        if message is None:
            logger.exception("Unexpected error")
            raise
        logger.error("The command failed: %s", message)
        typer.echo(f"Error: {message}", err=True)
        sys.exit(1)
