"""Files of every previous release open completely. Files of a later release are rejected unmodified."""

import json
from contextlib import closing

import numpy as np
import pytest
import safetensors.numpy
from drawn_cells import create_five_cell_labels
from drawn_tissue import write_brain_scans, write_tissue_tiles
from federation_harness import FederationHarness

from napari_fedcell import FedcellError, load_model, segment
from napari_fedcell.annotation.project import Project
from napari_fedcell.annotation.records import PlaneKey
from napari_fedcell.federation.client.model_delivery import download_global_model
from napari_fedcell.federation.client.state import Membership, get_transmission_log
from napari_fedcell.federation.server.client_registry import ClientRegistry
from napari_fedcell.federation.server.history import RoundHistory
from napari_fedcell.federation.server.state import StateDirectory
from napari_fedcell.models.store import add_model, list_models
from napari_fedcell.tasks.prediction import predict_files


def test_the_project_opens(stored):
    project = Project(stored / "images")
    statuses = {plane.name: status for plane, status in project.get_statuses().items()}
    assert statuses == {"a.tif": "finished", "film.tif": "draft", "film.tif_t1": "regions"}
    annotations = {
        plane: project.load_annotation(plane, project.open_image(plane)) for plane in project.get_statuses()
    }
    assert all(
        np.array_equal(annotation.labels, create_five_cell_labels()) for annotation in annotations.values()
    )
    assert project.channels == (0,)
    assert annotations[PlaneKey(file="film.tif", t=1)].regions[0][2] == (30.5, 30.5)
    assert [region.sum() for *_, region in project.iter_finished_planes() if region is not None] == [31**2]


@pytest.mark.slow
def test_the_models_load(stored):
    assert [model.name for model in list_models()][2:4] == ["global-round-2", "global-round-2-own"]
    model = load_model("global-round-2")
    assert model.digest == RoundHistory(stored / "state" / "rounds").last_round.model
    assert model.info.lineage[-1].kind == "federated"
    assert segment(np.eye(64), model, 30).shape == (64, 64)
    scans = write_brain_scans(stored / "scans", [0])
    for task in ("lesions", "lesions-2d"):
        assert not predict_files([scans], stored / task, load_model(stored / f"{task}.safetensors"))
    tiles = write_tissue_tiles(stored / "tiles", [0])
    grader = load_model(stored / "grading.safetensors")
    assert grader.info.settings["classes"] == ["few", "many"]
    assert not predict_files([tiles / "few"], stored / "grades", grader)


@pytest.mark.process
def test_the_server_resumes_and_the_lab_goes_on_with_its_consent_and_secure_aggregation(stored):
    with closing(FederationHarness(stored)) as federation:
        state = federation.state_directory
        digest = state.load_config().plan.compute_digest(federation.load_history().rounds[0].model)
        assert digest == federation.read_audit_events("consent")[0]["plan"]
        assert "velocity" in federation.load_history().load_optimiser_state("block-momentum")
        federation.initial_model = federation.load_history().load_model(0)
        federation.start_server("--port", 0, "--rounds", 3)
        membership = Membership.load_or_create()
        membership.invite.address = state.load_config().address  # its old port may be in use
        membership.save()
        status = federation.get_status()
        assert {lab.name: lab.rounds for lab in status.labs} == {"Invited only": 0, "Łódź imaging": 2}
        assert download_global_model().digest == status.rounds[2].model
        assert membership.score_by_round[2] == 0.5
        lab = federation.add_client("unused")
        lab.home = stored / "home"
        lab.invite = membership.invite.to_text()

        assert lab.start().wait_for_exit() == 0
        assert federation.get_status().secure_aggregation
        assert federation.get_contributors() == [["Łódź imaging"]] * 3
        for log in (state.audit_log, get_transmission_log()):
            chain = log.verify_chain()
            assert (chain.broken_line, chain.unchained_count) == (None, 0)


@pytest.mark.parametrize("stored", ["0.1.0"], indirect=True)
def test_a_stored_plan_with_a_robust_strategy_stays_unmasked(stored):
    state = StateDirectory(stored / "state")
    fields = json.loads(state.config_path.read_bytes())
    fields["plan"]["strategy"] = {"name": "median"}
    state.config_path.write_text(json.dumps(fields))
    plan = state.load_config().plan
    assert not plan.secure_aggregation
    assert "secure_aggregation" in plan.list_implied_fields()


LOADERS = {
    "images/fedcell-project/fedcell-project.json": lambda directory: Project(directory / "images"),
    "images/fedcell-project/annotations/a.tif.json": lambda directory: Project(directory / "images"),
    "state/server.json": lambda directory: StateDirectory(directory / "state").roll_back(1),
    "state/rounds/index.json": lambda directory: StateDirectory(directory / "state").roll_back(1),
    "state/labs.json": lambda directory: ClientRegistry(StateDirectory(directory / "state")).create_invite(
        "new"
    ),
    "home/models/index.json": lambda directory: add_model(load_model(directory / "lesions.safetensors")),
    "home/federation/membership-*.json": lambda directory: download_global_model(),
    "lesions.safetensors": lambda directory: load_model(directory / "lesions.safetensors"),
}


@pytest.mark.parametrize("pattern", LOADERS)
def test_a_newer_file_is_refused_by_name_and_left_untouched(stored, pattern):
    (path,) = stored.glob(pattern)
    newer = {"format_version": 999, "unknown": True}
    if path.suffix == ".json":
        path.write_text(json.dumps(json.loads(path.read_bytes()) | newer))
    else:
        safetensors.numpy.save_file({"a": np.zeros(1)}, path, {"napari-fedcell": json.dumps(newer)})
    before = path.read_bytes()
    with pytest.raises(FedcellError, match=f"{path.name} has format version 999"):
        LOADERS[pattern](stored)
    assert path.read_bytes() == before
