"""The options that state an experiment's design and its analysis, for `segment`, `measure` and `track`."""

from dataclasses import dataclass
from typing import Annotated

from typer import Option

from napari_fedcell.cli._comparison import GroupByOption, ReferenceOption, ReplicateOption
from napari_fedcell.cli._filters import FilterOption
from napari_fedcell.measurement import AUTOMATIC_GROUPING, REPLICATE_COLUMN

RecursiveOption = Annotated[
    bool, Option("--recursive", help="Search subdirectories, and read them as CONDITION/REPLICATE/image.")
]
PatternOption = Annotated[
    str | None,
    Option(
        metavar="TEMPLATE",
        help="What the file names mean, such as '{condition}_rep{replicate}_{field}'. Each field becomes a "
        "column, and {channel} joins files into one image.",
    ),
]
DesignOption = Annotated[
    str | None,
    Option(
        metavar="TABLE",
        help="A CSV or Excel table with the columns image or well, condition and replicate; or a plate drawn "
        "as a grid.",
    ),
]


@dataclass(frozen=True)
class ExperimentOptions:
    replicate: ReplicateOption = REPLICATE_COLUMN
    group_by: GroupByOption = AUTOMATIC_GROUPING
    recursive: RecursiveOption = False
    pattern: PatternOption = None
    design: DesignOption = None
    reference: ReferenceOption = None
    filters: FilterOption = None
