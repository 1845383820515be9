import json
import os
import shutil

import numpy as np
import pandas as pd
import pytest
import tifffile
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st

from napari_fedcell.batch.output_directory import OutputDirectory, assign_unique_names
from napari_fedcell.batch.runner import segment_files
from napari_fedcell.errors import Cancelled, FedcellError
from napari_fedcell.io.generated import generate_cells
from napari_fedcell.io.masks import read_labels, read_masks, write_masks
from napari_fedcell.io.provenance import InputFile
from napari_fedcell.models.network import create_unet_model
from napari_fedcell.models.store import load_model
from napari_fedcell.segmentation.settings import SegmentSettings

STARTER = load_model("starter")


def generate_image(seed):
    return generate_cells(seed, shape=(128, 128))[0]


def write_image(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, generate_image(seed))
    return path


def run_batch(inputs, output_directory, *, model=STARTER, settings=None, **options):
    return segment_files(inputs, output_directory, model, settings or SegmentSettings(diameter=30), **options)


def get_names(images):
    return [image.name for image in images]


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.glob("*.*") if file.is_file()}


def delete_first_cell(path):
    """Delete a cell, as a manual correction would."""
    labels = read_masks(path)
    write_masks(path, np.where(labels == 1, 0, labels))
    return path.read_bytes()


@pytest.fixture
def input_directory(tmp_path):
    for seed, name in enumerate(["a_img.tif", "b.tif", "c.tif"]):
        write_image(tmp_path / "data" / name, seed)
    return tmp_path / "data"


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


def test_a_directory_gives_masks_tables_and_a_record(input_directory, output_directory):
    events = []
    result = run_batch([input_directory], output_directory, pixel_size=0.5, progress=events.append)
    masks = {f"{name}_masks.tif" for name in "abc"}
    assert set(read_files(output_directory)) == masks | {"cells.csv", "summary.csv", "run.json"}
    labels = read_labels(output_directory / "b_masks.tif")
    cells = pd.read_csv(output_directory / "cells.csv").query("image == 'b'")
    assert labels.pixel_size == {"Y": 0.5, "X": 0.5}
    assert len(cells) == labels.data.max() > 3
    assert cells["area"].sum() == np.count_nonzero(labels.data) / 4
    record = json.loads((output_directory / "run.json").read_text())
    assert (record["model"], record["hash"], record["settings"]["diameter"]) == (
        "starter",
        STARTER.digest,
        30,
    )
    assert record["finished"]
    assert not result.failures
    done = [event.done for event in events]
    assert done == sorted(done)
    assert events[-1].message == "c.tif (3 of 3)"


def test_masks_do_not_depend_on_other_files(tmp_path, output_directory):
    paths = [tmp_path / "a.tif", tmp_path / "b.tif"]
    for path, diameter in zip(paths, (24, 29), strict=True):
        tifffile.imwrite(path, generate_cells(0, shape=(128, 128), diameter=diameter)[0])
    run_batch(paths, output_directory / "both", settings=SegmentSettings())
    run_batch(paths[1:], output_directory / "alone", settings=SegmentSettings())
    both, alone = (tifffile.imread(output_directory / name / "b_masks.tif") for name in ("both", "alone"))
    assert alone.any()
    np.testing.assert_array_equal(both, alone)


def test_a_cancelled_batch_resumes_to_the_same_result(input_directory, output_directory, tmp_path):
    def cancel_last_image(event):
        if event.message.startswith("c.tif"):
            raise Cancelled

    with pytest.raises(Cancelled):
        run_batch([input_directory], output_directory, settings=SegmentSettings(), progress=cancel_last_image)
    assert list(pd.read_csv(output_directory / "summary.csv")["image"]) == ["a", "b"]
    assert not json.loads((output_directory / "run.json").read_text())["finished"]
    resumed = run_batch([input_directory], output_directory, settings=SegmentSettings())
    assert (get_names(resumed.skipped_images), get_names(resumed.segmented_images)) == (["a", "b"], ["c"])
    run_batch([input_directory], tmp_path / "at once", settings=SegmentSettings())
    assert read_files(output_directory) | {"run.json": 0} == read_files(tmp_path / "at once") | {
        "run.json": 0
    }


