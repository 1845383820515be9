"""Naming conditions, choosing their reference, and the measures that they can be compared by."""

import re
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from napari_fedcell.errors import FedcellError
from napari_fedcell.io.file_names import is_plain_directory
from napari_fedcell.measurement import AUTOMATIC_GROUPING, NO_GROUPING, REPLICATE_COLUMN
from napari_fedcell.measurement.morphology import has_length_unit, has_time_unit

DEFAULT_MEASURE = "mean_spindle_index"
CONTROL_NAMES = ("control", "ctrl", "dmso", "untreated", "vehicle", "wt")
_INDEX_COLUMNS = ("frame", "label", "track_id", "parent_track_id", "lineage_id")


def get_natural_key(name: object) -> tuple[str, str]:
    """A case-insensitive sort key that puts "day2" before "day10"."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), str(name).casefold()), str(name)


def get_unique_directory_names(directories: Iterable[Path]) -> dict[Path, str]:
    """The shortest path suffixes that distinguish the directories. Duplicates are ignored."""
    distinct = dict.fromkeys(directories)
    depth = 1
    while len({directory.parts[-depth:] for directory in distinct}) < len(distinct):
        depth += 1
    return {directory: "/".join(directory.parts[-depth:]) for directory in distinct}


def choose_reference(conditions: Iterable[str], requested: str | None = None) -> str:
    """Return the `requested` condition, else one in `CONTROL_NAMES`, else the first in natural order."""
    names = sorted(set(conditions), key=get_natural_key)
    if requested:
        matches = [name for name in names if name.casefold() == requested.casefold()]
        if requested not in names and len(matches) != 1:
            raise FedcellError(f"The reference '{requested}' is not a condition: {', '.join(names)}.")
        return requested if requested in names else matches[0]
    controls = (name for control in CONTROL_NAMES for name in names if control in name.casefold().split("/"))
    return next(controls, names[0])


def find_named_reference(inputs: list[Path], conditions: dict[Path, str]) -> str | None:
    """The condition of the first of several `inputs`, if it has only one. `conditions` is keyed by file."""
    if len(inputs) < 2:
        return None
    first = inputs[0]
    first = first.resolve() if is_plain_directory(first) else first.parent.resolve() / first.name
    direct_names = {name for path, name in conditions.items() if first in (path, path.parent)}
    names = direct_names or {name for path, name in conditions.items() if first in path.parents}
    return names.pop() if len(names) == 1 else None


def list_comparable_measures(table: pd.DataFrame) -> list[str]:
    """The columns of a summary or of a table of cells that conditions can be compared by."""
    return [name for name in table.head(0).select_dtypes("number") if name not in _INDEX_COLUMNS]


def find_cell_column(cells: pd.DataFrame | None, measure: str) -> str | None:
    """The column of `cells` whose mean `measure` is: "area" for both "area" and "mean_area"."""
    columns = [] if cells is None else list_comparable_measures(cells)
    return next((name for name in (measure, measure.removeprefix("mean_")) if name in columns), None)


def check_comparable(summary: pd.DataFrame, measure: str, cells: pd.DataFrame | None = None) -> None:
    """Raise FedcellError unless the conditions of `summary` can be compared by `measure`."""
    if "condition" not in summary or summary["condition"].nunique() < 2:
        raise FedcellError(
            "A comparison needs at least two conditions. Give a directory for each, or state them with "
            "--recursive, --pattern or --design."
        )
    choices = list_comparable_measures(summary)
    if measure not in choices and not find_cell_column(cells, measure):
        choices += [] if cells is None else list_comparable_measures(cells)
        raise FedcellError(f"Cannot compare by '{measure}'. Choose from: {', '.join(choices)}.")
    if has_length_unit(measure) and "unit" in summary and summary["unit"].nunique() > 1:
        uncalibrated = summary.loc[summary["unit"] == "px", "image"].iloc[0]
        raise FedcellError(
            f"Cannot compare {measure}: some images are measured in µm and others, such as {uncalibrated}, "
            "in pixels. Give the pixel size."
        )
    if has_time_unit(measure) and "time_unit" in summary and summary["time_unit"].nunique() > 1:
        uncalibrated = summary.loc[summary["time_unit"] == "frame", "image"].iloc[0]
        raise FedcellError(
            f"Cannot compare {measure}: some images are timed in seconds and others, such as {uncalibrated}, "
            "in frames. Give the frame interval."
        )


def parse_factor_names(group_by: str) -> list[str]:
    """The column names in a value of `--group-by`."""
    if group_by in (AUTOMATIC_GROUPING, NO_GROUPING):
        return []
    return list(dict.fromkeys(name.strip() for name in group_by.split(",")))


def check_grouping(summary: pd.DataFrame, replicate: str, group_by: str) -> None:
    """Raise FedcellError unless `replicate` and `group_by` name suitable columns of `summary`."""
    if replicate != REPLICATE_COLUMN and (replicate not in summary or replicate in ("condition", "frame")):
        raise FedcellError(
            f"Cannot take '{replicate}' as the replicate. "
            "Give 'image' or a column of the design, such as 'well'."
        )
    for name in parse_factor_names(group_by):
        if name not in summary or name in ("condition", "image", "frame", REPLICATE_COLUMN, replicate):
            raise FedcellError(
                f"Cannot group by '{name}'. Give a column of the design other than the condition and the "
                f"replicate, '{AUTOMATIC_GROUPING}' or '{NO_GROUPING}'."
            )
