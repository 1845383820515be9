import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from napari_fedcell import load_model
from napari_fedcell.datasets.labelled_images import LabelledImage
from napari_fedcell.io.generated import generate_cells
from napari_fedcell.measurement.metrics import compute_metrics
from napari_fedcell.models.network import (
    choose_training_layout,
    create_unet_model,
    make_norm_inputs_contiguous,
)
from napari_fedcell.tasks.cells.folds import create_folds
from napari_fedcell.tasks.cells.scoring import PairedPredictions, count_reviewed_cells
from napari_fedcell.tasks.cells.task import split_labelled_images
from napari_fedcell.tasks.local_training import train_model
from napari_fedcell.training.settings import TrainSettings


def compare_hits(*images):
    """Each image is (cell count, cells that the baseline finds, cells that the candidate finds)."""
    predictions = PairedPredictions()
    for cell_count, before, after in images:
        truth = np.arange(1, cell_count + 1)[None]
        predictions.add_labels(truth, truth * (truth <= before), truth * (truth <= after))
    return predictions.compare_models()


def generate_image(seed):
    pixels, labels = generate_cells(seed, shape=(96, 96), diameter=16)
    return LabelledImage(f"image{seed}", pixels[None], labels)


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        ([(9, 5, 9)], False),
        ([(9, 0, 9)], False),
        ([(12, 8, 12)], False),
        ([(12, 1, 11)], True),
        ([(100, 80, 82)], False),
        ([(100, 60, 85)], True),
        ([(100, 50, 90), (100, 70, 50)], False),
    ],
)
def test_better_requires_evidence(images, expected):
    comparison = compare_hits(*images)
    assert comparison.is_better == expected
    assert ("is better" in comparison.describe()) == expected
    assert f"{sum(image[0] for image in images)} held-out cells (95% interval" in comparison.describe()


def test_better_outlines_count_when_both_models_find_every_cell():
    truth = np.arange(1, 21).repeat(3)[None]
    predictions = PairedPredictions()
    predictions.add_labels(truth, truth * (np.arange(60) % 3 > 0), truth)
    assert predictions.compare_models().score_title == "AP75"
    assert predictions.compare_models().is_better


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 1000))
def test_comparison_reports_the_ap50_of_evaluate(seed):
    labels = np.random.default_rng(seed).integers(0, 6, (3, 1, 8))
    labels[0, 0, 0] = 1
    labels = np.pad(labels, ((0, 0), (1, 1), (1, 1)))  # without zeros, the commonest label is background
    predictions = PairedPredictions()
    predictions.add_labels(*labels)
    comparison = predictions.compare_models()
    assert comparison.before == pytest.approx(compute_metrics(labels[0], labels[1])["ap50"])
    assert comparison.after == pytest.approx(compute_metrics(labels[0], labels[2])["ap50"])


def test_folds_of_one_image_share_no_pixel():
    image = generate_image(0)
    folds = create_folds([image])
    for fold in folds:
        assert not (fold.training[0].region & fold.validation[0].region).any()
    assert sum(count_reviewed_cells(fold.validation) for fold in folds) == image.areas.size


def test_copies_of_an_image_do_not_validate_each_other():
    image = generate_image(0)
    folds = create_folds([image, replace(image, name="copy"), generate_image(1)])
    assert len(folds) == 2
    for fold in folds:
        assert not {item.checksum for item in fold.training} & {item.checksum for item in fold.validation}


@pytest.mark.parametrize("image_count", [1, 5])
@pytest.mark.slow
def test_few_images_all_train_and_all_validate(image_count):
    images = [generate_image(seed) for seed in range(image_count)]
    train_settings = TrainSettings(epochs=1, crop_size=128, device="cpu")
    result = train_model(
        split_labelled_images(images), create_unet_model((4, 4, 4, 4)), train_settings, name="new"
    )
    assert result.comparison.sample_count == count_reviewed_cells(images)
    assert len(result.model.info.learned) == image_count
    assert not result.comparison.is_better


@pytest.mark.slow
def test_the_summary_gives_the_spindle_index_bias_and_the_model_does_not():
    images = [generate_image(seed) for seed in range(2)]
    train_settings = TrainSettings(epochs=1, crop_size=192, batch_size=1, learning_rate=1e-6, device="cpu")
    result = train_model(split_labelled_images(images), load_model("starter"), train_settings, name="new")
    assert "mean spindle index" in result.format_summary()
    assert b"spindle" not in result.model.to_bytes()


def test_masks_that_are_twice_as_long_have_a_positive_spindle_index_bias():
    truth = np.zeros((120, 40), int)
    predicted = np.zeros_like(truth)
    for label in range(1, 11):
        truth[10 * label : 10 * label + 8, 5:13] = label
        predicted[10 * label : 10 * label + 8, 5:21] = label
    predictions = PairedPredictions()
    predictions.add_labels(truth, truth, predicted)
    (note,) = predictions.summarise_evaluation().notes
    assert float(re.search(r"by (\S+)% from that of 10 labelled cells", note)[1]) == pytest.approx(100, abs=2)


def test_batch_norm_gets_contiguous_input_on_mps():
    network = torch.nn.BatchNorm2d(3)
    assert choose_training_layout(network, torch.device("mps")) == torch.contiguous_format
    assert choose_training_layout(network, torch.device("cpu")) == torch.channels_last
    make_norm_inputs_contiguous(network)
    assert network(torch.rand(2, 4, 4, 3).permute(0, 3, 1, 2)).is_contiguous()
