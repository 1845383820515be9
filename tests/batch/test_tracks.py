import subprocess
import sys

import geff
import numpy as np
import pandas as pd
import pytest
import tifffile
from ctc_metrics.scripts.validate import validate_sequence
from geff.validate.data import ValidationConfig
from moving_cells import draw_moving_cells, write_time_lapse
from scipy import stats
from typer.testing import CliRunner

from napari_fedcell import FedcellError, compare, load_model, segment, track
from napari_fedcell.batch.run_record import RunRecord
from napari_fedcell.batch.runner import segment_files
from napari_fedcell.batch.tracks import SequenceTracker
from napari_fedcell.cli import app
from napari_fedcell.errors import Cancelled
from napari_fedcell.io.backup import Backup
from napari_fedcell.io.generated import generate_cells
from napari_fedcell.io.masks import read_labels, write_masks
from napari_fedcell.measurement.results import ImageLabels
from napari_fedcell.reporting.exporters import documents
from napari_fedcell.reporting.track_figures import _plot_time_course
from napari_fedcell.segmentation.settings import SegmentSettings


def run_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.fixture
def without_figures(monkeypatch):
    """They take seconds, and one test draws them."""
    monkeypatch.setattr(documents, "create_figures", lambda *arguments: {})


def test_tracks_are_measured_in_micrometres_and_seconds():
    masks = draw_moving_cells(has_division=True)
    labels, cells, tracks = track(masks, 0.5, frame_interval=60)
    first = tracks.set_index("track_id").loc[labels[0, 15, 15]]
    assert first[["mean_speed", "displacement", "straightness", "lifetime"]].tolist() == pytest.approx(
        [3 * 0.5 / 60, 15 * 0.5, 1, 300]
    )
    mother_id = labels[0, 75, 45]
    daughters = tracks.loc[
        tracks["parent_track_id"] == mother_id, ["start_frame", "generation", "lineage_id"]
    ]
    assert daughters.to_numpy().tolist() == [[3, 1, mother_id]] * 2
    pixels = (cells["frame"], cells["centroid_y"].astype(int), cells["centroid_x"].astype(int))
    np.testing.assert_array_equal(cells["track_id"], labels[pixels])
    np.testing.assert_array_equal(cells["label"], masks[pixels])


def test_a_missed_cell_is_restored_and_flagged():
    masks = draw_moving_cells()
    masks[2, :30] = 0
    labels, cells, tracks = track(masks)
    assert cells.loc[cells["repaired"], ["frame", "label"]].to_numpy().tolist() == [[2, 0]]
    assert labels[2, 15, 21] == labels[0, 15, 15]
    assert sorted(tracks["repaired_frames"]) == [0, 0, 1]


def test_motion_along_z_counts_with_its_spacing(tmp_path, without_figures):
    masks = np.zeros((4, 12, 40, 40), np.uint16)
    for frame in range(4):
        masks[frame, 1 + frame : 7 + frame, 5:15, 5:15] = 1
        masks[frame, 2:8, 25:35, 25:35] = 2
    sizes = {"Z": 2, "Y": 0.5, "X": 0.5}
    write_masks(tmp_path / "a_masks.tif", masks, axes="TZYX", pixel_size=sizes, frame_interval=10)
    run_command("track", tmp_path, "--out", tmp_path, "--export", "ctc,geff")
    assert pd.read_csv(tmp_path / "tracks.csv")["mean_speed"].tolist() == pytest.approx([0.2, 0])
    assert validate_sequence(str(tmp_path / "ctc" / "a_RES"), threads=1) == {"Valid": 1}
    graph, _ = geff.read(tmp_path / "a.geff")
    assert [graph.nodes[index]["z"] for index in range(4)] == [7, 9, 11, 13]


@pytest.mark.parametrize("cell_count", [0, 1])
def test_a_sequence_may_be_empty_or_have_one_cell(tmp_path, cell_count, without_figures):
    masks = np.zeros((3, 20, 20), np.uint16)
    masks[:, 5:12, 5:12] = cell_count
    tifffile.imwrite(tmp_path / "a_masks.tif", masks, photometric="minisblack")  # without axes
    for _ in range(2):
        run_command("track", tmp_path, "--out", tmp_path, "--export", "ctc,geff")
        assert pd.read_csv(tmp_path / "tracks.csv")["frames"].tolist() == [3] * cell_count


def test_other_masks_than_a_time_lapse_are_refused_by_name(tmp_path):
    write_masks(tmp_path / "stack_masks.tif", draw_moving_cells(), axes="ZYX")
    with pytest.raises(FedcellError, match=r"stack_masks\.tif has one time point.*TYX"):
        track(tmp_path)
    with pytest.raises(FedcellError, match="frame interval"):
        track(draw_moving_cells(), frame_interval=0)
    with pytest.raises(FedcellError, match="'ctc' without tracks"):
        run_command("measure", tmp_path, "--out", tmp_path, "--export", "ctc")


