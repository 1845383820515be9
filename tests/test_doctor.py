import sys
from contextlib import closing
from datetime import timedelta

import pytest
from federation_harness import FederationHarness

from napari_fedcell import doctor
from napari_fedcell.federation.client import connection
from napari_fedcell.federation.protocol import keys
from napari_fedcell.utils.logs import get_log_path


def install_stub_package(directory, monkeypatch, name):
    info = directory / f"{name.replace('-', '_')}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(directory)


def test_the_command_checks_everything_and_hides_a_proxys_password(fedcell):
    result = fedcell("doctor", https_proxy="http://me:secret@127.0.0.1:9")
    assert "secret" not in result.stdout
    assert "through 127.0.0.1:9" in result.stdout
    assert "ok      Segmenting" in result.stdout
    assert "trains on" in result.stdout
    assert str(get_log_path()) in result.stdout
    assert "doctor" in get_log_path().read_text()
    assert result.returncode == ("PROBLEM" in result.stdout)


def test_clashing_packages_are_named_with_their_remedy(tmp_path, monkeypatch):
    for name in ("opencv-python", "PyQt5"):
        install_stub_package(tmp_path, monkeypatch, name)
    assert "pip uninstall -y opencv-python-headless opencv-python" in doctor.check_opencv().message
    assert "pip uninstall PyQt5" in doctor.check_qt().message


@pytest.mark.process
@pytest.mark.skipif(sys.platform != "linux", reason="needs X11 and a shell script")
def test_a_window_that_cannot_open_and_a_card_that_is_not_used(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").touch(0o755)
    for name, value in {"DISPLAY": "none", "PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)
    assert "Qt cannot open a window" in doctor.check_qt().message
    assert "does not use the NVIDIA card" in doctor.check_torch().message


def test_a_home_that_is_a_file_and_a_mistyped_proxy(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FEDCELL_HOME", str(tmp_path / "file"))
    monkeypatch.setenv("https_proxy", "htp://proxy:80")
    assert "FEDCELL_HOME" in doctor.check_files().message
    assert doctor.check_proxy().severity == "problem"


@pytest.mark.process
def test_the_servers_clock_version_and_absence(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with closing(FederationHarness(tmp_path)) as federation:
        invite = federation.start_server().create_invite("Imaging core")
        for module, name, value, expected_text in [
            (keys, "MAX_CLOCK_SKEW", timedelta(hours=1), "clock"),
            (connection, "PROTOCOL_VERSION", "0", "version"),
        ]:
            with monkeypatch.context() as patch:
                patch.setattr(module, name, value)
                result = doctor.check_server(invite)
            assert result.severity == "problem"
            assert expected_text in result.message
        assert "knows 'Imaging core'" in doctor.check_server(invite).message
        assert federation.get_client_states() == {"Imaging core": "invited"}
    assert "Cannot reach" in doctor.check_server(invite).message
