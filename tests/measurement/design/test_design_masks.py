import numpy as np
import pandas as pd
import pytest
import tifffile

import napari_fedcell
from napari_fedcell.errors import FedcellError
from napari_fedcell.measurement.design_preview import preview_design, write_design_table
from napari_fedcell.measurement.mask_files import measure_files

LABELS = np.pad(np.ones((6, 12), np.uint8), 5)


def write_masks(directory, names, suffix="_masks", pixels=LABELS):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(directory / f"{name}{suffix}.tif", pixels)


def write_design(directory, text):
    (directory / "design.csv").write_text(text)
    return directory / "design.csv"


def get_rows(table, *columns):
    return table[list(columns)].fillna("").to_numpy().tolist()


@pytest.mark.parametrize(
    ("inputs", "expected_reference"), [(["."], "WT"), (["KO", "WT"], "KO"), (["WT", "KO"], "WT")]
)
def test_directories_give_condition_and_replicate(tmp_path, inputs, expected_reference):
    write_masks(tmp_path, ["KO/mon/a", "KO/tue/a", "WT/mon/a", "WT/tue/a", "WT/tue/replaced/1/a"])
    write_masks(tmp_path, ["WT/mon/raw/unsegmented"], suffix="")
    measurements = measure_files([tmp_path / name for name in inputs], recursive=True)
    expected = [[f"{name}/{day}/a", name, day] for name in ("KO", "WT") for day in ("mon", "tue")]
    assert sorted(get_rows(measurements.cells, "image", "condition", "replicate")) == expected
    assert sorted(get_rows(measurements.compute_summary(), "image", "condition", "replicate")) == expected
    assert measurements.get_reference() == expected_reference


def test_a_plate_map_names_every_file_and_row_without_a_counterpart(tmp_path):
    write_masks(tmp_path, ["b2_f1", "B02_f2", "C3_f1", "H12_f1", "overview"])
    design = write_design(tmp_path, "well,condition,dose,area\nB02,taxol,5,x\nC3,DMSO,0,x\nF1,DMSO,0,x\n")
    measurements = measure_files([tmp_path], design=design)
    assert measurements.conditions == {"B02_f2": "taxol", "C3_f1": "DMSO", "b2_f1": "taxol"}
    assert measurements.design_factors == ("dose",)
    assert measurements.get_reference() == "DMSO"
    assert "replicate" not in measurements.cells
    assert set(measurements.cells["area"]) == {72}
    assert measurements.notes[0].endswith("2 images: H12_f1, overview.")
    assert measurements.notes[1].endswith("1 row of the design: F01.")
    with pytest.warns(UserWarning, match="overview|F01"):
        napari_fedcell.measure(tmp_path, design=design)


def test_the_same_well_on_two_plates_needs_its_plate(tmp_path):
    write_masks(tmp_path, ["p1_B2", "p2_B2"])
    design = write_design(tmp_path, "plate,well,condition\n1,B2,a\n2,B2,b\n")
    assert measure_files([tmp_path], design=design, pattern="p{plate}_{well}").conditions == {
        "p1_B2": "a",
        "p2_B2": "b",
    }
    with pytest.raises(FedcellError, match="different rows for p1_B2"):
        measure_files([tmp_path], design=design)


def test_a_pattern_that_matches_nothing_is_rejected(tmp_path):
    write_masks(tmp_path, ["a"])
    with pytest.raises(FedcellError, match=r"No image gets a condition.*The images are a"):
        measure_files([tmp_path], pattern="{condition}_rep{replicate}")


def test_case_separates_genotypes_but_not_other_conditions(tmp_path):
    write_masks(tmp_path, ["DMSO_1", "DMSO_2", "dmso_3", "Aa_4", "aa_5"])
    conditions = measure_files([tmp_path], pattern="{condition}_{replicate}").conditions
    assert sorted(conditions.values()) == ["Aa", "DMSO", "DMSO", "DMSO", "aa"]


def test_the_replicates_enter_the_digest(tmp_path):
    write_masks(tmp_path, ["a", "b"])
    digests = {
        measure_files([tmp_path], design=write_design(tmp_path, text)).compute_digest()
        for text in ("image,condition,replicate\na.tif,x,1\nb,y,1", "image,condition,replicate\na,x,1\nb,y,2")
    }
    assert len(digests) == 2


def test_masks_get_the_intensities_of_their_channel_files(tmp_path):
    write_masks(tmp_path, ["a"])
    write_masks(tmp_path, ["a"], "_GFP", LABELS * np.uint16(700))
    write_masks(tmp_path, ["a"], "_DAPI", LABELS[..., np.newaxis] * np.array([0, 0, 90], np.uint8))
    write_masks(tmp_path, ["a"], "_nuclei")
    cells = measure_files([tmp_path]).cells
    assert "mean_intensity_nuclei" not in cells
    assert get_rows(cells, "mean_intensity_GFP", "mean_intensity_DAPI") == [[700, 90]]


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_an_edited_preview_is_a_design_file(tmp_path, suffix):
    names = ["day1/ctrl_rep1", "day2/ctrl_rep1", "day2/drug_rep2"]
    write_masks(tmp_path / "data", names, "_img")
    write_masks(tmp_path / "data", names)
    pattern = preview_design([tmp_path / "data"], recursive=True).suggested_pattern
    table = preview_design([tmp_path / "data"], recursive=True, pattern=pattern).table
    assert get_rows(table, "image", "condition", "replicate")[2] == ["day2/drug_rep2", "drug", "2"]
    table.loc[1, ["condition", "replicate"]] = ["+FBS", "01"]
    write_design_table(tmp_path / f"design{suffix}", table)
    options = {"recursive": True, "design": tmp_path / f"design{suffix}"}
    pd.testing.assert_frame_equal(preview_design([tmp_path / "data"], **options).table, table)
    cells = measure_files([tmp_path / "data"], **options).cells
    assert get_rows(cells, "condition", "replicate") == [["ctrl", "1"], ["+FBS", "01"], ["drug", "2"]]
