"""Ray runs in separate processes, on loopback and with outbound requests disabled."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pandas as pd
import pytest

from napari_fedcell.models.checkpoint import read_model
from napari_fedcell.simulation.engines.ray_engine import isolate_ray_environment

pytestmark = pytest.mark.skipif(not find_spec("ray"), reason="Flower installs no Ray on this system")
CLUSTER_SCRIPT = """
import os, sys
from napari_fedcell.simulation.engines.ray_engine import isolate_ray_environment
with isolate_ray_environment():
    import ray
    print(ray.init("local", num_cpus=2, include_dashboard=False).address_info["gcs_address"], flush=True)
    sys.stdin.read()
    ray.shutdown()
"""


@pytest.fixture
def cluster():
    with subprocess.Popen(
        [sys.executable, "-c", CLUSTER_SCRIPT], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        yield child.stdout.readline().strip()


@pytest.fixture
def assert_matches_local(fedcell, create_runner, sites, study_file, tmp_path):
    def assert_matches_local(*options):
        create_runner(output_name="local").run_arms(["joined"])
        paths = ("--data", sites, "--out", tmp_path / "ray")
        settings = ("--arm", "joined", "--threads", 1, "--device", "cpu")
        result = fedcell("simulate", study_file, *paths, *settings, *options)
        assert result.returncode == 0, result.stderr
        assert pd.read_csv(tmp_path / "ray" / "costs.csv")["engine"].item() == "ray"
        expected = read_digests(tmp_path / "local")
        assert len(expected) == 3
        assert read_digests(tmp_path / "ray") == expected

    return assert_matches_local


def read_digests(directory):
    return [read_model(path).digest for path in sorted(directory.glob("seed-0/joined/*.safetensors"))]


def test_ray_reproduces_the_local_engine_bit_for_bit(assert_matches_local):
    assert_matches_local("--engine", "ray")


@pytest.mark.extended
def test_an_existing_cluster_reproduces_the_local_engine(assert_matches_local, cluster):
    assert cluster.startswith("127.0.0.1:")
    assert_matches_local("--address", cluster)


def test_the_environment_is_isolated_and_restored_after_an_error():
    original_environment = os.environ.copy()
    with pytest.raises(RuntimeError), isolate_ray_environment():
        assert (Path.home() / "ray_bootstrap_config.yaml").is_file()
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
        assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
        raise RuntimeError
    assert os.environ == original_environment
