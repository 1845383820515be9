"""Fault injection with real processes.

Each lab adds a known step to every parameter, so the final model reveals a lost round or a duplicated update.
"""

import random
import sys
import time

import psutil
import pytest
from federation_harness import compute_weight_shift, create_tiny_model, read_json_lines
from federation_stub_lab import StubTrainer

from napari_fedcell.federation.local import run_local_federation
from napari_fedcell.federation.protocol.plan import FederationPlan
from napari_fedcell.models.checkpoint import read_model

SHORT_OFFLINE_TIMEOUT = {"offline_seconds": 8}


@pytest.mark.parametrize("phase", ["training", "uploading"])
def test_a_killed_lab_is_reported_and_the_round_ends_without_it(federation, phase):
    federation.start_server(rounds=1, min_labs=2, limits=SHORT_OFFLINE_TIMEOUT)
    killed_lab = (
        federation.add_client("victim", 0.04)
        .write_control_file("hold-1" if phase == "training" else "stall")
        .start()
    )
    first, second = (
        federation.add_client(name, step).write_control_file("hold-1").start()
        for name, step in [("a", 0.01), ("b", 0.02)]
    )
    federation.wait_until(lambda: first.get_started_rounds() and second.get_started_rounds())
    federation.wait_until(
        killed_lab.get_started_rounds if phase == "training" else (killed_lab.home / "stalled").exists
    )
    killed_lab.kill()
    first.remove_control_file("hold-1")
    second.remove_control_file("hold-1")

    assert (first.wait_for_exit(), second.wait_for_exit()) == (0, 0)
    assert federation.load_history().last_round.left_out == {"victim": "did not finish: offline"}
    assert federation.compute_weight_shift() == pytest.approx(0.015, rel=0.01)


def test_a_lab_that_restarts_with_its_key_is_counted_once_a_round(federation):
    federation.start_server(rounds=3, min_labs=2)
    stable_lab = federation.add_client("steady", 0.01).write_control_file("hold-3").start()
    restarted_lab = federation.add_client("shaky", 0.03).write_control_file("hold-2").start()
    federation.wait_until(lambda: 2 in restarted_lab.get_started_rounds())
    restarted_lab.kill()  # while training
    restarted_lab.remove_control_file("hold-2")
    restarted_lab.write_control_file("stall").start()
    federation.wait_until((restarted_lab.home / "stalled").exists)
    restarted_lab.kill()  # while uploading
    restarted_lab.remove_control_file("stall")
    restarted_lab.start()
    log = restarted_lab.home / "federation" / "sent.jsonl"
    federation.wait_until(
        lambda: (
            '"update", ' in log.read_text().rpartition("sign of life")[2]
            and 3 in restarted_lab.get_started_rounds()
        )
    )
    restarted_lab.kill()  # around the moment that its update of round 3 arrives
    restarted_lab.start()
    federation.wait_until(
        lambda: (
            len(federation.read_audit_events("enrolled")) == 2 and "aiting for" in restarted_lab.read_log()
        )
    )
    stable_lab.remove_control_file("hold-3")

    assert (stable_lab.wait_for_exit(), restarted_lab.wait_for_exit()) == (0, 0)
    assert federation.get_contributors() == [["shaky", "steady"]] * 3
    assert federation.compute_weight_shift() == pytest.approx(3 * 0.02, rel=0.01)


def test_a_slow_lab_is_included_before_the_deadline(federation):
    federation.start_server(rounds=1, min_labs=1, limits=SHORT_OFFLINE_TIMEOUT)
    slow = federation.add_client("slow", 0.03).write_control_file("hold-1").start()
    federation.wait_until(slow.get_started_rounds)
    quick = federation.add_client("quick", 0.01).start()
    federation.wait_until(quick.get_started_rounds)
    time.sleep(9)  # exceeds offline_seconds
    slow.remove_control_file("hold-1")

    assert (slow.wait_for_exit(), quick.wait_for_exit()) == (0, 0)
    assert federation.compute_weight_shift() == pytest.approx(0.02, rel=0.01)


