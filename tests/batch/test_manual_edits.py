"""With default options, batches and `measure` apply manual edits and overwrite none."""

import os

import numpy as np
import pytest
import tifffile

from napari_fedcell import FedcellError, load_model, measure
from napari_fedcell.annotation.corrections import PROJECT_LABELS_NOTE
from napari_fedcell.annotation.project import Project
from napari_fedcell.annotation.records import Annotation, PlaneKey
from napari_fedcell.batch.runner import segment_files
from napari_fedcell.errors import Cancelled
from napari_fedcell.io.generated import generate_cells
from napari_fedcell.io.masks import write_masks
from napari_fedcell.measurement.export import export
from napari_fedcell.measurement.mask_files import measure_files
from napari_fedcell.measurement.provenance import MixedModelsWarning
from napari_fedcell.models.network import create_unet_model
from napari_fedcell.segmentation.settings import SegmentSettings

IMAGE, LABELS = generate_cells(0, shape=(96, 96), diameter=24)
ONE_CELL = np.pad(np.ones((10, 10), np.int32), 43)
PLANE_KEY = PlaneKey(file="a.tif")


@pytest.fixture
def image_directory(tmp_path):
    (image_directory := tmp_path / "images").mkdir()
    tifffile.imwrite(image_directory / "a.tif", IMAGE)
    return image_directory


def run_batch(image_directory, output_directory, model="starter"):
    return segment_files([image_directory], output_directory, load_model(model), SegmentSettings(diameter=24))


def test_finished_labels_count_in_batches_and_measurements(image_directory, tmp_path):
    assert len(run_batch(image_directory, tmp_path / "out").cells) > 1
    Project(image_directory).save_annotation(PLANE_KEY, Annotation(ONE_CELL, "finished"))
    result = run_batch(image_directory, tmp_path / "out")
    assert list(result.cells["area"]) == [100]
    assert PROJECT_LABELS_NOTE in result.format_summary()
    assert run_batch(image_directory, tmp_path / "out").skipped_images
    write_masks(image_directory / "a_masks.tif", LABELS)
    assert list(measure(image_directory)["area"]) == [100]


def test_measuring_overwrites_no_user_file(image_directory):
    write_masks(image_directory / "a_masks.tif", LABELS)
    for name in ("summary.csv", "methods.txt"):
        (image_directory / name).write_text("mine")
    with pytest.raises(FedcellError, match=r"summary\.csv was not written by"):
        export(measure_files([image_directory]), image_directory, ["csv"])
    export(measure_files([image_directory]), image_directory, ["methods"])
    assert (
        (image_directory / "summary.csv").read_text()
        == (image_directory / "replaced/1/methods.txt").read_text()
        == "mine"
    )


def test_conditions_from_different_models_give_a_warning(image_directory, tmp_path):
    run_batch(image_directory, tmp_path / "one")
    run_batch(image_directory, tmp_path / "other", create_unet_model((4, 4, 4, 4)))
    assert isinstance(measure_files([tmp_path / "one", tmp_path / "other"]).notes[-1], MixedModelsWarning)


def test_a_cancelled_rerun_leaves_complete_tables(image_directory, tmp_path):
    for name in "bc":
        tifffile.imwrite(image_directory / f"{name}.tif", IMAGE)
    run_batch(image_directory, tmp_path / "out")
    complete_table = (tmp_path / "out" / "cells.csv").read_bytes()

    def cancel_second_image(event):
        if event.message.startswith("b.tif"):
            raise Cancelled

    for diameter, is_unchanged in [(24, True), (20, False)]:  # new masks outdate the tables
        settings = SegmentSettings(diameter=diameter)
        with pytest.raises(Cancelled):
            segment_files(
                [image_directory],
                tmp_path / "out",
                load_model("starter"),
                settings,
                progress=cancel_second_image,
            )
        assert ((tmp_path / "out" / "cells.csv").read_bytes() == complete_table) == is_unchanged


