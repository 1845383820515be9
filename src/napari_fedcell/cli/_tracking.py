"""The option that `segment` and `track` share."""

from typing import Annotated

import typer

FrameIntervalOption = Annotated[
    float | None,
    typer.Option(metavar="SECONDS", help="The time between frames, in place of what the files state."),
]