def test_a_lab_that_misses_the_deadline_is_named_and_still_gets_the_model(federation):
    federation.start_server(rounds=1, min_labs=2, round_minutes=0.02)
    slow = federation.add_client("slow", 0.04).write_control_file("hold-1").start()
    first = federation.add_client("a", 0.01).start()
    federation.wait_until(lambda: slow.get_started_rounds() and first.get_started_rounds())
    second = federation.add_client("b", 0.02).start()

    assert [lab.wait_for_exit() for lab in (first, second, slow)] == [0, 0, 0]
    assert federation.load_history().last_round.left_out == {"slow": "missed the deadline"}
    assert "without slow: missed the deadline" in federation.server.read_log()
    assert "global-round-1" in slow.read_log()
    assert federation.compute_weight_shift() == pytest.approx(0.015, rel=0.01)


def test_too_few_labs_are_waited_for_by_name_and_a_late_joiner_takes_part(federation):
    federation.start_server(rounds=3, min_labs=2)
    early = federation.add_client("early", 0.01).write_control_file("hold-2").start()
    second = federation.add_client("second", 0.01)
    federation.wait_for_log_message("Round 1 has 1 of the 2 labs it needs. Waiting for: second (invited).")
    federation.wait_until(lambda: "Waiting for other labs: 1 ready, 2 needed." in early.read_log())
    assert early.get_started_rounds() == []
    second.start()
    federation.wait_until(lambda: 2 in early.get_started_rounds())
    late = federation.add_client("late", 0.04).write_control_file("hold-2").start()
    federation.wait_until(late.get_started_rounds)
    early.remove_control_file("hold-2")
    late.remove_control_file("hold-2")

    assert [lab.wait_for_exit() for lab in (early, second, late)] == [0, 0, 0]
    assert federation.get_contributors() == [["early", "second"]] + [["early", "late", "second"]] * 2
    assert federation.compute_weight_shift() == pytest.approx(0.01 + 2 * 0.02, rel=0.01)


def test_a_server_killed_at_any_moment_resumes_with_its_optimiser(federation, tmp_path):
    plan = {"rounds": 14, "min_labs": 2, "strategy": "fedadam"}
    federation.start_server(**plan)
    labs = [federation.add_client("a", 0.01).start(), federation.add_client("b", 0.03, samples=30).start()]
    rng = random.Random(0)
    saved_digests = {}
    for round_number in (1, 3, 5, 7, 9):
        for lab in labs:
            lab.write_control_file(f"hold-{round_number + 2}")
        federation.wait_until(lambda round_number=round_number: round_number in labs[0].get_started_rounds())
        time.sleep(rng.uniform(0, 0.25))
        federation.kill_server()
        saved_digests |= {record.number: record.model for record in federation.load_history().rounds}
        federation.start_server()
        for lab in labs:
            lab.remove_control_file(f"hold-{round_number + 2}")

    assert [lab.wait_for_exit() for lab in labs] == [0, 0]
    reference_trainers = {"a": StubTrainer(0.01), "b": StubTrainer(0.03, 30)}
    expected = run_local_federation(
        create_tiny_model(), reference_trainers, tmp_path / "local", FederationPlan(**plan)
    ).rounds
    models = [record.model for record in federation.load_history().rounds]
    assert models == [record.model for record in expected]
    assert all(models[number] == model for number, model in saved_digests.items())
    assert [line["round"] for line in federation.read_audit_events("round")] == list(range(1, 15))
    assert labs[0].get_started_rounds() == list(range(1, 15))  # no round was trained twice


def test_training_that_outlasts_a_restart_of_the_server_is_not_lost(federation):
    federation.start_server(rounds=1, min_labs=1)
    lab = federation.add_client("a", 0.01).write_control_file("hold-1").start()
    federation.wait_until(lab.get_started_rounds)
    federation.kill_server()
    federation.start_server().wait_for_log_message("training in a")
    lab.remove_control_file("hold-1")

    assert lab.wait_for_exit() == 0, lab.read_log()
    assert lab.get_started_rounds() == [1]
    assert federation.compute_weight_shift() == pytest.approx(0.01, rel=0.01)


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's file size")
def test_saving_a_round_is_retried_while_the_disk_is_full(federation, fedcell, tmp_path):
    federation.start_server(rounds=2, min_labs=1)
    lab = federation.add_client("a", 0.01).write_control_file("hold-2").start()
    federation.wait_until(lambda: 2 in lab.get_started_rounds())
    server = psutil.Process(federation.server.process.pid)
    server.rlimit(psutil.RLIMIT_FSIZE, (20_000, psutil.RLIM_INFINITY))
    lab.remove_control_file("hold-2")
    federation.wait_until(lambda: "Cannot write" in federation.get_status().activity)

    assert fedcell("pull", federation.create_invite("reader"), "--out", tmp_path / "pulled").returncode == 0
    assert compute_weight_shift(read_model(tmp_path / "pulled"), federation.initial_model) == pytest.approx(
        0.01, rel=0.01
    )
    server.rlimit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY, psutil.RLIM_INFINITY))
    assert lab.wait_for_exit() == 0
    assert lab.get_started_rounds() == [1, 2]
    assert federation.compute_weight_shift() == pytest.approx(0.02, rel=0.01)
    assert not list(federation.state_directory.rounds_directory.glob(".*"))


