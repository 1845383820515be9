import sys

import pytest
from drawn_tissue import create_tiny_grading_options, write_brain_scans, write_tissue_tiles

from napari_fedcell import train

sys.modules.setdefault("triton", None)  # as in viewer_driving, which must come before MONAI's imports
SMALL_NETWORKS = {
    "lesions": {"width": 4, "voxel_size": 6, "patch": [16, 16, 16]},
    "lesions-2d": {"width": 4, "voxel_size": 6, "patch": [32, 32]},
}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture(scope="session")
def institutions(tmp_path_factory):
    directory = tmp_path_factory.mktemp("institutions")
    for name, seeds in {"A": range(8), "B": range(10, 14), "C": range(20, 23)}.items():
        write_brain_scans(directory / name, seeds)
    return directory


@pytest.fixture(scope="session", params=list(SMALL_NETWORKS))
def lesion_model(request, institutions, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "lesions.safetensors"
    epochs = {"lesions": 18, "lesions-2d": 7}[request.param]
    train(
        institutions / "A",
        path,
        task=request.param,
        network=SMALL_NETWORKS[request.param],
        epochs=epochs,
        learning_rate=0.03,
    )
    return path


@pytest.fixture(scope="session")
def grades(tmp_path_factory):
    return write_tissue_tiles(tmp_path_factory.mktemp("grades"), range(10))


@pytest.fixture(scope="session")
def small_network(tmp_path_factory):
    return create_tiny_grading_options(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def grading_model(grades, small_network, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "grader.safetensors"
    train(grades, path, task="grading", network=small_network, epochs=40, learning_rate=3e-3)
    return path
