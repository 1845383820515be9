"""The default model: its runtimes, scale, long cells, blank fields and fine-tuning."""

import json

import cv2
import numpy as np
import pytest
import torch

from napari_fedcell import FedcellError, evaluate, load_model, measure, segment, train
from napari_fedcell.io.generated import generate_cells, write_site
from napari_fedcell.models import store
from napari_fedcell.models.architectures.base import SIZE_CHANNEL
from napari_fedcell.models.built_in import BUILT_IN_MODELS
from napari_fedcell.models.model import Model
from napari_fedcell.models.network import build_network, create_unet_model
from napari_fedcell.segmentation import tiles
from napari_fedcell.segmentation.backends.openvino_backend import OpenVinoBackend, compile_network
from napari_fedcell.segmentation.fragments import merge_fragments
from napari_fedcell.segmentation.masks import Flows
from napari_fedcell.segmentation.segmenter import get_segmenter
from napari_fedcell.segmentation.size_prediction import read_predicted_diameter


@pytest.fixture(scope="module")
def generalist():
    return store.read_verified_model(BUILT_IN_MODELS["generalist"].path)


def test_it_is_the_default_and_ships_in_half_precision(generalist):
    assert load_model().digest == generalist.digest
    assert BUILT_IN_MODELS["generalist"].path.stat().st_size <= 30e6


def test_openvino_and_pytorch_compute_the_same(generalist):
    inputs = np.random.default_rng(0).random((1, 2, 48, 64), np.float32)
    with torch.inference_mode():
        expected = build_network(generalist).eval()(torch.from_numpy(inputs)).numpy()
    np.testing.assert_allclose(compile_network(generalist, use_bfloat16=False)(inputs), expected, atol=5e-3)


def test_weights_of_another_network_are_rejected(generalist):
    weights = dict(generalist.weights)
    del weights["head.bias"]
    with pytest.raises(FedcellError, match=r"mine\.safetensors.*layers differ"):
        Model(generalist.info, weights).validate_weights("mine.safetensors")


@pytest.mark.slow
def test_int8_and_tiles_find_the_same_cells_as_one_float_pass(generalist, monkeypatch):
    image = generate_cells(0, shape=(512, 512), diameter=24)[0]
    tiled = segment(image, generalist, 24, device="cpu")
    network = compile_network(generalist, use_bfloat16=False)
    monkeypatch.setattr(OpenVinoBackend, "select_network", lambda *_: network)
    monkeypatch.setattr(tiles, "MAX_SINGLE_TILE_SIZE_PIXELS", 1024)
    expected = segment(image, generalist, 24, device="cpu")
    assert expected.max() > 100
    assert evaluate(expected, tiled)["ap50"] > 0.97


@pytest.mark.parametrize("diameter", [12, 30, 90])
def test_the_diameter_is_found_at_any_scale(generalist, diameter):
    image, expected = generate_cells(1, shape=(7 * diameter,) * 2, diameter=diameter, style="fluorescence")
    estimate = get_segmenter(generalist, "cpu").estimate_diameter([image[None]])
    assert estimate == pytest.approx(diameter, rel=0.35)
    assert evaluate(expected, segment(image, generalist))["ap50"] > 0.8


def test_one_image_may_hold_cells_that_differ_fivefold(generalist):
    small_image, small_labels = generate_cells(1, shape=(300, 120), diameter=12, style="fluorescence")
    large_image, large_labels = generate_cells(2, shape=(300, 300), diameter=60, style="fluorescence")
    labels = segment(np.hstack([small_image, large_image]), generalist)
    assert evaluate(small_labels, labels[:, :120])["ap50"] > 0.6
    assert evaluate(large_labels, labels[:, 120:])["ap50"] > 0.6


def test_a_small_and_a_large_cell_count_alike_in_the_diameter():
    field = np.zeros((5, 60, 60), np.float32)
    field[2] = -10
    for window, size in ((np.s_[:10, :10], 10), (np.s_[20:, 20:], 40)):
        field[2][window] = 10
        field[SIZE_CHANNEL][window] = np.log(size / 30)
    assert read_predicted_diameter([Flows(field, 30)]) == 20


