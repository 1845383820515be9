import numpy as np
import pytest
import torch

from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import Image
from napari_fedcell.models.model import Model
from napari_fedcell.models.store import add_model, load_model
from napari_fedcell.segmentation.backends.torch_backend import TorchBackend
from napari_fedcell.segmentation.pipeline import segment_image
from napari_fedcell.segmentation.segmenter import Segmenter
from napari_fedcell.segmentation.settings import SegmentSettings

vit = pytest.importorskip("cellpose.vit")


@pytest.fixture(scope="module")
def network():
    """Cellpose 4's own class with random weights, and one of its 24 blocks."""
    with torch.device("meta"):
        network = vit.CPSAM()
    del network.encoder.blocks[1:]
    torch.manual_seed(0)
    for name, weight in network.to_empty(device="cpu").named_parameters():
        if name.startswith("diam"):
            torch.nn.init.constant_(weight, 30)
        else:
            torch.nn.init.normal_(weight, std=0.05)
    return network.eval()


@pytest.fixture(scope="module")
def model(network, tmp_path_factory):
    path = tmp_path_factory.mktemp("sam") / "cpsam"
    network.save_model(path)
    return load_model(path)


@pytest.mark.slow
def test_a_stored_checkpoint_gives_what_cellposes_network_gives(network, model):
    stored = load_model(add_model(model))
    assert stored.info.architecture == "cellpose-sam"
    tiles = np.random.default_rng(0).random((1, 2, 256, 256), np.float32)
    with torch.no_grad():  # Cellpose fills the third channel with zeros
        expected = network(torch.tensor(np.pad(tiles, [(0, 0), (0, 1), (0, 0), (0, 0)])))[0].numpy()
    error = np.abs(TorchBackend(stored, "cpu").select_network()(tiles) - expected).mean()
    assert error < 0.02 * np.abs(expected).mean()  # bfloat16 where the processor has it


@pytest.mark.slow
def test_an_image_of_any_shape_is_tiled(model):
    plane = np.random.default_rng(0).random((1, 70, 300), np.float32)
    field = Segmenter(model, "cpu").predict_flows(plane, 30).field
    assert field.shape == (3, 70, 300)
    assert np.isfinite(field).all()
    assert field.all()


def test_a_missing_layer_is_refused_and_not_left_random(model):
    weights = {name: array for name, array in model.weights.items() if name != "out.weight"}
    with pytest.raises(FedcellError, match=r"'cpsam'.*not those of Cellpose-SAM"):
        TorchBackend(Model(model.info, weights), "cpu")


def test_as_in_cellpose_4_auto_does_not_rescale(model):
    events = []
    image = Image.from_array(np.random.default_rng(0).random((64, 64)))
    result = segment_image(image, model, SegmentSettings(device="cpu"), progress=events.append)
    assert result.diameter == 30
    assert "Estimating the cell diameter" not in {event.message for event in events}
