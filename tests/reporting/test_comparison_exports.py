import numpy as np
import pandas as pd
import pytest
import tifffile
from scipy import stats

from napari_fedcell.analysis.comparison import compare_measurements
from napari_fedcell.errors import FedcellError
from napari_fedcell.io.generated import generate_cells
from napari_fedcell.io.masks import write_masks
from napari_fedcell.measurement.export import export
from napari_fedcell.measurement.mask_files import measure_files
from napari_fedcell.reporting.example_images import plot_example_images
from napari_fedcell.reporting.sections import format_methods

PATTERN = "{condition}_rep{replicate}_{field}"


@pytest.fixture(scope="module")
def experiment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("experiment")
    for condition, diameter in {"control": 14, "=drug": 20}.items():
        for index in range(6):
            image, labels = generate_cells(index + diameter, shape=(128, 128), diameter=diameter)
            stem = f"{condition}_rep{index // 2}_{index % 2}"
            tifffile.imwrite(directory / f"{stem}.tif", image)
            write_masks(directory / f"{stem}_masks.tif", labels, pixel_size={"Y": 0.5, "X": 0.5})
    return directory


@pytest.fixture(scope="module")
def measurements(experiment):
    return measure_files([experiment], pattern=PATTERN)


def test_one_command_writes_the_statistics_figures_and_methods(fedcell, experiment, tmp_path):
    result = fedcell("measure", experiment, "--out", tmp_path, "--pattern", PATTERN, "--compare", "area")
    assert result.returncode == 0, result.stderr
    assert "paired t-test, 3 pairs" in result.stdout
    cells = pd.read_csv(tmp_path / "cells.csv").query("not touches_border")
    means = cells.groupby(["replicate", "condition"])["area"].mean().unstack()[["control", "'=drug"]]
    prism = pd.read_csv(tmp_path / "prism.csv")
    assert list(prism) == list(means)
    assert prism.to_numpy() == pytest.approx(means.to_numpy())
    assert pd.read_csv(tmp_path / "replicates.csv")["value"].tolist() == pytest.approx(
        means.unstack().tolist()
    )
    expected = stats.ttest_rel(*means.to_numpy().T).pvalue
    assert pd.read_csv(tmp_path / "condition_tests.csv")["p"].tolist() == pytest.approx([expected])
    assert "the reference, 'control'" in (tmp_path / "methods.txt").read_text(encoding="utf-8")
    for name in ("conditions.pdf", "conditions.svg", "examples.png"):
        assert (tmp_path / "figures" / name).is_file()


def test_another_unit_of_analysis_rebuilds_the_exports_and_is_retained(measurements, tmp_path):
    export(measurements, tmp_path, ["statistics", "methods"], compare_by="mean_area")
    export(measurements, tmp_path, ["methods"], replicate="image")
    export(measurements, tmp_path, ["statistics"])
    (test,) = pd.read_csv(tmp_path / "condition_tests.csv").itertuples()
    samples = [values for _, values in measurements.compute_summary().groupby("condition")["mean_area"]]
    assert (test.test, test.unit_of_analysis) == ("welch", "image")
    assert test.p == pytest.approx(stats.ttest_ind(*samples, equal_var=False).pvalue)
    assert "The image was the unit" in (tmp_path / "methods.txt").read_text(encoding="utf-8")


def test_elongated_fraction_is_pooled_over_a_replicates_cells(measurements):
    cells = measurements.cells.query("not touches_border")
    expected = (cells["phenotype"] == "elongated").groupby([cells["condition"], cells["replicate"]]).mean()
    replicates = compare_measurements(measurements, "elongated_fraction").replicates
    assert sorted(replicates["value"]) == pytest.approx(sorted(expected))


def test_methods_count_the_excluded_cells_of_each_condition(measurements):
    first_cells = measurements.cells.groupby("condition").head(2)
    filtered = measurements.remove_cells(pd.Series("out of focus", first_cells.index))
    text = format_methods(filtered, compare_measurements(filtered))
    assert "omits 4 cells (out of focus): " in text
    assert "2 in 'control'" in text


def test_example_images_have_a_scale_bar_of_the_stated_length(measurements):
    figure = plot_example_images(measurements, compare_measurements(measurements))
    assert [axes.get_title() for axes in figure.axes] == ["control", "=drug"]
    for axes in figure.axes:
        assert axes.get_xlim() == (0, 64)
        assert axes.texts[0].get_text() == "10 µm"
        assert np.ptp(axes.lines[0].get_xdata()) == pytest.approx(10)


def test_example_images_show_the_compared_channel_on_one_scale(tmp_path):
    labels = np.pad(np.ones((20, 20), np.uint16), 10)
    for condition, intensity in {"control": 100, "treated": 200}.items():
        write_masks(tmp_path / condition / "a_masks.tif", labels)
        channels = np.stack([labels * 50, labels * intensity])
        metadata = {"axes": "CYX", "Labels": ["DAPI", "GFP"]}
        tifffile.imwrite(tmp_path / condition / "a.tif", channels, imagej=True, metadata=metadata)
    measurements = measure_files([tmp_path])
    figure = plot_example_images(measurements, compare_measurements(measurements, "mean_intensity_GFP"))
    assert [axes.images[0].get_array()[20, 20, 0] for axes in figure.axes] == [127, 255]
    assert "GFP" in figure.get_supxlabel()


def test_an_unknown_replicate_column_leaves_the_exports_unchanged(measurements, tmp_path):
    paths = export(measurements, tmp_path, ["statistics"])
    with pytest.raises(FedcellError, match="'mouse'"):
        export(measurements, tmp_path, ["statistics"], replicate="mouse")
    assert sorted(tmp_path.glob("[!.]*")) == sorted(paths)
