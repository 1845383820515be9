import numpy as np
import pandas as pd
import pytest
from drawn_cells import create_five_cell_labels
from scipy import stats
from simulated_experiments import simulate_cells

from napari_fedcell import compare
from napari_fedcell.analysis.comparison import compare_conditions
from napari_fedcell.analysis.tables import build_comparison_tables
from napari_fedcell.analysis.text import format_comparison, format_p_value, format_statistics_methods
from napari_fedcell.errors import FedcellError
from napari_fedcell.io.masks import write_masks
from napari_fedcell.measurement.mask_files import measure_files

CELLS = create_five_cell_labels()


def create_summary(**conditions):
    rows = [
        (name, f"{name}{i}", value) for name, values in conditions.items() for i, value in enumerate(values)
    ]
    return pd.DataFrame(rows, columns=["condition", "image", "mean_spindle_index"])


def test_welch_tests_use_holms_correction():
    groups = {"control": [1.2, 1.5, 1.1, 1.4], "low": [1.6, 2.2, 1.5], "high": [3.0, 3.9, 3.3, np.nan]}
    comparison = compare_conditions(create_summary(**groups), replicate="image")
    low, high = (
        stats.ttest_ind(groups[name], groups["control"], equal_var=False, nan_policy="omit")
        for name in ("low", "high")
    )
    assert comparison.table["images"].tolist() == [4, 3, 3]
    assert comparison.tests["p_adjusted"].tolist() == pytest.approx([low.pvalue, 2 * high.pvalue])
    assert comparison.tests.loc[0, ["ci_low", "ci_high"]].tolist() == pytest.approx(low.confidence_interval())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("treated", [[2.0], [2.0, 2.0], [np.nan]])
def test_too_few_or_equal_images_give_no_test(treated):
    comparison = compare_conditions(
        create_summary(control=[1.1, 1.1, 1.1], treated=treated), replicate="image"
    )
    assert comparison.tests["p"].isna().all()
    assert "no test" in format_comparison(comparison)


def test_cells_and_frames_are_not_samples(tmp_path):
    for name in ("control", "treated"):
        write_masks(tmp_path / name / "series_masks.tif", np.stack([CELLS] * 7), axes="TYX")
    assert compare_conditions(measure_files([tmp_path]).compute_summary()).table["images"].tolist() == [1, 1]


def test_micrometres_are_not_compared_with_pixels(tmp_path):
    write_masks(tmp_path / "one/a_masks.tif", CELLS, pixel_size={"Y": 2, "X": 2})
    write_masks(tmp_path / "two/b_masks.tif", CELLS)
    with pytest.raises(FedcellError, match="such as b, in pixels"):
        compare_conditions(measure_files([tmp_path]).compute_summary(), "mean_area")


def compare_areas(cells, **options):
    return compare_conditions(cells.drop_duplicates("image"), "area", cells=cells, **options)


def test_replicate_means_are_over_cells_and_are_paired_by_name():
    cells = simulate_cells({"treated": 40, "control": 0}).sample(frac=0.6, random_state=0)
    means = cells.groupby(["replicate", "condition"])["area"].mean().unstack()
    expected = stats.ttest_rel(means["treated"], means["control"])
    (row,) = compare(cells, "area").itertuples()
    assert (row.test, row.unit_of_analysis, row.reference, row.n) == ("paired", "replicate", "control", 3)
    assert [row.p, row.ci_low, row.ci_high] == pytest.approx(
        [expected.pvalue, *expected.confidence_interval()]
    )
    prism = build_comparison_tables(compare_areas(cells))["prism"]
    assert list(prism) == ["control", "treated"]
    assert prism.to_numpy() == pytest.approx(means.to_numpy())


def test_duplicated_cells_and_images_do_not_change_the_p_value():
    cells = simulate_cells({"control": 0, "treated": 10})
    duplicated = pd.concat([cells, cells, cells.assign(image=cells["image"] + "_copy")])
    assert compare(duplicated, "area")["p"][0] == pytest.approx(compare(cells, "area")["p"][0])


def test_without_replicates_there_is_an_effect_and_no_p_value():
    cells = simulate_cells({"control": 0, "treated": 40}).drop(columns="replicate")
    with pytest.warns(UserWarning, match="replicate='image'"):
        tests = compare(cells, "area")
    means = cells.groupby("condition")["area"].mean()
    assert tests["difference"][0] == pytest.approx(means["treated"] - means["control"])
    assert tests[["p", "p_adjusted", "ci_low", "test", "unit_of_analysis"]].isna().all(axis=None)
    assert "--replicate image" in format_comparison(compare_areas(cells))