@pytest.mark.slow
def test_resuming_detects_changed_inputs(input_directory, output_directory):
    run_batch([input_directory], output_directory)
    before = (input_directory / "b.tif").stat()
    os.utime(write_image(input_directory / "b.tif", 9), ns=(before.st_atime_ns, before.st_mtime_ns))
    (input_directory / "a_img.tif").touch()
    (output_directory / "c_masks.tif").unlink()
    assert get_names(run_batch([input_directory], output_directory).segmented_images) == ["b", "c"]
    assert not run_batch([input_directory], output_directory, elongation_threshold=1).segmented_images
    assert set(pd.read_csv(output_directory / "cells.csv")["phenotype"]) == {"elongated"}
    changes = {
        "settings": SegmentSettings(diameter=28),
        "pixel_size": 2,
        "model": create_unet_model((4, 8, 8, 8), 0),
    }
    for change_count in (1, 2, 3):
        assert not run_batch(
            [input_directory], output_directory, **dict(list(changes.items())[:change_count])
        ).skipped_images


def test_a_moved_directory_is_not_segmented_again(input_directory, output_directory, tmp_path):
    run_batch([input_directory], output_directory)
    moved = input_directory.rename(tmp_path / "moved")
    assert get_names(run_batch([moved], output_directory).skipped_images) == ["a", "b", "c"]
    write_image(moved / "b.tif", 9)
    assert get_names(run_batch([moved], output_directory).segmented_images) == ["b"]


def test_corrected_masks_are_kept_and_measured(input_directory, output_directory):
    first = run_batch([input_directory], output_directory)
    corrected = delete_first_cell(output_directory / "b_masks.tif")
    for diameter in (30, 25):
        result = run_batch([input_directory], output_directory, settings=SegmentSettings(diameter=diameter))
        assert result.images[1].cells == first.images[1].cells - 1
        assert "were kept" in " ".join(result.format_summary())
        assert not result.failures
    write_image(input_directory / "b.tif", 9)
    assert "earlier version" in run_batch([input_directory], output_directory).failures[0].message
    assert (output_directory / "b_masks.tif").read_bytes() == corrected


def test_masks_saved_during_segmentation_are_kept(input_directory, output_directory):
    run_batch([input_directory / "b.tif"], output_directory)
    saved = []

    def edit_masks_once(event):
        if not saved and event.done > 0:
            saved.append(delete_first_cell(output_directory / "b_masks.tif"))

    tifffile.imwrite(
        input_directory / "b.tif", np.stack([generate_image(0), generate_image(1)]), metadata={"axes": "TYX"}
    )
    assert (
        "was saved while"
        in run_batch([input_directory / "b.tif"], output_directory, progress=edit_masks_once)
        .failures[0]
        .message
    )
    assert [(output_directory / "b_masks.tif").read_bytes()] == saved


@pytest.mark.parametrize("annotation", ["b_masks.tif", "B_masks.png", "b_seg.npy", "b_rois.zip"])
def test_annotations_in_the_data_directory_are_neither_replaced_nor_hidden(input_directory, annotation):
    (input_directory / annotation).write_bytes(b"a week of work")
    before = read_files(input_directory)
    for _ in range(2):
        result = run_batch([input_directory], input_directory)
        assert get_names(result.images) == ["a", "c"]
        assert annotation in result.failures[0].message
    assert before.items() <= read_files(input_directory).items()
    assert len(list(input_directory.glob("[bB]_*"))) == 1


