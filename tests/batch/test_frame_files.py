"""Time-lapses with a mask file for each frame."""

import numpy as np
import pandas as pd
import pytest
import tifffile
from moving_cells import draw_moving_cells, write_time_lapse
from typer.testing import CliRunner

from napari_fedcell import FedcellError, load_model, track
from napari_fedcell.batch.runner import segment_files
from napari_fedcell.cli import app
from napari_fedcell.io.generated import generate_cells
from napari_fedcell.measurement import frame_files
from napari_fedcell.reporting.exporters import documents
from napari_fedcell.segmentation.settings import SegmentSettings

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def write_frames(directory, template, frames, start=0):
    directory.mkdir(parents=True, exist_ok=True)
    for number, frame in enumerate(frames, start):
        tifffile.imwrite(directory / template.format(number), frame, photometric="minisblack")


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("mask{:03}.tif", "01"),
        ("man_track{:03}.tif", "01"),
        ("{}.tif", "01"),
        ("2024 plate_T{}_s1_masks.tif", "2024 plate_s1"),
    ],
)
def test_numbered_files_give_the_tracks_of_their_stack(tmp_path, template, name):
    masks = draw_moving_cells(has_division=True).astype(np.uint32)
    masks[1] = 0
    masks[4] *= 70_000
    frames = [frame.astype(np.min_scalar_type(frame.max())) for frame in masks]
    write_frames(tmp_path / "01", template, frames, start=7)
    pd.testing.assert_frame_equal(track(tmp_path / "01").tracks, track(masks).tracks.assign(image=name))


def test_volumes_numbered_from_000_are_read_lazily(tmp_path, monkeypatch):
    monkeypatch.setattr(frame_files, "LAZY_THRESHOLD_BYTES", 0)
    masks = np.repeat(draw_moving_cells()[:, None], 5, axis=1)
    write_frames(tmp_path, "t{:03}.tif", masks)
    tracks = track(tmp_path).tracks
    pd.testing.assert_frame_equal(tracks, track(masks).tracks.assign(image=tmp_path.name))


def test_numbered_time_lapses_and_fields_stay_separate(tmp_path):
    write_frames(tmp_path, "a_t{}_masks.tif", [draw_moving_cells()] * 2)
    for number in range(2):
        write_time_lapse(tmp_path / f"b_t{number:03}_masks.tif", draw_moving_cells())
    assert track(tmp_path).tracks["image"].unique().tolist() == ["a_t0", "a_t1", "b_t000", "b_t001"]
    write_frames(tmp_path / "fields", "point{}_masks.tif", draw_moving_cells())
    with pytest.raises(FedcellError, match="has one time point"):
        track(tmp_path / "fields")


def test_a_bad_frame_is_named(tmp_path):
    write_frames(tmp_path, "mask{:03}.tif", draw_moving_cells())
    tifffile.imwrite(tmp_path / "mask004.tif", np.zeros((9, 9), np.uint8))
    with pytest.raises(FedcellError, match=r"mask004\.tif has shape \(9, 9\)"):
        track(tmp_path)
    (tmp_path / "mask000.tif").write_bytes(b"truncated")
    with pytest.raises(FedcellError, match=r"Cannot read .*mask000\.tif"):
        track(tmp_path)
    (tmp_path / "mask002.tif").unlink()
    with pytest.raises(FedcellError, match=r"mask003\.tif follows mask001\.tif, where frame 2"):
        track(tmp_path)


def test_a_rerun_follows_a_changed_frame_and_ignores_the_exports(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "create_figures", lambda *arguments: {})
    for condition in ("control", "drug"):
        write_frames(tmp_path / f"{condition}_rep1", "mask{:03}.tif", draw_moving_cells())
    arguments = ["track", str(tmp_path), "--out", str(tmp_path), "--recursive", "--export", "ctc"]
    for expected_frames in ([6, 6], [6, 5]):
        result = CliRunner().invoke(app, [*arguments, "--pattern", "{condition}_rep{replicate}"])
        assert result.exit_code == 0, result.output
        frames = pd.read_csv(tmp_path / "tracks.csv").groupby(["image", "condition"])["frames"].max()
        assert frames.index.tolist() == [("control_rep1", "control"), ("drug_rep1", "drug")]
        assert frames.tolist() == expected_frames
        tifffile.imwrite(tmp_path / "drug_rep1" / "mask005.tif", np.zeros((90, 90), np.uint8))


def test_the_masks_of_a_batch_of_frames_are_grouped_by_their_sources(tmp_path):
    pixels, _ = generate_cells(3, shape=(64, 64), diameter=24)
    write_frames(tmp_path / "control", "t{:03}.tif", [pixels] * 2)
    write_frames(tmp_path / "drug", "t{:03}.tif", [pixels] * 3)
    inputs = [tmp_path / "control", tmp_path / "drug"]
    segment_files(inputs, tmp_path / "out", load_model("starter"), SegmentSettings(diameter=24), formats=())
    frames = track(tmp_path / "out").tracks.groupby(["image", "condition"])["frames"].max()
    assert frames.to_dict() == {("control", "control"): 2, ("drug", "drug"): 3}
