"""The mechanism of differentially private training: sampling, clipping and noise."""

import numpy as np
import pytest
import torch
from federation_harness import create_tiny_model
from scipy import stats

from napari_fedcell.datasets.labelled_images import LabelledImage
from napari_fedcell.io.generated import generate_cells
from napari_fedcell.tasks.cells.objective import CellObjective
from napari_fedcell.training.private_loop import PrivateTrainer, sample_secure_normal
from napari_fedcell.training.settings import TrainSettings

SETTINGS = TrainSettings(batch_size=2, crop_size=16, device="cpu")
MODEL = create_tiny_model()


class ScaledObjective(CellObjective):
    def __init__(self, loss_factor=1.0):
        image, labels = generate_cells(0, shape=(48, 48), count=2)
        super().__init__([LabelledImage("a", image[None], labels)], MODEL)
        self.loss_factor = loss_factor

    def compute_loss(self, outputs, targets):
        return self.loss_factor * super().compute_loss(outputs, targets)


def compute_noisy_sum(trainer):
    trainer.network.eval()
    trainer._compute_step_gradients()
    return torch.cat([parameter.grad.flatten() for parameter in trainer._parameters]).numpy()


@pytest.mark.parametrize(("loss_factor", "expected_norm"), [(1e12, 1), (1, 1), (0, 0), (float("nan"), 0)])
def test_one_source_adds_a_norm_of_at_most_one(loss_factor, expected_norm):
    trainer = PrivateTrainer([ScaledObjective(loss_factor)], MODEL, SETTINGS, 1, noise_multiplier=0)

    assert np.linalg.norm(compute_noisy_sum(trainer)) == pytest.approx(expected_norm, abs=1e-5)


def test_a_step_without_sources_has_the_full_noise():
    trainer = PrivateTrainer([ScaledObjective()], MODEL, SETTINGS, sample_rate=0, noise_multiplier=3)

    noise = np.concatenate([compute_noisy_sum(trainer) for _ in range(50)])

    assert stats.kstest(noise, stats.norm(0, 3).cdf).pvalue > 1e-9
    assert len(np.unique(noise)) > 0.99 * len(noise)


def test_no_seed_reproduces_the_noise():
    def sample_after_seeding():
        np.random.seed(0)
        torch.manual_seed(0)
        return sample_secure_normal(4).tolist()

    assert sample_after_seeding() != sample_after_seeding()


def test_each_source_is_sampled_independently(monkeypatch):
    trainer = PrivateTrainer([ScaledObjective()] * 20, MODEL, SETTINGS, 0.25, noise_multiplier=1)
    counts = []

    def count_source(objective):
        counts[-1] += 1
        return 0

    monkeypatch.setattr(trainer, "_compute_clipped_gradient", count_source)
    for _ in range(300):
        counts.append(0)
        compute_noisy_sum(trainer)

    assert np.mean(counts) == pytest.approx(20 * 0.25, abs=0.7)
    assert np.var(counts) == pytest.approx(20 * 0.25 * 0.75, abs=1.9)


def test_only_the_selected_parameters_change_and_no_state_or_loss_remains():
    trainer = PrivateTrainer([ScaledObjective()], MODEL, SETTINGS, 1, noise_multiplier=1)

    loss = trainer.run_steps(2)

    weights = trainer.get_weights()
    changed_names = {name for name in weights if not np.array_equal(weights[name], MODEL.weights[name])}
    assert changed_names == {name for name in weights if name.endswith(".bias")}
    assert loss == 0
    assert trainer.get_optimiser_state() == {}
    assert trainer.get_squared_gradients() == {}
