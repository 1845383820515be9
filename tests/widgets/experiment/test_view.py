"""The Experiment panel in a real viewer."""

import shutil

import numpy as np
import pandas as pd
import pytest
import tifffile
from qtpy.QtCore import QPoint, Qt
from qtpy.QtTest import QTest
from viewer_driving import find_centre_pixel

from napari_fedcell.io.generated import generate_cells
from napari_fedcell.io.masks import read_masks, write_masks


@pytest.fixture
def experiment(tmp_path):
    for seed, name in enumerate(["control_rep1", "control_rep2", "drug_rep1", "drug_rep2", "stray"]):
        tifffile.imwrite(tmp_path / f"{name}.tif", generate_cells(seed, shape=(96, 96), diameter=24)[0])
    return tmp_path


def open_item(driver, review, name):
    row = [image.file.name for image in review.gallery_model.images].index(name)
    review.gallery.setCurrentIndex(review.gallery_model.index(row))
    driver.wait_until_idle()


def test_one_panel_leads_from_files_to_a_reviewed_figure(driver, experiment):
    results = experiment / "fedcell-results"
    panel = driver.open_panel("Experiment")
    panel.open_directory(experiment)
    panel.design.pattern_field.setText("{condition}_rep{replicate}")
    panel.design.read_options()
    driver.wait_until_idle()
    assert "stray" in panel.design.notes_label.text()
    model = panel.design.table_model
    row = list(model.table["image"]).index("stray")
    model.setData(model.index(row, 1), "drug")
    model.setData(model.index(row, 2), "2")
    driver.wait_until_idle()
    assert not panel.design.notes_label.text()

    panel.tabs.setCurrentWidget(panel.run)
    panel.run.diameter_field.setText("24")
    panel.run.filters_field.setText("area=30:")
    driver.click_button(panel.run.start_button)
    summary = pd.read_csv(results / "summary.csv", index_col="image")
    assert summary.loc["stray", ["condition", "replicate"]].tolist() == ["drug", 2]

    review = panel.review
    panel.tabs.setCurrentWidget(review)
    driver.click_button(review.blind_box)
    assert not panel.tabs.isTabEnabled(panel.tabs.indexOf(panel.figure))
    open_item(driver, review, "drug_rep1")
    roles = (Qt.ItemDataRole.DisplayRole, Qt.ItemDataRole.ToolTipRole)
    texts = [review.gallery.currentIndex().data(role) for role in roles]
    assert "drug" not in repr([texts, [(layer.name, layer.metadata) for layer in driver.viewer.layers]])
    layer = review.layers.labels_layer
    driver.click_canvas(layer, find_centre_pixel(layer.data, 1))
    driver.click_button(review.cell_button)
    assert "reason is empty" in review.job_bar.message
    review.reason_box.setCurrentText("debris")
    driver.click_button(review.cell_button)
    layer.fill(find_centre_pixel(layer.data, 2), 0)
    open_item(driver, review, "stray")  # saves the correction
    driver.click_button(review.image_button)
    cells = pd.read_csv(results / "cells.csv")
    assert "stray" not in set(cells["image"])
    assert not {1, 2} & set(cells.loc[cells["image"] == "drug_rep1", "label"])
    assert 2 not in read_masks(results / "drug_rep1_masks.tif")
    methods = (results / "methods.txt").read_text("utf-8")
    for phrase in ("excluded cell: debris", "excluded 1 of 5 images", "names hidden", "area ≥ 30"):
        assert phrase in methods

    driver.click_button(review.blind_box)
    panel.tabs.setCurrentWidget(panel.figure)
    driver.select_item(panel.figure.measure_box, "Mean area")
    assert set(pd.read_csv(results / "conditions.csv")["measure"]) == {"mean_area"}
    point = panel.figure.controller.result.superplot.locate_points().sort_values("value").iloc[-1]
    label = panel.figure.figure_label
    position = QPoint(round(point.x * label.width()), round(point.y * label.height()))
    QTest.mouseClick(label, Qt.MouseButton.LeftButton, pos=position)
    driver.wait_until_idle()
    assert review.controller.open_image.image.file.name == point.image
    assert review.controller.open_image.selected_cell == (0, point.label)

    panel.open_directory(results)
    panel.open_directory(experiment)
    driver.wait_until_idle()
    assert panel.design.pattern_field.text() == "{condition}_rep{replicate}"
    assert review.counts_label.text().endswith("1 excluded")
    assert panel.figure.controller.result.measure == "mean_area"


def test_the_gallery_reads_only_the_visible_thumbnails(driver, tmp_path):
    write_masks(tmp_path / "0_masks.tif", np.eye(8, dtype=int) * 3)
    for index in range(1, 200):
        shutil.copy(tmp_path / "0_masks.tif", tmp_path / f"{index}_masks.tif")
    panel = driver.open_panel("Experiment")
    panel.tabs.setCurrentWidget(panel.review)
    panel.review.controller.load_results(tmp_path)
    driver.wait_until_idle()
    assert panel.review.gallery_model.rowCount() == 200
    assert 0 < len(panel.review.gallery_model.thumbnails) < 30


def test_removing_the_layers_saves_their_corrections(driver, tmp_path, block_labels):
    write_masks(tmp_path / "a_masks.tif", block_labels)
    review = driver.open_panel("Experiment").review
    review.controller.load_results(tmp_path)
    driver.wait_until_idle()
    open_item(driver, review, "a")
    review.layers.labels_layer.fill((15, 15), 0)
    driver.viewer.layers.clear()
    assert set(np.unique(read_masks(tmp_path / "a_masks.tif"))) == {0, 2, 3}


def test_the_sample_menu_opens_the_experiment_with_a_suggested_pattern(driver):
    driver.viewer.open_sample("napari-fedcell", "translocation")
    design = driver.open_panel("Experiment").design
    driver.wait_until_idle()
    driver.click_button(design.suggest_button)
    assert design.table_model.table.groupby(["condition", "replicate"]).size().tolist() == [2] * 6
