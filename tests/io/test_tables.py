import csv

import numpy as np
import openpyxl
import pandas as pd
import pytest

from napari_fedcell.errors import FedcellError
from napari_fedcell.io import tables
from napari_fedcell.io.tables import write_table

UNSAFE_NAMES = [
    *("=cmd|' /C calc'!A0", "+1", "-DMSO", "@SUM(1)", "\t=1", "'quoted", "007", "1-2", "1.10", "1e5", "3:4"),
    *("2024-01-05", "123456789012345678", "SEPT2", "1-Mar", "TRUE", "50%"),
]
SAFE_NAMES = [
    "well_A1",
    "5479362441_0",
    "0ea221716c",
    "12",
    "0",
    "µ",
    "a,b",
    'say "hi"',
    "marker2",
    "day 1",
    "1a",
]


def test_csv_marks_only_the_names_that_excel_would_change(tmp_path):
    write_table(path := tmp_path / "a.csv", pd.DataFrame({"image": UNSAFE_NAMES + SAFE_NAMES, "=x": -1.5}))
    table = pd.read_csv(path)
    assert table["image"].tolist() == [f"'{name}" for name in UNSAFE_NAMES] + SAFE_NAMES
    assert set(table["'=x"]) == {-1.5}
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")


def test_a_plain_csv_has_no_byte_order_mark_and_leaves_missing_numbers_empty(tmp_path):
    write_table(path := tmp_path / "a.csv", pd.DataFrame({"image": ["a"], "area": np.nan}))
    assert list(csv.reader(path.read_text(encoding="utf-8").splitlines())) == [["image", "area"], ["a", ""]]


def test_xlsx_keeps_every_name_as_text(tmp_path):
    names = [*UNSAFE_NAMES, *SAFE_NAMES, "#N/A"]
    table = pd.DataFrame({"image": [*names, "bell\a"], "area": 2.5, "volume": np.nan, "cut": True})
    write_table(path := tmp_path / "a.XLSX", table)
    _, *rows = openpyxl.load_workbook(path).active.iter_rows()
    assert [(row[0].value, row[0].data_type) for row in rows] == [(name, "s") for name in [*names, "bell "]]
    assert [cell.value for cell in rows[0][1:]] == [2.5, None, True]


@pytest.mark.parametrize(("name", "cause"), [("a.xlsx", "Save it as CSV"), ("a.txt", r"\.csv or \.xlsx")])
def test_a_refused_table_leaves_no_file(tmp_path, monkeypatch, name, cause):
    monkeypatch.setattr(tables, "MAX_XLSX_ROWS", 2)
    with pytest.raises(FedcellError, match=cause):
        write_table(tmp_path / name, pd.DataFrame({"label": [1, 2, 3]}))
    assert not list(tmp_path.iterdir())
