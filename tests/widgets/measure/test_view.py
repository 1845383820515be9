import numpy as np
import pandas as pd
import pytest
from qtpy.QtCore import QPoint, Qt
from qtpy.QtTest import QTest
from viewer_driving import wait_until

from napari_fedcell.io.generated import write_site
from napari_fedcell.io.masks import read_labels
from napari_fedcell.widgets.common.colours import CIRCULAR_COLOUR, ELONGATED_COLOUR, HIGHLIGHT_COLOUR


def open_measure_panel(driver):
    panel = driver.open_panel("Measure")
    driver.wait_until_idle()
    return panel


def get_column_texts(table, column):
    model = table.model()
    return [model.data(model.index(row, column)) for row in range(model.rowCount())]


def test_the_table_sorts_and_is_linked_to_the_viewer_both_ways(driver, block_labels):
    layer = driver.viewer.add_labels(block_labels, scale=(2, 2), translate=(5, 7))
    panel = open_measure_panel(driver)
    table = panel.table
    header = panel.table.horizontalHeader()
    for _ in range(2):
        QTest.mouseClick(
            header.viewport(), Qt.MouseButton.LeftButton, pos=QPoint(header.sectionPosition(1) + 20, 8)
        )
    assert get_column_texts(table, 0) == ["2", "1", "3"]
    assert get_column_texts(table, 1) == ["6.029", "1", "1"]

    driver.click_canvas(layer, (90, 110))
    assert table.currentIndex().row() == 2
    first_row = table.visualRect(table.model().index(0, 0)).center()
    QTest.mouseClick(table.viewport(), Qt.MouseButton.LeftButton, pos=first_row)
    assert driver.viewer.scene.camera.center[-2:] == pytest.approx((5 + 2 * 54.5, 7 + 2 * 59.5))
    assert layer.get_color(2) == pytest.approx(HIGHLIGHT_COLOUR) != layer.get_color(3)


def test_edits_undo_and_the_threshold_reach_the_table_and_the_colours(driver, block_labels):
    driver.viewer.add_image(np.stack([block_labels * 10, block_labels * 20]), name="two channels")
    layer = driver.viewer.add_labels(block_labels.copy())
    panel = open_measure_panel(driver)
    assert panel.cell_layer.table["mean_intensity_1"].tolist() == [20, 40, 60]
    assert "Without the 1 cut by the edge: 50% elongated" in panel.summary.summary_label.text()
    driver.select_item(panel.colour_box, "Phenotype")
    assert layer.get_color(2) == pytest.approx(ELONGATED_COLOUR)
    panel.elongation_threshold.setValue(7)
    assert layer.get_color(2) == pytest.approx(CIRCULAR_COLOUR)
    assert "elongated" not in get_column_texts(panel.table, 2)

    layer.fill((20, 20), 0)
    driver.wait_until_idle()
    assert get_column_texts(panel.table, 0) == ["2", "3"]
    layer.undo()
    driver.wait_until_idle()
    assert get_column_texts(panel.table, 0) == ["1", "2", "3"]
    driver.select_item(panel.colour_box, "Area")
    assert panel.summary.histogram.name.startswith("Area (")
    assert panel.summary.histogram.counts.sum() == 2


def test_a_disc_of_oblong_pixels_is_measured_in_physical_units(driver):
    rows, columns = np.mgrid[:64, :64]
    disc = ((rows - 32) ** 2 + (columns - 32) ** 2 < 400).astype(np.uint8)
    driver.viewer.add_labels(disc, scale=(0.5, 0.25), translate=(10, 20))
    panel = open_measure_panel(driver)
    assert panel.cell_layer.table["spindle_index"].item() == pytest.approx(2.0)
    panel.pixel_size.setValue(2)
    driver.wait_until_idle()
    assert panel.cell_layer.table["area"].item() == 4 * disc.sum()


def test_a_binary_mask_is_measured_by_its_components_and_not_modified(driver, block_labels):
    original_features = pd.DataFrame({"index": [1], "note": ["mine"]})
    layer = driver.viewer.add_labels((block_labels > 0).astype(np.uint8), features=original_features)
    panel = open_measure_panel(driver)
    assert len(panel.cell_layer.table) == 3
    driver.click_button(panel.split_button)
    np.testing.assert_array_equal(panel.cell_layer.labels, block_labels)
    assert layer.data.max() == 1
    assert layer.features["note"].tolist() == ["mine"]