def test_long_rods_stay_whole_and_keep_their_spindle_index(generalist):
    expected = np.zeros((200, 360), np.int32)
    for label, length in enumerate((60, 130, 220, 300), 1):
        cv2.line(expected, (20, 40 * label - 8), (20 + length, 40 * label + 8), label, 14)
    noise = np.random.default_rng(0).normal(0, 4, expected.shape)
    labels = segment(cv2.GaussianBlur(150.0 * (expected > 0), (0, 0), 1.2) + 20 + noise, generalist)
    assert evaluate(expected, labels)["ap50"] == 1
    mean_index = measure(labels)["spindle_index"].mean()
    assert mean_index == pytest.approx(measure(expected)["spindle_index"].mean(), rel=0.1)


@pytest.mark.parametrize(("mean_count", "sigma"), [(0.2, 0), (3, 0), (200, 0), (200, 2)])
def test_a_blank_field_has_no_cells(generalist, mean_count, sigma):
    field = np.random.default_rng(1).poisson(mean_count, (200, 200)).astype(np.float32)
    assert not segment(cv2.GaussianBlur(field, (0, 0), sigma) if sigma else field, generalist).any()


@pytest.mark.parametrize("seed", range(3))
def test_a_mottled_background_is_not_a_monolayer(generalist, seed):
    rng = np.random.default_rng(seed)
    octaves = [cv2.GaussianBlur(rng.standard_normal((200, 200)), (0, 0), sigma) for sigma in (1, 2, 4, 8, 16)]
    assert not segment(sum(octave / octave.std() for octave in octaves), generalist, 22).any()


@pytest.mark.parametrize(("boundary_logit", "expected_count"), [(-5, 1), (5, 2)])
def test_fragments_are_joined_only_without_an_outline(boundary_logit, expected_count):
    fragments = np.array([[0, 1, 1, 2, 2, 0]] * 3, np.int32)
    labels = merge_fragments(fragments, fragments > 0, np.full(fragments.shape, boundary_logit, np.float32))
    assert labels.max() == expected_count
    assert np.array_equal(labels > 0, fragments > 0)


@pytest.mark.slow
def test_fine_tuning_changes_only_the_trainable_layers(generalist, tmp_path):
    write_site(tmp_path / "labelled", "membrane", count=1, seed=0)
    trained = train(tmp_path / "labelled", tmp_path / "mine.safetensors", epochs=2, crop_size=72)
    architecture = generalist.info.get_architecture()
    changed = {name for name, array in trained.weights.items() if (array != generalist.weights[name]).any()}
    assert changed == {name for name in generalist.weights if architecture.get_learning_rate_factor(name)}
    image, expected = generate_cells(5, shape=(160, 160), diameter=24, style="membrane")
    assert evaluate(expected, segment(image, tmp_path / "mine.safetensors"))["ap50"] > 0.5


@pytest.mark.parametrize(
    ("stored_names", "default", "previous", "expected"),
    [
        (["mine"], "starter", None, "generalist"),
        ([], "starter", None, "starter"),
        (["mine"], "starter", "mine", "starter"),
        (["mine"], "mine", "starter", "mine"),
        (["Generalist"], "Generalist", "starter", "Generalist-2"),
    ],
)
def test_a_default_that_was_chosen_in_version_1_is_kept(stored_names, default, previous, expected):
    model = create_unet_model((4, 4, 4, 4))
    store.add_model(model, "placeholder")
    entry = json.loads(store.get_index_path().read_text())["models"]["placeholder"]
    index = {"format_version": 1, "models": dict.fromkeys(stored_names, entry)}
    store.get_index_path().write_text(json.dumps(index | {"default": default, "previous": previous}))
    assert store.get_default_model_name() == expected
    store.add_model(model, "later")
    assert store.get_default_model_name() == expected
    assert (load_model().digest == model.digest) == (expected not in BUILT_IN_MODELS)
