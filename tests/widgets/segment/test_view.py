import threading

import dask.array
import numpy as np
import PIL.ExifTags
import PIL.Image
import pytest
import tifffile
from viewer_driving import EventLoopLatencyMeter, find_centre_pixel, run_event_loop, wait_until

from napari_fedcell.image.image import Image
from napari_fedcell.io.masks import read_masks
from napari_fedcell.models import store
from napari_fedcell.segmentation.pipeline import segment_image
from napari_fedcell.segmentation.segmenter import Segmenter
from napari_fedcell.segmentation.settings import SegmentSettings
from napari_fedcell.utils.progress import Progress
from napari_fedcell.widgets.common import layer_data


def run_segmentation(driver):
    panel = driver.open_panel("Segment")
    driver.wait_until_idle()
    driver.click_button(panel.segment_button)
    assert not panel.job_bar.has_failed, panel.job_bar.message
    return panel


def compute_expected_labels(pixels, axes=None, pixel_size=None, **settings):
    image = Image.from_array(pixels, axes, pixel_size=pixel_size)
    return segment_image(image, store.load_model(), SegmentSettings(**settings)).labels


def test_one_press_shows_cells_coloured_by_spindle_index(driver, generated_cells):
    panel = driver.open_panel("Segment")
    driver.click_button(panel.segment_button)
    assert "Open an image first" in panel.job_bar.message

    image = driver.viewer.add_image(
        generated_cells[0], scale=(0.5, 0.25), translate=(10, 20), units="mm", rotate=30
    )
    cells = run_segmentation(driver).cell_layer
    expected = compute_expected_labels(generated_cells[0], pixel_size={"Y": 500, "X": 250})
    np.testing.assert_array_equal(cells.labels, expected)
    np.testing.assert_allclose(cells.layer.data_to_world((7, 9)), image.data_to_world((7, 9)))
    assert cells.layer.units == image.units
    assert cells.pixel_size == {"Y": 500, "X": 250}
    assert panel.diameter_box.text() == f"auto ({cells.provenance.diameter:.0f} px)"
    table = cells.layer.features.sort_values("spindle_index")
    blueness = cells.layer.colormap.map(table["index"].to_numpy())[:, 2]
    assert len(table) == cells.labels.max() > 5
    assert blueness[0] > blueness[-1]
    np.testing.assert_allclose(
        cells.layer.colormap.map(table["index"].to_numpy()),
        cells.colour_scale.map_colours(table["spindle_index"].to_numpy()),
    )


def test_widget_and_command_agree_on_files_that_napari_opened(driver, generated_cells, tmp_path, fedcell):
    """For every bit depth and channel axis position."""
    pixels = generated_cells[0]
    two_channels = np.stack([generated_cells[0], generated_cells[0][::-1]])
    tifffile.imwrite(tmp_path / "uint8.tif", pixels)
    tifffile.imwrite(tmp_path / "uint16.tif", pixels.astype(np.uint16) * 257)
    tifffile.imwrite(tmp_path / "dim.tif", (pixels / 255e4).astype(np.float32))
    tifffile.imwrite(tmp_path / "first.tif", two_channels)
    tifffile.imwrite(tmp_path / "last.tif", np.moveaxis(two_channels, 0, -1))
    metadata = {"axes": "TCYX", "unit": "um"}
    movie = np.stack([two_channels, two_channels[::-1]])
    tifffile.imwrite(tmp_path / "movie.tif", movie, imagej=True, metadata=metadata, resolution=(2, 2))
    assert fedcell("segment", tmp_path, "--out", tmp_path / "out").returncode == 0
    labels_by_name = {}
    for path in sorted(tmp_path.glob("*.tif")):
        driver.viewer.layers.clear()
        driver.viewer.open(path, plugin="napari")
        cells = run_segmentation(driver).cell_layer
        labels_by_name[path.stem] = cells.labels
        np.testing.assert_array_equal(
            cells.labels, read_masks(tmp_path / "out" / f"{path.stem}_masks.tif"), path.name
        )
        assert cells.image_layer.data.shape[-cells.layer.ndim :] == cells.labels.shape
        assert cells.pixel_size == ({"Y": 0.5, "X": 0.5} if path.stem == "movie" else {})
    np.testing.assert_array_equal(labels_by_name["first"], labels_by_name["last"])
    assert labels_by_name["uint8"].max() == labels_by_name["uint16"].max() == labels_by_name["dim"].max() > 5


