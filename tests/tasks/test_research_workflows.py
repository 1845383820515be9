"""Lesions and grading on the real server, the simulation and the panel."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import nibabel
import numpy as np
import pandas as pd
import pytest
from drawn_tissue import generate_brain_scan, write_slide, write_tissue_tiles

from napari_fedcell import load_model
from napari_fedcell.cli._status import format_status_lines
from napari_fedcell.errors import Cancelled, FedcellError
from napari_fedcell.federation.client.dataset_trainer import load_dataset_trainer
from napari_fedcell.federation.client.model_delivery import download_global_model
from napari_fedcell.federation.client.options import ClientOptions
from napari_fedcell.federation.protocol.plan import FederationPlan
from napari_fedcell.federation.server.client_registry import ClientRegistry
from napari_fedcell.federation.server.history import RoundHistory
from napari_fedcell.federation.server.process import ServerProcess
from napari_fedcell.federation.server.state import StateDirectory
from napari_fedcell.federation.server.status import read_status
from napari_fedcell.models.network import prepare_for_inference
from napari_fedcell.simulation.run import ComputeSettings, StudyRunner
from napari_fedcell.simulation.study import read_study
from napari_fedcell.tasks.grading.network import FrozenClassifier, GradingSettings
from napari_fedcell.tasks.grading.objective import classify_tiles
from napari_fedcell.tasks.registry import load_task
from napari_fedcell.utils.progress import ignore_progress


def format_options(network, prefix=""):
    return [f"{prefix}{name}={json.dumps(value)}" for name, value in network.items()]


@pytest.mark.parametrize("task", ["lesions", "grading"])
@pytest.mark.extended
def test_two_labs_train_through_a_real_server(task, institutions, grades, small_network, fedcell, tmp_path):
    network, directories, strategy, title = {
        "lesions": ({"width": 2, "voxel_size": 8, "patch": [16] * 3}, ["A", "B"], "fedyogi", "Dice"),
        "grading": (
            small_network | {"classes": ["many", "few"]},
            [grades, tmp_path / "own"],
            "fedprox",
            "accuracy",
        ),
    }[task]
    # Five tiles, so that both labs validate: the best round needs the scores of min_labs labs.
    write_tissue_tiles(tmp_path / "own", range(20, 25), ["many"])
    options = ["--task", task, "--port", 0, "--rounds", 2, "--local-epochs", 1]
    options += [argument for setting in format_options(network) for argument in ("--network", setting)]
    state = StateDirectory(tmp_path / "state")
    with (
        ServerProcess(state.path, *options, "--min-labs", 2, log=tmp_path / "log"),
        ThreadPoolExecutor() as pool,
    ):

        def join_federation(number):
            invite = ClientRegistry(state).create_invite(f"lab {number}")
            data = institutions / directories[number]
            return fedcell("join", invite, "--data", data, "--yes", FEDCELL_HOME=str(tmp_path / str(number)))

        results = list(pool.map(join_federation, range(2)))
        status = read_status(state)
        downloaded = download_global_model(ClientRegistry(state).create_invite("reader"))
    assert [result.returncode for result in results] == [0, 0], [result.stderr for result in results]
    assert downloaded.digest == status.rounds[status.best_round or 2].model
    assert "for research" in results[0].stdout
    assert f"{title} here" in results[0].stdout
    assert "fedcell predict" in results[0].stdout
    assert title in "".join(format_status_lines(status))
    assert [(len(record.labs), record.strategy) for record in status.rounds[1:]] == [(2, strategy)] * 2
    assert (status.best_round is not None) == (task == "grading")
    stored = {load_model(path).digest for path in (tmp_path / "0" / "models").glob("*.safetensors")}
    assert RoundHistory(state.rounds_directory).last_round.model in stored
    audit_log = (tmp_path / "0" / "federation" / "sent.jsonl").read_text()
    audit_log = re.sub(r'"public_key": "[^"]+"', "", audit_log)  # random base64 may contain any short text
    assert "p1" not in audit_log
    assert "tile" not in audit_log


@pytest.mark.slow
def test_the_lesion_study_clips_the_largest_lab_and_scores_sites_that_did_not_train(institutions, tmp_path):
    changes = [
        "folds=1",
        "test_share=0.3",
        "seeds=[0]",
        "steps=40",
        "tasks.lesions-2d.plan.rounds=2",
        "curve_points=0",
    ]
    changes += format_options({"width": 2, "voxel_size": 8, "patch": [32, 32]}, "tasks.lesions-2d.network.")
    run = StudyRunner(
        read_study("lesions", None, changes), institutions, tmp_path, ComputeSettings(threads=1)
    )
    run.run_arms(["2D federated", "2D clipped", "2D without two"])
    assert "Paired t-tests" in run.write_report().read_text("utf-8")
    steps = pd.read_csv(tmp_path / "rounds.csv").groupby(["arm", "lab"])["steps"].sum()
    assert steps["2D clipped", "A"] <= 0.6 * steps["2D federated", "A"]
    assert steps["2D clipped", "C"] == steps["2D federated", "C"]
    assert list(steps["2D without two"].index) == ["C"]
    patients = pd.read_csv(tmp_path / "patients.csv", index_col="model")["patients"]
    assert patients["2D without two, outside"] == 12
    targets = pd.read_csv(tmp_path / "targets.csv", index_col="model")
    assert targets["verdict"]["2D central"] == "not computed"
    assert targets["value"]["2D clipped"] < 1
    assert "A, B" in set(pd.read_csv(tmp_path / "comparisons.csv")["site"])


@pytest.mark.slow
def test_the_grading_study_keeps_the_best_round_and_resumes_exactly(small_network, tmp_path):
    data = write_tissue_tiles(tmp_path / "data", range(10))
    (data / "few" / "copy99.png").write_bytes((data / "few" / "case0_tile1.png").read_bytes())
    study = read_study(
        "grading",
        None,
        ["seeds=[0]", "steps=24", "plan.rounds=3", *format_options(small_network, "network.")],
    )

    def cancel_midway(event):
        if event.total == 24 and event.done > 12:
            raise Cancelled

    with pytest.raises(Cancelled):
        StudyRunner(study, data, tmp_path / "resumed", ComputeSettings(threads=1), cancel_midway).run_arms(
            ["federated"]
        )
    for directory_name in ("resumed", "uninterrupted"):
        run = StudyRunner(study, data, tmp_path / directory_name, ComputeSettings(threads=1))
        run.run_arms(["federated"])
    page = run.write_report().read_text("utf-8")
    assert small_network["encoder"] in page
    assert "duplicate: of few/case0_tile1.png" in page
    curve, costs = (pd.read_csv(tmp_path / "uninterrupted" / f"{name}.csv") for name in ("curves", "costs"))
    values = curve.set_index("round")["value"].drop(0)
    assert len(values) == 3
    assert values[costs["kept_round"][0]] == values.max()
    first, second = (
        load_model(tmp_path / directory_name / "seed-0/federated/model.safetensors")
        for directory_name in ("resumed", "uninterrupted")
    )
    assert first.digest == second.digest
    assert f"Round {costs['kept_round'][0]} " in first.info.lineage[-1].description


def test_a_frozen_encoder_is_unchanged_by_a_federation_and_encodes_each_tile_once(
    grades, small_network, tmp_path, monkeypatch
):
    encoded_batches = []
    encode_tiles = FrozenClassifier.encode_tiles
    monkeypatch.setattr(
        FrozenClassifier,
        "encode_tiles",
        lambda *arguments: encoded_batches.append(1) or encode_tiles(*arguments),
    )
    overrides = [
        "folds=2",
        "seeds=[0,1]",
        "steps=24",
        "plan.rounds=2",
        "plan.batch_size=8",
        "plan.learning_rate=0.01",
    ]
    study = read_study("grading", "cpu", [*overrides, *format_options(small_network, "network.")])
    runner = StudyRunner(study, grades, tmp_path, ComputeSettings(threads=1))
    runner.run_arms(["federated"])
    samples = runner.data.samples
    assert len(encoded_batches) == len(samples)
    task = load_task("grading")
    model = load_model(tmp_path / "seed-0/federated/model.safetensors")
    initial_weights = task.create_model(study.network, 0, samples).weights
    changed_modules = {
        name.partition(".")[0]
        for name, array in model.weights.items()
        if (array != initial_weights[name]).any()
    }
    assert changed_modules == {"head"}
    network = prepare_for_inference(task.build_network(model.info), model.weights, "cpu")
    settings = GradingSettings.model_validate(model.info.settings)
    (probabilities,) = classify_tiles(network, settings, [samples[0].data.pixels])
    (evaluation,) = task.evaluate_samples(model, samples[:1], "cpu", ignore_progress)
    expected_loss = -np.log(probabilities[settings.classes.index(samples[0].category)])
    assert evaluation.scores["loss"] == pytest.approx(expected_loss, abs=0.01)


def test_a_lab_refuses_batches_too_large_and_a_network_that_was_not_offered(institutions):
    task = load_task("lesions")
    offered, second = (task.create_model({"width": 2, "patch": [size] * 3}, 0) for size in (128, 256))
    trainer = load_dataset_trainer(ClientOptions(data=institutions / "C"), offered.info)
    with pytest.raises(FedcellError, match="would not fit"):
        trainer.estimate_round_seconds(offered.info, FederationPlan(task="lesions", batch_size=64))
    with pytest.raises(FedcellError, match="another network"):
        trainer.evaluate_model(second, ignore_progress)


def test_cells_need_none_of_their_packages():
    code = (
        "import sys\n"
        "sys.modules.update(dict.fromkeys(['monai', 'nibabel', 'timm', 'openslide', 'imagehash']))\n"
        "import napari_fedcell.federation.client.dataset_trainer, napari_fedcell.federation.server.serving\n"
        "from napari_fedcell.cli import main; main()"
    )

    def run_command(*arguments):
        return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)

    assert "lesions" not in run_command("--help").stdout + run_command("train", "--help").stdout
    assert (
        'pip install "napari-fedcell[lesions]"'
        in run_command("train", ".", "--task", "lesions", "--out", "m").stderr
    )


def test_the_panel_shows_lesions_as_labels_and_grades_over_the_tiles(
    lesion_model, grading_model, institutions, qtbot, monkeypatch, tmp_path
):
    from viewer_driving import open_viewer_driver

    from napari_fedcell.widgets.predict.view import open_predict_panel

    with open_viewer_driver(monkeypatch) as user:
        panel = open_predict_panel(user.viewer)
        layers = user.viewer.layers
        assert not panel.apply_button.isEnabled()
        assert open_predict_panel(user.viewer) is panel

        def apply_model(model, path):
            for action, argument in [
                (panel.controller.add_model, model),
                (panel.controller.predict_file, path),
                (panel.controller.save_prediction, tmp_path),
            ]:
                action(argument)
                user.wait_until_idle()
                assert not panel.job_bar.has_failed, panel.job_bar.message

        apply_model(lesion_model, institutions / "B" / "p10_img.nii.gz")
        scan = layers["p10"]
        lesion_layer = layers["p10 lesions"]
        assert tuple(lesion_layer.scale) == (6, 4, 4)
        assert np.median(scan.data[lesion_layer.data > 0]) > 180
        assert 0.6 < lesion_layer.data.sum() / generate_brain_scan(10)[1].sum() < 1.4
        lesion_layer.data_setitem(tuple(np.nonzero(lesion_layer.data)), 0)
        panel.controller.save_prediction(tmp_path / "corrected")
        user.wait_until_idle()
        saved = (
            nibabel.load(tmp_path / part / "p10_lesions.nii.gz").get_fdata() for part in ("", "corrected")
        )
        assert [mask.any() for mask in saved] == [True, False]
        layers.clear()
        apply_model(grading_model, write_slide(tmp_path / "slide.tif"))
        labels = [
            layers["slide grades"].get_value(position, world=True)
            for position in [(5, 645), (635, 5), (300, 300)]
        ]
        assert labels == [2, 1, 0]
        assert layers["slide p(many)"].data[0, 2] > 0.5
        assert "many" in panel.legend.text()
        assert user.open_panel("Segment").model_picker.combo_box.findData("grader") == -1
