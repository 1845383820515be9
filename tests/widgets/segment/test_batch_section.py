from dataclasses import replace

from napari_fedcell.models import store


def test_a_directory_with_a_corrupt_file_is_finished_resumed_and_exported(driver, image_directory, tmp_path):
    (image_directory / "broken.tif").write_bytes(b"not an image")
    panel = driver.open_panel("Segment")
    driver.expand_sections(panel)
    batch = panel.batch_section
    batch.input_directory_field.line_edit.setText(f'"{image_directory}"')
    driver.click_button(batch.start_button)
    assert "broken.tif" in batch.job_bar.message
    assert len(batch.controller.result.segmented_images) == 3
    (image_directory / "fedcell-results" / "cells1_masks.tif").unlink()
    driver.click_button(batch.start_button)
    assert [image.name for image in batch.controller.result.segmented_images] == ["cells1"]
    batch.exporter.start_export(tmp_path / "export", "rois")
    driver.wait_until_idle()
    assert len(list((tmp_path / "export").glob("*_rois.zip"))) == 3


def test_a_resumed_batch_changes_its_model_only_on_request(driver, image_directory):
    panel = driver.open_panel("Segment")
    driver.expand_sections(panel)
    batch = panel.batch_section
    batch.input_directory_field.line_edit.setText(str(image_directory))
    store.set_default_model("starter")
    driver.click_button(batch.start_button)
    starter = store.load_model()
    other_model = replace(starter, info=starter.info.model_copy(update={"diameter": 20.0}))
    store.set_default_model(store.add_model(other_model, "other"))
    driver.click_button(batch.start_button)
    assert not batch.controller.result.segmented_images
    assert "kept its model, starter" in batch.job_bar.message
    batch.replace_model_box.setChecked(True)
    driver.click_button(batch.start_button)
    assert batch.controller.result.model.info.name == "other"
    assert not batch.controller.result.skipped_images