def test_labels_past_sixteen_bits_get_their_own_colours(driver, block_labels):
    layer = driver.viewer.add_labels(block_labels.astype(np.uint32) * 65_535)
    panel = open_measure_panel(driver)
    driver.select_item(panel.colour_box, "Phenotype")
    np.testing.assert_allclose(
        [layer.get_color(65_535 * n) for n in (1, 2)], [CIRCULAR_COLOUR, ELONGATED_COLOUR], atol=1e-6
    )


def test_cells_are_counted_in_drawn_regions(driver, block_labels, tmp_path):
    layer = driver.viewer.add_labels(block_labels, scale=(2, 2))
    panel = open_measure_panel(driver)
    regions = panel.region_section
    driver.click_button(panel.region_collapsible.toggleButton())
    driver.click_button(regions.draw_button)
    driver.drag_mouse(layer, [(2, 2), (2, 95), (70, 95), (70, 2)])
    driver.drag_mouse(layer, [(75, 95), (75, 118), (98, 118), (98, 95)])
    wait_until(lambda: len(regions.counts) == 2)
    regions.save_counts(tmp_path / "regions.csv")
    driver.wait_until_idle()
    assert pd.read_csv(tmp_path / "regions.csv")["cells"].tolist() == [2, 1]
    driver.click_canvas(layer, (5, 5))
    wait_until(lambda: len(regions.counts) == 1)

    # In the world's coordinates. Its box holds the centre of the square too, but the ellipse does not.
    driver.viewer.add_shapes([[(30, 30), (30, 190), (150, 190), (150, 30)]], shape_type="ellipse")
    wait_until(lambda: regions.counts["cells"].tolist() == [1])


def test_everything_is_exported_with_its_calibration_and_methods(driver, generated_cells, tmp_path):
    driver.viewer.add_image(generated_cells[0], name="dish", scale=(0.5, 0.5))
    segment_panel = driver.open_panel("Segment")
    driver.click_button(segment_panel.segment_button)
    driver.click_button(segment_panel.measure_button)
    panel = open_measure_panel(driver)
    panel.cell_layer.layer.paint((3, 3), 99)
    panel.exporter.start_export(tmp_path, "all")
    driver.wait_until_idle()
    assert not panel.job_bar.has_failed, panel.job_bar.message
    assert {path.suffix for path in tmp_path.rglob("[!.]*.*")} == {
        *(".tif", ".csv", ".xlsx", ".zip", ".geojson", ".png", ".svg", ".pdf", ".html", ".txt", ".json")
    }
    assert read_labels(tmp_path / "dish_masks.tif").pixel_size == {"Y": 0.5, "X": 0.5}
    assert 99 in pd.read_csv(tmp_path / "dish_cells.csv")["label"].tolist()
    methods = (tmp_path / "dish_methods.txt").read_text(encoding="utf-8")
    assert "starter" in methods
    assert "corrected" in methods


def test_directories_are_compared_without_a_p_value(driver, tmp_path):
    write_site(tmp_path / "control", "phase", 3, seed=0, shape=(96, 96), diameter=16)
    write_site(tmp_path / "treated" / "fedcell-results", "phase", 2, seed=1, shape=(96, 96), diameter=24)
    panel = open_measure_panel(driver)
    section = panel.comparison_section
    driver.click_button(panel.comparison_collapsible.toggleButton())
    section.compare_directories([tmp_path / "control", tmp_path / "treated"])
    driver.wait_until_idle()
    driver.select_item(section.measure_box, "Mean area")
    assert "p =" not in section.summary_label.text()
    assert "treated against control" in section.summary_label.text()
    assert not section.figure_label.pixmap().isNull()
    section.exporter.start_export(tmp_path / "out", "csv")
    driver.wait_until_idle()
    assert set(pd.read_csv(tmp_path / "out" / "conditions.csv")["measure"]) == {"mean_area"}
