import json
import subprocess
import sys
import time

import cv2
import numpy as np
import pandas as pd
import pytest
from filelock import FileLock

from napari_fedcell.errors import Cancelled, FedcellError
from napari_fedcell.io.generated import generate_cells
from napari_fedcell.measurement.metrics import METRIC_NAMES
from napari_fedcell.models.checkpoint import read_model
from napari_fedcell.simulation.data import load_study_folds
from napari_fedcell.simulation.study import read_study


def read_digests(output_directory):
    return {
        path.relative_to(output_directory): read_model(path).digest
        for path in output_directory.glob("seed-*/*/*.safetensors")
    }


@pytest.mark.slow
def test_a_study_gives_equal_steps_tidy_tables_and_one_page(create_runner, tmp_path):
    runner = create_runner("seeds=[0, 1]")
    runner.run_arms()
    page = runner.write_report().read_text("utf-8")
    output_directory = tmp_path / "out"

    costs, rounds, scores = (
        pd.read_csv(output_directory / f"{name}.csv") for name in ("costs", "rounds", "scores")
    )
    assert list(costs["steps"]) == [0, 12, 12, 12] * 2
    steps_by_arm = rounds[rounds["seed"] == 0].groupby("arm")["steps"].sum().to_dict()
    assert steps_by_arm == {"central": 12, "alone": 12, "joined": 10}  # and one for each lab's own model
    assert list(scores["model"].unique()) == ["start", "central", "alone", "joined", "joined, own"]
    assert set(METRIC_NAMES) < set(scores)
    assert (scores.groupby(["model", "seed"]).size() == 4).all()
    assert set(scores["site"]) == {"'=1+1 $x^$", "phase"}
    client_scores = scores[scores["model"].isin(["alone", "joined, own"])]
    assert (client_scores["lab"] == client_scores["site"]).all()

    loss = scores.groupby(["model", "seed"])["loss"].mean()
    summary = pd.read_csv(output_directory / "summary.csv").set_index(["model", "site", "score"])
    assert summary.loc["central", "all sites", "loss"].tolist() == pytest.approx(
        [loss["central"].mean(), loss["central"].std(), 2]
    )
    assert loss["central"].std() > 0
    assert (loss["central"] != loss["start"]).all()
    (pair,) = pd.read_csv(output_directory / "comparisons.csv").itertuples()
    assert pair.difference == pytest.approx((loss["joined, own"] - loss["alone"]).mean())
    assert pair.verdict == "met"

    assert "Small &lt;b&gt;study" in page
    assert "Trial" not in page
    assert " ± " in page
    assert page.count('src="') == page.count('src="data:') >= 6
    settings = json.loads((output_directory / "seed-1" / "joined" / "settings.json").read_text())["settings"]
    assert settings["plan"]["seed"] == 1
    assert settings["plan"]["rounds"] == 3
    assert (
        "torch"
        in json.loads((output_directory / "seed-1" / "joined" / "result.json").read_text())["versions"]
    )


@pytest.mark.slow
def test_a_repeatedly_cancelled_run_produces_the_same_models(create_runner, tmp_path):
    create_runner("curve_points=0", output_name="whole").run_arms()
    cancel_count = 0

    def cancel_after_five_steps(event):
        steps.append(event.message.endswith("training"))
        if sum(steps) > 5:
            raise Cancelled

    while True:
        steps = []
        try:
            create_runner("curve_points=0", progress=cancel_after_five_steps).run_arms()
            break
        except Cancelled:
            cancel_count += 1
            assert cancel_count < 20
    assert cancel_count >= 6
    assert read_digests(tmp_path / "out") == read_digests(tmp_path / "whole")
    assert len(read_digests(tmp_path / "out")) == 7


@pytest.mark.extended
def test_the_command_resumes_after_a_kill_and_marks_a_trial(fedcell, sites, study_file, tmp_path):
    arguments = [
        "simulate",
        study_file,
        "--data",
        sites,
        "--out",
        tmp_path / "out",
        "--quick",
        "--set",
        "steps=60",
    ]
    child = subprocess.Popen([sys.executable, "-m", "napari_fedcell", *map(str, arguments)])
    while not (tmp_path / "out" / "seed-0" / "joined" / "under-way").exists():
        assert child.poll() is None
        time.sleep(0.01)
    child.kill()
    child.wait()
    result = fedcell(*arguments)
    assert result.returncode == 0, result.stderr
    assert "Finished joined" in result.stdout
    assert "Finished central" not in result.stdout
    assert "<h1>Trial: " in (tmp_path / "out" / "report.html").read_text("utf-8")


