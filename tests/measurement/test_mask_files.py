import numpy as np
import pandas as pd
import tifffile
from drawn_cells import create_ellipse_mask, create_five_cell_labels

from napari_fedcell.io.masks import write_masks
from napari_fedcell.io.rois import write_rois
from napari_fedcell.measurement.mask_files import measure_files

CELLS = create_five_cell_labels()


def write_condition(directory, lengths):
    for index, length in enumerate(lengths):
        write_masks(
            directory / f"well{index}_masks.tif", create_ellipse_mask((40, 80), (20, 40), (6, length))
        )
    return directory


def test_the_pixel_size_comes_from_the_option_the_mask_or_the_image(tmp_path):
    write_masks(tmp_path / "a_masks.tif", CELLS, pixel_size={"Y": 2, "X": 2})
    write_rois(tmp_path / "b_rois.zip", CELLS)
    tifffile.imwrite(tmp_path / "b.tif", CELLS * 10, imagej=True, resolution=(2, 2), metadata={"unit": "um"})
    write_masks(tmp_path / "c_masks.tif", CELLS)
    first = measure_files([tmp_path]).cells.query("label == 1")
    assert (first["area"] / (CELLS == 1).sum()).tolist() == [4, 0.25, 1]
    assert first["unit"].tolist() == ["um", "um", "px"]
    assert first["mean_intensity_0"].fillna(-1).tolist() == [-1, 10, -1]
    assert measure_files(tmp_path.iterdir(), pixel_size=3).cells.query("label == 1")["area"].nunique() == 1


def test_a_bad_image_beside_a_mask_omits_only_the_intensities(tmp_path):
    write_masks(tmp_path / "a_masks.tif", CELLS)
    tifffile.imwrite(tmp_path / "a.tif", CELLS[:9])
    measurements = measure_files([tmp_path])
    assert (len(measurements.cells), measurements.failures) == (5, [])
    assert "no intensities" in measurements.notes[0]


def test_a_stack_needs_its_axes_from_the_option_or_the_image(tmp_path):
    stack = np.stack([CELLS] * 6)
    tifffile.imwrite(tmp_path / "a_masks.tif", stack)
    assert "--axes" in measure_files([tmp_path]).failures[0]
    assert len(measure_files([tmp_path], axes="ZYX").cells) == 5
    tifffile.imwrite(tmp_path / "a.tif", stack, imagej=True, metadata={"axes": "TYX"})
    assert len(measure_files([tmp_path]).cells) == 30


def test_files_of_one_name_get_unique_names(tmp_path):
    directories = [write_condition(tmp_path / day / "control", [9]) for day in ("day1", "day2")]
    summary = measure_files([*directories, directories[0] / "well0_masks.tif"]).compute_summary()
    assert summary["image"].tolist() == ["day1/control/well0", "day2/control/well0"]
    assert summary["condition"].tolist() == ["day1/control", "day2/control"]


def test_two_kinds_of_mask_for_one_image_are_not_counted_twice(tmp_path):
    write_masks(tmp_path / "a_masks.tif", CELLS)
    write_rois(tmp_path / "a_rois.zip", CELLS)
    assert len(measure_files([tmp_path]).cells) == 5


def test_the_command_finishes_the_rest_and_lists_bad_files(fedcell, tmp_path):
    write_masks(tmp_path / "good_masks.tif", CELLS)
    write_masks(tmp_path / "blank_masks.tif", CELLS * 0)
    (tmp_path / "bad_masks.tif").write_bytes((tmp_path / "good_masks.tif").read_bytes()[:100])
    result = fedcell(
        "measure", tmp_path, tmp_path / "gone.png", "--out", tmp_path / "out", "--pixel-size", 0.5
    )
    assert result.returncode == 1
    assert [line.partition(":")[0] for line in result.stderr.splitlines()] == ["Failed", "Failed"]
    assert sorted(path.name for path in (tmp_path / "out").glob("[!.]*")) == ["cells.csv", "summary.csv"]
    assert pd.read_csv(tmp_path / "out/summary.csv")["cells"].tolist() == [0, 5]
    assert pd.read_csv(tmp_path / "out/cells.csv")["area"].sum() == np.count_nonzero(CELLS) / 4


def test_the_command_compares_conditions(fedcell, tmp_path):
    directories = (
        write_condition(tmp_path / "control", [7, 8, 9]),
        write_condition(tmp_path / "TGF", [24, 27, 30]),
    )
    result = fedcell("measure", *directories, "--out", tmp_path / "out", "--replicate", "image")
    assert result.returncode == 0
    assert "TGF against control: difference +3." in result.stdout
    assert pd.read_csv(tmp_path / "out/condition_tests.csv")["p"][0] < 0.01
    assert "TGF" in (tmp_path / "out/figures/conditions.svg").read_text(encoding="utf-8")
