"""The U-Net in both runtimes, and its files."""

import numpy as np
import pytest
import torch

from napari_fedcell import FedcellError, load_model, segment
from napari_fedcell.io.generated import generate_cells
from napari_fedcell.measurement.metrics import compute_metrics
from napari_fedcell.models.built_in import STARTER_MODEL_PATH
from napari_fedcell.models.checkpoint import read_model, write_cellpose3_checkpoint
from napari_fedcell.models.convolution import MatmulBackwardConv2d
from napari_fedcell.models.model import Model
from napari_fedcell.models.network import build_network, create_unet_model
from napari_fedcell.segmentation.backends.openvino_backend import OpenVinoBackend, compile_network
from napari_fedcell.tasks.cells.loading import load_labelled_images

# Cellpose 3.1.1.3 with unet_standard.pt on each site's test/: the diameter it was given, and its AP50.
CELLPOSE_3 = {"nuclei_fluorescence": (25, 0.906), "cells_phase": (44, 0.849), "bacteria_phase": (16, 0.313)}


def create_cell_tile(size=96):
    image = generate_cells(0, shape=(size, size), diameter=24)[0] / np.float32(200)
    return np.stack([image, np.zeros_like(image)])[None]


def test_openvino_and_pytorch_compute_the_same():
    model = load_model("starter")
    tiles = np.random.default_rng(0).random((2, 2, 40, 56), np.float32)
    with torch.inference_mode():
        expected = build_network(model).eval()(torch.from_numpy(tiles)).numpy()
    np.testing.assert_allclose(compile_network(model, use_bfloat16=False)(tiles), expected, atol=2e-3)


def test_the_matmul_backward_pass_gives_the_true_gradients():
    inputs = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in ((2, 3, 4, 5), (2, 3, 3, 3), (2,))
    ]
    assert torch.autograd.gradcheck(MatmulBackwardConv2d.apply, inputs)


@pytest.mark.slow
def test_lower_precision_finds_the_same_cells(monkeypatch):
    image = generate_cells(0, shape=(512, 512), diameter=24)[0]
    fast = segment(image, "starter", 24, device="cpu")
    monkeypatch.setattr(
        OpenVinoBackend, "select_network", lambda self, *_: compile_network(self._model, use_bfloat16=False)
    )
    exact = segment(image, "starter", 24, device="cpu")
    assert exact.max() > 100
    assert compute_metrics(exact, fast)["ap50"] > 0.98


def test_integers_are_not_used_on_an_image_that_they_get_wrong():
    backend = OpenVinoBackend(load_model("starter"))
    ordinary = create_cell_tile()
    far_out_of_range = 50 * ordinary
    assert backend.select_network(lambda: far_out_of_range, 10**6) is backend.select_network()


def test_a_cellpose_3_checkpoint_comes_back_unchanged(tmp_path):
    model = create_unet_model()
    model.info.trained_diameter = 61.0
    write_cellpose3_checkpoint(model, tmp_path / "lab.pt")
    reloaded = read_model(tmp_path / "lab.pt")
    assert (reloaded.digest, reloaded.info.widths, reloaded.info.trained_diameter) == (
        model.digest,
        model.info.widths,
        61,
    )
    counter = torch.load(tmp_path / "lab.pt", weights_only=True)["output.0.num_batches_tracked"]
    assert counter.shape == ()
    assert not counter.is_floating_point()


def test_a_converted_checkpoint_is_kept_until_its_file_changes(tmp_path, monkeypatch):
    first, second = (create_unet_model((4, 4, 4, 4), seed) for seed in (1, 2))
    for model in (first, second):
        torch.save(build_network(model).state_dict(), tmp_path / "lab.pt")
        assert load_model(tmp_path / "lab.pt").digest == model.digest
    monkeypatch.delattr(torch, "load")
    assert load_model(tmp_path / "lab.pt").digest == second.digest


def test_a_checkpoint_that_never_saw_nuclei_ignores_them(tmp_path):
    state = build_network(create_unet_model((4, 4, 4, 4))).state_dict()
    for norm in ("proj.0", "conv.conv_0.0"):
        state[f"downsample.down.res_down_0.{norm}.running_var"][1] = 1e-9
    torch.save(state, tmp_path / "grey.pt")
    network = compile_network(read_model(tmp_path / "grey.pt"), use_bfloat16=False)
    grey = create_cell_tile()
    np.testing.assert_allclose(network(grey[:, [0, 0]]), network(grey), atol=1e-5)


class RunsCode:
    def __reduce__(self):
        return exec, ("raise SystemExit('the checkpoint ran code')",)


@pytest.mark.parametrize("kind", ["missing", "text", "cut", "pickle", "other network", "NaN", "newer"])
def test_a_bad_model_file_is_refused_by_name(tmp_path, kind):
    path = tmp_path / "mine.bin"
    model = create_unet_model((4, 4, 4, 4))
    invalid = Model(model.info, {name: array * np.nan for name, array in model.weights.items()})
    newer = Model(model.info.model_copy(update={"format_version": 2}), model.weights)
    {
        "missing": lambda: None,
        "text": lambda: path.write_text("weights"),
        "cut": lambda: path.write_bytes(STARTER_MODEL_PATH.read_bytes()[:500_000]),
        "pickle": lambda: torch.save({"weight": RunsCode()}, path),
        "other network": lambda: torch.save(torch.nn.Linear(2, 2).state_dict(), path),
        "NaN": lambda: invalid.write_file(path),
        "newer": lambda: newer.write_file(path),
    }[kind]()
    with pytest.raises(FedcellError, match=r"mine\.bin"):
        load_model(path)


def test_the_starter_is_small():
    assert STARTER_MODEL_PATH.stat().st_size <= 8e6


@pytest.mark.parametrize("site", CELLPOSE_3)
@pytest.mark.slow
@pytest.mark.extended
def test_the_reference_checkpoint_scores_as_in_cellpose_3(shared, site):
    model = load_model(shared / "reference" / "unet_standard.pt")
    (diameter, expected) = CELLPOSE_3[site]
    images = load_labelled_images(shared / "data" / "cells" / site / "test")
    scores = [
        compute_metrics(image.labels, segment(image.plane[0], model, diameter))["ap50"] for image in images
    ]
    assert np.mean(scores) == pytest.approx(expected, abs=0.01)
