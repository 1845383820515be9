from file_host import serve_files
from qtpy.QtCore import QTimer
from qtpy.QtWidgets import QApplication, QMessageBox, QPlainTextEdit
from viewer_driving import wait_until

from napari_fedcell.models import store
from napari_fedcell.models.card import SCORE_SAMPLE_KEY
from napari_fedcell.models.model import LineageStep


def test_models_are_downloaded_added_detected_and_restored(driver, generated_cells, tmp_path, monkeypatch):
    starter = store.load_model()
    driver.viewer.add_image(generated_cells[0])
    panel = driver.open_panel("Segment")
    models = panel.model_picker
    with serve_files({"cyto3": starter.to_bytes()}) as host:
        monkeypatch.setenv("FEDCELL_MODEL_HOST", host.url)
        driver.select_item(models.combo_box, "cyto3")
        assert "CC-BY-NC" in models.description_label.text()
        driver.click_button(panel.segment_button)
        assert "Press Download" in panel.job_bar.message
        assert not host.requests
        driver.click_button(models.download_button)
    assert models.get_selected_name() == store.get_default_model_name() == "cyto3"
    models.previous_action.trigger()
    assert models.get_selected_name() == "starter"

    (tmp_path / "broken.pt").write_bytes(b"nothing")
    models.controller.add_model_file(tmp_path / "broken.pt")
    driver.wait_until_idle()
    assert models.job_bar.has_failed
    assert "broken.pt" in models.job_bar.message
    store.set_default_model(store.add_model(starter, "<b>from elsewhere</b>"))
    wait_until(lambda: models.combo_box.currentText().startswith("<b>from elsewhere"))


def test_a_model_is_renamed_described_exported_and_deleted(driver, tmp_path):
    starter = store.load_model("starter")
    settings = {SCORE_SAMPLE_KEY: "3 held-out images"}
    step = LineageStep(kind="trained", description="<i>HeLa</i>", scores={"ap50": 0.8}, settings=settings)
    store.set_default_model(store.add_model(starter.derive_model(starter.weights, step), "mine"))
    picker = driver.open_panel("Segment").model_picker

    def trigger_action(action, answer_dialog):
        QTimer.singleShot(0, lambda: answer_dialog(QApplication.activeModalWidget()))
        action.trigger()
        driver.wait_until_idle()

    def enter_name(dialog):
        dialog.setTextValue("<b>new</b>")
        dialog.accept()

    trigger_action(picker.rename_action, enter_name)
    assert picker.get_selected_name() == "<b>new</b>"
    picker.card_action.trigger()
    driver.wait_until_idle()
    card = picker.findChild(QPlainTextEdit).toPlainText()
    for expected in ("<b>new</b>", "BBBC038", "<i>HeLa</i>", "AP50 0.80 (3 held-out images)"):
        assert expected in card
    picker.controller.export_model("<b>new</b>", tmp_path / "new.safetensors")
    driver.wait_until_idle()
    assert store.load_model(tmp_path / "new.safetensors").digest == starter.digest

    buttons = QMessageBox.StandardButton
    trigger_action(picker.delete_action, lambda box: box.button(buttons.Cancel).click())
    assert store.find_model("<b>new</b>")
    trigger_action(picker.delete_action, lambda box: box.button(buttons.Yes).click())
    assert store.find_model("<b>new</b>") is None
    assert picker.get_selected_name() == "starter"
    assert not picker.delete_action.isEnabled()
