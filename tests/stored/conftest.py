import pytest
from stored_archives import RELEASES, unpack_archive


@pytest.fixture(params=RELEASES)
def stored(request, tmp_path, monkeypatch):
    unpack_archive(request.param, tmp_path)
    monkeypatch.setenv("FEDCELL_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("no_proxy", "*")
    return tmp_path