def test_images_without_a_condition_or_replicate_are_omitted_and_named():
    cells = simulate_cells({"control": 0, "treated": 40})
    cells.loc[cells["image"] == "control_1_0", "replicate"] = None
    cells.loc[cells["image"] == "treated_2_1", "condition"] = None
    comparison = compare_areas(cells)
    assert comparison.table["images"].tolist() == [8, 8]
    assert "control_1_0, treated_2_1" in format_statistics_methods(comparison)[-1]


def test_a_table_with_numeric_replicates_and_repeated_image_names_is_compared():
    cells = simulate_cells({"control": 0, "treated": 40})
    expected = compare(cells, "area")
    cells = cells.astype({"replicate": float})
    pd.testing.assert_frame_equal(compare(cells.assign(image="image"), "area"), expected)
    pd.testing.assert_frame_equal(compare(cells[["condition", "replicate", "area"]], "area"), expected)


def test_border_cells_are_omitted_unless_included():
    cells = simulate_cells({"control": 0, "treated": 0}).assign(touches_border=False)
    border = cells[cells["condition"] == "treated"].assign(area=1, touches_border=True)
    pd.testing.assert_frame_equal(compare(pd.concat([cells, border]), "area"), compare(cells, "area"))
    assert compare(pd.concat([cells, border]), "area", include_border=True)["difference"][0] < -80


def simulate_doses(effects, doses):
    tables = [simulate_cells(effects, seed=seed).assign(dose=dose) for seed, dose in enumerate(doses)]
    cells = pd.concat(tables, ignore_index=True)
    return cells.assign(image=cells["image"] + cells["dose"])


def test_a_second_factor_gives_a_comparison_at_each_level():
    cells = simulate_doses({"WT": 0, "KO": 30}, ["10", "0.5", "0.25"])
    tests = compare(cells, "area", group_by="dose")
    assert tests["dose"].tolist() == ["0.25", "0.5", "10"]
    expected = [compare(cells[cells["dose"] == dose], "area")["p"][0] for dose in tests["dose"]]
    assert tests["p"].tolist() == pytest.approx(expected)
    assert tests["p_adjusted"].min() == pytest.approx(3 * min(expected))


def test_a_reference_with_one_level_serves_every_level():
    cells = pd.concat([simulate_doses({"DMSO": 0}, ["0"]), simulate_doses({"drug": 30}, ["1", "10"])])
    tests = compare(cells, "area", group_by="dose")
    assert tests[["dose", "reference_dose"]].to_numpy().tolist() == [["1", "0"], ["10", "0"]]


def test_a_level_that_the_reference_lacks_is_not_tested():
    cells = pd.concat([simulate_doses({"WT": 0}, ["0", "1"]), simulate_doses({"KO": 30}, ["1", "10"])])
    comparison = compare_areas(cells, group_by="dose")
    assert build_comparison_tables(comparison)["condition_tests"]["p"].notna().tolist() == [True, False]
    assert "WT has no images at that level" in format_comparison(comparison)


def test_only_factors_that_subdivide_a_condition_are_grouped_by_default():
    cells = simulate_doses({"WT": 0, "KO": 30}, ["1", "10"])
    cells = cells.assign(date="May " + cells["replicate"], stain="DAPI", barcode=cells["image"])
    cells["note"] = cells["image"].map({"WT_1_01": "blurred"})
    assert compare_areas(cells, design_factors=["date", "stain", "barcode", "note", "dose"]).factors == [
        "dose"
    ]
    assert compare_areas(cells, design_factors=["dose"], group_by="none").factors == []


@pytest.mark.parametrize(
    "options",
    [{"column": "absent"}, {"reference": "absent"}, {"replicate": "absent"}, {"group_by": "absent"}],
)
def test_an_unknown_name_is_reported(options):
    with pytest.raises(FedcellError, match="'absent'"):
        compare(simulate_cells({"control": 0, "treated": 0}), **{"column": "area"} | options)


def test_rounding_never_hides_that_p_is_below_the_threshold():
    assert [format_p_value(p) for p in (0.0497, 0.0503, 0.5, 1e-9)] == [
        "p = 0.0497",
        "p = 0.050",
        "p = 0.50",
        "p < 0.0001",
    ]
