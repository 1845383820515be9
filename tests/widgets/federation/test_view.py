"""The Federation panel in a real napari window, with a real server and a real lab process."""

import os
import subprocess
import sys

import pytest
import viewer_driving
from federation_harness import has_process_exited, wait_until

from napari_fedcell.federation.client.options import ClientPhase
from napari_fedcell.models.store import get_default_model_name, load_model
from napari_fedcell.widgets.common import controls

JOIN_SCRIPT = """
import sys, napari
from qtpy.QtCore import QTimer
from napari_fedcell.federation.client.options import ClientPhase
from napari_fedcell.widgets.common.controls import open_panel
viewer = napari.Viewer()
panel = open_panel(viewer, "Federation")
panel.form.invite_field.setText(sys.argv[1])
panel.form.data_directory_field.line_edit.setText(sys.argv[2])
panel.join_federation()

def advance_panel():
    if panel.agree_button.isVisible():
        panel.agree_button.click()
    elif panel.controller.status and panel.controller.status.phase == ClientPhase.TRAINING:
        timer.stop()
        print(panel.controller.process.process.pid, flush=True)
        if sys.argv[3] == "closed":
            viewer.close()

timer = QTimer(interval=50, timeout=advance_panel)
timer.start()
napari.run()
"""


def test_a_lab_declines_agrees_pauses_and_chooses_the_new_model(
    driver, federation, site, tmp_path, monkeypatch
):
    def check_layout(name):
        viewer_driving.run_event_loop(100)
        if sys.platform == "linux":  # where the fonts and the screen are known
            assert panel.verticalScrollBar().maximum() == panel.horizontalScrollBar().maximum() == 0
        driver.window.grab().save(str(tmp_path / f"federation-{name}.png"))

    federation.start_server(model=load_model("starter"), rounds=3, min_labs=2, local_epochs=1, batch_size=4)
    panel = driver.open_panel("Federation")
    driver.expand_sections(panel)
    check_layout("start")
    panel.form.invite_field.insert(federation.create_invite("<b>Zoë</b>"))
    driver.click_button(panel.join_button)
    assert panel.job_bar.has_failed
    assert "Choose a folder" in panel.job_bar.message
    panel.form.data_directory_field.line_edit.setText(f'"{site}"')

    sheet_path = tmp_path / "consent.txt"
    monkeypatch.setattr(controls, "prompt_for_save_path", lambda *_: sheet_path)
    for button in (panel.decline_button, panel.agree_button):
        driver.click_button(panel.join_button, wait=False)
        viewer_driving.wait_until(button.isVisible)
        consent_form = panel.consent_view.toPlainText()
        assert "What leaves this computer" in consent_form
        assert "'<b>Zoë</b>'" in consent_form
        assert federation.get_client_states() == {"<b>Zoë</b>": "invited"}
        check_layout("consent")
        driver.click_button(panel.save_consent_button, wait=False)
        assert "What others can learn" in sheet_path.read_text(encoding="utf-8")
        driver.click_button(button, wait=button is panel.decline_button)
    viewer_driving.wait_until(lambda: "Waiting for other labs" in panel.job_bar.message)
    assert "'<b>Zoë</b>'" in panel.membership_label.text()
    driver.click_button(panel.pause_button, wait=False)
    viewer_driving.wait_until(lambda: panel.controller.status.phase == ClientPhase.PAUSED)
    viewer_driving.wait_until(lambda: federation.get_client_states()["<b>Zoë</b>"] == "paused")
    assert panel.job_bar.message == "Paused."
    driver.click_button(panel.pause_button, wait=False)

    other_client = federation.add_client("other", step=0.0, samples=4).write_control_file("hold-3").start()
    viewer_driving.wait_until(lambda: len(panel.plot.scores) == 3)
    assert panel.rounds_label.text().startswith("2 of 3 rounds done, about")
    check_layout("training")
    other_client.remove_control_file("hold-3")
    driver.wait_until_idle()
    assert panel.rounds_label.text() == "Finished: 3 of 3 rounds done"
    assert "The choice for this lab" in panel.job_bar.message
    assert "Alone" in panel.report_section.table.text()
    assert "held-out cells" in panel.report_section.caption.text()
    assert panel.report_section.preview.isVisible()
    assert get_default_model_name() == "starter"
    check_layout("done")
    driver.click_button(panel.use_button)
    assert load_model().info.lineage[-1].parent == federation.load_history().last_round.model


def test_a_lab_gets_the_model_without_labels_and_scores_it_with_them(driver, idle_federation, site):
    panel = driver.open_panel("Federation")
    invite = idle_federation.create_invite("no labels")
    panel.form.invite_field.setText(invite[:-40])
    driver.click_button(panel.pull_button)
    assert panel.job_bar.has_failed
    assert "Copy all of it again" in panel.job_bar.message

    panel.form.invite_field.setText(invite)
    driver.click_button(panel.pull_button)
    assert "not scored here" in panel.job_bar.message

    panel.form.data_directory_field.line_edit.setText(str(site))
    driver.click_button(panel.pull_button)
    assert "95% interval" in panel.report_section.table.text()
    assert "scores worse" in panel.use_button.text()
    assert get_default_model_name() == "starter"
    driver.click_button(panel.use_button)
    assert load_model().digest == idle_federation.initial_model.digest


@pytest.mark.parametrize("exit_mode", ["closed", "killed"])
def test_no_process_outlives_napari(driver, federation, site, tmp_path, monkeypatch, exit_mode):
    monkeypatch.setenv("NAPARI_CONFIG", str(tmp_path / "napari.yaml"))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))  # for the Qt binding under test
    federation.start_server(min_labs=1, local_epochs=1000)
    command = [sys.executable, "-c", JOIN_SCRIPT, federation.create_invite("lab"), site, exit_mode]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            client_pid = int(process.stdout.readline())
            if exit_mode == "closed":
                assert process.wait(120) == 0
        finally:
            process.kill()

    wait_until(lambda: has_process_exited(client_pid))
    assert federation.get_contributors() == []
