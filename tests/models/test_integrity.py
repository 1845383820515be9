import json
import sys

import pytest
import safetensors.numpy
from file_host import serve_files

from napari_fedcell.errors import FedcellError, InvalidContentError
from napari_fedcell.io import download
from napari_fedcell.models import store
from napari_fedcell.models.checkpoint import read_model, write_cellpose3_checkpoint
from napari_fedcell.models.model import METADATA_KEY, LineageStep
from napari_fedcell.models.network import create_unet_model
from napari_fedcell.models.training_record import read_fingerprints
from napari_fedcell.utils.cache import get_or_compute
from napari_fedcell.utils.storage import get_data_directory


@pytest.fixture
def model():
    untrained = create_unet_model((4, 4, 4, 4))
    return untrained.derive_model(untrained.weights, LineageStep(kind="trained", description="test"))


def write_release_010_file(model, path, learned=()):
    info = model.info.model_dump(mode="json") | {"learned": learned}
    safetensors.numpy.save_file(model.weights, path, {METADATA_KEY: json.dumps(info)})


def flip_bit(path, index=-4):
    content = bytearray(path.read_bytes())
    content[index] ^= 1
    path.write_bytes(content)


def test_a_file_with_one_changed_bit_is_refused(model, tmp_path):
    model.write_file(path := tmp_path / "mine.safetensors")
    flip_bit(path)
    with pytest.raises(InvalidContentError, match=r"mine\.safetensors is damaged"):
        store.load_model(path)


def test_a_stored_010_model_is_verified_against_the_index(model):
    path = store.find_model(store.add_model(model, "mine")).path
    write_release_010_file(model, path)
    assert store.load_model("mine").digest == model.digest
    flip_bit(path)
    for reference in ("mine", path):
        with pytest.raises(InvalidContentError, match=r"'mine' in .* is damaged"):
            store.load_model(reference)
    assert path.exists()


def test_a_damaged_cache_entry_is_derived_again():
    get_or_compute("test", 1, lambda: b"content")
    flip_bit(next((get_data_directory() / "cache" / "test").iterdir()))
    assert get_or_compute("test", 1, lambda: b"content") == b"content"


def test_image_checksums_of_a_010_model_stay_in_the_lab(model, tmp_path):
    write_release_010_file(model, tmp_path / "old.safetensors", [3141592653])
    old = store.load_model(tmp_path / "old.safetensors")
    store.export_model(old, exported := tmp_path / "exported.safetensors")
    assert b"3141592653" not in exported.read_bytes()
    assert "3141592653" not in old.info.model_dump_json()
    assert read_fingerprints(read_model(exported).info) == {3141592653}


@pytest.mark.process
def test_a_checkpoint_opens_without_torch_in_this_process_and_is_verified(tmp_path, monkeypatch):
    write_cellpose3_checkpoint(create_unet_model(), path := tmp_path / "checkpoint.pt")
    expected = read_model(path).digest
    monkeypatch.setitem(sys.modules, "torch", None)
    assert read_model(path).digest == expected
    flip_bit(path, path.stat().st_size // 2)
    with pytest.raises(InvalidContentError, match="checksums"):
        read_model(path)


def test_a_download_survives_an_error_that_proves_no_damage(tmp_path):
    def fail_check(path):
        raise FedcellError("PyTorch could not load")

    target = tmp_path / "model"
    with serve_files({"model": b"weights"}) as host, pytest.raises(FedcellError, match="PyTorch"):
        download.download_file(f"{host.url}/model", target, fail_check)
    download.download_file(f"{host.url}/model", target, lambda path: None)
    assert target.read_bytes() == b"weights"
