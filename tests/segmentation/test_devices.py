"""The GPU code. Without a GPU it runs on the CPU, which checks its logic and not the hardware's."""

import numpy as np
import pytest
import tifffile
import torch

from napari_fedcell import FedcellError, load_model, segment
from napari_fedcell.batch.runner import segment_files
from napari_fedcell.io.generated import generate_cells, write_site
from napari_fedcell.measurement.metrics import compute_metrics
from napari_fedcell.segmentation import segmenter
from napari_fedcell.segmentation.backends.torch_backend import TorchBackend
from napari_fedcell.segmentation.settings import SegmentSettings
from napari_fedcell.tasks.cells.loading import load_labelled_images
from napari_fedcell.tasks.cells.objective import CellObjective
from napari_fedcell.training.loop import Trainer
from napari_fedcell.training.settings import TrainSettings

IMAGES = [generate_cells(seed, shape=(96, 112), diameter=24)[0] for seed in range(6)]


def watch_batches(network, max_batch_size=1000):
    """The sizes of the batches that a network ran. Larger ones than `max_batch_size` run out of memory."""
    sizes = []

    def check_batch_size(_, inputs):
        if len(inputs[0]) > max_batch_size:
            raise torch.OutOfMemoryError("CUDA out of memory")
        sizes.append(len(inputs[0]))

    network.register_forward_pre_hook(check_batch_size)
    return sizes


def segment_on_device(directory, monkeypatch, max_batch_size):
    backend = TorchBackend(model := load_model("starter"), "auto")
    backend.pixels_per_batch = 4_000_000
    backend.flow_integrator = backend.integrate_flows_on_device
    sizes = watch_batches(backend._network, max_batch_size)
    monkeypatch.setattr(segmenter, "select_backend", lambda *_: backend)
    monkeypatch.setattr(segmenter, "_recent", {})
    for index, image in enumerate(IMAGES):
        tifffile.imwrite(directory / f"{index}.tif", image)
    (directory / "broken.tif").write_text("not an image")
    return segment_files([directory], directory / "out", model, SegmentSettings(diameter=24)), sizes


@pytest.mark.parametrize(("max_batch_size", "batches"), [(1000, [6]), (4, [3, 3])])
def test_images_share_batches_that_fit_and_get_the_cells_that_the_cpu_finds(
    tmp_path, monkeypatch, max_batch_size, batches
):
    expected = [segment(image, "starter", 24, device="cpu") for image in IMAGES]
    result, sizes = segment_on_device(tmp_path, monkeypatch, max_batch_size)
    predicted = map(tifffile.imread, sorted((tmp_path / "out").glob("*_masks.tif")))
    assert sizes == batches
    assert len(result.failures) == 1
    assert np.mean([compute_metrics(*pair)["ap75"] for pair in zip(expected, predicted, strict=True)]) > 0.95


def test_a_device_without_memory_for_one_tile_says_what_to_do(tmp_path, monkeypatch):
    result, _ = segment_on_device(tmp_path, monkeypatch, max_batch_size=0)
    assert "Use the device 'cpu'" in result.failures[0].message


def test_training_in_smaller_pieces_gives_the_same_loss(tmp_path):
    write_site(tmp_path, "phase", 2, seed=0, shape=(96, 96))
    task = CellObjective(load_labelled_images(tmp_path), model := load_model("starter"))
    unconstrained, constrained = (Trainer(task, model, TrainSettings(crop_size=32)) for _ in range(2))
    sizes = watch_batches(constrained.network, max_batch_size=3)
    assert constrained.run_steps(2) == pytest.approx(unconstrained.run_steps(2), rel=0.02)
    assert sizes == [2] * 8


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a computer without CUDA")
def test_a_missing_device_is_named():
    with pytest.raises(FedcellError, match="no 'cuda' device"):
        segment(IMAGES[0], device="cuda")
