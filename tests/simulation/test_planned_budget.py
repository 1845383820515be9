"""Studies whose labs work as real ones do."""

import pandas as pd
import pytest

from napari_fedcell.io.generated import write_site
from napari_fedcell.simulation.arm_setup import create_arm_setup
from napari_fedcell.simulation.data import load_study_folds
from napari_fedcell.simulation.run import ComputeSettings, StudyRunner
from napari_fedcell.simulation.study import read_study
from napari_fedcell.training.candidates import Candidate


@pytest.fixture(scope="module")
def two_sites(tmp_path_factory):
    directory = tmp_path_factory.mktemp("two-sites")
    for seed, style in enumerate(["fluorescence", "phase"]):
        write_site(directory / style / "train", style, 16, seed, shape=(64, 64), diameter=16)
        write_site(directory / style / "test", style, 2, 10 + seed, shape=(64, 64), diameter=16)
    return directory


def test_the_consortium_arms_share_their_labs_and_have_matching_steps(two_sites):
    study = read_study("cells-consortium")
    (data,) = load_study_folds(study, two_sites)
    clients = {arm.name: create_arm_setup(study, arm, 1, data).clients for arm in study.arms}
    samples = {name: [client.partition.samples for client in clients[name]] for name in clients}
    assert samples["alone"] == samples["joined 4"] == samples["joined 8"][:4]
    assert samples["central 8"] == [[sample for lab in samples["joined 8"] for sample in lab]]
    assert len(set(samples["central 8"][0])) == 16
    assert {sample.site for sample in samples["central 8"][0]} == {"phase"}
    steps = {name: [client.step_count for client in clients[name]] for name in clients}
    assert steps["alone"] == steps["joined 4"]
    assert steps["central 4"] == [sum(steps["joined 4"])] == steps["alone long"][:1]
    assert steps["central 8"] == [sum(steps["joined 8"])]


@pytest.mark.slow
def test_a_consortium_is_scored_on_its_site_and_outside(two_sites, tmp_path):
    overrides = [
        "model=new",
        "network.width=4",
        "seeds=[1]",
        "plan={rounds=2, local_steps=1, crop_size=32, batch_size=2}",
        'without=["joined 8", "central 4", "central 8", "alone long"]',
    ]
    study = read_study("cells-consortium", "cpu", overrides)
    runner = StudyRunner(study, two_sites, tmp_path, ComputeSettings(threads=1, device="cpu"))
    runner.run_arms()
    assert "at the automatic diameter" in runner.write_report().read_text("utf-8")
    scores = pd.read_csv(tmp_path / "scores.csv")
    assert scores.groupby("model")["site"].agg(set).to_dict() == {
        **{name: {"phase"} for name in ("start", "alone", "joined 4", "joined 4, own")},
        **{name: {"fluorescence"} for name in ("start, outside", "joined 4, outside")},
    }
    (choice,) = scores["choice"].dropna().unique()
    assert choice in list(Candidate)
    assert (tmp_path / "gains.png").exists()
