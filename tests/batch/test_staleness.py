"""Whatever a batch or `measure` derives follows its inputs, and replaced results stay recoverable."""

import json
import shutil

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import tifffile

from napari_fedcell.batch.model_selection import load_batch_model
from napari_fedcell.batch.runner import segment_files
from napari_fedcell.errors import Cancelled, FedcellError
from napari_fedcell.io.generated import generate_cells
from napari_fedcell.io.masks import read_masks, write_masks
from napari_fedcell.io.provenance import InputFile
from napari_fedcell.io.rois import write_rois
from napari_fedcell.measurement.export import export
from napari_fedcell.measurement.mask_files import complete_inputs, measure_files
from napari_fedcell.models.network import create_unet_model
from napari_fedcell.models.store import add_model, load_model, set_default_model
from napari_fedcell.segmentation.settings import SegmentSettings

MODEL = load_model("starter")


def write_image(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, generate_cells(seed, shape=(96, 96), diameter=24)[0])
    return path


def run_batch(inputs, output_directory, min_size=15, channels=(), model=MODEL, **options):
    settings = SegmentSettings(diameter=24, min_size=min_size, channels=channels)
    return segment_files(inputs, output_directory, model, settings, **options)


def read_files(directory):
    paths = [*directory.glob("*.*"), *directory.glob("figures/*")]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths if path.is_file()}


def read_image_names(directory):
    return list(pd.read_csv(directory / "summary.csv")["image"])


@pytest.fixture
def images(tmp_path):
    write_image(tmp_path / "images" / "a.tif", 1)
    return write_image(tmp_path / "images" / "b.tif", 2).parent


@pytest.fixture
def results(tmp_path):
    return tmp_path / "results"


@pytest.mark.parametrize("directory_name", ["images", "results"])
def test_measure_reads_no_intensities_from_a_replaced_image(images, tmp_path, directory_name):
    output_directory = run_batch([images], tmp_path / directory_name).output_directory
    write_image(images / "a.tif", 7)
    measured = measure_files([output_directory])
    has_intensity = measured.cells.filter(like="intensity").notna().any(axis=1)
    assert set(measured.cells["image"][has_intensity]) == {"b"}
    assert "a.tif is not the file that was segmented" in measured.notes[0]


def test_a_directory_digest_depends_on_content_alone(images, tmp_path):
    copy = shutil.copytree(images, tmp_path / "copy", copy_function=shutil.copyfile)
    assert InputFile(copy).has_digest(InputFile(images).digest)
    write_image(copy / "a.tif", 7)
    assert not InputFile(copy).has_digest(InputFile(images).digest)


@pytest.mark.slow
@pytest.mark.parametrize("has_manifest", [True, False])
def test_a_rerun_rebuilds_every_export_and_backs_up_the_results(images, results, has_manifest):
    run_batch([images], results, formats=["all"])
    before = read_files(results)
    if not has_manifest:
        (results / ".fedcell" / "exports.json").unlink()
    (results / "notes.txt").write_text("a user's file")
    run_batch([images], results, min_size=5000)
    after = read_files(results)
    assert after.pop("notes.txt") == b"a user's file"
    assert set(after) == set(before)
    assert [name for name in before if before[name] == after[name]] == []
    assert pd.read_excel(results / "cells.xlsx").empty
    assert read_files(results / "replaced" / "1") == before


def test_an_unchanged_rerun_keeps_an_edited_export(images, results):
    run_batch([images], results, formats=["xlsx"])
    (results / "cells.xlsx").write_text("edited")
    run_batch([images], results)
    assert (results / "cells.xlsx").read_text() == "edited"
    assert not (results / "replaced").exists()


def test_edited_outlines_are_kept_and_measured(images, results):
    run_batch([images], results, formats=["rois"])
    write_rois(results / "a_rois.zip", (read_masks(results / "a_masks.tif") == 1).astype(np.uint8))
    edited = (results / "a_rois.zip").read_bytes()
    result = run_batch([images], results, min_size=5000, formats=["rois"])
    assert [image.cells for image in result.images] == [1, 0]
    assert (results / "a_rois.zip").read_bytes() == edited


def test_a_cancelled_rerun_leaves_no_stale_export_and_resuming_rebuilds_it(images, results):
    def cancel_second_image(event):
        if event.message.startswith("b.tif"):
            raise Cancelled

    run_batch([images], results, formats=["xlsx", "overlay"])
    with pytest.raises(Cancelled):
        run_batch([images], results, min_size=5000, progress=cancel_second_image)
    assert set(read_files(results)) == {"a_masks.tif", "b_masks.tif", "cells.csv", "summary.csv", "run.json"}
    assert read_image_names(results) == ["a", "b"]
    run_batch([images], results, min_size=5000)
    assert pd.read_excel(results / "cells.xlsx").empty


