"""Filters remove cells from the tables, and are recorded and counted."""

import numpy as np
import pandas as pd
import pytest
import tifffile
from typer.testing import CliRunner

from napari_fedcell import api
from napari_fedcell.analysis.cell_tables import compare_cell_table
from napari_fedcell.analysis.text import format_comparison, format_statistics_methods
from napari_fedcell.batch.run_record import RunRecord
from napari_fedcell.cli import app
from napari_fedcell.errors import FedcellError
from napari_fedcell.io.generated import generate_cells
from napari_fedcell.io.masks import write_masks
from napari_fedcell.measurement.filters import parse_filters
from napari_fedcell.measurement.mask_files import measure_files


def create_squares(sizes):
    labels = np.zeros((16, 16 * len(sizes)), np.uint8)
    for index, size in enumerate(sizes):
        labels[2 : 2 + size, 16 * index + 2 : 16 * index + 2 + size] = index + 1
    return labels


@pytest.fixture
def experiment(tmp_path):
    for condition, sizes in {"control": [2, 5, 10], "treated": [1, 2, 6, 12]}.items():
        labels = create_squares(sizes)
        write_masks(tmp_path / "masks" / condition / "a_masks.tif", labels)
        tifffile.imwrite(tmp_path / "masks" / condition / "a.tif", labels * 10)
    return tmp_path / "masks"


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ("area=25:100", [2, 3]),
        ("area=:25", [1, 2]),
        ("area=4", [1]),
        (["area=5:", "mean_intensity_0=:30"], [2, 3]),
    ],
)
def test_bounds_are_included(filters, expected):
    labels = create_squares([2, 5, 10, 12])
    assert list(api.measure(labels, image=labels * 10, filters=filters)["label"]) == expected


@pytest.mark.parametrize(
    "text", ["area", "area=", "area=:", "=5", "area=9:1", "area=nan", "area=a:b", "area>=5"]
)
def test_malformed_filter(text):
    with pytest.raises(FedcellError, match="COLUMN=MIN:MAX"):
        parse_filters([text])


def test_unknown_column_and_mixed_units(experiment):
    with pytest.raises(FedcellError, match="need NAME_nuclei"):
        measure_files([experiment], filters=["nucleus_count=1"])
    write_masks(experiment / "control" / "b_masks.tif", create_squares([4]), pixel_size={"Y": 2, "X": 2})
    with pytest.raises(FedcellError, match="some images are measured in µm"):
        measure_files([experiment], filters=["area=5:"])
    removed = measure_files([experiment], filters=["mean_intensity_0=0:"]).removed_cells
    assert list(removed["reason"]) == ["mean_intensity_0 is empty"]


def test_command_records_and_counts_the_removed_cells(experiment, tmp_path):
    results = tmp_path / "results"
    arguments = ["measure", str(experiment), "--out", str(results), "--export", "methods,geojson"]
    result = CliRunner().invoke(app, [*arguments, "--filter", "area=10:120"])
    assert result.exit_code == 0, result.output
    assert "Removed 3 cells (area < 10): 1 in control, 2 in treated" in result.output
    assert "Removed 1 cell (area > 120): 0 in control, 1 in treated" in result.output
    assert list(pd.read_csv(results / "summary.csv")["cells"]) == [2, 1]
    assert list(pd.read_csv(results / "removed_cells.csv")["condition"]) == ["control", *["treated"] * 3]
    assert "area ≥ 10 px² and ≤ 120 px²" in (results / "methods.txt").read_text(encoding="utf-8")
    assert CliRunner().invoke(app, arguments).exit_code == 0
    assert len(pd.read_csv(results / "cells.csv")) == 7
    assert not (results / "removed_cells.csv").exists()
    assert "retained" not in (results / "methods.txt").read_text(encoding="utf-8")


def test_measure_applies_and_updates_the_filters_and_reference_of_a_batch(tmp_path):
    for seed, name in enumerate(["control", "treated"]):
        tifffile.imwrite(tmp_path / f"{name}.tif", generate_cells(seed=seed)[0][:96, :96])
    results = tmp_path / "results"

    def run_command(*arguments):
        result = CliRunner().invoke(app, [*map(str, arguments), "--out", str(results)])
        assert result.exit_code == 0, result.output
        return RunRecord.read_if_valid(results), (results / "methods.txt").read_text(encoding="utf-8")

    options = ["--model", "starter", "--diameter", "30", "--pattern", "{condition}", "--filter", "area=20:"]
    run_command("segment", tmp_path, *options)
    record, methods = run_command("measure", results, "--reference", "treated")
    assert "area ≥ 20" in methods
    assert record.reference == "treated"
    record, methods = run_command("measure", results, "--filter", "")
    assert "retained" not in methods
    assert record.options.filters == ()
    assert "the reference, 'treated'" in methods


def test_cells_without_a_value_are_counted_for_each_condition():
    cells = pd.DataFrame({"condition": [*"aaabbb"], "ratio": [1, 2, np.nan, 3, np.nan, np.nan]})
    comparison = compare_cell_table(
        cells, "ratio", None, replicate="replicate", group_by="none", include_border=False
    )
    expected = "The comparison omits 3 cells with no value of ratio: 1 in 'a', 2 in 'b'."
    assert expected in format_statistics_methods(comparison)
    assert expected in format_comparison(comparison)
