import socket
import zipfile
from dataclasses import replace

import numpy as np
import PIL.Image
import pytest
import torch

from napari_fedcell.io.masks import read_masks
from napari_fedcell.io.provenance import is_unreviewed
from napari_fedcell.io.readers import open_scene
from napari_fedcell.measurement.export import export
from napari_fedcell.measurement.results import ImageLabels
from napari_fedcell.models import store
from napari_fedcell.models.architectures.cellpose_unet.layout import STANDARD_WIDTHS


def test_the_padded_starter_computes_the_same_outputs(tmp_path):
    starter = store.load_model("starter")
    store.export_model(starter, tmp_path / "starter.pt")
    padded = store.load_model(tmp_path / "starter.pt")
    assert starter.info.widths != padded.info.widths == STANDARD_WIDTHS
    architecture = starter.info.get_architecture()
    tiles = torch.from_numpy(architecture.create_calibration_tiles(32))
    with torch.no_grad():
        expected, actual = (architecture.load_network(model).eval()(tiles) for model in (starter, padded))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(("orientation", "is_prediction"), [(1, False), (6, True), (7, False), (8, True)])
def test_a_seg_file_matches_the_stored_pixels_and_reads_back(tmp_path, orientation, is_prediction):
    stored_pixels = np.zeros((20, 30), np.uint8)
    stored_pixels[:6, 3:9] = 2
    stored_pixels[10:18, 12:17] = 7
    exif = PIL.Image.Exif()
    exif[274] = orientation
    PIL.Image.fromarray(stored_pixels).save(tmp_path / "a.png", exif=exif)
    image = open_scene(tmp_path / "a.png")
    labels = np.asarray(image.data).astype(np.int32)
    (path,) = export(
        ImageLabels("a", labels, image=image, is_prediction=is_prediction), tmp_path, ["cellpose"]
    )
    content = np.load(tmp_path / "a_seg.npy", allow_pickle=True).item()
    assert content["filename"] == str((tmp_path / "a.png").resolve())
    np.testing.assert_array_equal(content["masks"], stored_pixels)
    assert np.count_nonzero(content["outlines"] == 2) == 20
    np.testing.assert_array_equal(read_masks(path, labels.shape), labels)
    assert is_unreviewed(path) == is_prediction


def test_a_bioimageio_package_passes_its_test_offline_and_imports_again(tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("BIOIMAGEIO_CACHE_PATH", str(tmp_path / "cache"))
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: pytest.fail(f"Looked up {host}"))
    core = pytest.importorskip("bioimageio.core")
    model = store.load_model("starter")
    fingerprint = 1234567890123
    model = replace(model, info=model.info.model_copy(update={"name": "<µ>", "learned": (fingerprint,)}))
    store.export_model(model, path := tmp_path / "model.zip")
    summary = core.test_model(path)
    assert summary.status == "passed", summary.format()
    assert store.load_model(path).digest == model.digest
    with zipfile.ZipFile(path) as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    for private_value in (fingerprint, tmp_path, "site-packages"):
        assert str(private_value).encode() not in content
