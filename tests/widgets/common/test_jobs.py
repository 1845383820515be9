import gc
import subprocess
import sys
import threading
import weakref

import pytest
import qtpy
from viewer_driving import run_event_loop, wait_until

from napari_fedcell.errors import Cancelled, FedcellError
from napari_fedcell.utils.progress import Progress
from napari_fedcell.widgets.common.jobs import JobBar, run_in_dialog

EXIT_DURING_JOB_SCRIPT = """
import sys, threading, time
sys.path[:] = sys.argv[1:]
from qtpy.QtWidgets import QApplication
from napari_fedcell.utils.progress import Progress
from napari_fedcell.widgets.common.jobs import JobBar

def report_forever(progress):
    try:
        started.set()
        while True:
            progress(Progress(0, 0, ""))
            time.sleep(0.01)
    finally:
        time.sleep(0.2)
        print("cleaned up")

started = threading.Event()
application = QApplication(["test", "-platform", "offscreen"])
job_bar = JobBar()
job_bar.start_job(report_forever, print)
started.wait()
"""


@pytest.fixture
def job_bar(qtbot):
    return JobBar()


def test_only_the_main_thread_collects_garbage_during_a_job(job_bar):
    collecting_threads = []
    is_collected = threading.Event()

    def record_thread():
        collecting_threads.append(threading.current_thread())
        is_collected.set()

    def create_garbage(progress):
        cycle = threading.Event()
        cycle.reference = cycle
        weakref.finalize(cycle, record_thread)
        del cycle
        containers = [[] for _ in range(100_000)]  # enough for several automatic collections
        is_collected.wait(60)
        return len(containers)

    job_bar.start_job(create_garbage, lambda _: None)
    wait_until(lambda: not job_bar.is_busy and gc.isenabled(), 90)
    assert collecting_threads == [threading.main_thread()]


def test_a_condition_clears_only_the_message_it_was_set_for(job_bar):
    job_bar._message_timer.setInterval(1)
    is_resolved = threading.Event()
    job_bar.show_error("Open an image first.")
    job_bar.clear_message_when(is_resolved.is_set)
    run_event_loop(20)
    assert job_bar.has_failed
    is_resolved.set()
    wait_until(lambda: not job_bar.message)
    assert not job_bar.has_failed
    job_bar.show_message("Saved.")
    job_bar.clear_message_when(is_resolved.is_set)
    job_bar.show_message("Cancelled.")
    run_event_loop(20)
    assert job_bar.message == "Cancelled."


def test_a_late_result_never_replaces_a_newer_one(job_bar):
    results = []
    resumed = threading.Event()
    returned = threading.Event()

    def return_late(progress):
        resumed.wait(30)
        returned.set()
        return "old"

    job_bar.start_job(return_late, results.append)
    job_bar.start_job(lambda _: "new", results.append)
    wait_until(lambda: not job_bar.is_busy)
    resumed.set()
    wait_until(returned.is_set)
    run_event_loop(100)
    assert results == ["new"]


@pytest.mark.parametrize(
    ("error", "expected_message"),
    [
        (FedcellError("<b>a.tif</b> is corrupt."), "<b>a.tif</b> is corrupt."),
        (SystemExit(3), "Unexpected error in napari-fedcell (SystemExit: 3)."),
    ],
)
def test_an_exception_becomes_the_message(job_bar, error, expected_message):
    def raise_error(progress):
        raise error

    results = []
    job_bar.start_job(raise_error, results.append)
    wait_until(lambda: not job_bar.is_busy)
    assert job_bar.has_failed
    assert job_bar.message == expected_message
    assert not results


def test_every_event_arrives_in_order_on_the_main_thread_but_few_are_drawn(job_bar):
    def report_steps(progress):
        for step in range(1000):
            progress(Progress(step, 1000, "Counting"))
        return threading.get_ident()

    calls = []
    drawn_values = []
    job_bar.progress_bar.valueChanged.connect(drawn_values.append)
    job_bar.start_job(
        report_steps, calls.append, lambda event: calls.append((event.done, threading.get_ident()))
    )
    wait_until(lambda: not job_bar.is_busy)
    *events, worker_thread_id = calls
    assert events == [(step, threading.get_ident()) for step in range(1000)]
    assert worker_thread_id != threading.get_ident()
    assert len(drawn_values) < 100


def test_jobs_do_not_queue_behind_each_other(qtbot):
    job_bars = [JobBar() for _ in range(20)]
    barrier = threading.Barrier(len(job_bars), timeout=30)
    results = []
    for job_bar in job_bars:
        job_bar.start_job(lambda _: barrier.wait(), results.append)
    wait_until(lambda: not any(job_bar.is_busy for job_bar in job_bars))
    assert sorted(results) == list(range(len(job_bars)))


def test_deleting_the_job_bar_cancels_its_job(job_bar):
    resumed = threading.Event()
    cancelled = threading.Event()

    def report_late(progress):
        resumed.wait(30)
        try:
            progress(Progress(0, 0, ""))
        except Cancelled:
            cancelled.set()

    results = []
    job_bar.start_job(report_late, results.append)
    job_bar.deleteLater()
    run_event_loop(20)
    resumed.set()
    wait_until(cancelled.is_set, 30)
    run_event_loop(50)
    assert not results


def test_the_dialog_returns_the_result(qtbot):
    assert run_in_dialog("Computing", lambda _: 42) == 42


@pytest.mark.process
def test_interpreter_exit_cancels_a_job_and_waits_for_it(monkeypatch):
    monkeypatch.setenv("QT_API", qtpy.API)
    command = [sys.executable, "-c", EXIT_DURING_JOB_SCRIPT, *sys.path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert result.stdout == "cleaned up\n"
    assert "Traceback" not in result.stderr
