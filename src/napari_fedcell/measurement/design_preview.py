"""The design as a table before anything runs, and saving an edited table as a design file."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from napari_fedcell.errors import FedcellError
from napari_fedcell.io.tables import write_table
from napari_fedcell.measurement.design.assignment import DesignAssignment
from napari_fedcell.measurement.design.channels import group_channel_files
from napari_fedcell.measurement.design.discovery import InputRoots, find_image_paths
from napari_fedcell.measurement.design.images import assign_input_design
from napari_fedcell.measurement.design.storage import DesignRecord
from napari_fedcell.measurement.design.suggestion import suggest_pattern
from napari_fedcell.measurement.mask_design import resolve_mask_design


@dataclass(frozen=True, eq=False)
class DesignPreview:
    """`table` has text in `image`, `condition`, `replicate` and any other columns; "" where unknown."""

    table: pd.DataFrame
    notes: list[str]
    suggested_pattern: str | None


def preview_design(
    inputs: Iterable[str | Path],
    *,
    masks: bool = False,
    recursive: bool = False,
    pattern: str | None = None,
    design: str | Path | None = None,
) -> DesignPreview:
    """The design that `segment_files`, or with `masks` `measure_files`, would use. No pixels are read."""
    paths = [Path(path) for path in inputs]
    errors: list[str] = []
    if masks:
        assignment = resolve_mask_design(
            paths, errors, recursive=recursive, pattern=pattern, design=design
        ).assignment
    else:
        record = DesignRecord().apply_options(pattern, design)
        recursive = recursive or record.needs_recursion()
        groups = group_channel_files(find_image_paths(paths, recursive=recursive), record.get_pattern())
        assignment = assign_input_design(record, groups, InputRoots(paths, recursive=recursive))
        errors += [group.error for group in groups if group.error]
    names = [name.rpartition("/")[2] for name in assignment.values]
    return DesignPreview(_create_table(assignment), [*errors, *assignment.notes], suggest_pattern(names))


def write_design_table(path: str | Path, table: pd.DataFrame) -> None:
    """Save a preview's table as a .csv or .xlsx file that `design=` and `--design` read."""
    if not {"image", "condition"} <= set(table):
        raise FedcellError(f"Cannot write {path}: a design needs the columns image and condition.")
    write_table(path, table.fillna("").astype(str))


def _create_table(assignment: DesignAssignment) -> pd.DataFrame:
    columns = {"condition": assignment.conditions, "replicate": {}} | assignment.get_columns()
    names = list(assignment.values)
    cells = {column: [values.get(name, "") for name in names] for column, values in columns.items()}
    return pd.DataFrame({"image": names} | cells, dtype=object)