def test_a_second_server_on_one_state_directory_is_rejected(idle_federation, fedcell):
    before = idle_federation.state_directory.config_path.read_bytes()
    result = fedcell("serve", idle_federation.state_directory.path, "--port", 0, "--rounds", 3)

    assert result.returncode == 1
    assert "already running" in result.stderr
    assert idle_federation.state_directory.config_path.read_bytes() == before
    assert idle_federation.get_status().running


def test_invalid_updates_are_rejected_and_reported(federation):
    causes = {
        "nan": "non-finite",
        "short": "misshapen",
        "huge": "oversized",
        "stale": "stale",
        "many": "absurd sample count",
        "negative": "absurd sample count",
    }
    federation.start_server(rounds=1, min_labs=1, secure_aggregation=False)
    good = federation.add_client("good", 0.01).write_control_file("hold-1").start()
    bad = [federation.add_client(fault).write_control_file("fault", fault).start() for fault in causes]
    federation.wait_until(
        lambda: good.get_started_rounds() and len(federation.get_status().left_out) == len(causes)
    )
    good.remove_control_file("hold-1")

    assert good.wait_for_exit() == 0
    exclusions = federation.load_history().last_round.left_out
    assert all(exclusions[fault].startswith(f"refused, {cause}") for fault, cause in causes.items()), (
        exclusions
    )
    assert {line["lab"] for line in federation.read_audit_events("update refused")} == set(causes)
    assert federation.compute_weight_shift() == pytest.approx(0.01, rel=0.01)
    assert bad[2].wait_for_exit() == 1
    assert "over the limit" in bad[2].read_log()


def test_an_update_larger_than_a_request_is_sent_in_chunks(federation):
    federation.start_server(
        model=create_tiny_model((16, 32, 64, 128)),
        rounds=2,
        min_labs=1,
        encoding="float32",
        limits={"max_request_mb": 1},
    )
    lab = federation.add_client("a", 0.01).start()

    assert lab.wait_for_exit() == 0
    sent = read_json_lines(lab.home / "federation" / "sent.jsonl")
    assert [line["round"] for line in sent if line.get("byte_count", 0) > 5e6] == [1, 2]
    assert sum(line["event"] == "asked for the global model" for line in sent) == 1
    assert federation.compute_weight_shift() == pytest.approx(0.02, rel=0.01)


def test_rolling_back_restores_model_and_optimiser(federation, fedcell, tmp_path):
    federation.start_server(rounds=4, min_labs=1, strategy="fedavgm", limits={"keep_models": 3})
    lab = federation.add_client("a").start()
    assert lab.wait_for_exit() == 0
    models = [record.model for record in federation.load_history().rounds]
    assert "Stop it first" in fedcell("rollback", federation.state_directory.path, 2).stderr
    federation.server.close()
    assert "Kept: 0, 2, 3, 4" in fedcell("rollback", federation.state_directory.path, 1).stderr
    assert fedcell("rollback", federation.state_directory.path, 2).returncode == 0
    federation.start_server()

    assert fedcell("pull", "--out", tmp_path / "pulled", FEDCELL_HOME=str(lab.home)).returncode == 0
    assert read_model(tmp_path / "pulled").digest == models[2]
    assert lab.start().wait_for_exit() == 0
    assert [record.model for record in federation.load_history().rounds] == models
    assert [(line["round"], line["from_round"]) for line in federation.read_audit_events("rolled back")] == [
        (2, 4)
    ]
