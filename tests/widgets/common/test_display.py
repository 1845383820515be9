"""Outlines, the diameter disc and the flows."""

import numpy as np
import pytest
from napari.layers import Labels

from napari_fedcell.widgets.common.outlines import show_outlines


def test_touching_cells_are_distinct_as_outlines_and_filled():
    """It reads napari's displayed slice, so it fails if napari stops calling the replaced method."""
    labels = np.zeros((12, 22), np.uint16)
    labels[1:11, 1:11] = 1
    labels[1:11, 11:21] = 2
    layer = Labels(labels.copy())
    show_outlines(layer)
    assert np.flatnonzero(layer._slice.image.view[5]).tolist() == [1, 10, 11, 20]
    layer.data_setitem(np.nonzero(labels == 2), 1)
    assert np.flatnonzero(layer._slice.image.view[5]).tolist() == [1, 20]
    layer.undo()
    show_outlines(layer, is_outlined=False)
    assert np.flatnonzero(layer._slice.image.view[5] == 0).tolist() == [0, 10, 11, 21]
    assert layer.get_value((5, 10)) == 1
    np.testing.assert_array_equal(layer.data, labels)


def test_a_drag_sets_the_diameter_and_the_flows_can_be_shown(driver, generated_cells):
    image, truth = generated_cells
    viewer = driver.viewer
    image_layer = viewer.add_image(image, scale=(0.5, 0.5), translate=(30, 10))
    other_layer = viewer.add_image(image[:50, :50], translate=(30, 10))
    panel = driver.open_panel("Segment")
    driver.click_button(panel.diameter_tool.button)
    panel.image_picker.select_layer(image_layer)
    driver.drag_mouse(image_layer, [(50, 50), (65, 70)])
    assert panel.get_settings().diameter == pytest.approx(25, abs=1)
    disc = panel.diameter_tool.disc_layer
    assert disc.size[0] == panel.diameter_box.value()
    assert disc.data_to_world(disc.data[0]) == pytest.approx(image_layer.data_to_world((57.5, 60)), abs=0.5)

    viewer.layers.remove(other_layer)
    driver.click_button(panel.segment_button)
    assert disc not in viewer.layers
    cells = panel.cell_layer.layer
    assert cells.contour
    driver.select_item(panel.flow_selector.combo_box, "Cell probability")
    probability = panel.flow_selector.layer
    assert list(viewer.layers) == [image_layer, probability, cells]
    assert ((probability.data > 0.5) == (truth > 0)).mean() > 0.9
    np.testing.assert_array_equal(probability.extent.world, image_layer.extent.world)
    assert panel.image_picker.layer is image_layer
    viewer.layers.remove(cells)
    driver.wait_until_idle()
    assert list(viewer.layers) == [image_layer]
