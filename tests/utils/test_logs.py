import logging
import subprocess
import sys

import pytest

from napari_fedcell.utils import logs

logger = logging.getLogger("napari_fedcell.example")


@pytest.mark.parametrize("verbose", [False, True])
def test_verbose_adds_debug_records_and_the_console(verbose, capsys):
    logs.configure_logging()
    logs.configure_logging(verbose=verbose)
    logger.info("Reading µ.tif")
    logger.debug("Tile 3")
    content = logs.get_log_path().read_text("utf-8")
    assert content.count("Reading µ.tif") == 1
    assert ("Tile 3" in content) == verbose
    assert ("Reading" in capsys.readouterr().err) == verbose
    assert bool(logs.get_logging_environment()) == verbose


def test_the_file_is_rotated(monkeypatch):
    monkeypatch.setattr(logs, "MAX_LOG_BYTES", 500)
    logs.configure_logging()
    for index in range(100):
        logger.info("Record %d", index)
    paths = list(logs.get_log_path().parent.iterdir())
    assert len(paths) == 3
    assert max(path.stat().st_size for path in paths) < 600
    assert "Record 99" in logs.get_log_path().read_text()


def test_an_unwritable_data_directory_is_ignored(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FEDCELL_HOME", str(tmp_path / "file"))
    logs.configure_logging()
    logger.error("Dropped")
    assert capsys.readouterr().err == ""


def test_a_command_logs_its_name_and_error_but_no_invite(fedcell):
    result = fedcell("--verbose", "pull", "fedcell-secrettoken")
    content = logs.get_log_path().read_text("utf-8")
    assert "runs the command 'pull'" in result.stderr
    assert "The command failed" in content
    assert "secrettoken" not in content


@pytest.mark.process
def test_an_import_does_not_configure_logging():
    code = "import logging, napari_fedcell.api, napari_fedcell.cli; print(logging.root.handlers)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
    assert not logs.get_log_path().exists()
