from contextlib import closing

import pytest
from federation_harness import FederationHarness

from napari_fedcell.io.generated import write_site


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def federation(tmp_path):
    with closing(FederationHarness(tmp_path)) as harness:
        yield harness


@pytest.fixture(scope="session")
def idle_federation(tmp_path_factory):
    """One server for the tests that run no round."""
    with closing(FederationHarness(tmp_path_factory.mktemp("idle"))) as harness:
        yield harness.start_server(min_labs=100)


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    write_site(directory, "fluorescence", 5, 0, shape=(96, 96))
    return directory
