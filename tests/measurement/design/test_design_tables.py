import pytest
from openpyxl import Workbook

from napari_fedcell.errors import FedcellError
from napari_fedcell.measurement.design.assignment import assign_design
from napari_fedcell.measurement.design.storage import DesignRecord
from napari_fedcell.measurement.design.table import read_design_table

EXPECTED = [
    {"well": "B02", "condition": "DMSO", "replicate": "1"},
    {"well": "B03", "condition": "5 µM taxol", "replicate": "2"},
]
TABLE = "well,condition,replicate\nB2,DMSO,1\nb03,5 µM taxol,2\n"


def read_text(directory, text, encoding="utf-8"):
    path = directory / "design.csv"
    path.write_bytes(text.encode(encoding))
    return read_design_table(path)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (TABLE, "utf-8-sig"),
        (TABLE.replace(",", ";").replace("\n", "\r\n"), "cp1252"),
        (TABLE.replace(",", "\t"), "utf-16"),
        (TABLE.replace(",1", ",1.0").replace(",2", ",\uff12") + "Total,,3\n", "utf-8"),
        ("sep=;\n" + TABLE.replace(",", ";"), "utf-8"),
        ("Plate 7, March\n\n" + TABLE + ",,\nFixed on Monday\n", "utf-8"),
        (",Well ID, Treatment ,Rep\n,B2,DMSO ,1\n\n,B-3,5\xa0µM taxol,2\n", "utf-8"),
        ("Row,Column,Condition,Replicate\nB,2,DMSO,1\nB,3,5 µM taxol,2\n", "utf-8"),
        ("condition,1,2,3\nA,,,\nB,,DMSO,5 µM taxol\n\nreplicate,1,2,3\nA,,,\nB,,1,2\n", "utf-8"),
        ("Plate map\n,2,3,,replicate,2,3\nb,DMSO,5 µM taxol,,B,1,2\n", "utf-8"),
    ],
)
def test_spellings_of_one_design_give_the_same_rows(tmp_path, text, encoding):
    assert read_text(tmp_path, text, encoding) == EXPECTED


def test_numbers_have_one_spelling_and_errors_are_missing(tmp_path):
    values = ["0,5", "5E-01", "1,000", "5E3", "#N/A"]
    text = "well;dose\n" + "".join(f"A{number};{value}\n" for number, value in enumerate(values, 1))
    assert [row.get("dose") for row in read_text(tmp_path, text)] == ["0.5", "0.5", "1,000", "5E3", None]


@pytest.mark.parametrize("name", ["dish  1", "\uff21\uff11", "10.15\u202fAM", "dish "])
def test_an_image_keeps_its_row_whatever_the_spaces_and_width_of_its_name(tmp_path, name):
    rows = read_text(tmp_path, f"image,condition\n{name}.tif,DMSO\n")
    assert assign_design(DesignRecord(rows=rows), {name: ""}).conditions == {name: "DMSO"}


def test_a_workbook_gives_merged_cells_and_whole_numbers_as_text(tmp_path):
    workbook = Workbook()
    workbook.active.append(["Notes about the plate"])
    worksheet = workbook.create_sheet()
    for row in [
        ["Experiment 4"],
        [],
        [None, 1.0, 2.0, 3.0],
        ["A", "DMSO", None, 0.1],
        ["B", None, None, 10.0],
    ]:
        worksheet.append(row)
    worksheet.merge_cells("B4:C5")
    workbook.save(tmp_path / "plate.xlsx")
    conditions = {row["well"]: row["condition"] for row in read_design_table(tmp_path / "plate.xlsx")}
    assert conditions == dict.fromkeys(["A01", "A02", "B01", "B02"], "DMSO") | {"A03": "0.1", "B03": "10"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not a design"),
        ("sample,condition\na,b\n", "column 'image' or 'well'"),
        ("well,condition\nB2,a\nB2-B5,b\n", "row 3: 'B2-B5' is not a well"),
        ("well,condition,Condition\nB2,a,b\n", "'condition' appears twice"),
        (",1,2\nA,a,b\n\n,1,2\nA,c,d\n", "2 plate grids"),
    ],
)
def test_an_invalid_design_is_rejected_with_its_cause(tmp_path, text, message):
    with pytest.raises(FedcellError, match=message):
        read_text(tmp_path, text)