@pytest.mark.parametrize("name", ["run.json", ".fedcell/a.receipt.json"])
def test_a_later_releases_batch_is_not_modified(image_directory, tmp_path, name):
    run_batch(image_directory, tmp_path / "out")
    (path := tmp_path / "out" / name).write_text(newer := '{"format_version": 99}')
    with pytest.raises(FedcellError, match=f"{path.name} has format version 99"):
        run_batch(image_directory, tmp_path / "out")
    assert path.read_text() == newer


def test_reading_a_directory_writes_nothing_into_it(image_directory, tmp_path):
    os.utime(image_directory, (0, 0))
    run_batch(image_directory, tmp_path / "out")
    assert len(measure(tmp_path / "out"))
    assert image_directory.stat().st_mtime == 0


def test_a_correction_counts_when_a_previous_batch_is_measured(image_directory, tmp_path):
    run_batch(image_directory, tmp_path / "out")
    Project(image_directory).save_annotation(PLANE_KEY, Annotation(ONE_CELL, "finished"))
    measured = measure_files([tmp_path / "out"])
    assert list(measured.cells["area"]) == [100]
    assert "edited" in measured.methods_text


def test_a_batchs_conditions_survive_in_one_directory(tmp_path):
    for name in ("control", "treated"):
        (tmp_path / name).mkdir()
        tifffile.imwrite(tmp_path / name / "a.tif", IMAGE)
    inputs = [tmp_path / "control", tmp_path / "treated"]
    result = segment_files(inputs, tmp_path / "out", load_model(), SegmentSettings(diameter=24))
    assert list(measure(result.output_directory)["condition"].unique()) == ["control", "treated"]


def test_a_table_with_added_columns_is_backed_up(image_directory, tmp_path):
    table = run_batch(image_directory, tmp_path / "out").output_directory / "cells.csv"
    table.write_text(added := table.read_text().replace("\n", ",my notes\n", 1))
    for _ in range(2):
        run_batch(image_directory, tmp_path / "out")
    assert [path.read_text() for path in table.parent.glob("replaced/*/*")] == [added]


@pytest.mark.parametrize("new_path", ["images/b.tif", "images/sorted/a.tif", "other/a.tif"])
@pytest.mark.parametrize("output_name", ["results", "images"])
def test_measure_applies_the_edits_of_a_renamed_or_moved_image(
    image_directory, tmp_path, new_path, output_name
):
    output_directory = run_batch(image_directory, tmp_path / output_name).output_directory
    Project(image_directory).save_annotation(PLANE_KEY, Annotation(ONE_CELL, "finished"))
    (tmp_path / new_path).parent.mkdir(exist_ok=True)
    (image_directory / "a.tif").rename(tmp_path / new_path)
    measurements = measure_files([output_directory])
    assert list(measurements.cells["area"]) == [100]
    assert list(measurements.cells["total_intensity_0"]) == pytest.approx([IMAGE[ONE_CELL > 0].sum()])
    assert measurements.notes == [f"a: {PROJECT_LABELS_NOTE}"]


def test_measure_reports_a_deleted_image_and_ignores_the_edits_of_an_identical_input(
    image_directory, tmp_path
):
    tifffile.imwrite(image_directory / "b.tif", IMAGE)
    result = run_batch(image_directory, tmp_path / "results")
    Project(image_directory).save_annotation(PLANE_KEY, Annotation(ONE_CELL, "finished"))
    (image_directory / "b.tif").unlink()
    measurements = measure_files([tmp_path / "results"])
    assert list(measurements.compute_summary()["cells"]) == [1, result.images[1].cells]
    assert "b.tif was moved or deleted" in measurements.notes[-1]


def test_the_methods_of_a_batch_count_edits_in_projects_and_in_mask_files(image_directory, tmp_path):
    for name in "bc":
        tifffile.imwrite(image_directory / f"{name}.tif", IMAGE)
    run_batch(image_directory, tmp_path / "results")
    Project(image_directory).save_annotation(PLANE_KEY, Annotation(ONE_CELL, "finished"))
    write_masks(tmp_path / "results" / "b_masks.tif", ONE_CELL)
    measurements = run_batch(image_directory, tmp_path / "results").collect_measurements()
    assert "2 images were edited" in measurements.methods_text
