"""Damaged or incomplete state is rejected, and stored consent covers only the data that it was given for."""

import hashlib
import shutil
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from federation_harness import create_tiny_model
from federation_stub_lab import StubTrainer

from napari_fedcell.errors import FedcellError
from napari_fedcell.federation.client import consent
from napari_fedcell.federation.client.options import ClientOptions
from napari_fedcell.federation.client.state import get_transmission_log
from napari_fedcell.federation.local import run_local_federation
from napari_fedcell.federation.protocol.messages import PlanOffer
from napari_fedcell.federation.protocol.optimiser_state import serialise_state
from napari_fedcell.federation.protocol.plan import FederationPlan, ServerLimits
from napari_fedcell.federation.server.history import RoundHistory
from napari_fedcell.federation.server.serving import ServeOptions, run_server
from napari_fedcell.simulation.clients import ClientStateStore
from napari_fedcell.utils.storage import write_bytes


@pytest.fixture
def state_directory(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "stored" / "0.1.0.zip", tmp_path)
    return tmp_path / "state"


def zero_tail(path, byte_count):
    path.write_bytes(path.read_bytes()[:-byte_count] + bytes(byte_count))


@pytest.mark.parametrize("damage", ["zeroed", "truncated", "other round"])
def test_a_damaged_server_optimiser_state_is_rejected(tmp_path, damage):
    labs = {"a": StubTrainer(0.01), "b": StubTrainer(0.02)}
    run_local_federation(
        create_tiny_model(), labs, tmp_path, FederationPlan(rounds=2, min_labs=1, strategy="fedavgm")
    )
    path = tmp_path / "round-0002-optimiser.safetensors"
    if damage == "zeroed":
        zero_tail(path, path.stat().st_size // 2)
    elif damage == "truncated":
        path.write_bytes(path.read_bytes()[:-1])
    else:
        shutil.copy(tmp_path / "round-0001-optimiser.safetensors", path)

    with pytest.raises(FedcellError, match=path.name):
        run_local_federation(
            create_tiny_model(), labs, tmp_path, FederationPlan(rounds=3, min_labs=1, strategy="fedavgm")
        )


def test_a_zeroed_state_without_a_checksum_is_rejected(state_directory):
    path = state_directory / "rounds" / "round-0002-optimiser.safetensors"
    zero_tail(path, safetensors.numpy.load(path.read_bytes())["velocity"].nbytes)
    with pytest.raises(FedcellError, match="zeroed"):
        RoundHistory(path.parent).load_optimiser_state("block-momentum")


def test_a_newer_optimiser_state_is_refused_by_its_version(state_directory):
    path = state_directory / "rounds" / "round-0002-optimiser.safetensors"
    safetensors.numpy.save_file({"velocity": np.ones(4)}, path, {"format_version": "2"})
    with pytest.raises(FedcellError, match=f"{path.name}.*format version 2"):
        RoundHistory(path.parent).load_optimiser_state("block-momentum")


def test_a_damaged_state_of_a_simulated_lab_is_rejected(tmp_path):
    state_store = ClientStateStore(tmp_path)
    state_store.write_state(0, 1, serialise_state({"0.exp_avg": np.ones(100)}))
    assert state_store.read_state(0, 1)
    zero_tail(tmp_path / "lab-0-after-1.safetensors", 8)
    with pytest.raises(FedcellError, match="checksum"):
        state_store.read_state(0, 1)


@pytest.mark.parametrize(
    "name", ["server.json", "labs.json", "audit.jsonl", "rounds/index.json", "keys/authority.key"]
)
def test_a_missing_server_file_is_not_replaced_by_defaults(state_directory, name):
    path = state_directory / name
    path.unlink()
    stop_event = threading.Event()
    stop_event.set()
    with pytest.raises(FedcellError, match=f"{path.name} is missing"):
        run_server(state_directory, ServeOptions(port=0), print, stop_event)
    assert not path.exists()


def test_trained_rounds_without_an_index_are_not_overwritten(state_directory):
    (state_directory / "rounds" / "index.json").unlink()
    with pytest.raises(FedcellError, match=r"index\.json is missing"):
        RoundHistory.resume_or_create(state_directory / "rounds", create_tiny_model())


@pytest.fixture
def offer(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDCELL_HOME", str(tmp_path / "lab"))
    model = create_tiny_model()
    return PlanOffer(
        lab="a",
        plan=FederationPlan(),
        limits=ServerLimits(),
        starting_model=model.digest,
        model=model.info,
        round=0,
    )


@pytest.mark.parametrize(
    ("changes", "is_valid"),
    [
        ({"axes": "TYX"}, False),
        ({"axes": None}, False),
        ({"channels": (1,)}, False),
        ({"data": Path("other")}, False),
        ({"threads": 2, "one_round": True, "as_agreed": True}, True),
    ],
)
def test_consent_is_bound_to_the_data_selection(offer, tmp_path, changes, is_valid):
    options = ClientOptions(data=tmp_path, axes="CYX")
    digest = consent.compute_consent_digest(offer, options, StubTrainer(0))
    changed_options = options.model_copy(update=changes)
    assert consent.is_consent_valid(digest, offer, changed_options, StubTrainer(0)) == is_valid


@pytest.mark.parametrize(
    ("axes", "sample_count", "is_valid"), [(None, 12, True), ("CYX", 10, True), ("TYX", 30, False)]
)
def test_consent_from_release_0_1_0_resumes_on_the_same_data(offer, tmp_path, axes, sample_count, is_valid):
    fields = (offer.plan_digest, offer.model.settings, str(tmp_path.resolve()), ())
    digest = hashlib.sha256(ascii(fields).encode()).hexdigest()
    get_transmission_log().append_event("update", samples=10)
    options = ClientOptions(data=tmp_path, axes=axes)
    assert consent.is_consent_valid(digest, offer, options, StubTrainer(0, sample_count)) == is_valid


def test_a_private_file_is_accessible_to_its_owner_only(tmp_path):
    path = tmp_path / "key"
    write_bytes(path, b"secret", private=True)
    assert path.read_bytes() == b"secret"
    if sys.platform == "win32":
        import win32security

        descriptor = win32security.GetFileSecurity(str(path), win32security.DACL_SECURITY_INFORMATION)
        assert descriptor.GetSecurityDescriptorDacl().GetAceCount() == 1
    else:
        assert path.stat().st_mode & 0o077 == 0