def test_masks_without_provenance_count_as_manual(input_directory, output_directory):
    run_batch([input_directory], output_directory)
    before = read_files(output_directory)
    shutil.rmtree(output_directory / ".fedcell")
    assert (
        len(run_batch([input_directory], output_directory, settings=SegmentSettings(diameter=20)).failures)
        == 3
    )
    assert read_files(output_directory) == before


def test_bad_inputs_do_not_stop_the_rest(input_directory, output_directory, tmp_path):
    (input_directory / "b.tif").write_bytes((input_directory / "b.tif").read_bytes()[:2000])
    (input_directory / "0.png").touch()
    (tmp_path / "nothing").mkdir()
    result = run_batch([tmp_path / "nothing", tmp_path / "missing.tif", input_directory], output_directory)
    assert get_names(result.segmented_images) == ["a", "c"]
    for failure, name in zip(result.failures, ["nothing", "missing.tif", "0.png", "b.tif"], strict=True):
        assert name in failure.message


def test_a_batch_that_only_failed_writes_its_record_and_no_tables(tmp_path, output_directory):
    run_batch([tmp_path / "missing.tif"], output_directory)
    assert list(read_files(output_directory)) == ["run.json"]
    assert "missing.tif" in json.loads((output_directory / "run.json").read_text())["failures"][0]["message"]


def test_inputs_of_one_name_never_overwrite_each_other(tmp_path, output_directory):
    control, treated, later = (
        write_image(tmp_path / name / "x.tif", seed) for seed, name in enumerate("ctl")
    )
    assert get_names(
        run_batch(
            [control, treated, write_image(control.with_suffix(".tiff"), 5)], output_directory
        ).segmented_images
    ) == [
        "x_tif",
        "t_x",
        "x_tiff",
    ]
    assert get_names(run_batch([later], output_directory).segmented_images) == ["x"]
    assert get_names(
        run_batch([write_image(tmp_path / "last" / "X.tif", 7)], output_directory).segmented_images
    ) == ["X_2"]
    assert get_names(run_batch([treated], output_directory).skipped_images) == ["t_x"]
    assert len({file.read_bytes() for file in output_directory.glob("*_masks.tif")}) == 5


@given(st.lists(st.from_regex(r"([aA]/|b/){0,3}(a_)?[xX](_img|_2)?\.(tif|png)", fullmatch=True), unique=True))
def test_every_input_gets_a_unique_name(tmp_path, files):
    paths = [tmp_path / file for file in files]
    directory = OutputDirectory(tmp_path, [])
    reserved_names = [
        directory.reserve_name(name, InputFile(path), 0)[0]
        for path, name in zip(paths, assign_unique_names(paths), strict=True)
    ]
    assert len({name.lower() for name in reserved_names}) == len(paths)


def test_every_scene_is_segmented(tmp_path, output_directory):
    with tifffile.TiffWriter(tmp_path / "plate.ome.tif", ome=True) as file:
        for seed, name in enumerate(["A/1", "A/1", "../B"]):
            file.write(generate_image(seed), metadata={"Name": name})
    scene_names = get_names(run_batch([tmp_path / "plate.ome.tif"], output_directory).segmented_images)
    assert len(set(scene_names)) == 3
    assert all(name.startswith("plate_") for name in scene_names)
    assert len({file.read_bytes() for file in output_directory.glob("*_masks.tif")}) == 3
    assert get_names(run_batch([tmp_path / "plate.ome.tif"], output_directory).skipped_images) == scene_names


@pytest.mark.parametrize("axes", ["TYX", "ZYX"])
def test_stacks_keep_their_axes_also_when_resumed(tmp_path, output_directory, axes):
    tifffile.imwrite(
        tmp_path / "s.tif", np.stack([generate_image(0)] * 2), imagej=True, metadata={"axes": axes}
    )
    first, resumed = (run_batch([tmp_path / "s.tif"], output_directory) for _ in range(2))
    labels = read_labels(output_directory / "s_masks.tif")
    assert labels.axes == axes
    assert len(first.cells) == labels.data.max() * (2 if axes == "TYX" else 1)
    pd.testing.assert_frame_equal(first.cells, resumed.cells)


