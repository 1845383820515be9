import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from drawn_cells import create_five_cell_labels

from napari_fedcell import evaluate
from napari_fedcell.errors import FedcellError
from napari_fedcell.io.masks import write_masks
from napari_fedcell.io.rois import write_rois
from napari_fedcell.measurement.evaluation import evaluate_directories
from napari_fedcell.measurement.metrics import METRIC_NAMES
from napari_fedcell.measurement.morphology import filter_border_cells, measure_cells
from napari_fedcell.measurement.shape_bias import SHAPE_BIAS_NAMES, compute_shape_bias

REFERENCE = Path(__file__).parent / "reference"
EXPECTED = json.loads((REFERENCE / "expected.json").read_text())
CELLS = create_five_cell_labels()
PERFECT = dict.fromkeys(METRIC_NAMES, 1.0) | {"count_error": 0.0}
NO_BIAS = dict.fromkeys(SHAPE_BIAS_NAMES, 0.0)


def select_metrics(scores):
    return {name: scores[name] for name in METRIC_NAMES}


def select_bias(scores):
    return {name: scores[name] for name in SHAPE_BIAS_NAMES}


def draw_lines(*lengths):
    """A line of n pixels has spindle index sqrt(n² - 1). One more line touches the border."""
    labels = np.zeros((12, 12), np.int32)
    labels[0] = 99
    for label, length in enumerate(lengths, start=1):
        labels[2 * label, 1 : 1 + length] = label
    return labels


def test_every_metric_agrees_with_hovernet_and_cellpose():
    evaluation = evaluate_directories(REFERENCE / "truth", REFERENCE / "predicted")
    scores = evaluation.scores | {"mean": evaluation.mean_scores}
    assert scores.keys() == EXPECTED.keys()
    for case, expected in EXPECTED.items():
        assert select_metrics(scores[case]) == pytest.approx(expected, abs=1e-5)
    assert tuple(evaluation.mean_scores) == METRIC_NAMES + SHAPE_BIAS_NAMES


def test_frames_are_scored_separately_and_outlines_take_the_other_masks_size(tmp_path):
    write_masks(tmp_path / "truth/series_masks.tif", np.stack([CELLS, CELLS]), axes="TYX")
    write_masks(tmp_path / "predicted/series_masks.tif", np.stack([CELLS, (6 - CELLS) % 6]), axes="TYX")
    write_rois(tmp_path / "truth/still_rois.zip", CELLS)
    write_masks(tmp_path / "predicted/still_masks.tif", CELLS)
    assert evaluate_directories(tmp_path / "truth", tmp_path / "predicted").scores == {
        "series": PERFECT | NO_BIAS,
        "still": PERFECT | NO_BIAS,
    }


def test_directories_with_nothing_in_common_are_refused(tmp_path):
    with pytest.raises(FedcellError, match="has no masks"):
        evaluate_directories(REFERENCE / "truth", tmp_path)
    write_masks(tmp_path / "other_masks.tif", CELLS)
    with pytest.raises(FedcellError, match="'case1' and 'other'"):
        evaluate_directories(REFERENCE / "truth", tmp_path)


def test_the_command_prints_means_and_ignores_images(fedcell, tmp_path):
    truth = shutil.copytree(REFERENCE / "truth", tmp_path / "truth")
    (truth / "case1_img.png").write_bytes(b"never opened")
    result = fedcell("evaluate", truth, REFERENCE / "predicted", "--json")
    assert result.returncode == 0
    assert select_metrics(json.loads(result.stdout)) == pytest.approx(EXPECTED["mean"], abs=1e-5)


def test_the_command_scores_the_rest_and_lists_bad_files(fedcell, tmp_path):
    predicted = shutil.copytree(REFERENCE / "predicted", tmp_path / "predicted")
    (predicted / "case1_masks.png").write_bytes(b"broken")
    (predicted / "case2_masks.png").unlink()
    (predicted / "case3_masks.png").unlink()
    write_masks(predicted / "case3_masks.tif", CELLS)
    result = fedcell("evaluate", REFERENCE / "truth", predicted, "--table", tmp_path / "scores.csv")
    assert result.returncode == 1
    for line, cause in zip(
        result.stderr.splitlines(), ("damaged", "no prediction", "differ in size"), strict=True
    ):
        assert cause in line
    assert pd.read_csv(tmp_path / "scores.csv")["image"].tolist() == ["case4", "case5", "case6"]


def test_the_shape_bias_is_pooled_over_cells_that_do_not_touch_the_border(fedcell, tmp_path):
    pairs = {"a": (draw_lines(8), draw_lines(2)), "b": (draw_lines(2, 4, 6), draw_lines(2, 4, 7))}
    true_indices = np.sqrt(np.square([8, 2, 4, 6]) - 1)
    predicted_indices = np.sqrt(np.square([2, 2, 4, 7]) - 1)
    index_bias = predicted_indices.mean() / true_indices.mean() - 1
    expected = pytest.approx({"spindle_index_bias": index_bias, "elongated_fraction_bias": 2 / 4 - 3 / 4})
    image_biases = [predicted_indices[rows].sum() / true_indices[rows].sum() - 1 for rows in ([0], [1, 2, 3])]
    assert compute_shape_bias(pairs.values()) == expected
    directories = [tmp_path / "truth", tmp_path / "predicted"]
    for name, pair in pairs.items():
        for directory, labels in zip(directories, pair, strict=True):
            write_masks(directory / f"{name}_masks.tif", labels)
    assert select_bias(evaluate(*directories)) == expected
    assert evaluate(*pairs["a"])["spindle_index_bias"] == pytest.approx(image_biases[0])
    result = fedcell("evaluate", *directories, "--json", "--table", tmp_path / "scores.csv")
    assert select_bias(json.loads(result.stdout)) == expected
    assert list(pd.read_csv(tmp_path / "scores.csv")["spindle_index_bias"]) == pytest.approx(image_biases)


def test_the_shape_bias_of_a_time_lapse_file_uses_its_frames_and_calibration(tmp_path):
    truth = np.stack([CELLS, np.roll(CELLS, 2, axis=1)])
    predicted = truth * (truth != 2)
    options = {"axes": "TYX", "pixel_size": {"Y": 0.5, "X": 0.25}}
    paths = [tmp_path / "truth.tif", tmp_path / "predicted.tif"]
    means = []
    for path, labels in zip(paths, (truth, predicted), strict=True):
        write_masks(path, labels, **options)
        means.append(filter_border_cells(measure_cells(labels, **options))["spindle_index"].mean())
    assert evaluate(*paths)["spindle_index_bias"] == pytest.approx(means[1] / means[0] - 1)


def test_the_shape_bias_without_cells_is_null_in_json(fedcell, tmp_path):
    write_masks(tmp_path / "truth" / "a_masks.tif", CELLS)
    write_masks(tmp_path / "predicted" / "a_masks.tif", CELLS * 0)
    result = fedcell("evaluate", tmp_path / "truth", tmp_path / "predicted", "--json")
    assert select_bias(json.loads(result.stdout)) == dict.fromkeys(SHAPE_BIAS_NAMES)
