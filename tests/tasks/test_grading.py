import json

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
from drawn_tissue import generate_tissue_tile, write_slide, write_tissue_tiles

from napari_fedcell import FedcellError, load_model
from napari_fedcell.tasks.grading.network import GradingSettings
from napari_fedcell.tasks.grading.objective import GradingObjective, TissueTile
from napari_fedcell.tasks.grading.statistics import build_grading_sections
from napari_fedcell.tasks.prediction import predict_files
from napari_fedcell.tasks.registry import load_task
from napari_fedcell.training.settings import TrainSettings


def test_a_trained_model_grades_new_images_and_each_tile_of_a_slide(grading_model, fedcell, tmp_path):
    write_tissue_tiles(tmp_path, range(50, 53))
    inputs = [tmp_path / "few", tmp_path / "many", write_slide(tmp_path / "=slide.tif")]
    output_directory = tmp_path / "out"
    result = fedcell("predict", *inputs, "--model", grading_model, "--out", output_directory)
    assert result.returncode == 0
    assert "not diagnosis" in result.stdout
    table = pd.read_csv(output_directory / "predictions.csv")
    tiles = pd.read_csv(output_directory / "=slide_tiles.csv")
    assert list(table["grade"][:6]) == ["few"] * 3 + ["many"] * 3
    assert table["image"][6] == "'=slide"
    assert tiles[["x", "y", "grade"]].to_numpy().tolist() == [[640, 0, "many"], [0, 320, "few"]]
    assert (output_directory / "=slide_grades.png").exists()
    model = load_model(grading_model)
    assert model.info.lineage[-1].settings["learning_rate"] == 3e-3
    assert "encoder.safetensors" not in model.info.model_dump_json()
    other_model = type(model)(model.info, model.weights | {"head.4.bias": np.ones(2, np.float32)})
    with pytest.raises(FedcellError, match="another model"):
        predict_files(inputs, output_directory, other_model)


def test_both_streams_start_from_the_pretrained_weights(small_network):
    model = load_task("grading").create_model(small_network | {"classes": ["a", "b"]}, 0)
    expected = safetensors.numpy.load_file(small_network["encoder_file"])["conv1.0.weight"]
    assert all(np.array_equal(model.weights[f"streams.{n}.conv1.0.weight"], expected) for n in (0, 1))


def test_a_failed_download_is_an_error(grades, fedcell, tmp_path):
    arguments = ("train", grades, "--task", "grading", "--out", tmp_path / "m.safetensors")
    result = fedcell(*arguments, HF_HOME=str(tmp_path), HF_HUB_CACHE=str(tmp_path))
    assert result.returncode == 1
    assert "pretrained weights of resnetrs50.tf_in1k" in result.stderr
    assert not (tmp_path / "m.safetensors").exists()


@pytest.mark.parametrize(
    "encoder", ["hf-hub:someone/resnet18", "local-dir:/resnet18", "vit_huge_patch14_224"]
)
def test_a_server_can_name_only_resnets(encoder):
    with pytest.raises(FedcellError, match="encoder"):
        load_task("grading").create_model_info({"encoder": encoder, "classes": ["a", "b"]}, ())


def test_a_rare_class_is_sampled_as_often_and_labels_are_mixed():
    settings = GradingSettings(classes=("a", "b", "c"), sizes=(32,), stain="none")
    objective = GradingObjective(
        [TissueTile(generate_tissue_tile(0, size=32))] * 20, [0] * 19 + [2], settings
    )
    rng = np.random.default_rng(0)
    targets = torch.stack(
        [objective.sample_example(0, TrainSettings(), rng, torch.device("cpu"))[1] for _ in range(300)]
    )
    assert np.allclose(targets.mean(0), (0.5, 0, 0.5), atol=0.08)
    assert np.allclose(targets.sum(1), 1)
    assert 0.05 < ((targets[:, 0] > 0.1) & (targets[:, 0] < 0.9)).float().mean() < 0.3


def test_the_scores_of_a_known_confusion():
    rows = {"truth": list("aaaabbc"), "predicted": list("aaabbba"), "magnification": ["4x"] * 4 + ["40x"] * 3}
    scores = pd.DataFrame(rows | {"model": "m", "site": "s", "case": range(7)})
    sections = build_grading_sections(scores.assign(accuracy=1.0 * (scores["truth"] == scores["predicted"])))
    overall = json.loads(sections["f1"].table.to_json(orient="values"))
    assert overall[0][1:] == pytest.approx([5 / 7, (0.75 + 0.8) / 3, (4 * 0.75 + 2 * 0.8) / 7])
    assert overall[1][1] == pytest.approx(4 / 7)
    assert sections["confusion"].table.iloc[:, 2:].to_numpy().tolist() == [[3, 1, 0], [0, 2, 0], [1, 0, 0]]
    assert list(sections["classes"].table["recall"]) == [0.75, 1, 0]
    assert list(sections["magnifications"].table["accuracy"]) == pytest.approx([0.75, 2 / 3])
