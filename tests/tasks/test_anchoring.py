"""Replay and damped updates in a federation's rounds."""

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file

from napari_fedcell.datasets.labelled_images import LabelledImage
from napari_fedcell.federation.client.dataset_trainer import DatasetTrainer
from napari_fedcell.federation.protocol.plan import FederationPlan
from napari_fedcell.io.generated import generate_cells
from napari_fedcell.models.model import Model
from napari_fedcell.models.network import build_network
from napari_fedcell.models.store import load_model
from napari_fedcell.tasks.cells import replay
from napari_fedcell.tasks.cells.anchoring import SUBSPACES_PATH, AnchoredTrainer
from napari_fedcell.tasks.cells.task import split_labelled_images
from napari_fedcell.training.loop import Trainer
from napari_fedcell.training.settings import TrainSettings
from napari_fedcell.utils.progress import ignore_progress

SETTINGS = TrainSettings(crop_size=32, batch_size=2, device="cpu")


@pytest.fixture(scope="module")
def generalist():
    return load_model("generalist")


@pytest.fixture(scope="module")
def split():
    """Every second cell is labelled as background, which contradicts the generalist."""
    pixels, labels = generate_cells(0, shape=(128, 128), diameter=24)
    return split_labelled_images(
        [LabelledImage("a.tif", pixels.reshape(-1, 128, 128), labels * (labels % 2))]
    )


@pytest.fixture(scope="module")
def first_steps(split, generalist):
    """By trainer class: the loss, the label fit and the weights after one step."""
    results = {}
    for trainer_class in (Trainer, AnchoredTrainer):
        trainer = trainer_class(split.create_objective(generalist, ignore_progress), generalist, SETTINGS)
        loss = trainer.run_steps(1)
        results[trainer_class] = loss, trainer.objective.compute_label_fit(), trainer.get_weights()
    return results


@pytest.mark.parametrize("crop_size", [16, 96, 104, 512])
def test_a_replayed_crop_has_any_size_that_a_plan_allows(crop_size):
    rng = np.random.default_rng(0)
    crops = torch.stack([replay.sample_replay_crop(crop_size, rng) for _ in range(60)])
    assert crops.shape == (60, 2, crop_size, crop_size)
    assert 0.2 < crops[:, 0].mean() < 0.7
    assert crops[:, 1].median() == 0  # most images have one channel


def test_the_replay_gradient_is_zero_until_the_output_drifts(generalist):
    inputs = replay.sample_replay_crop(32, np.random.default_rng(0))[None]
    network = build_network(generalist)
    (unchanged,) = torch.autograd.grad(replay.compute_replay_loss(network, inputs), network.head.bias)
    network.head.bias.data += 1
    (shifted,) = torch.autograd.grad(replay.compute_replay_loss(network, inputs), network.head.bias)
    assert (shifted >= 0).all()
    assert unchanged.norm() < 1e-3 * shifted.norm()


def test_the_loss_and_the_label_fit_describe_only_the_labs_images(first_steps):
    assert first_steps[AnchoredTrainer][:2] == first_steps[Trainer][:2]


def test_the_subspaces_are_those_of_the_shipped_weights(generalist):
    with safe_open(SUBSPACES_PATH, "numpy") as subspace_file:
        assert subspace_file.metadata() == {"model": generalist.digest}


def test_every_trained_matrix_has_a_subspace_that_keeps_part_of_each_direction(generalist):
    get_rate_factor = generalist.info.get_architecture().get_learning_rate_factor
    subspaces = load_file(SUBSPACES_PATH)
    assert set(subspaces) == {
        name for name, weight in generalist.weights.items() if weight.ndim > 1 and get_rate_factor(name)
    }
    for basis in subspaces.values():
        assert 0 < np.linalg.norm(basis.astype(np.float32), 2) < 1


@pytest.mark.parametrize("name", ["stages.2.blocks.4.mlp.fc2.weight", "decoder.1.conv1.weight"])
def test_a_step_is_damped_along_the_first_principal_input(first_steps, generalist, name):
    direction = load_file(SUBSPACES_PATH)[name][:, 0].astype(np.float32)
    fractions = {}
    for trainer_class, (_, _, weights) in first_steps.items():
        delta = (weights[name] - generalist.weights[name].astype(np.float32)).reshape(-1, len(direction))
        fractions[trainer_class] = np.linalg.norm(delta @ direction) / np.linalg.norm(delta)
    assert 0 < fractions[AnchoredTrainer] < 0.3 * fractions[Trainer]


@pytest.mark.slow
def test_an_anchored_round_changes_less_on_other_images(split, generalist):
    other_image = generate_cells(7, shape=(96, 96), diameter=24)[0].reshape(96, 96).astype(np.float32)
    inputs = torch.zeros(1, 2, 96, 96)
    inputs[0, 0] = torch.from_numpy(1 - (other_image - other_image.min()) / np.ptp(other_image))
    expected = build_network(generalist)(inputs)[0, 2].sigmoid()
    errors = {}
    for is_anchored in (False, True):
        plan = FederationPlan(rounds=1, crop_size=48, anchoring=is_anchored)
        weights = DatasetTrainer(split, "cpu").train_steps(generalist, plan, 1, 12, ignore_progress).weights
        predicted = build_network(Model(generalist.info, weights))(inputs)[0, 2].sigmoid()
        errors[is_anchored] = (predicted - expected).abs().mean().item()
    assert errors[True] < 0.8 * errors[False]


def test_other_networks_are_not_anchored(split):
    trainer = DatasetTrainer(split, "cpu").get_trainer(load_model("starter"), FederationPlan())
    assert not isinstance(trainer, AnchoredTrainer)