def test_the_tables_describe_every_mask_once(images, results):
    expected = run_batch([images], results).cells
    pd.testing.assert_frame_equal(run_batch([images / "b.tif"], results).cells, expected)
    (images / "a.tif").rename(images / "c.tif")
    assert not run_batch([images], results).segmented_images
    assert read_image_names(results) == ["b", "c"]
    assert sorted(measure_files(complete_inputs([results / "b_masks.tif"], results)).frame_counts) == [
        "b",
        "c",
    ]
    write_masks(images / "x_masks.tif", np.eye(8, dtype=int))
    with pytest.raises(FedcellError, match="holds a batch's masks"):
        complete_inputs([images], results)


def test_intensities_of_a_deleted_image_stay_recoverable(images, results):
    run_batch([images], results)
    table = (results / "cells.csv").read_bytes()
    (images / "a.tif").unlink()
    for _ in range(2):
        run_batch([images], results)
    assert read_image_names(results) == ["a", "b"]
    assert [path.read_bytes() for path in results.glob("replaced/*/cells.csv")] == [table]


def test_measuring_again_removes_a_comparison_that_no_longer_applies(tmp_path, results):
    for name in "xy":
        write_masks(tmp_path / name / f"{name}_masks.tif", np.eye(8, dtype=int))
    export(measure_files([tmp_path / "x", tmp_path / "y"]), results, ["csv", "overlay"])
    export(measure_files([tmp_path / "x"]), results, ["csv"])
    assert set(read_files(results)) == {"cells.csv", "summary.csv", "x_overlay.png"}


def test_a_resumed_batch_keeps_its_model_unless_another_is_named(fedcell, images, results):
    run_batch([images / "a.tif"], results)
    masks = (results / "a_masks.tif").read_bytes()
    set_default_model(other_name := add_model(create_unet_model((4, 8, 8, 8), 0)))
    assert "Model: starter" in fedcell("segment", images, "--out", results, "--diameter", 24).stdout
    assert (results / "a_masks.tif").read_bytes() == masks
    result = run_batch([images], results, model=load_model(other_name))
    assert str(results / "replaced" / "1") in result.format_summary()[-1]
    assert (results / "replaced" / "1" / "a_masks.tif").read_bytes() == masks
    assert load_batch_model([images], results).info.name == other_name


def test_a_batch_finds_its_model_file_or_refuses(images, results, tmp_path):
    model = create_unet_model((4, 8, 8, 8), 0)
    model.write_file(model_path := tmp_path / "own.safetensors")
    run_batch([images], results, model=model, model_path=model_path)
    assert load_batch_model([images], results).digest == model.digest
    model_path.unlink()
    with pytest.raises(FedcellError, match="was not found"):
        load_batch_model([images], results)


def test_every_output_states_the_reference(tmp_path, results):
    inputs = [write_image(tmp_path / name / "a.tif", 1).parent for name in ("zeta", "Alpha", "wt")]
    assert "Reference condition: zeta" in run_batch(inputs, results).format_summary()
    assert json.loads((results / "run.json").read_text())["reference"] == "zeta"
    assert measure_files([results]).get_reference() == "zeta"
    for name in ("reference.json", "design.json"):  # a batch of 0.1.0 has neither
        (results / ".fedcell" / name).unlink()
    export(measure_files([results]), output_directory := tmp_path / "measured", ["csv", "methods"])
    for name in ("conditions.csv", "condition_tests.csv"):
        assert set(pd.read_csv(output_directory / name)["reference"]) == {"wt"}
    assert "the reference, 'wt'" in (output_directory / "methods.txt").read_text()
    with pytest.raises(FedcellError, match="'beta' is not a condition"):
        run_batch(inputs, results, reference="beta")


def test_overlays_show_the_segmented_channel(tmp_path, results):
    plane = generate_cells(1, shape=(96, 96), diameter=24)[0]
    tifffile.imwrite(tmp_path / "a.tif", np.stack([plane * 0, plane]), imagej=True, metadata={"axes": "CYX"})
    run_batch([tmp_path / "a.tif"], results, channels=(1,), formats=["overlay"])
    (path,) = export(measure_files([results]), tmp_path / "measured", ["overlay"])
    assert path.read_bytes() == (results / "a_overlay.png").read_bytes()
    assert np.array(PIL.Image.open(path))[read_masks(results / "a_masks.tif") == 0].any()
