"""The option that `segment` and `measure` share for removing debris."""

from typing import Annotated

import typer

FilterOption = Annotated[
    list[str] | None,
    typer.Option(
        "--filter",
        metavar="COLUMN=MIN:MAX",
        help="Retain only the cells in this range of a column of cells.csv, such as area=50:2000, "
        "mean_intensity_GFP=100: or nucleus_count=1. May be repeated.",
    ),
]
