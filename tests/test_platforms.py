"""Thread pool settings, and platforms that lack a dependency."""

import os
import subprocess
import sys

import numpy as np
import pytest

from napari_fedcell import FedcellError, load_model
from napari_fedcell.segmentation.backends.selection import select_backend
from napari_fedcell.utils.extras import import_extra


@pytest.mark.process
@pytest.mark.parametrize(("user_policy", "expected"), [(None, "PASSIVE"), ("ACTIVE", "ACTIVE")])
def test_openmp_waits_passively_unless_the_user_sets_a_policy(user_policy, expected):
    environment = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"}
    if user_policy:
        environment["OMP_WAIT_POLICY"] = user_policy
    code = "import napari_fedcell, os, sys; print(os.environ['OMP_WAIT_POLICY'], 'numpy' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output.split() == [expected, "False"]


def test_pytorch_runs_the_network_where_openvino_is_missing(monkeypatch):
    model = load_model("starter")
    tiles = np.random.default_rng(0).random((1, 2, 64, 64), np.float32)
    for name in list(sys.modules):
        if name.startswith("napari_fedcell.") and "openvino" in name:
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "openvino", None)

    backend = select_backend(model, "cpu")

    assert type(backend).__name__ == "TorchBackend"
    assert backend.select_network()(tiles).shape == (1, 3, 64, 64)


def test_czi_on_an_unsupported_python_names_the_supported_version(monkeypatch):
    monkeypatch.setitem(sys.modules, "pylibCZIrw.czi", None)
    with monkeypatch.context() as patch, pytest.raises(FedcellError, match=r"Python 3\.13 environment"):
        patch.setattr(sys, "version_info", (3, 14, 0))
        import_extra("pylibCZIrw.czi", "formats", "Reading a.czi")
