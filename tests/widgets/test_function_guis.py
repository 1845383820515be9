"""The API functions as a user's own magicgui widgets."""

import subprocess
import sys

import numpy as np
import pytest
from magicgui import magicgui
from moving_cells import draw_moving_cells
from napari.layers import Image, Labels

from napari_fedcell import FedcellError, measure, segment, track


def dock_function(driver, function, **options):
    widget = magicgui(function, **options)
    driver.viewer.window.add_dock_widget(widget)
    return widget


def test_segment_and_measure_take_and_add_layers(driver, generated_cells):
    pixels, _ = generated_cells
    driver.viewer.add_image(pixels, scale=(0.5, 0.5))
    segment_gui = dock_function(driver, segment)
    measure_gui = dock_function(driver, measure, result_widget=True)
    assert segment_gui.model.value == "starter"
    segment_gui.diameter.value = "24"
    segment_gui.call_button.native.click()
    layer = driver.viewer.layers["segment result"]
    np.testing.assert_array_equal(layer.data, segment(pixels, diameter=24))
    np.testing.assert_array_equal(layer.scale, (0.5, 0.5))

    assert measure_gui().equals(measure(layer.data))
    measure_gui.image.native.setCurrentIndex(1)
    measure_gui.pixel_size.value = "0.5"
    measure_gui.filters.value = "area=90:"
    assert measure_gui().equals(measure(layer.data, 0.5, image=pixels, filters="area=90:"))
    measure_gui.pixel_size.native.setText("0,5")
    with pytest.raises(FedcellError, match="pixel_size must be numbers"):
        measure_gui()


def test_track_adds_the_tracked_labels(driver):
    labels = draw_moving_cells()
    driver.viewer.add_labels(labels)
    track_gui = dock_function(driver, track)
    track_gui.frame_interval.value = 60
    result = track_gui()
    assert result.tracks.equals(track(labels, frame_interval=60.0).tracks)
    np.testing.assert_array_equal(driver.viewer.layers["track result"].data, result.labels)


def test_multiscale_layers_are_read_at_full_resolution(generated_cells):
    pixels, truth = generated_cells
    frames = draw_moving_cells()
    image = Image([pixels, pixels[::2, ::2]], multiscale=True).data
    masks = Labels([truth, truth[::2, ::2]], multiscale=True).data
    np.testing.assert_array_equal(segment(image, diameter=24), segment(pixels, diameter=24))
    assert measure(masks, image=image, nuclei=masks).equals(measure(truth, image=pixels, nuclei=truth))
    frame_levels = Labels([frames, frames[:, ::2, ::2]], multiscale=True).data
    assert track(frame_levels).tracks.equals(track(frames).tracks)


@pytest.mark.process
def test_importing_the_functions_imports_no_gui_package():
    script = "import sys; from napari_fedcell import measure, segment, track; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"magicgui", "napari", "qtpy"} & set(modules)