@pytest.mark.parametrize(
    ("file_name", "orientation", "stored_quarter_turns"),
    [("rotated.jpg", 6, 1), ("inverted.jpg", 3, 2), ("rotated.png", 8, 3), ("rotated.tif", 6, 1)],
)
def test_masks_overlay_an_image_with_an_exif_orientation(
    driver, generated_cells, tmp_path, file_name, orientation, stored_quarter_turns
):
    upright_pixels, true_labels = generated_cells
    stored_pixels = np.rot90(upright_pixels, stored_quarter_turns)
    exif = PIL.Image.Exif()
    exif[PIL.ExifTags.Base.Orientation] = orientation
    PIL.Image.fromarray(stored_pixels).save(tmp_path / file_name, exif=exif)
    driver.viewer.open(tmp_path / file_name, plugin="napari")
    cells = run_segmentation(driver).cell_layer

    image_layer, labels_layer = driver.viewer.layers
    assert labels_layer is cells.layer
    assert image_layer.data.shape == labels_layer.data.shape == upright_pixels.shape
    assert np.corrcoef(image_layer.data.ravel(), upright_pixels.ravel())[0, 1] > 0.9  # JPEG is lossy
    np.testing.assert_allclose(labels_layer.data_to_world((7, 9)), image_layer.data_to_world((7, 9)))
    predicted_mask = labels_layer.data > 0
    true_mask = true_labels > 0
    assert (predicted_mask & true_mask).sum() / (predicted_mask | true_mask).sum() > 0.7


def test_the_measure_button_selects_the_predicted_layer(driver, generated_cells):
    driver.viewer.add_image(generated_cells[0])
    panel = run_segmentation(driver)
    driver.viewer.add_labels(generated_cells[1])
    driver.click_button(panel.measure_button)
    assert driver.open_panel("Measure").labels_picker.layer is panel.cell_layer.layer


def test_axes_and_channels_are_shown_and_can_be_changed(driver, generated_cells):
    two_channels = np.stack([generated_cells[0][::-1], generated_cells[0]])
    driver.viewer.add_image(two_channels)
    panel = driver.open_panel("Segment")
    driver.wait_until_idle()
    assert panel.image_options.axes_box.currentText() == "CYX (a guess): 2 channels"
    driver.select_item(panel.image_options.cell_box, "1")
    np.testing.assert_array_equal(
        run_segmentation(driver).cell_layer.labels, compute_expected_labels(generated_cells[0])
    )

    driver.select_item(panel.image_options.axes_box, "TYX")
    cells = run_segmentation(driver).cell_layer
    np.testing.assert_array_equal(cells.labels, compute_expected_labels(two_channels, "TYX"))
    for frame in (0, 1):  # each frame numbers its cells from 1, so the colours follow the slider
        driver.viewer.dims.set_current_step(0, frame)
        assert set(cells.layer.features["frame"]) == {frame}


def test_a_stack_without_axis_metadata_requires_a_selection(driver, generated_cells):
    driver.viewer.add_image(np.stack([generated_cells[0][:64, :80]] * 5))
    panel = driver.open_panel("Segment")
    driver.wait_until_idle()
    driver.click_button(panel.segment_button)
    assert "Choose its axes" in panel.job_bar.message
    assert len(driver.viewer.layers) == 1
    driver.select_item(panel.image_options.axes_box, "ZYX")
    labels = run_segmentation(driver).cell_layer.labels
    assert labels.any()
    assert (labels[0] == labels[4]).all()


def test_another_layer_can_be_the_nuclei(driver, generated_cells):
    nuclei = (generated_cells[1] > 0).astype(np.uint8) * 200
    driver.viewer.add_image(nuclei, name="DAPI")
    driver.viewer.add_image(generated_cells[0], name="actin")
    panel = driver.open_panel("Segment")
    driver.wait_until_idle()
    driver.select_item(panel.image_options.nucleus_box, "DAPI")
    cells = run_segmentation(driver).cell_layer
    np.testing.assert_array_equal(
        cells.labels, compute_expected_labels(np.stack([generated_cells[0], nuclei]), "CYX", channels=(0, 1))
    )
    assert "mean_intensity_DAPI" in cells.table


