"""Differential privacy in a lab: its unit, its ledger, and what it sends."""

import math
import threading

import numpy as np
import pytest
import tifffile
from federation_harness import create_tiny_model
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError
from scipy import stats

from napari_fedcell.datasets.dataset import Sample
from napari_fedcell.datasets.sources import group_source_images
from napari_fedcell.errors import Cancelled, FedcellError
from napari_fedcell.federation.client.client import run_client
from napari_fedcell.federation.client.dataset_trainer import load_dataset_trainer
from napari_fedcell.federation.client.options import ClientOptions, ClientPhase
from napari_fedcell.federation.client.private_trainer import load_private_trainer
from napari_fedcell.federation.client.state import get_privacy_ledger, get_transmission_log
from napari_fedcell.federation.local import run_local_federation
from napari_fedcell.federation.privacy.accounting import BudgetExhaustedError, compute_round_charge
from napari_fedcell.federation.protocol.messages import MessageKind, RoundConfig
from napari_fedcell.federation.protocol.plan import FederationPlan, PrivacySettings
from napari_fedcell.io.generated import generate_cells

MODEL = create_tiny_model()
PLAN = FederationPlan(rounds=2, crop_size=16, privacy={"epsilon": 8})
CONFIG = RoundConfig(kind=MessageKind.TRAIN, round=1, plan=PLAN.compute_digest(""), model=MODEL.digest)


def write_images(directory, names):
    directory.mkdir(exist_ok=True)
    for name in names:
        image, labels = generate_cells(sum(name.encode()), shape=(96, 96), count=5)
        tifffile.imwrite(directory / f"{name}.tif", image)
        tifffile.imwrite(directory / f"{name}_masks.tif", labels)
    return ClientOptions(data=directory, device="cpu")


@pytest.fixture
def options(tmp_path):
    return write_images(tmp_path / "images", ["a_1", "a_2", "b", "d", "e", "f"])


def group_names(names, **options):
    samples = [Sample(name, None, name.removeprefix("copy of "), "", file_name=name) for name in names]
    return [[sample.name for sample in source] for source in group_source_images(samples, **options)]


def test_crops_tiles_and_copies_count_as_one_source():
    names = ["a", "A_1", "a_2_7", "b_1", "copy of b_1"]

    assert group_names(names) == [["a", "A_1", "a_2_7"], ["b_1", "copy of b_1"]]
    assert len(group_names(names, independent_files=True)) == 4


def test_the_planes_of_a_file_count_as_one_source_even_with_independent_files(tmp_path):
    images, labels = zip(*(generate_cells(seed, shape=(64, 64), count=2) for seed in range(2)), strict=True)
    for name, planes in {"stack.tif": images, "stack_masks.tif": labels}.items():
        tifffile.imwrite(
            tmp_path / name, np.stack(planes).astype(np.uint16), imagej=True, metadata={"axes": "TYX"}
        )

    trainer = load_private_trainer(ClientOptions(data=tmp_path, independent_files=True), MODEL.info)

    assert list(map(len, trainer.sources)) == [2]


@given(st.lists(st.from_regex(r"[abc](_[12]){0,2}", fullmatch=True), min_size=1, unique=True))
def test_removing_a_source_leaves_the_others_unchanged(names):
    removed, *others = group_names(names)

    assert group_names([name for name in names if name not in removed]) == others


def test_adding_sources_changes_no_training_region_of_the_others(tmp_path, monkeypatch):
    def load_regions(home, names):
        monkeypatch.setenv("FEDCELL_HOME", str(tmp_path / home))
        trainer = load_private_trainer(write_images(tmp_path / "images", names), MODEL.info)
        return {sample.name: sample.data.reviewed_mask.tobytes() for sample, *_ in trainer.sources}

    few = load_regions("first", "abcd")
    many = load_regions("second", "efgh")

    assert len(many) == 8
    assert few.items() <= many.items()


@pytest.mark.parametrize("epsilon", [0.5, 1, 8, 50])
def test_the_noise_suffices_by_the_exact_formula_of_the_gaussian_mechanism(epsilon):
    """Balle and Wang (2018), theorem 8, which holds without subsampling."""
    privacy = PrivacySettings(epsilon=epsilon, sample_rate=1, steps_per_round=3)
    mu = math.sqrt(30) / compute_round_charge(privacy, 10).noise_multiplier

    delta = stats.norm.cdf(mu / 2 - epsilon / mu) - math.exp(epsilon) * stats.norm.cdf(-mu / 2 - epsilon / mu)

    assert privacy.delta / 100 < delta <= privacy.delta


