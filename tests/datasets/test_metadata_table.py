from pathlib import PurePosixPath

import pytest
from openpyxl import Workbook

from napari_fedcell.datasets.grouping import MetadataTable, list_files
from napari_fedcell.errors import FedcellError

TABLE = "file,case_id\na.png,17\nb.png,17\nc.png,Müller\n"


def read_case_ids(directory, names=("a.png", "b.png", "c.png")):
    table = MetadataTable(list_files(directory), directory)
    return [table.get_row(PurePosixPath(name))["case_id"] for name in names]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Cohort 2, March\n\n" + TABLE + ",3\n,4\n", "utf-8"),
        ("sep=;\n" + TABLE.replace(",", ";"), "cp1252"),
        (TABLE.replace(",", "\t"), "utf-16"),
        (TABLE.replace("b.png,17", "b.png,17.0").replace("ü", "u\u0308"), "utf-8"),
    ],
)
def test_spellings_of_one_table_give_the_same_cases(tmp_path, text, encoding):
    (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
    assert read_case_ids(tmp_path) == ["17", "17", "Müller"]


def test_every_sheet_of_a_workbook_counts(tmp_path):
    workbook = Workbook()
    for rows in ([["a.png", 17], ["b.png", 17.0]], [["c.png", "Müller"]]):
        worksheet = workbook.create_sheet()
        for row in [["File", "Case ID"], *rows]:
            worksheet.append(row)
    workbook.save(tmp_path / "labels.xlsx")
    assert read_case_ids(tmp_path) == ["17", "17", "Müller"]


def test_a_file_name_keeps_its_row_whatever_its_spaces(tmp_path):
    name = "\uff21  10.15\u202fAM.png"
    (tmp_path / "labels.csv").write_text(f"file,case_id\n{name},1\n", "utf-8")
    assert read_case_ids(tmp_path, [name]) == ["1"]


def test_a_spreadsheet_error_is_not_a_case(tmp_path):
    (tmp_path / "labels.csv").write_text(TABLE.replace("17", "#N/A"), "utf-8")
    with pytest.raises(FedcellError, match=r"no case for a\.png"):
        read_case_ids(tmp_path)
