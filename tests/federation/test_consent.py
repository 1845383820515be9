"""Consent, the user's control over a running client, and the delivery of models."""

from datetime import datetime

import numpy as np
import pytest
import tifffile
from federation_harness import create_tiny_model, read_json_lines
from federation_stub_lab import StubTrainer

from napari_fedcell.federation.client import state as client_state
from napari_fedcell.federation.client.dataset_trainer import load_dataset_trainer
from napari_fedcell.federation.client.model_delivery import download_global_model
from napari_fedcell.federation.client.options import ClientOptions
from napari_fedcell.federation.local import run_local_federation
from napari_fedcell.federation.protocol.plan import FederationPlan
from napari_fedcell.io.generated import generate_cells


def test_the_plan_is_shown_and_a_failed_or_declined_join_preserves_the_invite(
    idle_federation, fedcell, site, tmp_path
):
    invite = idle_federation.create_invite("hesitant")
    no_pairs = fedcell("join", invite, "--data", tmp_path, "--yes")
    declined = fedcell("join", invite, "--data", site, "--threads", 1, "--hours", "19-7")

    assert (no_pairs.returncode, declined.returncode) == (1, 1)
    assert str(tmp_path) in no_pairs.stderr
    assert "The invite is still unused" in declined.stderr
    expected = [
        "segment cells",
        "'tiny'",
        "10 rounds",
        "of training each on this computer",
        "What leaves this computer",
    ]
    expected += ["can still reveal", "1 thread, only at 19:00-07:00"]
    expected += [
        path.name.removesuffix(path.suffix).removesuffix("_masks") for path in site.glob("*_masks.*")
    ]
    assert [text for text in expected if text not in declined.stdout] == []
    assert idle_federation.get_client_states()["hesitant"] == "invited"
    assert download_global_model(invite).digest == idle_federation.initial_model.digest


@pytest.mark.parametrize(("requested", "expected"), [((), (1, 0)), ((0,), (0,))])
def test_a_late_joiner_trains_on_the_starting_models_channels_unless_it_names_others(
    tmp_path, requested, expected
):
    image, labels = generate_cells(0, shape=(96, 96))
    for name in ("labelled.tif", "bare.tif"):
        tifffile.imwrite(tmp_path / name, np.stack([image, image]), imagej=True, metadata={"axes": "CYX"})
    tifffile.imwrite(tmp_path / "labelled_masks.tif", labels)
    initial_model = create_tiny_model()
    initial_model.info.channels = (1, 0)
    history = run_local_federation(
        initial_model, {"a": StubTrainer(0)}, tmp_path / "rounds", FederationPlan(rounds=1, min_labs=1)
    )
    trainer = load_dataset_trainer(
        ClientOptions(data=tmp_path, channels=requested), info := history.load_model(1).info
    )

    assert trainer.adapt_model_info(info).channels == expected
    roles = ", ".join(
        f"{role}: {channel}" for role, channel in zip(("cells", "nuclei"), expected, strict=False)
    )
    assert f"Of the channels 0, 1, it uses {roles}." in trainer.describe_data()
    assert "Left out, without masks: bare.tif." in trainer.describe_data()


def test_a_lab_can_pause_resume_and_leave(federation, fedcell):
    federation.start_server(rounds=3, min_labs=1)
    lab = federation.add_client("a").write_control_file("hold-1").write_control_file("hold-2").start()
    home = {"FEDCELL_HOME": str(lab.home)}
    federation.wait_until(lab.get_started_rounds)
    assert "already taking part" in fedcell("join", "--data", lab.home, "--yes", **home).stderr

    fedcell("pause", **home)
    federation.wait_for_log_message("Waiting for: a (paused)")
    lab.remove_control_file("hold-1")
    assert federation.get_contributors() == []
    fedcell("resume", **home)
    federation.wait_until(lambda: lab.get_started_rounds() == [1, 1, 2])
    fedcell("leave", **home)

    assert lab.wait_for_exit() == 0
    assert "global-round-1" in lab.read_log()
    assert "global-round-1-own" in lab.read_log()
    assert (federation.get_client_states(), federation.get_contributors()) == ({"a": "left"}, [["a"]])
    assert [
        len(federation.read_audit_events(event)) for event in ("enrolled", "consent", "consent ended")
    ] == [1, 1, 1]
    assert "not taking part" in fedcell("pause", **home).stderr


@pytest.mark.parametrize("as_agreed", [True, False])
def test_only_an_interactive_join_clears_the_pause_flag(as_agreed):
    with client_state.acquire_client_lock(keeps_pause=False):
        client_state.set_control_flag("pause", True)
    with client_state.acquire_client_lock(keeps_pause=as_agreed):
        assert client_state.is_flag_set("pause") == as_agreed


def test_a_lab_can_take_part_in_one_round_only(federation):
    federation.start_server(rounds=3, min_labs=1)
    lab = federation.add_client("a").start("--yes", "--one-round")

    assert lab.wait_for_exit() == 0
    assert lab.get_started_rounds() == [1]
    assert federation.get_contributors() == [["a"]]


def test_a_lab_does_not_train_outside_its_hours(federation):
    federation.start_server(min_labs=1)
    hour = datetime.now().hour
    lab = federation.add_client("a").start(
        "--yes", "--hours", f"{(hour + 3) % 24}-{(hour + 4) % 24}", "--max-hours", 0.001
    )

    assert lab.wait_for_exit() == 0
    assert "time limit of 0.001 h" in lab.read_log()
    assert lab.get_started_rounds() == []
    assert "outside its hours" in [
        line.get("availability") for line in read_json_lines(lab.home / "federation/sent.jsonl")
    ]


def test_a_lab_that_leaves_at_its_time_limit_selects_its_own_model(federation):
    federation.start_server(rounds=2, min_labs=1)
    lab = federation.add_client("a").write_control_file("hold-2").start("--yes", "--max-hours", 0.003)

    assert lab.wait_for_exit() == 0
    assert "time limit of 0.003 h" in lab.read_log()
    assert "global-round-1-own" in lab.read_log()


def test_a_changed_plan_requires_new_consent_even_after_yes(federation):
    federation.start_server(rounds=2, min_labs=1)
    lab = federation.add_client("a").write_control_file("hold-1").start()
    federation.wait_until(lab.get_started_rounds)
    lab.kill()
    lab.start("--as-agreed")
    federation.wait_until(lambda: lab.get_started_rounds() == [1, 1])
    assert "Take part?" not in lab.read_log()
    other = federation.add_client("b").write_control_file("hold-1").start("--yes")
    federation.wait_until(other.get_started_rounds)
    federation.server.close()
    federation.start_server("--local-epochs", 7)

    federation.wait_until(lambda: "Take part?" in lab.read_log() and "Take part?" in other.read_log())
    assert "has changed the plan" in lab.read_log()
    assert "7 epochs" in lab.read_log()
    lab.remove_control_file("hold-1")
    other.process.stdin.close()
    assert other.wait_for_exit() == 1
    assert federation.get_contributors() == []
    print("y", file=lab.process.stdin, flush=True)
    assert lab.wait_for_exit() == 0
    assert federation.get_contributors() == [["a"], ["a"]]


def test_a_lab_trains_a_personalised_model_after_the_last_round_and_does_not_send_it(federation):
    federation.start_server(rounds=1, min_labs=1)
    lab = federation.add_client("a").start()
    assert lab.wait_for_exit() == 0
    assert "a model of its own" in lab.read_log()
    assert 'models use "global-round-1-own"' in lab.read_log()
    assert (lab.home / "federation" / "sent.jsonl").read_text().count('"update"') == 1
