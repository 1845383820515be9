"""Tables as CSV and XLSX in which names stay text."""

import re
from pathlib import Path

import pandas as pd
from pydantic_core import to_json

from napari_fedcell.errors import FedcellError
from napari_fedcell.utils.storage import write_atomically, write_bytes

MAX_XLSX_ROWS = 1_048_575
_CSV_CHUNK_ROWS = 20_000

_MONTH = (
    "(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?"
    "|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_CHANGED_BY_EXCEL = re.compile(
    rf"""\s*[=+\-@'].*                              # a formula, or our own mark
    | (?![1-9]\d{{0,10}}$|0$)                       # not a short whole number, which is shown as typed, but
      [\s(.$]*\d[\d\s.,:/\-)]*(?:%|e[+-]?\d+|[ap]m)?  # any other number, date or time
    | (?:\d{{1,4}}[\s./-]*)?{_MONTH}[\s./-]*\d[\d\s,./-]* | \d{{1,4}}[\s./-]*{_MONTH}
    | true | false""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)


def write_table(path: str | Path, table: pd.DataFrame) -> None:
    """Write a table as `.csv` or `.xlsx`. Missing numbers are empty cells."""
    path = Path(path)
    if path.suffix.lower() == ".csv":
        _write_csv(path, table)
    elif path.suffix.lower() == ".xlsx":
        write_workbook(path, {"table": table})
    else:
        raise FedcellError(f"Cannot write {path}: a table is saved as .csv or .xlsx.")


def escape_csv_text(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run, or turn into a number or date."""
    return f"'{text}" if _CHANGED_BY_EXCEL.fullmatch(text) else text


def _write_csv(path: Path, table: pd.DataFrame) -> None:
    escaped_table = table.copy(deep=False)
    for name in table.select_dtypes(exclude=["number", "bool"]):
        texts = [value for value in table[name].unique() if isinstance(value, str)]
        if replacements := {text: escape_csv_text(text) for text in texts if escape_csv_text(text) != text}:
            escaped_table[name] = [replacements.get(value, value) for value in table[name]]
    header = [escape_csv_text(str(name)) for name in table]
    text = "".join(
        _format_floats(escaped_table.iloc[start : start + _CSV_CHUNK_ROWS]).to_csv(
            index=False, header=False if start else header, lineterminator="\r\n"
        )
        for start in range(0, max(len(table), 1), _CSV_CHUNK_ROWS)
    )
    # Excel needs the byte-order mark to see UTF-8; R and Python's csv module are better off without it.
    write_bytes(path, text.encode("ascii" if text.isascii() else "utf-8-sig", "replace"))


def _format_floats(table: pd.DataFrame) -> pd.DataFrame:
    """Floats as the shortest text that reads back exactly. The JSON encoder is much faster than pandas."""
    formatted = table.copy(deep=False)
    for index, dtype in enumerate(table.dtypes):
        if dtype == "float64" and len(table):
            text = to_json(table.iloc[:, index].tolist()).decode()[1:-1]
            values = text.replace("NaN", "").replace("Infinity", "inf").split(",")
            formatted.isetitem(index, pd.Series(values, table.index, object))
    return formatted


def write_workbook(path: Path, sheets: dict[str, pd.DataFrame]) -> None:
    """Write several tables as the sheets of one `.xlsx` file."""
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell
    from openpyxl.utils import get_column_letter

    row_count = max(map(len, sheets.values()))
    if row_count > MAX_XLSX_ROWS:
        raise FedcellError(
            f"Cannot write {path}: {row_count:,} rows do not fit an Excel sheet. Save it as CSV."
        )

    def create_cell(value: object) -> object:
        if not isinstance(value, str):
            return value
        text = WriteOnlyCell(worksheet, ILLEGAL_CHARACTERS_RE.sub(" ", value))
        text.data_type = "s"  # or openpyxl stores "=..." as a formula
        return text

    with write_atomically(path) as temporary_path:
        workbook = Workbook(write_only=True)
        for title, table in sheets.items():
            worksheet = workbook.create_sheet(title)
            worksheet.freeze_panes = "A2"
            for position, name in enumerate(table, 1):
                worksheet.column_dimensions[get_column_letter(position)].width = max(12, len(str(name)) + 2)
            worksheet.append([create_cell(str(name)) for name in table])
            for row in table.astype(object).where(table.notna(), None).itertuples(index=False):
                worksheet.append([create_cell(value) for value in row])
        workbook.save(temporary_path)
