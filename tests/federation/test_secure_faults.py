"""Each fault in each phase of secure aggregation, with real processes: one round for each case."""

import itertools
import json
from statistics import fmean

import psutil
import pytest
from federation_harness import read_json_lines

from napari_fedcell.federation.server.client_registry import ClientRegistry

PHASES = ["keys", "shares", "mask", "confirm", "unmask"]
FAULTS = ["lab killed", "lab suspended", "server killed", "lab revoked"]
STEADY_STEP = 0.01
FAULTY_STEP = 0.04


@pytest.mark.extended
def test_no_fault_in_any_phase_loses_or_corrupts_a_round(federation, fedcell):
    cases = list(itertools.product(FAULTS, PHASES))
    federation.start_server(rounds=len(cases), tuning=0, limits={"offline_seconds": 6})
    steady_labs = [federation.add_client(name, STEADY_STEP) for name in "abc"]
    for round_number, lab in itertools.product(range(1, len(cases) + 1), steady_labs):
        lab.write_control_file(f"hold-{round_number}")
    for lab in steady_labs:
        lab.start()
    faulty_lab = None

    for round_number, (fault, phase) in enumerate(cases, 1):
        if faulty_lab is None:
            faulty_name = f"faulty-{round_number}"
            faulty_lab = federation.add_client(faulty_name, FAULTY_STEP).start()
        block_name = f"block-{round_number}-{phase}"
        faulty_lab.write_control_file(block_name)
        for lab in [faulty_lab, *steady_labs]:
            federation.wait_until(lambda lab=lab, number=round_number: number in lab.get_started_rounds())
        for lab in steady_labs:
            lab.remove_control_file(f"hold-{round_number}")
        federation.wait_until((faulty_lab.home / f"reached-{block_name}").exists)
        finished_models = [record.model for record in federation.load_history().rounds]

        if fault == "lab killed":
            faulty_lab.kill()
            faulty_lab.remove_control_file(block_name)
            faulty_lab.start()
        elif fault == "lab suspended":
            psutil.Process(faulty_lab.process.pid).suspend()
            faulty_lab.remove_control_file(block_name)
        elif fault == "server killed":
            federation.kill_server()
            faulty_lab.remove_control_file(block_name)
            federation.start_server()
        else:
            ClientRegistry(federation.state_directory).revoke_client(faulty_name)
        federation.wait_until(
            lambda number=round_number: federation.load_history().last_round.number == number
        )

        *previous_rounds, record = federation.load_history().rounds
        assert [previous.model for previous in previous_rounds] == finished_models
        assert len(record.labs) >= 3
        if fault != "server killed":  # after which the first three labs to reconnect may finish the round
            is_counted = phase in ("confirm", "unmask")
            assert sorted(record.labs) == ["a", "b", "c", *[faulty_name] * is_counted], (fault, phase)
            assert list(record.left_out) == [faulty_name] * (not is_counted)
        if fault == "lab suspended":
            psutil.Process(faulty_lab.process.pid).resume()
        elif fault == "lab revoked":
            faulty_lab.remove_control_file(block_name)
            assert faulty_lab.wait_for_exit() == 1
            faulty_lab = None

    assert [lab.wait_for_exit() for lab in steady_labs] == [0, 0, 0]
    expected_shift = sum(
        fmean(FAULTY_STEP if name.startswith("faulty") else STEADY_STEP for name in names)
        for names in federation.get_contributors()
    )
    assert federation.compute_weight_shift() == pytest.approx(expected_shift, rel=0.002)
    assert json.loads(fedcell("status", federation.state_directory.path, "--json").stdout)[
        "secure_aggregation"
    ]
    enrolled_keys = {line["lab"]: line["key"] for line in federation.read_audit_events("enrolled")}
    logged_keys = [
        line["keys"]
        for line in read_json_lines(steady_labs[0].home / "federation/sent.jsonl")
        if "keys" in line
    ]
    assert logged_keys[0] == sorted(enrolled_keys[name] for name in "abc")