def test_a_threshold_rebuilds_from_the_flows_and_keeps_corrections(driver, generated_cells, monkeypatch):
    strict_labels = compute_expected_labels(generated_cells[0], cell_threshold=2.0)
    driver.viewer.add_image(generated_cells[0])
    panel = run_segmentation(driver)
    layer = panel.cell_layer.layer
    monkeypatch.setattr(Segmenter, "predict_flows", None)
    for value in (0.5, 1.0, 2.0):
        panel.cell_threshold.setValue(value)
    driver.wait_until_idle()
    np.testing.assert_array_equal(layer.data, strict_labels)

    deleted_pixel = tuple(find_centre_pixel(layer.data, 1))
    layer.fill(deleted_pixel, 0)
    layer.paint((4, 4), 999)
    painted = layer.data == 999
    panel.cell_threshold.setValue(-1.0)
    driver.wait_until_idle()
    assert "corrections are kept" in panel.job_bar.message
    assert (layer.data > 0).sum() > (strict_labels > 0).sum() - (strict_labels == 1).sum() + painted.sum()
    assert layer.data[deleted_pixel] == 0
    np.testing.assert_array_equal(layer.data == layer.data[4, 4], painted)


@pytest.fixture
def blocked_segmenter(monkeypatch):
    """Make the segmenter acquire a semaphore before each tile."""
    semaphore = threading.Semaphore(0)
    completed_tiles = []

    def segment_tiles(self, plane, settings, *, progress, **_):
        for tile in range(100):
            progress(Progress(tile, 100, "Segmenting"))
            semaphore.acquire(timeout=30)
            completed_tiles.append(tile)

    monkeypatch.setattr(Segmenter, "segment_plane", segment_tiles)
    yield semaphore, completed_tiles
    semaphore.release(100)


def test_the_event_loop_runs_and_cancel_stops_at_the_next_tile(driver, generated_cells, blocked_segmenter):
    semaphore, completed_tiles = blocked_segmenter
    driver.viewer.add_image(generated_cells[0])
    panel = driver.open_panel("Segment")
    driver.click_button(panel.segment_button, wait=False)
    semaphore.release(3)
    wait_until(lambda: panel.job_bar.progress_bar.value() == 30 and panel.job_bar.cancel_button.isVisible())
    meter = EventLoopLatencyMeter(50)
    wait_until(lambda: len(meter.ticks) > 4)
    assert panel.job_bar.is_busy
    driver.click_button(panel.job_bar.cancel_button, wait=False)
    semaphore.release(50)
    driver.wait_until_idle()
    assert completed_tiles == [0, 1, 2, 3]
    assert panel.job_bar.message == "Cancelled."
    assert len(driver.viewer.layers) == 1


def test_closing_the_panel_stops_its_work(driver, generated_cells, blocked_segmenter):
    semaphore, completed_tiles = blocked_segmenter
    driver.viewer.add_image(generated_cells[0])
    panel = driver.open_panel("Segment")
    driver.click_button(panel.segment_button, wait=False)
    wait_until(lambda: panel.job_bar.message == "Segmenting")
    driver.viewer.window.remove_dock_widget(panel)
    run_event_loop(100)
    semaphore.release(50)
    wait_until(lambda: not panel.job_bar.is_busy)
    assert completed_tiles == [0]


def test_a_large_lazy_image_gets_a_pyramid_and_an_oversized_one_is_rejected(
    driver, generated_cells, monkeypatch
):
    monkeypatch.setattr(layer_data, "MAX_SINGLE_SCALE_PIXELS", 100**2)
    monkeypatch.setattr(layer_data, "OVERVIEW_SIZE_PIXELS", 64)
    driver.viewer.add_image(dask.array.from_array(generated_cells[0], 64))
    panel = run_segmentation(driver)
    assert panel.cell_layer.layer.multiscale
    assert len(panel.cell_layer.table) > 5
    np.testing.assert_array_equal(panel.cell_layer.labels, compute_expected_labels(generated_cells[0]))

    huge = dask.array.zeros((50_000, 50_000), dtype=np.uint8)
    driver.viewer.add_image([huge, huge[::100, ::100]], contrast_limits=(0, 1))
    driver.wait_until_idle()
    driver.click_button(panel.segment_button)
    assert "too large" in panel.job_bar.message
