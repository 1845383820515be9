import numpy as np
import pandas as pd
import pytest
import tifffile
from moving_cells import draw_moving_cells, write_time_lapse

from napari_fedcell import track
from napari_fedcell.datasets.sample_time_lapse import DIVISION_FRAMES, FRAME_INTERVAL_SECONDS


def test_a_track_is_selected_cut_joined_and_exported(driver, tmp_path):
    masks_path = write_time_lapse(tmp_path / "a_masks.tif", draw_moving_cells())
    panel = driver.open_panel("Track")
    panel.file_opener.open_file(masks_path)
    driver.wait_until_idle()
    driver.click_button(panel.track_button)
    labels_layer = panel.track_layers.labels_layer
    tracks_layer = panel.track_layers.tracks_layer
    assert len(np.unique(tracks_layer.data[:, 0])) == 3
    np.testing.assert_allclose(tracks_layer.track_colors[0], labels_layer.get_color(1))

    driver.viewer.dims.set_current_step(0, 3)
    driver.click_canvas(labels_layer, (15, 24))
    assert "frames 0 to 5, 0.025 µm/s" in panel.selection_label.text()
    assert panel.plot.frames.tolist() == [0, 1, 2, 3, 4, 5]
    assert panel.plot.frame == 3

    driver.click_button(panel.cut_button)
    assert panel.plot.frames.tolist() == [3, 4, 5]
    assert len(np.unique(tracks_layer.data[:, 0])) == 4
    assert len(track(masks_path).tracks) == 4

    for format_name in ("labels", "csv"):
        panel.exporter.start_export(tmp_path / "out", format_name)
        driver.wait_until_idle()
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "out" / "a_tracks.tif"), labels_layer.data)
    assert len(pd.read_csv(tmp_path / "out" / "a_tracks.csv")) == 4

    driver.click_button(panel.tool_buttons["join"])
    driver.viewer.dims.set_current_step(0, 1)
    driver.click_canvas(labels_layer, (15, 18))
    assert panel.plot.frames.tolist() == [0, 1, 2, 3, 4, 5]

    driver.viewer.layers.clear()
    assert not panel.results.isVisible()


def test_the_file_of_one_frame_opens_its_sequence(driver, tmp_path):
    for frame, plane in enumerate(draw_moving_cells()):
        tifffile.imwrite(tmp_path / f"mask{frame:03}.tif", plane)
    panel = driver.open_panel("Track")
    panel.file_opener.open_file(tmp_path / "mask002.tif")
    driver.wait_until_idle()
    driver.click_button(panel.track_button)
    driver.viewer.dims.set_current_step(0, 3)
    driver.click_canvas(panel.track_layers.labels_layer, (15, 24))
    driver.click_button(panel.cut_button)
    with pytest.warns(UserWarning, match="one time-lapse"):
        assert len(track(tmp_path, frame_interval=60).tracks) == 4


def test_the_sample_is_tracked_from_its_labels_and_from_the_segment_panel(driver):
    image_layer, _ = driver.viewer.open_sample("napari-fedcell", "time-lapse")
    panel = driver.open_panel("Track")
    driver.click_button(panel.track_button)
    assert len(panel.track_layers.tracks_layer.graph) == 2 * len(DIVISION_FRAMES)
    assert panel.controller.output.sequence.frame_interval == FRAME_INTERVAL_SECONDS

    driver.viewer.layers.clear()
    driver.viewer.add_image(image_layer.data[:3, :110, :200], name="crop")
    segment_panel = driver.open_panel("Segment")
    driver.wait_until_idle()
    segment_panel.set_axes("TYX")
    driver.wait_until_idle()
    segment_panel.track_box.setChecked(True)
    driver.click_button(segment_panel.segment_button)
    assert panel.controller.output.table["frames"].tolist() == [3, 3]
