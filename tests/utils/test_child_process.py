import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import child_workers
import psutil
import pytest

from napari_fedcell.errors import FedcellError
from napari_fedcell.utils.child_process import ChildProcess, iterate_events
from napari_fedcell.utils.logs import get_log_path

pytestmark = pytest.mark.process
UNGUARDED_SCRIPT = """
import os, child_workers
from napari_fedcell.utils.child_process import ChildProcess, iterate_events
with open("runs.txt", "a") as file:
    file.write("x")
child = ChildProcess(child_workers.wait_for_stop)
print(next(event for _, event in iterate_events(child) if event), flush=True)
input()
os._exit(0)
"""


@pytest.fixture(autouse=True)
def worker_path(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(child_workers.__file__).parent), prepend=os.pathsep)


def test_children_have_separate_environments_replies_and_results():
    with (
        ChildProcess(child_workers.add_reply, 1, environment={"WORKER_NAME": "a"}) as first,
        ChildProcess(child_workers.add_reply, 2, environment={"WORKER_NAME": "b"}) as second,
    ):
        for child, event in iterate_events(first, second):
            if event:
                child.send_reply({"a": 10, "b": 20}[event])
    assert first.result == 11
    assert second.result == 22
    assert get_log_path().read_text().count("Waiting for an operand") == 2


@pytest.mark.parametrize(
    ("worker", "expected_message"),
    [
        (child_workers.raise_user_error, "^lab 1: a.tif is corrupt$"),
        (child_workers.divide_by_zero, "Unexpected error.*ZeroDivisionError"),
        (child_workers.exit_abruptly, "ended unexpectedly"),
    ],
)
def test_a_failure_is_raised_in_the_parent(worker, expected_message):
    with ChildProcess(worker, name="lab 1") as child, pytest.raises(FedcellError, match=expected_message):
        list(iterate_events(child))


def test_an_idle_child_yields_none_and_is_terminated_on_exit():
    with ChildProcess(child_workers.wait_for_stop) as child:
        events = (event for _, event in iterate_events(child))
        next(filter(None, events))
        assert next(events) is None
    assert child.process.poll() is not None


def test_a_child_does_not_import_the_main_script_and_exits_with_its_parent(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    with subprocess.Popen(
        [sys.executable, "script.py"], cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.communicate("\n")
    _, running = psutil.wait_procs([child], timeout=5)
    with suppress(psutil.NoSuchProcess):  # a container's init process may leave the orphan a zombie
        assert all(process.status() == psutil.STATUS_ZOMBIE for process in running)
    assert (tmp_path / "runs.txt").read_text() == "x"
