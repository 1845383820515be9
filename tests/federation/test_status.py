"""The operator's status page and commands."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from federation_harness import create_tiny_model

from napari_fedcell.federation.server.process import ServerProcess
from napari_fedcell.federation.server.status import get_status_page_url, read_status
from napari_fedcell.models.store import add_model, load_model, set_default_model

HOSTILE_NAME = """<img src=x onerror="document.title='ran'">[red]&amp;"""
OFFLINE_BROWSER_OPTIONS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture
def page():
    names = ("chromium", "chromium-browser", "google-chrome", "chrome")
    if not (executable := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("needs Chromium or Chrome on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=executable, args=[*OFFLINE_BROWSER_OPTIONS, "--no-proxy-server"]
        )
        page = browser.new_page(ignore_https_errors=True, viewport={"width": 1100, "height": 900})
        page.set_default_timeout(120_000)
        yield page
        browser.close()


def test_the_page_follows_the_rounds_live_and_names_stay_text(federation, page, tmp_path):
    federation.start_server(rounds=3, min_labs=1, secure_aggregation=False)  # to corrupt the bytes
    good = federation.add_client("Zoë's lab").write_control_file("hold-1").start()
    hostile = federation.add_client(HOSTILE_NAME).write_control_file("fault", "nan").start()
    url = get_status_page_url(federation.state_directory.load_config())
    assert page.goto(url.partition("?")[0]).status == 401
    page_errors = []
    page.on("pageerror", lambda error: page_errors.append(error))
    page.goto(url)
    assert page.inner_text("h1") == "0 of 3 rounds done"

    page.wait_for_selector("#left-out >> text=non-finite")
    hostile.remove_control_file("fault")
    federation.wait_until(good.get_started_rounds)
    good.remove_control_file("hold-1")
    page.wait_for_selector("#activity >> text=Finished after round 3")
    page.screenshot(path=tmp_path / "status.png", full_page=True)
    assert page.inner_text("h1") == "3 of 3 rounds done"
    assert page.locator("#labs bdi").all_inner_texts() == ["Zoë's lab", HOSTILE_NAME]
    assert HOSTILE_NAME in page.inner_text("#left-out")
    assert len(page.locator("polyline").first.get_attribute("points").split()) >= 3
    assert (page.locator("img").count(), page.title(), page_errors) == (0, "fedcell server", [])

    federation.server.close()
    page.wait_for_selector("#lost", state="visible")


def test_the_commands_show_labs_rounds_and_exclusions(federation, fedcell):
    federation.start_server(rounds=1, min_labs=2)
    labs = [federation.add_client("good").start(), federation.add_client(HOSTILE_NAME, step=1.0).start()]
    federation.create_invite("absent")
    federation.wait_for_log_message("(refused, too large")
    labs.append(federation.add_client("replacement").start())
    assert [lab.wait_for_exit() for lab in labs] == [0, 0, 0]

    assert "left out of the latest round: refused, too large.\n" in labs[1].read_log()
    assert "left out" not in labs[0].read_log()
    output = fedcell("status", federation.state_directory.path).stdout
    assert "1 of 1 rounds done" in output
    assert f"round 1, {HOSTILE_NAME}: refused, too large" in output
    assert get_status_page_url(federation.state_directory.load_config()) in output
    assert fedcell("labs", federation.state_directory.path).stdout.splitlines()[2].split()[:2] == [
        "absent",
        "invited",
    ]
    as_json = json.loads(fedcell("status", federation.state_directory.path, "--json").stdout)
    assert as_json["rounds"][1]["scores"]["good"] == {"ap50": 0.5}


@pytest.mark.process
def test_a_server_starts_from_the_generalist_and_not_from_the_operators_own_model(tmp_path):
    set_default_model(add_model(create_tiny_model()))
    with ServerProcess(tmp_path / "state", "--port", 0, log=tmp_path / "log") as server:
        assert read_status(server.state_directory).rounds[0].model == load_model("generalist").digest


@pytest.mark.skipif(os.name == "nt", reason="needs a pseudo-terminal")
def test_rollback_asks_on_a_terminal(federation):
    federation.start_server(rounds=1, min_labs=1)
    assert federation.add_client("A").start().wait_for_exit() == 0
    federation.server.close()
    controller, terminal = os.openpty()
    command = [sys.executable, "-m", "napari_fedcell", "rollback", federation.state_directory.path, "0"]
    for answer, expected_round in [(b"n\n", 1), (b"y\n", 0)]:
        os.write(controller, answer)
        subprocess.run(command, stdin=terminal, capture_output=True)
        assert federation.load_history().last_round.number == expected_round
    for descriptor in (controller, terminal):
        os.close(descriptor)
