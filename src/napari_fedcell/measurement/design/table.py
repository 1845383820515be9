"""Reading a design file: a table with a row for each image or well, or plates drawn as grids."""

import re
from collections import defaultdict
from itertools import takewhile
from pathlib import Path

from napari_fedcell.errors import FedcellError
from napari_fedcell.io.spreadsheets import (
    Sheet,
    is_missing_value,
    normalise_heading,
    normalise_number,
    read_sheets,
)
from napari_fedcell.measurement.design.wells import ROW_NAMES, normalise_well

DesignRow = dict[str, str]
"""Text by column name, without empty cells."""

_COLUMN_ALIASES = {
    "image": r"(image|file)s?_?(name|file)?",
    "well": r"wells?_?(id|name|position)?",
    "condition": r"conditions?|treatments?|groups?",
    "replicate": r"(bio(logical)?_?)?rep(licate)?s?",
}
_GRID_FACTORS = ("condition", "replicate", "dose", "concentration", "time", "genotype", "cell_line")


def read_design_table(path: Path) -> list[DesignRow]:
    """The rows of a design file, each with an `image` or a `well`. Wells are normalised."""
    sheets = read_sheets(path)
    tables = list(filter(None, (_read_rows(sheet, path) or _read_grids(sheet, path) for sheet in sheets)))
    if not tables:
        raise FedcellError(
            f"{path} is not a design. It needs a header with a column 'image' or 'well' and rows below it, "
            "or a plate with the columns 1, 2, 3 along the top and the rows A, B, C on the left."
        )
    if len(tables) > 1:
        raise FedcellError(
            f"{path} has a design in {len(tables)} sheets. Save the one that applies as a file."
        )
    return [_normalise_row(row) for row in tables[0]]


def _normalise_row(row: DesignRow) -> DesignRow:
    return {
        name: value if name == "image" else normalise_number(value)
        for name, value in row.items()
        if name == "image" or not is_missing_value(value)
    }


def _normalise_header(row: list[str]) -> list[str]:
    names = [normalise_heading(cell) for cell in row]
    for name, aliases in _COLUMN_ALIASES.items():
        indices = [index for index, heading in enumerate(names) if re.fullmatch(aliases, heading)]
        if indices and name not in names:
            names[indices[0]] = name
    return names


def _is_header(names: list[str]) -> bool:
    has_key = "image" in names or "well" in names or {"row", "column"} <= set(names)
    return has_key and len({name for name in names if name and not name.isdecimal()}) > 1


def _read_rows(sheet: Sheet, path: Path) -> list[DesignRow]:
    indices = [index for index, row in enumerate(sheet) if _is_header(_normalise_header(row))]
    if not indices:
        return []
    header_index = next(
        (index for index in indices if "condition" in _normalise_header(sheet[index])), indices[0]
    )
    header = _normalise_header(sheet[header_index])
    if duplicates := sorted({name for name in header if name and header.count(name) > 1}):
        raise FedcellError(f"{path}, row {header_index + 1}: the column '{duplicates[0]}' appears twice.")
    rows = []
    for number, cells in enumerate(sheet[header_index + 1 :], header_index + 2):
        row = {name: cell for name, cell in zip(header, cells, strict=True) if name and cell}
        if "well" not in header and {"row", "column"} <= row.keys():
            row["well"] = row.pop("row") + row.pop("column")
        key = row.get("image") or row.get("well")
        if cells == sheet[header_index] or key is None or key.lower() == "total":
            continue
        if "well" in row:
            well = normalise_well(row["well"])
            if well is None and len(row) == 1:  # a comment below the table
                continue
            if well is None:
                raise FedcellError(f"{path}, row {number}: '{row['well']}' is not a well such as B2 or B02.")
            row["well"] = well
        rows.append(row)
    return rows


def _read_grids(sheet: Sheet, path: Path) -> list[DesignRow]:
    """Several grids give one column each, named by the cell in their corner or above it."""
    grids = [
        grid
        for row_index in range(len(sheet) - 1)
        for column_index in range(len(sheet[0]) - 1)
        if (grid := _read_grid(sheet, row_index, column_index))
    ]
    names = [_normalise_header([title])[0] for title, _ in grids]
    if "condition" not in names and names and (len(names) == 1 or names[0] not in _GRID_FACTORS):
        names[0] = "condition"
    if len(set(names) - {""}) < len(names):
        raise FedcellError(
            f"{path} has {len(names)} plate grids. Write a different column name, such as condition or "
            "replicate, in the corner of each. For several plates, use a table with a column 'plate'."
        )
    rows: dict[str, DesignRow] = defaultdict(dict)
    for name, (_, values) in zip(names, grids, strict=True):
        for well, value in values.items():
            rows[well] |= {"well": well, name: value}
    return list(rows.values())


def _read_grid(sheet: Sheet, row_index: int, column_index: int) -> tuple[str, dict[str, str]] | None:
    """The title and the values by well of the grid with this corner, if there is one."""
    header = sheet[row_index]
    corner = header[column_index]
    if (
        corner.upper() in ROW_NAMES
        or _is_column_number(corner)
        or not _is_column_number(header[column_index + 1])
    ):
        return None
    numbers = [
        int(normalise_number(cell)) for cell in takewhile(_is_column_number, header[column_index + 1 :])
    ]
    rows = [row[column_index:] for row in sheet[row_index + 1 :] if any(row)]
    values = {
        well: cell
        for label, *cells in takewhile(lambda row: row[0].upper() in ROW_NAMES, rows)
        for number, cell in zip(numbers, cells, strict=False)
        if cell and (well := normalise_well(f"{label}{number}"))
    }
    return (_get_grid_title(sheet, row_index, column_index), values) if values else None


def _get_grid_title(sheet: Sheet, row_index: int, column_index: int) -> str:
    above = sheet[row_index - 1][column_index : column_index + 2] if row_index else []
    return next(filter(None, [sheet[row_index][column_index], *above]), "")


def _is_column_number(text: str) -> bool:
    return re.fullmatch(r"\d{1,2}", normalise_number(text)) is not None
