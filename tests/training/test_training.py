import dataclasses

import numpy as np
import pytest
import tifffile
import torch
from drawn_cells import create_ellipse_mask

from napari_fedcell import FedcellError, load_model, segment, train
from napari_fedcell.batch.runner import segment_files
from napari_fedcell.datasets.labelled_images import LabelledImage, describe_labelled_images, split_validation
from napari_fedcell.errors import Cancelled
from napari_fedcell.io.generated import generate_cells, write_site
from napari_fedcell.measurement.metrics import compute_metrics
from napari_fedcell.models.model import is_running_statistic
from napari_fedcell.models.network import create_unet_model
from napari_fedcell.segmentation.settings import SegmentSettings
from napari_fedcell.segmentation.targets import compute_target_flows
from napari_fedcell.tasks.cells.loading import CellDatasetLoader, load_labelled_images
from napari_fedcell.tasks.cells.objective import CellObjective
from napari_fedcell.tasks.cells.task import split_labelled_images
from napari_fedcell.tasks.local_training import train_model, train_on_directory
from napari_fedcell.training.loop import Trainer, TrainProgress
from napari_fedcell.training.settings import TrainSettings

QUICK_SETTINGS = TrainSettings(epochs=1, crop_size=64, batch_size=4, device="cpu")
CPU = torch.device("cpu")


@pytest.fixture
def tiny_model():
    return create_unet_model((4, 4, 4, 4))


def generate_images(image_count, **options):
    pairs = [
        generate_cells(seed, **{"shape": (96, 96), "diameter": 24} | options) for seed in range(image_count)
    ]
    return [LabelledImage(str(index), image[None], labels) for index, (image, labels) in enumerate(pairs)]


def train_weights(images, model, steps=3, **changes):
    trainer = Trainer(CellObjective(images, model), model, QUICK_SETTINGS.model_copy(update=changes))
    trainer.run_steps(steps)
    return trainer.get_weights()


def are_weights_equal(first_weights, second_weights):
    return all(np.array_equal(first_weights[name], second_weights[name]) for name in first_weights)


@pytest.mark.slow
def test_training_improves_on_an_unfamiliar_contrast():
    *images, unseen = generate_images(9, style="dic")
    events = []
    starter = load_model("starter")
    settings = QUICK_SETTINGS.model_copy(update={"epochs": 4})
    result = train_model(split_labelled_images(images), starter, settings, name="dic", progress=events.append)
    steps = [event for event in events if isinstance(event, TrainProgress)]
    assert [step.done for step in steps] == list(range(1, 97))
    assert result.comparison.sample_count == sum(image.areas.size for image in images)
    before, after = (
        compute_metrics(unseen.labels, segment(unseen.plane[0], m))["pq"] for m in (starter, result.model)
    )
    assert result.comparison.is_better
    assert after > before + 0.1
    assert result.model.info.lineage[-1].parent == starter.digest


def test_a_seed_repeats_a_run(tiny_model):
    first, again, other = (train_weights(generate_images(2), tiny_model, seed=seed) for seed in (1, 1, 2))
    assert are_weights_equal(first, again)
    assert not are_weights_equal(first, other)


@pytest.mark.parametrize("frozen", [True, False])
def test_statistics_move_only_if_unfrozen(tiny_model, frozen):
    statistics = {name: array for name, array in tiny_model.weights.items() if is_running_statistic(name)}
    assert (
        are_weights_equal(statistics, train_weights(generate_images(1), tiny_model, freeze_statistics=frozen))
        == frozen
    )


@pytest.mark.slow
def test_fedprox_holds_the_weights_near_their_start(tiny_model):
    def measure_drift(mu):
        weights = train_weights(generate_images(1), tiny_model, steps=12, proximal_mu=mu)
        return sum(np.square(weights[name] - start).sum() for name, start in tiny_model.weights.items())

    assert measure_drift(100) < measure_drift(0) / 2


@pytest.mark.parametrize("seed", range(4))
def test_augmented_flows_are_those_of_the_augmented_cell(tiny_model, seed):
    labels = create_ellipse_mask((90, 110), (45, 55), (9, 20), 20).astype(np.int32)
    pixels = labels * 9.0
    pixels[20, 20:23] = (1, 2, 3)  # a binary image would be rendered with a texture
    objective = CellObjective([LabelledImage("", pixels[None], labels)], tiny_model)
    settings = QUICK_SETTINGS.model_copy(update={"crop_size": 160})
    inputs, targets = (
        part.numpy() for part in objective.sample_example(0, settings, np.random.default_rng(seed), CPU)
    )
    cell = targets[2] > 0.5
    assert np.array_equal(inputs[0] > 0.5, cell)
    assert 0.5 < cell.sum() / (np.pi * 15**2) < 1.6
    assert (targets[:2] * compute_target_flows(cell)).sum(0)[cell].mean() > 0.85


def test_nothing_outside_the_marked_region_has_a_gradient(tiny_model):
    (image,) = generate_images(1, shape=(192, 192))
    region = np.zeros(image.labels.shape, bool)
    region[:90, :90] = True
    inside = np.isin(image.labels, image.labels[region])
    objective = CellObjective(
        [dataclasses.replace(image, labels=image.labels * inside, region=region)], tiny_model
    )
    targets = torch.stack(
        [
            objective.sample_example(0, QUICK_SETTINGS, np.random.default_rng(seed), CPU)[1]
            for seed in range(8)
        ]
    )
    outputs = torch.zeros(8, 3, 64, 64, requires_grad=True)
    objective.compute_loss(outputs, targets).backward()
    has_gradient = outputs.grad.abs().sum(1) > 0
    outside = targets[:, 3] > 0
    assert outside.any()
    assert has_gradient.any()
    assert not (has_gradient & outside).any()


