from types import SimpleNamespace

import pytest
from synchronous_jobs import SynchronousJobRunner

from napari_fedcell.errors import FedcellError
from napari_fedcell.io.masks import write_masks
from napari_fedcell.measurement.morphology import measure_cells
from napari_fedcell.widgets.measure.comparison_controller import ComparisonController
from napari_fedcell.widgets.measure.controller import (
    MeasureController,
    MeasureOptions,
    get_colour_choices,
    list_table_columns,
)


@pytest.fixture
def condition_directories(tmp_path, block_labels):
    """Two conditions of two images each. The masks of the second are the results of a batch."""
    for directory in (tmp_path / "control", tmp_path / "treated" / "fedcell-results"):
        for index in range(2):
            write_masks(directory / f"dish{index}_masks.tif", block_labels[index * 40 :])
    return [tmp_path / "control", tmp_path / "treated"]


def test_only_a_time_lapse_shows_frames_and_only_measures_are_colours(block_labels):
    table = measure_cells(block_labels)
    assert list_table_columns(table, "YX")[:3] == ["label", "spindle_index", "phenotype"]
    assert "frame" not in list_table_columns(table, "YX")
    assert list_table_columns(table, "TYX")[0] == "frame"
    colour_columns = list(get_colour_choices(table, "YX").values())
    assert colour_columns[:3] == [None, "spindle_index", "phenotype"]
    assert "area" in colour_columns
    assert "label" not in colour_columns


def test_a_cell_is_located_in_pixels_at_any_calibration(block_labels):
    controller = MeasureController(SynchronousJobRunner())
    with pytest.raises(FedcellError, match="no cells to export"):
        controller.create_export_source()
    pixel_size = {"Y": 0.5, "X": 0.5}
    table = measure_cells(block_labels, pixel_size=pixel_size)
    controller.cell_layer = SimpleNamespace(table=table, axes="YX", pixel_size=pixel_size)
    location = controller.locate_cell(1)
    assert location.label == 2
    assert location.position == pytest.approx([54.5, 59.5])
    assert location.length == pytest.approx(measure_cells(block_labels)["major_axis"][1])


def test_conditions_are_named_after_the_chosen_directories(condition_directories):
    controller = ComparisonController(SynchronousJobRunner(), lambda result: None)
    controller.compare_directories(condition_directories[:1])
    assert "Add another folder" in controller.result.summary
    for directory in condition_directories:
        controller.add_directory(directory)
    assert controller.directories == condition_directories
    assert "treated against control" in controller.result.summary
    assert controller.result.figure_png.startswith(b"\x89PNG")


def test_a_new_measure_reuses_the_measurements_and_new_options_do_not(condition_directories):
    results = []
    controller = ComparisonController(SynchronousJobRunner(), results.append)
    controller.compare_directories(condition_directories)
    measurements = controller.result.measurements
    controller.select_measure("mean_area")
    assert controller.result.measurements is measurements
    controller.set_options(MeasureOptions(pixel_size=2))
    assert results[-2] is None
    assert controller.result.measure == "mean_area"
    assert controller.create_export_source()().cells["area"].sum() == 4 * measurements.cells["area"].sum()
