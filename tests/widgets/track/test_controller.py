import numpy as np
import pytest
import tifffile
from moving_cells import draw_moving_cells, write_time_lapse
from synchronous_jobs import SynchronousJobRunner

from napari_fedcell import FedcellError, load_model, track
from napari_fedcell.annotation.track_corrections import CorrectionKind
from napari_fedcell.batch.runner import segment_files
from napari_fedcell.io.generated import generate_cells
from napari_fedcell.measurement.results import ImageLabels
from napari_fedcell.reporting.exporters import documents
from napari_fedcell.segmentation.settings import SegmentSettings
from napari_fedcell.widgets.experiment.controller import ResultsController
from napari_fedcell.widgets.track.controller import TrackController
from napari_fedcell.widgets.track.source import TrackSource


def start_controller(labels, masks_path=None):
    jobs = SynchronousJobRunner()
    controller = TrackController(jobs, lambda output: None, lambda: None)
    controller.start_tracking(TrackSource(lambda: ImageLabels("a", labels, "ZYX"), masks_path))
    return controller, jobs


def write_corrected_sequence(directory):
    """Write a.tif and a_masks.tif, cut the first track in frame 3, and return the labels."""
    labels = draw_moving_cells()
    tifffile.imwrite(directory / "a.tif", labels * 9, imagej=True, metadata={"axes": "TYX"})
    controller, _ = start_controller(labels, write_time_lapse(directory / "a_masks.tif", labels))
    controller.click_point((0, 15, 15))
    controller.cut_track(3)
    return labels


def test_corrections_survive_new_masks_and_a_renamed_image(tmp_path):
    labels = write_corrected_sequence(tmp_path)
    (tmp_path / "a.tif").rename(tmp_path / "b.tif")
    new_masks = write_time_lapse(tmp_path / "b_masks.tif", np.roll(labels * 7, 2, axis=1))
    assert sorted(track(new_masks).tracks["frames"]) == [3, 3, 6, 6]


def test_corrections_of_masks_still_apply_once_their_image_is_added(tmp_path):
    labels = draw_moving_cells()
    masks_path = write_time_lapse(tmp_path / "a_masks.tif", labels)
    controller, _ = start_controller(labels, masks_path)
    controller.click_point((0, 15, 15))
    controller.cut_track(3)
    tifffile.imwrite(tmp_path / "a.tif", labels * 9, imagej=True, metadata={"axes": "TYX"})
    assert len(track(masks_path).tracks) == 4


def test_the_corrections_of_an_image_and_of_its_masks_both_apply(tmp_path):
    labels = write_corrected_sequence(tmp_path)
    masks_path = tmp_path / "a_masks.tif"
    (tmp_path / "a.tif").rename(tmp_path / "absent")
    controller, _ = start_controller(labels, masks_path)
    controller.click_point((0, 15, 15))
    controller.cut_track(1)
    (tmp_path / "absent").rename(tmp_path / "a.tif")
    controller, _ = start_controller(labels, masks_path)
    for expected_lengths in ([1, 2, 3, 6, 6], [1, 5, 6, 6], [6, 6, 6]):
        assert sorted(track(masks_path).tracks["frames"]) == expected_lengths
        controller.undo_correction()


def test_corrections_survive_an_edit_of_labels_without_a_file():
    labels = draw_moving_cells(step=2)
    controller, _ = start_controller(labels)
    controller.click_point((0, 15, 15))
    controller.cut_track(3)
    labels[0, 8, 8] = 0
    controller.start_tracking(TrackSource(lambda: ImageLabels("a", labels, "TYX")))
    assert len(controller.output.table) == 4


def test_damaged_corrections_stop_only_their_own_time_lapse(tmp_path):
    labels = write_corrected_sequence(tmp_path)
    (record_path,) = tmp_path.glob("*/tracks/*.json")
    record_path.write_text("{")
    assert len(track(write_time_lapse(tmp_path / "b_masks.tif", labels)).tracks) == 3
    with pytest.raises(FedcellError, match=record_path.name):
        track(tmp_path / "a_masks.tif")


def test_corrections_that_do_not_apply_are_named(tmp_path):
    labels = write_corrected_sequence(tmp_path)
    labels[:, :30] = 0
    masks_path = write_time_lapse(tmp_path / "a_masks.tif", labels)
    with pytest.warns(UserWarning, match="cut in frame 3 at x=24, y=15 was not applied"):
        track(masks_path)
    tifffile.imwrite(tmp_path / "a.tif", labels, imagej=True, metadata={"axes": "TYX"})
    with pytest.warns(UserWarning, match=r"1 track correction .* a\.tif was replaced"):
        track(masks_path)


def test_a_division_is_marked_kept_without_a_file_and_undone():
    labels = draw_moving_cells()
    controller, jobs = start_controller(labels)
    controller.click_point((0, 15, 15))
    controller.set_tool(CorrectionKind.DIVISION)
    controller.click_point((3, 15, 24))
    controller.click_point((3, 15, 25))
    assert "second daughter" in jobs.message
    controller.click_point((3, 45, 61))
    assert "frames 0 to 2" in controller.describe_selection()
    assert "divides into" in controller.describe_selection()

    reopened, _ = start_controller(labels)
    assert reopened.output.table["divides"].sum() == 1
    reopened.undo_correction()
    assert reopened.output.table["frames"].tolist() == [6, 6, 6]


def test_a_join_exchanges_the_cell_that_a_track_follows():
    controller, _ = start_controller(draw_moving_cells())
    controller.click_point((0, 15, 15))
    controller.set_tool(CorrectionKind.JOIN)
    controller.click_point((4, 75, 45))
    assert controller.get_selected_cells()["centroid_y"].tolist() == [15, 15, 15, 15, 75, 75]


def test_the_experiment_panel_compares_the_tracks_of_a_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "create_figures", lambda *arguments: {})
    pixels, _ = generate_cells(3, shape=(64, 96), diameter=24)
    for step, condition in enumerate(("control", "drug")):
        frames = np.stack([pixels[:, :80], pixels[:, 2 * step : 80 + 2 * step]])
        (tmp_path / condition).mkdir()
        tifffile.imwrite(tmp_path / condition / "a.tif", frames, imagej=True, metadata={"axes": "TYX"})
    inputs = [tmp_path / "control", tmp_path / "drug"]
    segment_files(inputs, tmp_path / "out", load_model("starter"), SegmentSettings(diameter=24), track=True)
    controller = ResultsController(SynchronousJobRunner(), lambda result: None)
    controller.output_directory = tmp_path / "out"
    controller.select_comparison("mean_speed", "replicate")
    assert "Mean speed (px/frame)" in controller.result.summary
    assert (tmp_path / "out" / "tracks.csv").exists()
    point = controller.result.superplot.locate_points().iloc[-1]
    clicked = controller.find_point(point.x, point.y)
    cells = controller.result.measurements.cells.set_index(["image", "frame", "label"])
    assert cells.at[(clicked.image_name, *clicked.cell), "track_id"] == point["label"]


def test_a_cut_at_the_start_of_a_track_is_refused():
    controller, jobs = start_controller(draw_moving_cells())
    controller.click_point((0, 15, 15))
    controller.cut_track(0)
    assert jobs.has_failed
    assert not controller.output.corrections