def test_single_cells_and_a_confirmed_empty_image_all_train(tiny_model):
    images = generate_images(3, count=1)
    images.append(LabelledImage("glass", images[0].plane * 0 + 9, images[0].labels * 0))
    objective = CellObjective(images, tiny_model)
    assert objective.sample_count == 4
    assert 10 < objective.diameter < 40
    assert np.isfinite(Trainer(objective, tiny_model, QUICK_SETTINGS).run_steps(2))
    assert "No cells, so taught as all background: glass." in describe_labelled_images(images, [])


@pytest.mark.parametrize(("count", "held_out"), [(4, 0), (5, 1), (20, 4)])
def test_images_are_held_out_from_five_up(count, held_out):
    training, validation = split_validation(generate_images(count, shape=(48, 48)))
    assert (len(training), len(validation)) == (count - held_out, held_out)


@pytest.mark.slow
def test_the_diameter_follows_the_model(tmp_path, tiny_model):
    write_site(tmp_path / "site", "phase", 1, seed=0, shape=(300, 300), diameter=60)
    train(tmp_path / "site", tmp_path / "m.safetensors", tiny_model, epochs=1)
    assert load_model(tmp_path / "m.safetensors").info.trained_diameter == pytest.approx(60, rel=0.2)


def test_predictions_train_only_once_a_user_has_changed_them(tmp_path):
    for image in generate_images(2):
        tifffile.imwrite(tmp_path / f"{image.name}.tif", image.plane[0])
    segment_files([tmp_path], tmp_path, load_model(), SegmentSettings(diameter=24))
    with pytest.raises(FedcellError, match="nobody has reviewed"):
        load_labelled_images(tmp_path)
    tifffile.imwrite(tmp_path / "1_masks.tif", image.labels)
    loader = CellDatasetLoader(tmp_path)
    assert [loaded.name for loaded in loader.load_images()] == ["1"]
    assert loader.warnings == ["Left out, as predictions that nobody has reviewed: 0_masks.tif."]


@pytest.mark.slow
def test_training_a_model_in_place_keeps_the_old_one_and_names_the_channels(tmp_path, tiny_model):
    (image,) = generate_images(1)
    lines = []
    tifffile.imwrite(tmp_path / "a.tif", np.stack([[image.plane[0]] * 2] * 5))
    tifffile.imwrite(tmp_path / "a_masks.tif", np.stack([image.labels] * 5))
    output_path = tmp_path / "m.safetensors"
    tiny_model.write_file(output_path)
    train_on_directory(
        tmp_path,
        tiny_model,
        QUICK_SETTINGS,
        output_path=output_path,
        channels=(1,),
        axes="TCYX",
        on_data_described=lines.extend,
    )
    assert (
        load_model(tmp_path / "m-previous.safetensors").digest
        == tiny_model.digest
        != load_model(output_path).digest
    )
    assert lines[0].startswith("5 images")
    assert lines[-1] == "Of the channels 0, 1, it uses cells: 1."


def test_an_edit_counts_despite_stale_flow_files(tmp_path):
    write_site(tmp_path, "phase", 1, seed=0, shape=(96, 96))
    tifffile.imwrite(tmp_path / "generated_000_flows.tif", np.ones((5, 96, 96), np.float32))
    masks = tmp_path / "generated_000_masks.tif"
    edited = tifffile.imread(masks)
    edited[edited == 1] = 0
    tifffile.imwrite(masks, edited)
    (image,) = load_labelled_images(tmp_path)
    np.testing.assert_array_equal(image.labels, edited)


@pytest.mark.parametrize("error_type", [Cancelled, FedcellError])
def test_a_cancel_or_a_nan_loss_leaves_the_old_model(tmp_path, tiny_model, monkeypatch, error_type):
    write_site(tmp_path / "site", "phase", 1, seed=0, shape=(96, 96))
    output_path = tmp_path / "model.safetensors"
    tiny_model.write_file(output_path)

    def fail_after_step(event):
        if isinstance(event, TrainProgress):
            if error_type is Cancelled:
                raise Cancelled
            monkeypatch.setattr(
                CellObjective, "compute_loss", lambda _, outputs, targets: outputs.mean() * np.nan
            )

    with pytest.raises(error_type):
        train(tmp_path / "site", output_path, tiny_model, epochs=3, progress=fail_after_step)
    assert load_model(output_path).digest == tiny_model.digest


@pytest.mark.parametrize(
    ("fault", "expected_message"),
    [
        ("no masks", "no pairs"),
        ("empty masks", "are empty"),
        ("other size", r"generated_000_masks\.tif.*96"),
        ("broken image", r"generated_000_img\.png"),
        ("out is a photo", "exists and is not a model"),
    ],
)
def test_bad_data_is_refused_before_the_run(tmp_path, tiny_model, fault, expected_message):
    write_site(tmp_path, "phase", 1, seed=0, shape=(96, 96))
    image = tmp_path / "generated_000_img.png"
    masks = tmp_path / "generated_000_masks.tif"
    output_path = tmp_path / "m"
    {
        "no masks": masks.unlink,
        "empty masks": lambda: tifffile.imwrite(masks, np.zeros((96, 96), np.uint16)),
        "other size": lambda: tifffile.imwrite(masks, np.ones((50, 60), np.uint16)),
        "broken image": lambda: image.write_bytes(image.read_bytes()[:200]),
        "out is a photo": lambda: output_path.write_bytes(image.read_bytes()),
    }[fault]()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(FedcellError, match=expected_message):
        train(tmp_path, output_path, tiny_model)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
