import numpy as np
import tifffile
from viewer_driving import find_centre_pixel, wait_until

from napari_fedcell.io.provenance import is_unreviewed


def run_segmentation(driver, panel):
    driver.wait_until_idle()
    driver.click_button(panel.segment_button)
    assert not panel.job_bar.has_failed, panel.job_bar.message
    return panel.cell_layer


def test_each_channel_has_a_separate_layer(driver, generated_cells):
    driver.viewer.add_image(np.stack([generated_cells[0], generated_cells[0][::-1]]))
    panel = driver.open_panel("Segment")
    first = run_segmentation(driver, panel)
    expected = first.labels.copy()
    driver.select_item(panel.image_options.cell_box, "1")
    second = run_segmentation(driver, panel)
    assert second.layer is not first.layer
    assert first.layer.visible
    np.testing.assert_array_equal(first.labels, expected)
    driver.select_item(panel.image_options.cell_box, "0")
    assert run_segmentation(driver, panel) is first


def test_the_no_cells_note_is_shown_only_while_the_count_is_zero(driver):
    driver.viewer.add_image(np.zeros((64, 64), np.uint8))
    panel = driver.open_panel("Segment")
    cells = run_segmentation(driver, panel)
    assert "No cells" in panel.summary.summary_label.text()
    cells.layer.paint((30, 30), 1)
    run_segmentation(driver, panel)
    assert panel.summary.summary_label.text().startswith("1 cell")
    assert "No cells" not in panel.job_bar.message


def test_a_saved_layer_is_unreviewed_until_it_is_edited(driver, generated_cells, tmp_path):
    driver.viewer.add_image(generated_cells[0])
    cells = run_segmentation(driver, driver.open_panel("Segment"))
    path = tmp_path / "a_masks.tif"
    cells.layer.save(str(path), plugin="napari-fedcell")
    assert is_unreviewed(path)
    cells.layer.paint(find_centre_pixel(cells.labels, 1), 0)
    cells.layer.save(str(path), plugin="napari-fedcell")
    assert not is_unreviewed(path)


def test_a_deleted_cell_stays_deleted_and_a_replaced_image_is_named(driver, image_directory):
    panel = driver.open_panel("Annotate and train")
    panel.open_directory(image_directory)
    driver.wait_until_idle()
    cells = panel.controller.session.cell_layer
    center = tuple(map(int, find_centre_pixel(cells.labels, 1)))
    cells.layer.fill(center, 0)
    driver.wait_until_idle()
    wait_until(lambda: panel.controller.writer.is_saved)

    (image_directory / "cells0.tif").rename(image_directory / "a.tif")
    panel.open_directory(image_directory)
    driver.wait_until_idle()
    driver.click_button(panel.predict_button)
    assert panel.controller.session.status == "draft"
    assert panel.controller.session.cell_layer.labels[center] == 0

    tifffile.imwrite(image_directory / "a.tif", tifffile.imread(image_directory / "a.tif")[::-1])
    panel.open_directory(image_directory)
    driver.wait_until_idle()
    assert panel.controller.session.status == "predicted"
    assert "replaced: a.tif" in panel.warnings.text()