def test_results_of_other_settings_are_neither_mixed_in_nor_overwritten(create_runner, tmp_path):
    create_runner().run_arms(["start"])
    before = {path: path.read_bytes() for path in (tmp_path / "out").rglob("*.*")}
    with pytest.raises(FedcellError, match="run with another start"):
        create_runner("network.width=6").run_arms(["central"])
    assert before == {path: path.read_bytes() for path in (tmp_path / "out").rglob("*.*")}
    with pytest.raises(FedcellError, match="something other than a study"):
        create_runner(output_name=".")


@pytest.mark.slow
def test_a_locked_arm_is_run_once_its_lock_is_released(create_runner, tmp_path):
    lock = FileLock(tmp_path / "out" / "seed-0" / "start" / ".lock")
    finished = []

    def release_lock(event):
        if event.message.startswith("Waiting"):
            lock.release()

    runner = create_runner(progress=release_lock)
    lock.acquire()
    runner.run_arms(["start", "central"], finished.append)
    assert [line.split()[1] for line in finished] == ["central", "start"]
    assert "Not finished, so left out: alone (seed 0), joined" in runner.write_report().read_text("utf-8")


@pytest.mark.slow
def test_no_target_counts_when_the_precondition_fails(create_runner, tmp_path):
    pairs = [
        '{model="central", against="start", at_least=5, is_precondition=true}',
        '{model="start", against="central", at_least=-5}',
        '{model="start", against="central", sites=["elsewhere"]}',
    ]
    runner = create_runner(f"comparisons=[{', '.join(pairs)}]")
    runner.run_arms(["start", "central"])
    runner.write_report()
    assert list(pd.read_csv(tmp_path / "out" / "comparisons.csv")["verdict"]) == [
        "missed",
        "does not count",
        "not computed",
    ]


@pytest.mark.slow
def test_an_external_site_does_not_train_but_is_scored(create_runner, tmp_path):
    runner = create_runner('arms=[{name="most", kind="federated", outside=["phase"]}]', "comparisons=[]")
    runner.run_arms()
    runner.write_report()
    assert "phase" not in set(pd.read_csv(tmp_path / "out" / "rounds.csv")["lab"])
    assert "phase" in set(pd.read_csv(tmp_path / "out" / "scores.csv").query("model == 'most'")["site"])


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("steps=5", "too few for 2 labs and 3 rounds"),
        ('layouts=[{train="*/learn"}]', "lacks the directories .* \\*/learn"),
        ('arms=[{name="xx", kind="alone", partition={kind="random", labs=50}}]', "cannot be shared among 50"),
        ('arms=[{name="xx", kind="central", outside=["nowhere"]}]', "cannot leave out nowhere"),
        ('comparisons=[{model="alone", against="central", scores=["ap5"]}]', "no score 'ap5'"),
    ],
)
def test_an_invalid_study_is_rejected_before_anything_is_written(create_runner, tmp_path, override, cause):
    with pytest.raises(FedcellError, match=cause):
        create_runner("comparisons=[]", override).run_arms()
    assert not (tmp_path / "out").exists()


def test_the_cytoplasm_layout_is_read_with_its_colour_planes(tmp_path):
    for seed, part in enumerate(("train", "train_cyto2", "test")):
        (tmp_path / part).mkdir()
        for number in range(5):
            green, labels = generate_cells(10 * seed + number, shape=(48, 48), diameter=16)
            blue_green_red = np.dstack([0 * green, green, 255 - green])
            cv2.imwrite(tmp_path / part / f"{number:03}_img.png", blue_green_red)
            cv2.imwrite(tmp_path / part / f"{number:03}_masks.png", labels.astype(np.uint16))
    (data,) = load_study_folds(read_study("cells-paper"), tmp_path)
    assert [len(part) for part in (data.baseline, data.train, data.validation, data.test)] == [5, 4, 1, 5]
    np.testing.assert_array_equal(data.test[-1].data.plane, [green, 255 - green])