def test_the_budget_survives_restarts_repeated_rounds_and_changed_plans(options):
    def train_after_restart(plan):
        load_private_trainer(options, MODEL.info).create_reply(MODEL, CONFIG, plan)
        return get_privacy_ledger().compute_spent_epsilon(1e-5)

    assert train_after_restart(PLAN) < 7
    assert 7.9 < train_after_restart(PLAN) <= 8
    for plan in (PLAN, PLAN.model_copy(update={"rounds": 5})):
        with pytest.raises(BudgetExhaustedError):
            train_after_restart(plan)
    assert 8 < train_after_restart(FederationPlan(rounds=9, crop_size=16, privacy={"epsilon": 12})) <= 12


def test_an_interrupted_round_is_not_charged(options):
    def cancel_training(event):
        if event.message == "Training":
            raise Cancelled

    with pytest.raises(Cancelled):
        load_private_trainer(options, MODEL.info).create_reply(MODEL, CONFIG, PLAN, cancel_training)

    assert get_privacy_ledger().compute_spent_epsilon(1e-5) == 0


def test_a_damaged_ledger_stops_the_lab(options):
    trainer = load_private_trainer(options, MODEL.info)
    trainer.ledger.path.write_text("{")

    with pytest.raises(FedcellError, match=r"privacy-ledger\.json is damaged"):
        trainer.create_reply(MODEL, CONFIG, PLAN)


def test_a_trainer_without_noise_refuses_a_private_plan(options):
    with pytest.raises(FedcellError, match="adds no noise"):
        load_dataset_trainer(options, MODEL.info).create_reply(MODEL, CONFIG, PLAN)


@pytest.mark.parametrize(
    "fields", [{"strategy": "plain-fedavg"}, {"freeze_statistics": False}, {"task": "grading"}]
)
def test_a_plan_that_the_mechanism_does_not_cover_is_refused(fields):
    with pytest.raises(ValidationError, match="differential privacy"):
        FederationPlan(privacy={"epsilon": 8}, **fields)


def test_private_updates_pass_through_the_secure_sum_of_three_labs(options, tmp_path, monkeypatch):
    trainers = {}
    for name in "abc":
        monkeypatch.setenv("FEDCELL_HOME", str(tmp_path / name))
        trainers[name] = load_private_trainer(options, MODEL.info)

    history = run_local_federation(MODEL, trainers, tmp_path / "rounds", PLAN)

    assert [sorted(record.labs) for record in history.rounds[1:]] == [["a", "b", "c"]] * 2
    for name, array in history.load_model(2).weights.items():
        assert np.array_equal(array, MODEL.weights[name]) != name.endswith(".bias")


class RecordingFrontend:
    def __init__(self):
        self.forms = []
        self.statuses = []

    def request_consent(self, consent_form):
        self.forms.append(consent_form)
        return True

    def show_status(self, status):
        self.statuses.append(status)


def test_a_private_lab_sends_no_count_or_score_and_stops_after_a_rollback(federation, options):
    federation.start_server(
        "--epsilon", 8, strategy="block-momentum", rounds=2, min_labs=1, crop_size=16, tuning=0
    )
    frontend = RecordingFrontend()
    run_client(
        options.model_copy(update={"invite": federation.create_invite("a")}), frontend, threading.Event()
    )

    rounds = federation.load_history().rounds
    assert [(record.labs["a"].samples, record.labs["a"].loss) for record in rounds[1:]] == [(1, None)] * 2
    assert not any(scores for record in rounds for scores in record.scores.values())
    entries = list(get_transmission_log().read_entries())
    assert {entry.get("samples", 0) for entry in entries} == {0, 1}
    assert {entry.get("fit") for entry in entries} == {None}
    assert "count as 5 source images" in frontend.forms[0]
    final_status = next(status for status in frontend.statuses if status.phase == ClientPhase.FINISHED)
    assert len(final_status.score_by_round) == 3
    assert final_status.privacy_budget == get_privacy_ledger().describe_budget(PLAN.privacy)

    federation.server.close()
    federation.state_directory.roll_back(1)
    federation.start_server()
    result = run_client(options, frontend, threading.Event())

    assert final_status.privacy_budget in frontend.forms[1]
    assert "would exceed it" in result.text
    assert federation.load_history().last_round.number == 1
