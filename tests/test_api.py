"""The Python API and the commands that mirror it."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import tifffile

from napari_fedcell import FedcellError, evaluate, load_model, measure, segment
from napari_fedcell.io.generated import generate_cells, write_site

IMAGE, TRUTH = generate_cells(0, shape=(128, 160), diameter=24)


def test_the_api_and_the_commands_agree(tmp_path, fedcell):
    tifffile.imwrite(tmp_path / "a_img.tif", IMAGE)
    tifffile.imwrite(tmp_path / "a_masks.tif", TRUTH)
    output_path = tmp_path / "out"
    assert fedcell("segment", tmp_path, "--out", output_path, "--pixel-size", 0.5).returncode == 0
    labels = segment(IMAGE)
    np.testing.assert_array_equal(labels, tifffile.imread(output_path / "a_masks.tif"))
    np.testing.assert_array_equal(labels, segment(tmp_path / "a_img.tif"))
    for cells in (measure(labels, 0.5), measure(output_path / "a_masks.tif"), measure(output_path)):
        np.testing.assert_allclose(cells["area"], pd.read_csv(output_path / "cells.csv")["area"])
    scores = json.loads(fedcell("evaluate", tmp_path, output_path, "--json").stdout)
    assert scores == pytest.approx(evaluate(TRUTH, labels)) == evaluate(tmp_path, output_path)
    assert scores["ap50"] > 0.8


def test_bit_depth_and_channel_order_do_not_change_the_cells():
    labels = segment(IMAGE)
    for equivalent in (IMAGE.astype(np.uint16) * 257, IMAGE * np.float32(1e-4 / 255)):
        assert evaluate(labels, segment(equivalent))["ap90"] == 1
    two_channels = np.stack([IMAGE, IMAGE[::-1]])
    np.testing.assert_array_equal(segment(two_channels), segment(np.moveaxis(two_channels, 0, -1)))
    np.testing.assert_array_equal(segment(two_channels[::-1], channels=1), labels)


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({"diameter": -3}, "diameter: give 'auto' or 4 to 1000"),
        ({"model": "cyto9"}, "cyto9"),
        ({"channels": 2}, "channel"),
        ({"treshold": 1}, "treshold"),
    ],
)
def test_a_wrong_argument_is_named(options, expected_text):
    with pytest.raises(FedcellError, match=expected_text):
        segment(IMAGE, **options)


def test_several_images_are_never_taken_for_one(tmp_path):
    with tifffile.TiffWriter(tmp_path / "wells.ome.tif") as file:
        file.write(np.zeros((40, 40), np.uint8))
        file.write(IMAGE)
    for source, expected_text in [
        ([IMAGE] * 3, "one image"),
        (np.stack([IMAGE] * 5), "axes"),
        (tmp_path / "wells.ome.tif", "scene=1"),
    ]:
        with pytest.raises(FedcellError, match=expected_text):
            segment(source)
    assert segment(tmp_path / "wells.ome.tif", scene=1, channels=np.int64(0)).shape == IMAGE.shape


def test_a_repaired_pixel_is_reported():
    with pytest.warns(UserWarning, match="NaN"):
        assert segment(np.where(IMAGE.min() == IMAGE, np.nan, IMAGE)).any()


@pytest.mark.parametrize("size", [0.5, [0.5], (0.5, 0.5), np.array([0.5, 0.5])])
def test_a_pixel_size_may_be_given_in_any_form(size):
    np.testing.assert_allclose(measure(TRUTH, size)["area"], measure(TRUTH)["area"] / 4)


def test_the_train_command_checks_trains_and_scores(tmp_path, fedcell):
    site = tmp_path / "site"
    write_site(site, "phase", 5, seed=0, shape=(96, 96))
    tifffile.imwrite(site / "unlabelled.tif", IMAGE)
    output_path = tmp_path / "new" / "mine.safetensors"
    result = fedcell("train", site, "--out", output_path, "--epochs", 1)
    assert result.returncode == 0, result.stderr
    for expected_text in (
        "5 images with",
        "Left out, without masks: unlabelled.tif",
        "held-out cells (95% interval",
    ):
        assert expected_text in result.stdout
    assert load_model(output_path).info.name == "mine"
    assert "ap50" in load_model(output_path).info.lineage[-1].scores

    rejected = fedcell("train", site, "--out", output_path, "--epochs", 0)
    assert rejected.returncode == 1
    assert "epochs" in rejected.stderr


@pytest.mark.process
@pytest.mark.parametrize(
    ("code", "forbidden_modules"),
    [
        ("import napari_fedcell.cli", {"numpy", "pydantic", "torch", "flwr", "cv2", "napari", "qtpy"}),
        (
            "import numpy, napari_fedcell as f; f.segment(numpy.eye(32), device='cpu')",
            {"torch", "flwr", "napari", "qtpy", "openvino_telemetry"},
        ),
    ],
)
def test_nothing_heavy_is_imported_without_need(code, forbidden_modules):
    listing = f"{code}; import sys; print(*(name for name, module in sys.modules.items() if module))"
    loaded = subprocess.run(
        [sys.executable, "-c", listing], capture_output=True, text=True, check=True
    ).stdout
    assert not forbidden_modules & set(loaded.split())
