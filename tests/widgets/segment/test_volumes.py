import numpy as np
from drawn_volumes import draw_nuclei, write_stack
from viewer_driving import find_centre_pixel, wait_until

from napari_fedcell import measure
from napari_fedcell.io.masks import read_masks
from napari_fedcell.widgets.annotate.tools import Tool

PIXELS, TRUTH = draw_nuclei(shape=(18, 44, 72))


def open_stack(driver, path):
    write_stack(path, PIXELS)
    driver.viewer.open(path)
    panel = driver.open_panel("Segment")
    driver.wait_until_idle()
    panel.diameter_box.setValue(20)
    return panel


def show_cell(driver, cells, label):
    """Move the slider to the cell's largest section, and return a (y, x) pixel within it."""
    z = int((cells.labels == label).sum(axis=(1, 2)).argmax())
    driver.viewer.dims.set_current_step(0, z)
    return find_centre_pixel(cells.labels[z], label)


def assert_same_cells(actual, expected):
    """The labels may differ by a renumbering."""
    np.testing.assert_array_equal(actual > 0, expected > 0)
    pairs = set(zip(actual.flat, expected.flat, strict=True))
    assert len(pairs) == len(np.unique(actual)) == len(np.unique(expected))


def test_the_tools_edit_and_save_whole_3d_cells(driver, tmp_path):
    panel = open_stack(driver, tmp_path / "stack.tif")
    driver.click_button(panel.segment_button)
    assert "in 3D" in panel.job_bar.message
    cells = panel.cell_layer
    predicted = cells.labels.copy()
    toolbar = panel.volume_toolbar

    driver.click_button(toolbar.buttons[Tool.DELETE])
    driver.click_canvas(cells.layer, show_cell(driver, cells, 1))
    np.testing.assert_array_equal(cells.labels, np.where(predicted == 1, 0, predicted))
    assert not cells.is_unreviewed
    driver.click_button(toolbar.undo_button)
    np.testing.assert_array_equal(cells.labels, predicted)

    driver.click_button(toolbar.buttons[Tool.MERGE])
    for label in (1, 2):
        driver.click_canvas(cells.layer, show_cell(driver, cells, label))
    assert set(cells.labels[predicted == 2]) == {1}
    driver.click_button(toolbar.undo_button)

    driver.click_button(toolbar.buttons[Tool.SPLIT])
    y, x = show_cell(driver, cells, 1)
    driver.drag_mouse(cells.layer, [(y - 13, x), (y + 13, x)])
    new_labels = np.setdiff1d(cells.labels[predicted == 1], 1)
    assert (cells.labels == new_labels.item()).any(axis=(1, 2)).sum() > 5

    driver.click_button(toolbar.buttons[Tool.DELETE])
    driver.click_canvas(cells.layer, show_cell(driver, cells, 2))
    edited = cells.labels.copy()
    assert not edited[predicted == 2].any()

    wait_until(lambda: panel.controller.output.autosave.is_saved)
    driver.viewer.layers.clear()
    driver.viewer.open((tmp_path / "stack.tif").rename(tmp_path / "renamed.tif"))
    driver.click_button(panel.segment_button)
    assert_same_cells(panel.cell_layer.labels, edited)
    assert not panel.cell_layer.is_unreviewed

    panel.batch_section.input_directory_field.line_edit.setText(str(tmp_path))
    panel.batch_section.start_batch()
    driver.wait_until_idle()
    masks_path = tmp_path / "fedcell-results" / "renamed_masks.tif"
    assert_same_cells(read_masks(masks_path), edited)
    assert len(measure(masks_path)) == len(np.unique(edited)) - 1


def test_a_projection_is_added_beside_its_stack(driver, tmp_path):
    panel = open_stack(driver, tmp_path / "stack.tif")
    driver.select_item(panel.volume_options.method_box, "maximum projection")
    for _ in range(2):
        driver.click_button(panel.segment_button)
        assert [layer.name for layer in driver.viewer.layers] == ["stack", "stack max", "stack max cells"]
    np.testing.assert_array_equal(driver.viewer.layers["stack max"].data, PIXELS.max(axis=0))
    assert panel.cell_layer.labels.any()
    assert panel.results.isVisible()
    assert not panel.volume_toolbar.isVisible()