def test_the_exports_are_valid_for_their_libraries(tmp_path, without_figures):
    write_time_lapse(tmp_path / "a_masks.tif", draw_moving_cells(has_division=True))
    run_command("track", tmp_path, "--out", tmp_path / "out", "--export", "ctc,geff", "--frame-interval", 30)
    ctc_directory = tmp_path / "out" / "ctc" / "a_RES"
    assert validate_sequence(str(ctc_directory), threads=1) == {"Valid": 1}
    tracks = pd.read_csv(tmp_path / "out" / "tracks.csv")
    expected = tracks[["track_id", "start_frame", "end_frame", "parent_track_id"]]
    np.testing.assert_array_equal(np.loadtxt(ctc_directory / "res_track.txt"), expected)
    validation = ValidationConfig(graph=True, tracklet=True)
    graph, metadata = geff.read(tmp_path / "out" / "a.geff", data_validation=validation)
    assert [axis.unit for axis in metadata.axes] == ["second", "micrometer", "micrometer"]
    assert graph.number_of_edges() == graph.number_of_nodes() - 3
    (mother,) = (graph.nodes[node] for node, degree in graph.out_degree if degree == 2)
    assert [mother[name] for name in "tyx"] == [60, 37.5, 22.5]
    assert read_labels(tmp_path / "out" / "a_tracks.tif").frame_interval == 30


def test_only_stale_tracks_are_rebuilt(tmp_path, without_figures):
    masks = draw_moving_cells()
    write_time_lapse(tmp_path / "a_masks.tif", masks)
    tracks_path = tmp_path / "a_tracks.tif"
    arguments = ("track", tmp_path, "--out", tmp_path)
    run_command(*arguments, "--export", "ctc")
    first_table = (tmp_path / "cells.csv").read_bytes()
    first_mtime = tracks_path.stat().st_mtime_ns
    run_command(*arguments)
    assert tracks_path.stat().st_mtime_ns == first_mtime
    assert (tmp_path / "cells.csv").read_bytes() == first_table
    assert not (tmp_path / "replaced").exists()

    masks[:, :30] = 0
    write_time_lapse(tmp_path / "a_masks.tif", masks)
    run_command(*arguments)
    assert tifffile.imread(tracks_path).max() == 2
    assert tifffile.imread(tmp_path / "ctc" / "a_RES" / "mask000.tif").max() == 2

    write_time_lapse(tracks_path, masks * 5)  # a manual edit
    run_command(*arguments)
    assert tifffile.imread(next(tmp_path.glob("replaced/*/a_tracks.tif"))).max() == 20

    run_command("measure", tmp_path, "--out", tmp_path)
    assert not (tmp_path / "tracks.csv").exists()
    assert not (tmp_path / "ctc" / "a_RES" / "res_track.txt").exists()


def test_a_rerun_does_not_track_its_own_output(tmp_path, without_figures):
    for condition in ("control", "drug"):
        write_time_lapse(tmp_path / condition / f"{condition}_masks.tif", draw_moving_cells())
    run_command("track", tmp_path, "--out", tmp_path)
    write_time_lapse(tmp_path / "drug" / "drug_masks.tif", draw_moving_cells(step=1))
    run_command("track", tmp_path, "--out", tmp_path)
    displacements = pd.read_csv(tmp_path / "tracks.csv").groupby("condition")["displacement"].max()
    assert displacements.to_dict() == {"control": 7.5, "drug": 2.5}


@pytest.mark.parametrize("cell_count", [1, 3])
def test_stray_pixels_of_a_label_do_not_change_its_track(cell_count):
    masks = np.pad(draw_moving_cells(), ((0, 0), (90, 0), (0, 0)))
    masks[:, 90 + 30 * cell_count :] = 0
    expected = track(masks)
    masks[3, 1:3, 80:82] = masks[3, 105, 24]
    result = track(masks)
    pd.testing.assert_frame_equal(result.tracks, expected.tracks)
    assert result.cells["area"].tolist() == expected.cells["area"].tolist()


def test_a_batch_imports_the_tracker_only_when_it_tracks():
    code = "import sys, napari_fedcell.batch.runner; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "napari_fedcell.tracking" not in modules.split()


def test_interrupted_tracking_resumes(tmp_path):
    def cancel_in_frame_4(event):
        if event.done == 4:
            raise Cancelled

    result = ImageLabels("a", draw_moving_cells(), "TYX")
    with pytest.raises(Cancelled):
        SequenceTracker(None, Backup(tmp_path)).add_tracks(result, 0, progress=cancel_in_frame_4)
    assert len(list(tmp_path.glob(".fedcell/*.checkpoint/*/*"))) == 4
    resumed = SequenceTracker(None, Backup(tmp_path)).add_tracks(result, 0)
    np.testing.assert_array_equal(resumed.tracks.labels, track(result.labels).labels)
    assert not list(tmp_path.glob(".fedcell/*.checkpoint"))


