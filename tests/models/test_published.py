import ssl

import pytest
import torch
from file_host import serve_files

from napari_fedcell.errors import Cancelled, FedcellError
from napari_fedcell.io import download
from napari_fedcell.models.checkpoint import read_model
from napari_fedcell.models.network import build_network, create_unet_model
from napari_fedcell.models.store import find_model, import_published_model, load_model, remove_model


def create_checkpoint(path, seed=0):
    """A file as Cellpose 3 saves it."""
    path.parent.mkdir(exist_ok=True)
    torch.save(build_network(create_unet_model((4, 8, 8, 16), seed)).state_dict(), path)
    return path


@pytest.fixture
def cyto3(tmp_path):
    return create_checkpoint(tmp_path / "by hand")


@pytest.fixture(autouse=True)
def host(cyto3, monkeypatch):
    with serve_files({"cyto3": cyto3.read_bytes(), "nucleitorch_0": cyto3.read_bytes()}) as host:
        monkeypatch.setenv("FEDCELL_MODEL_HOST", host.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield host


def test_a_model_is_downloaded_once_with_progress(host, cyto3):
    events = []
    https_context = ssl._create_default_https_context
    assert load_model("cyto3", events.append).digest == load_model(cyto3).digest
    assert events[-1].done == events[-1].total == cyto3.stat().st_size
    assert load_model("cyto3").info.name == "cyto3"
    assert host.requests == [("cyto3", None)]
    assert ssl._create_default_https_context is https_context


def test_an_error_and_half_a_file_leave_no_model_and_the_third_try_resumes(host, cyto3):
    host.faults += ["500", "half"]
    for cause in ("error 500", "failed"):
        with pytest.raises(FedcellError, match=f"{cause}.*by hand.*fedcell models get cyto3 --file"):
            load_model("cyto3")
        assert find_model("cyto3").path is None
    assert load_model("cyto3").digest == load_model(cyto3).digest
    assert host.requests[-1] == ("cyto3", f"bytes={cyto3.stat().st_size // 2}-")


@pytest.mark.parametrize("fault", ["page", "half, no length", "flipped bit"])
def test_a_wrong_file_is_not_kept(host, cyto3, fedcell_home, fault):
    host.faults.append(fault)
    if fault == "flipped bit":
        content = bytearray(cyto3.read_bytes())
        content[content.index(read_model(cyto3).weights["output.2.weight"].tobytes())] ^= 1
        host.files["cyto3"] = bytes(content)
    with pytest.raises(FedcellError, match="damaged"):
        load_model("cyto3")
    assert not [file for file in fedcell_home.rglob("*") if file.is_file() and file.suffix != ".lock"]


@pytest.mark.parametrize("change", ["no ranges", "another file"])
def test_a_download_starts_over_if_the_rest_cannot_be_had(host, cyto3, change):
    host.faults += ["half", change]
    with pytest.raises(FedcellError):
        load_model("cyto3")
    if change == "another file":
        host.files["cyto3"] = create_checkpoint(cyto3, seed=1).read_bytes()
    assert load_model("cyto3").digest == load_model(cyto3).digest


def test_a_cancelled_download_can_be_finished(cyto3):
    def cancel_download(event):
        raise Cancelled

    with pytest.raises(Cancelled):
        load_model("cyto3", cancel_download)
    assert find_model("cyto3").path is None
    assert load_model("cyto3").digest == load_model(cyto3).digest


def test_an_oversized_download_is_stopped(monkeypatch):
    monkeypatch.setattr(download, "MAX_DOWNLOAD_BYTES", 1000)
    with pytest.raises(FedcellError, match="more than the limit"):
        load_model("cyto3")


def test_cellposes_own_copy_is_used_unless_it_is_broken(host, cyto3, fedcell_home):
    cellpose_file = create_checkpoint(fedcell_home / "cellpose" / "cyto3", seed=1)
    assert load_model("cyto3").digest == load_model(cellpose_file).digest
    assert not host.requests
    remove_model("cyto3")
    cellpose_file.write_bytes(cellpose_file.read_bytes()[:1000])
    assert load_model("cyto3").digest == load_model(cyto3).digest
    assert cellpose_file.stat().st_size == 1000


def test_the_nuclear_model_works_at_17_pixels_however_it_arrives(cyto3):
    assert load_model("nuclei").info.diameter == 17
    remove_model("nuclei")
    import_published_model("nuclei", cyto3)
    assert load_model("nuclei").info.diameter == 17


def test_the_command_shows_the_terms_and_takes_a_file_by_hand(fedcell, host, cyto3):
    host.faults.append("500")
    failed = fedcell("models", "use", "cyto3")
    assert failed.returncode == 1
    assert "CC-BY-NC" in failed.stderr
    assert "--file" in failed.stderr
    assert find_model("generalist").is_default
    assert fedcell("models", "get", "cyto3", "--file", cyto3).returncode == 0
    assert load_model("cyto3").digest == load_model(cyto3).digest
    assert len(host.requests) == 1
