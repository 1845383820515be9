"""`fedcell pull`"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option


def register_command(app: typer.Typer) -> None:
    app.command()(pull)


def pull(
    invite: Annotated[list[str] | None, Argument(metavar="[INVITE]", help="Only the first time.")] = None,
    out: Annotated[Path | None, Option(help="Write the model to this file too.")] = None,
    data: Annotated[Path | None, Option(help="Labelled images to choose this lab's own model on.")] = None,
    channels: Annotated[str, Option(metavar="CELL[,NUCLEUS]", help="Of those images.")] = "",
    axes: Annotated[str | None, Option(metavar="TZCYX", help="For stacks that do not state them.")] = None,
) -> None:
    """Get the federation's global model, without taking part in its rounds."""
    from napari_fedcell.cli._console import show_progress_bar
    from napari_fedcell.cli._federation import print_result
    from napari_fedcell.errors import FedcellError
    from napari_fedcell.federation.client import model_delivery as delivery
    from napari_fedcell.federation.client.options import ClientOptions
    from napari_fedcell.image.image import parse_channels

    options = ClientOptions(data=data, channels=parse_channels(channels), axes=axes) if data else None
    with show_progress_bar() as progress:
        result = delivery.pull_global_model("".join(invite or ()), options, progress, out)
    print_result(result)
    if result.problem:
        raise FedcellError(result.problem)
