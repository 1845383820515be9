import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=30,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")

SHARED_DATA_DIRECTORY = Path(__file__).parents[2] / "shared"
PROCESS_FIXTURES = {"fedcell", "federation", "idle_federation"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    window_test_paths = set()
    for item in items:
        has_window = "qtbot" in item.fixturenames
        if has_window:
            item.add_marker(pytest.mark.window)
        if has_window and item.path not in window_test_paths:
            window_test_paths.add(item.path)
            item.add_marker(pytest.mark.smoke)
        if PROCESS_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.process)
        # Windows compete for the keyboard focus, so one worker runs them all.
        item.add_marker(pytest.mark.xdist_group("screen" if has_window else item.path.stem))


@pytest.fixture(autouse=True)
def restore_logging():
    """Undo `configure_logging`, which a panel or an in-process command calls."""
    logger = logging.getLogger("napari_fedcell")
    handlers = logger.handlers.copy()
    yield
    logger.handlers = handlers
    logger.propagate = True
    logger.setLevel(logging.NOTSET)


@pytest.fixture(autouse=True)
def fedcell_home(tmp_path_factory, monkeypatch):
    """Isolate every test from the developer's own models and keys."""
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("FEDCELL_HOME", str(home))
    monkeypatch.setenv("CELLPOSE_LOCAL_MODELS_PATH", str(home / "cellpose"))
    return home


@pytest.fixture(scope="session")
def shared():
    """The directory of real data and reference checkpoints, which is not part of the repository."""
    if not SHARED_DATA_DIRECTORY.is_dir():
        pytest.skip("needs the real data in ../shared")
    return SHARED_DATA_DIRECTORY


@pytest.fixture
def fedcell():
    """Run the real command in a new process, and check that it shows no traceback."""

    def run_command(*arguments, **environment):
        result = subprocess.run(
            [sys.executable, "-m", "napari_fedcell", *map(str, arguments)],
            capture_output=True,
            encoding="utf-8",
            stdin=subprocess.DEVNULL,
            env=os.environ | environment,
        )
        assert "Traceback" not in result.stderr, result.stderr
        return result

    return run_command