@pytest.mark.slow
def test_exports_compare_the_input_directories_and_do_not_block_a_rerun(
    input_directory, output_directory, tmp_path
):
    shutil.copytree(input_directory, tmp_path / "treated")
    run_batch([input_directory, tmp_path / "treated"], output_directory, formats=["all"])
    assert list(pd.read_csv(output_directory / "summary.csv")["condition"]) == ["data"] * 3 + ["treated"] * 3
    assert {"data_a_rois.zip", "treated_a_overlay.png", "cells.xlsx", "report.html"} <= set(
        read_files(output_directory)
    )
    assert STARTER.digest[:12] in (output_directory / "methods.txt").read_text()
    (output_directory / "data_a_masks.tif").unlink()
    resumed = run_batch([input_directory, tmp_path / "treated"], output_directory)
    assert get_names(resumed.segmented_images) == ["data_a"]
    assert not resumed.failures


def test_two_batches_do_not_share_a_directory(input_directory, output_directory):
    with FileLock(output_directory / ".fedcell" / "lock"), pytest.raises(FedcellError, match="Another batch"):
        run_batch([input_directory], output_directory)


def test_the_command_reports_its_choices_and_failures(fedcell, input_directory, output_directory):
    tifffile.imwrite(
        input_directory / "two.tif",
        np.stack([generate_image(0), generate_image(1)]),
        photometric="minisblack",
    )
    (input_directory / "broken.png").write_text("not an image")
    result = fedcell("segment", input_directory, "--out", output_directory)
    assert result.returncode == 1
    assert "broken.png" in result.stderr
    for expected_text in (
        "Model: generalist",
        "in 4 images",
        "Diameter: ",
        "Axes: CYX (a guess",
        "Channels: cells: 0 [two]",
    ):
        assert expected_text in result.stdout


def test_the_command_on_empty_images(fedcell, tmp_path, output_directory):
    for value in (0, 200):
        tifffile.imwrite(tmp_path / f"flat{value}.tif", np.full((128, 128), value, np.uint8))
    result = fedcell("segment", tmp_path, "--out", output_directory)
    assert (result.returncode, result.stderr, result.stdout.count("No cells were found")) == (0, "", 1)
    (header,) = (output_directory / "cells.csv").read_text().splitlines()
    assert header.startswith("image,label,area,major_axis,minor_axis,spindle_index,phenotype")
    assert list(pd.read_csv(output_directory / "summary.csv")["cells"]) == [0, 0]


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("--model", "lab/model.pt", "lab/model.pt"),
        ("--diameter", "big", "big"),
        ("--diameter", "-3", "diameter"),
        ("--pixel-size", "0", "pixel size"),
        ("--export", "rois,pdf", "pdf"),
    ],
)
def test_the_command_refuses_a_bad_option_before_it_writes(
    fedcell, input_directory, output_directory, option, value, cause
):
    result = fedcell("segment", input_directory, "--out", output_directory, option, value)
    assert result.returncode != 0
    assert cause in result.stderr
    assert not output_directory.exists()


def test_a_copy_of_a_directory_keeps_its_corrections(input_directory, tmp_path):
    run_batch([input_directory], input_directory)
    corrected = delete_first_cell(input_directory / "b_masks.tif")
    copy = shutil.copytree(input_directory, tmp_path / "copy")
    assert get_names(run_batch([copy], copy).skipped_images) == ["a", "b", "c"]
    assert (copy / "b_masks.tif").read_bytes() == corrected


def test_a_user_table_is_not_replaced(input_directory):
    (input_directory / "summary.csv").write_text("dish,drug\n1,none\n")
    with pytest.raises(FedcellError, match=r"summary\.csv was not written by"):
        run_batch([input_directory], input_directory)
    assert (input_directory / "summary.csv").read_text() == "dish,drug\n1,none\n"
