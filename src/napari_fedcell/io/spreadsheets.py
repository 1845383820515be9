"""The cells of a CSV or Excel file as text, wherever in the sheet its table starts."""

import csv
import io
import re
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path

from napari_fedcell.errors import FedcellError
from napari_fedcell.image.lazy_array import translate_read_errors
from napari_fedcell.io.tables import escape_csv_text

MAX_TABLE_BYTES = 50_000_000

Sheet = list[list[str]]
"""Rows of equal length."""

# Invisible characters are dropped, and full-width letters and digits become ASCII.
_CHARACTER_MAP = dict.fromkeys([0, 0x200B, 0xFEFF]) | {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_MISSING_VALUE = re.compile(r"#?n/a|nan|#(div/0|value|ref|num)!|#name\?", re.IGNORECASE)


def read_sheets(path: Path, shown_as: Path | None = None) -> list[Sheet]:
    """The visible sheets of a workbook, or the one sheet of a text file. Errors name `shown_as` or `path`."""
    name = shown_as or path
    if path.suffix.lower() in (".xls", ".ods", ".numbers"):
        raise FedcellError(f"Cannot read {name}: save the table as .xlsx or .csv.")
    with translate_read_errors(name):
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise FedcellError(f"{name} is larger than {MAX_TABLE_BYTES // 10**6} MB.")
        content = path.read_bytes()
        sheets = (
            list(_read_workbook(content)) if content.startswith(b"PK\x03\x04") else [_read_csv(content, name)]
        )
    return [_pad_rows(sheet) for sheet in sheets]


def read_table(
    path: Path, required_columns: Sequence[str], shown_as: Path | None = None
) -> list[dict[str, str]]:
    """The rows below each sheet's header, by normalised heading. Missing values are empty."""
    rows = []
    for sheet in read_sheets(path, shown_as):
        header: list[str] = []
        for cells in filter(any, sheet):
            if header:
                values = ("" if is_missing_value(cell) else cell for cell in cells)
                rows.append(dict(zip(header, values, strict=True)))
            elif set(required_columns) <= set(map(normalise_heading, cells)):
                header = list(map(normalise_heading, cells))
    if not rows:
        raise FedcellError(
            f"{shown_as or path} needs the headings {' and '.join(required_columns)}, and rows below them."
        )
    return rows


def normalise_cell_text(text: str) -> str:
    """`text` as a cell is read. Apply it to a file name before comparing that with a cell."""
    return " ".join(unicodedata.normalize("NFC", text.translate(_CHARACTER_MAP)).split())


def normalise_heading(text: str) -> str:
    return re.sub(r"[\W_]+", "_", text.lower().replace("µ", "u").replace("μ", "u")).strip("_")


def normalise_number(text: str) -> str:
    """One spelling for "5", "5.0" and "5E+00", or "0.5" and "0,5". The ambiguous "1,000" stays as typed."""
    if re.fullmatch(r"(0,\d+|\d+,(\d{1,2}|\d{4,}))", text):
        text = text.replace(",", ".")
    is_reformatted = re.fullmatch(r"\d+\.0{1,2}|\d(\.\d+)?[eE][+-]\d\d", text)
    return f"{float(text):.15g}" if is_reformatted else text


def is_missing_value(text: str) -> bool:
    return _MISSING_VALUE.fullmatch(text) is not None


def _read_csv(content: bytes, path: Path) -> Sheet:
    from charset_normalizer import from_bytes

    decoded = from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best()
    if decoded is None:
        raise FedcellError(f"{path} is not a text table. Save it as 'CSV UTF-8' or .xlsx.")
    candidates = [
        list(csv.reader(io.StringIO(str(decoded), newline=None), delimiter=delimiter, skipinitialspace=True))
        for delimiter in "\t;|,"
    ]
    # The delimiter splits every row of the table, whereas a decimal comma does not split its header.
    rows = max(candidates, key=lambda rows: sum(len(row) > 1 for row in rows))
    return [[_format_cell(_unescape_text(cell)) for cell in row] for row in rows]


def _read_workbook(content: bytes) -> Iterator[Sheet]:
    from openpyxl import load_workbook

    with warnings.catch_warnings(action="ignore"):  # about styles and extensions that openpyxl drops
        workbook = load_workbook(io.BytesIO(content), data_only=True)
    for worksheet in workbook.worksheets:
        if worksheet.sheet_state != "visible":
            continue
        rows = [[_format_cell(value) for value in row] for row in worksheet.iter_rows(values_only=True)]
        for merged in worksheet.merged_cells.ranges:
            for row_number, column_number in merged.cells:
                rows[row_number - 1][column_number - 1] = rows[merged.min_row - 1][merged.min_col - 1]
        yield rows


def _unescape_text(text: str) -> str:
    """The inverse of `escape_csv_text`."""
    return text[1:] if text == escape_csv_text(text[1:]) else text


def _format_cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return normalise_cell_text(f"{value:.15g}" if isinstance(value, float) else str(value))


def _pad_rows(rows: Sheet) -> Sheet:
    column_count = max(map(len, rows), default=0)
    return [row + [""] * (column_count - len(row)) for row in rows]
