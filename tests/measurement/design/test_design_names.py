from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from napari_fedcell.errors import FedcellError
from napari_fedcell.measurement.design.channels import group_channel_files
from napari_fedcell.measurement.design.pattern import parse_pattern
from napari_fedcell.measurement.design.suggestion import suggest_pattern
from napari_fedcell.measurement.design.wells import ROW_NAMES, find_wells, normalise_well


@given(st.integers(0, 31), st.integers(1, 48))
def test_all_spellings_of_a_well_match(row_index, column):
    row = ROW_NAMES[row_index]
    spellings = [
        f"{row}{column}",
        f"{row.lower()}{column:02}",
        f"{row} - {column}",
        f"r{row_index + 1}c{column}",
    ]
    assert set(map(normalise_well, spellings)) == {f"{row}{column:02}"}


@pytest.mark.parametrize(
    "names",
    [
        ("b2_f1", "c3_f1"),
        ("P1_B2_s1", "P1_C3_s1"),
        ("WellB02_F01", "WellC03_F01"),
        ("B2/f1", "C3/f1"),
        ("r02c02f01p01", "r03c03f01p01"),
    ],
)
def test_a_field_or_plate_is_not_mistaken_for_the_well(names):
    assert list(find_wells({name: name for name in names}).values()) == ["B02", "C03"]


@pytest.mark.parametrize(
    ("template", "path", "expected"),
    [
        ("{condition}_rep{replicate}_{field}", "TGF_b_Rep2_f1", ["TGF_b", "2", "f1"]),
        ("{condition}_{replicate}_{field}.tif", "low_dose_2_1", ["low_dose", "2", "1"]),
        ("{condition}\\{replicate}\\*", "data/a (1.5)/r2/x_y", ["a (1.5)", "r2"]),
        ("*_{well}_s{field}", "my_plate_b2_s3", ["b2", "3"]),
    ],
)
def test_a_pattern_gives_its_fields(template, path, expected):
    assert list(parse_pattern(template).parse_path(path).values()) == expected


@pytest.mark.parametrize("template", ["condition", "{condition", "{a}_{a}", "{a b}", "{a:02d}"])
def test_an_invalid_pattern_is_rejected(template):
    with pytest.raises(FedcellError, match="The pattern"):
        parse_pattern(template)


@pytest.mark.parametrize(
    ("names", "template", "expected"),
    [
        (["a_w1", "a_w2", "b"], None, {"a": ["w1", "w2"], "b": []}),
        (["a_DAPI", "a_GFP"], "{condition}", {"a": ["GFP", "DAPI"]}),
        (["a_w1DAPI_s1", "a_w2GFP_s1"], None, {"a_s1": ["w2GFP", "w1DAPI"]}),
        ([f"a_w{n}0AB1C2D3-1111-2222-3333-44445555666{n}" for n in (1, 2)], None, {"a": ["w1", "w2"]}),
        (["a_GFP", "b_GFP"], None, {"a_GFP": [], "b_GFP": []}),
        (["plate_C1", "plate_C2"], None, {"plate_C1": [], "plate_C2": []}),
        (["a_w1", "a_w2"], "{condition}_w{week}", {"a_w1": [], "a_w2": []}),
        (["a_1_GFP", "a_1_RFP"], "{name}_{condition}", {"a_1_GFP": [], "a_1_RFP": []}),
        (["a_b_1", "a_b_2"], "{name}_{channel}", {"a_b": ["ch1", "ch2"]}),
        (["a_w1_s1", "a_w2_s1"], "{name}_w{channel}_{field}", {"a_s1": ["w1", "w2"]}),
        (["C1-a", "C2-a"], "{channel}-{name}", {"a": ["C1", "C2"]}),
        (["p65/a", "DNA/a"], "{channel}/{name}", {"a": ["p65", "DNA"]}),
    ],
)
def test_channel_files_are_grouped(names, template, expected):
    paths = [Path(f"/data/{name}.tif") for name in names]
    groups = group_channel_files(paths, parse_pattern(template) if template else None)
    assert {group.path.stem: [name for name, _ in group.source.channel_files] for group in groups} == expected


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["ctrl_rep1_f1", "ctrl_rep2_f2", "TGF_b_rep1_f1"], "{condition}_rep{replicate}_f{field}"),
        (["screen_B02_s1", "screen_B03_s2"], "screen_{well}_s{field}"),
        (["wt-1uM-1", "ko-5uM-2"], "{condition}-{factor}-{field}"),
        (["image1", "image2"], None),
    ],
)
def test_a_pattern_is_suggested(names, expected):
    assert suggest_pattern(names) == expected