@pytest.mark.slow
def test_speeds_are_compared_with_the_replicate_as_the_unit(tmp_path):
    steps = {"control": [1, 2, 2], "drug": [3, 5, 4]}
    for condition, condition_steps in steps.items():
        for replicate, step in enumerate(condition_steps):
            path = tmp_path / "masks" / condition / f"rep{replicate}" / "a_masks.tif"
            write_time_lapse(path, draw_moving_cells(step))
    output = run_command("track", tmp_path / "masks", "--recursive", "--out", tmp_path / "out")
    assert "Mean speed (µm/s), with each replicate as one sample" in output
    (test,) = pd.read_csv(tmp_path / "out" / "condition_tests.csv").itertuples()
    assert test.n == 3
    assert test.difference == pytest.approx(7 / 3 * 0.5 / 60 * 2 / 3)  # two of three cells move
    assert test.p == pytest.approx(stats.ttest_rel(steps["drug"], steps["control"]).pvalue)
    tracks = track(tmp_path / "masks", recursive=True).tracks
    assert compare(tracks, "mean_speed")["p"].tolist() == pytest.approx([test.p])
    assert len(list((tmp_path / "out").glob("*_tracks.tif"))) == 6
    figure_names = {path.stem for path in (tmp_path / "out" / "figures").iterdir()}
    assert {"spindle_index_over_time", "trajectories", "lineage", "conditions"} <= figure_names
    assert "in 6 images, counted once in each frame." in output
    methods = (tmp_path / "out" / "methods.txt").read_text("utf-8")
    assert "mean over its tracks (n = 3 per condition; 18 tracks in 6 images in total)" in methods
    assert "18 tracks" in (tmp_path / "out" / "figures" / "conditions.svg").read_text("utf-8")


def test_the_mean_time_course_ends_with_the_shortest_replicate():
    cells = pd.DataFrame(
        {"sample": [*"aaabb"], "frame": [0, 1, 2, 0, 1], "spindle_index": [1.0, 1, 1, 3, 3], "group": 0}
    )
    cells = cells.assign(time=cells["frame"], time_unit="frame")
    figure = _plot_time_course(cells, {0: "control"}, {0: "grey"}, "replicate")
    np.testing.assert_array_equal(figure.axes[0].lines[-1].get_ydata(), [2, 2, np.nan])


def test_speeds_in_frames_are_not_compared_with_speeds_in_seconds(tmp_path):
    write_time_lapse(tmp_path / "control" / "a_masks.tif", draw_moving_cells())
    write_time_lapse(tmp_path / "drug" / "b_masks.tif", draw_moving_cells(), frame_interval=None)
    with pytest.raises(FedcellError, match="such as b, in frames"):
        run_command("track", tmp_path, "--out", tmp_path / "out", "--compare", "mean_speed")


def test_an_interrupted_batch_resumes_within_a_sequence(tmp_path):
    def cancel_in_last_frame(event):
        if event.done >= 0.65 * event.total > 0:
            raise Cancelled

    pixels, _ = generate_cells(3, shape=(64, 64), diameter=24)
    frames = np.stack([pixels, pixels[::-1], pixels.T])
    tifffile.imwrite(tmp_path / "a.tif", frames, imagej=True, metadata={"axes": "TYX"})
    arguments = ([tmp_path], tmp_path / "out", load_model("starter"), SegmentSettings(diameter=24))
    with pytest.raises(Cancelled):
        segment_files(*arguments, progress=cancel_in_last_frame)
    events = []
    segment_files(*arguments, progress=events.append)
    assert not [event for event in events if 0 < event.done < 0.65 * event.total]
    masks = read_labels(tmp_path / "out" / "a_masks.tif").data
    np.testing.assert_array_equal(masks, segment(frames, "starter", 24, axes="TYX"))
    assert not list(tmp_path.glob("out/.fedcell/*.checkpoint"))


@pytest.mark.slow
def test_segment_tracks_with_one_diameter(tmp_path, without_figures):
    pixels, _ = generate_cells(3, shape=(96, 128), diameter=24)
    frames = np.stack([np.roll(pixels, frame, axis=1) for frame in range(3)])
    tifffile.imwrite(tmp_path / "a.tif", frames, imagej=True, metadata={"axes": "TYX", "finterval": 20})
    tifffile.imwrite(tmp_path / "still.tif", pixels)
    arguments = ("segment", tmp_path, "--out", tmp_path, "--model", "starter", "--track")
    assert "An image with one time point is not tracked. [still]" in run_command(*arguments)
    diameter = RunRecord.read_json(tmp_path / "run.json").images[0].diameter
    masks = read_labels(tmp_path / "a_masks.tif")
    np.testing.assert_array_equal(masks.data, segment(frames, "starter", diameter, axes="TYX"))
    assert masks.frame_interval == 20
    tracks = pd.read_csv(tmp_path / "tracks.csv")
    pd.testing.assert_frame_equal(tracks, track(tmp_path / "a_masks.tif").tracks, check_dtype=False)
    assert "in each frame (2 already segmented)" in run_command(*arguments)
    assert not (tmp_path / "replaced").exists()
