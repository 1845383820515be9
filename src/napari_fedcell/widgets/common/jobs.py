"""Background jobs: a thread pool whose workers report to a `JobBar` through queued signals."""

import atexit
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

from qtpy.QtCore import Qt, QThreadPool, QTimer, Signal, Slot
from qtpy.QtWidgets import (
    QApplication,
    QDialog,
    QHBoxLayout,
    QLabel,
    QProgressBar,
    QPushButton,
    QVBoxLayout,
    QWidget,
)
from superqt.utils import QSignalThrottler

from napari_fedcell.errors import Cancelled, FedcellError
from napari_fedcell.utils.progress import MIN_SECONDS_FOR_ESTIMATE, Progress, ProgressCallback
from napari_fedcell.utils.text import format_duration
from napari_fedcell.widgets.common.garbage_collection import MainThreadCollector
from napari_fedcell.widgets.common.job_runner import format_error_message

T = TypeVar("T")

MAX_THREAD_COUNT = 256  # a job must never queue behind others, which can run for hours
THREAD_STACK_BYTES = 16 * 2**20  # the default on macOS, 512 kB, overflows in native libraries
PROGRESS_THROTTLE_MILLISECONDS = 250  # each update repaints the entire window
PROGRESS_BAR_DELAY_MILLISECONDS = 300  # a bar for a shorter job would only shift the layout
PROGRESS_BAR_MAXIMUM = 1000
MESSAGE_POLL_MILLISECONDS = 400
ERROR_STYLE = "border-left: 3px solid #e5484d; padding-left: 5px;"


@dataclass(eq=False)
class _Job:
    work: Callable[[ProgressCallback], Any]
    on_done: Callable[[Any], None]
    on_progress: ProgressCallback | None
    bar_destroyed: threading.Event
    cancelled: threading.Event = field(default_factory=threading.Event)
    progress_signalled: threading.Event = field(default_factory=threading.Event)
    progress_events: queue.SimpleQueue[Progress] = field(default_factory=queue.SimpleQueue)
    start_time: float = field(default_factory=time.monotonic)
    result: Any = None
    error: BaseException | None = None


class _JobPool(QThreadPool):
    """Emits the signals of all jobs. It outlives every widget, so no worker uses a deleted QObject."""

    job_progressed = Signal(object)
    job_finished = Signal(object)

    def __init__(self) -> None:
        super().__init__()
        self.collector = MainThreadCollector(self)
        self.job_finished.connect(self.collector.unregister_job, Qt.ConnectionType.QueuedConnection)

    def run_job(self, job: _Job) -> None:
        def report_progress(event: Progress) -> None:
            is_exiting = not threading.main_thread().is_alive()
            if job.cancelled.is_set() or job.bar_destroyed.is_set() or is_exiting:
                raise Cancelled
            job.progress_events.put(event)
            if not job.progress_signalled.is_set():  # at most one queued signal per job
                job.progress_signalled.set()
                self.job_progressed.emit(job)

        try:
            job.result = job.work(report_progress)
        except BaseException as error:  # PyQt aborts the process on an unhandled exception
            job.error = error
        self.job_finished.emit(job)


@cache
def _get_job_pool() -> _JobPool:
    pool = _JobPool()
    pool.setMaxThreadCount(MAX_THREAD_COUNT)
    pool.setStackSize(THREAD_STACK_BYTES)
    atexit.register(pool.waitForDone)  # a worker may be writing a file
    return pool


class JobBar(QWidget):
    """A `JobRunner` with a progress bar, a Cancel button and a message.

    Closing its panel or the viewer cancels the job.
    """

    busy_changed = Signal(bool)
    error_shown = Signal(str)

    def __init__(self) -> None:
        super().__init__()
        self.has_failed = False
        self._job: _Job | None = None
        self._stage_start_event = Progress(0, 0, "")
        self._stage_start_time = 0.0
        self._destroyed_event = threading.Event()
        self.destroyed.connect(self._destroyed_event.set)
        self._is_message_outdated: Callable[[], bool] = lambda: False
        self._message_timer = QTimer(self, interval=MESSAGE_POLL_MILLISECONDS)
        self._message_timer.timeout.connect(self._clear_outdated_message)
        self._create_controls()

        self._elapsed_timer = QTimer(self, interval=PROGRESS_BAR_DELAY_MILLISECONDS)
        self._elapsed_timer.timeout.connect(self._show_elapsed_time)
        self._progress_throttler = QSignalThrottler(parent=self)
        self._progress_throttler.setTimeout(PROGRESS_THROTTLE_MILLISECONDS)
        self._progress_throttler.triggered.connect(self._flush_progress)
        _get_job_pool().job_progressed.connect(self._throttle_progress, Qt.ConnectionType.QueuedConnection)
        _get_job_pool().job_finished.connect(self._finish_job, Qt.ConnectionType.QueuedConnection)

    def _create_controls(self) -> None:
        self.progress_bar = QProgressBar(maximum=PROGRESS_BAR_MAXIMUM, alignment=Qt.AlignmentFlag.AlignCenter)
        self.cancel_button = QPushButton("Cancel", toolTip="Stop at the next step")
        self.cancel_button.clicked.connect(self.cancel_job)
        self.message_label = QLabel(wordWrap=True, textFormat=Qt.TextFormat.PlainText)
        self.message_label.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self.message_label.setMinimumWidth(50)  # a long path must not widen the dock
        row = QHBoxLayout()
        row.addWidget(self.progress_bar, 1)
        row.addWidget(self.cancel_button)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addLayout(row)
        layout.addWidget(self.message_label)
        self._set_progress_visible(False)
        self.show_message("")

    @property
    def is_busy(self) -> bool:
        return self._job is not None

    @property
    def message(self) -> str:
        return self.message_label.text()

    def start_job(
        self,
        work: Callable[[ProgressCallback], T],
        on_done: Callable[[T], None],
        on_progress: ProgressCallback | None = None,
        *,
        message: str = "Starting…",
    ) -> None:
        self.cancel_job()
        job = _Job(work, on_done, on_progress, self._destroyed_event)
        self._job = job
        self._show_progress(Progress(0, 0, message))
        self.busy_changed.emit(True)
        self._elapsed_timer.start()
        pool = _get_job_pool()
        pool.collector.register_job()
        pool.start(lambda: pool.run_job(job))

    def cancel_job(self) -> None:
        if self._job is not None:
            self._job.cancelled.set()
            self.show_message("Stopping…")

    def show_message(self, text: str) -> None:
        self._set_message(text, is_error=False)

    def show_error(self, error: BaseException | str) -> None:
        self._set_message(error if isinstance(error, str) else format_error_message(error), is_error=True)
        self.error_shown.emit(self.message)

    def clear_message_when(self, is_outdated: Callable[[], bool]) -> None:
        self._is_message_outdated = is_outdated
        self._message_timer.start()

    def _clear_outdated_message(self) -> None:
        with suppress(FedcellError, OSError):  # the message stays while a polled file is unreadable
            if self._is_message_outdated():
                self.show_message("")

    def _set_message(self, text: str, *, is_error: bool) -> None:
        self._message_timer.stop()
        if is_error != self.has_failed:
            self.message_label.setStyleSheet(ERROR_STYLE if is_error else "")
        self.has_failed = is_error
        self.message_label.setText(text)
        self.message_label.setVisible(bool(text))

    def _set_progress_visible(self, is_visible: bool) -> None:
        self.progress_bar.setVisible(is_visible)
        self.cancel_button.setVisible(is_visible)

    def _show_elapsed_time(self) -> None:
        """Qt's indeterminate progress bar is no alternative: it repaints all of napari continuously."""
        if self._job is not None:
            self.progress_bar.setFormat(f"{format_duration(time.monotonic() - self._job.start_time)} so far")
            self._set_progress_visible(True)

    def _show_progress(self, event: Progress) -> None:
        if event.total != self._stage_start_event.total or event.done <= self._stage_start_event.done:
            self._stage_start_event = event
            self._stage_start_time = time.monotonic()
        fraction = min(1, event.done / max(event.total, 1))
        self.progress_bar.setValue(round(PROGRESS_BAR_MAXIMUM * fraction))
        elapsed_seconds = time.monotonic() - self._stage_start_time
        completed_count = event.done - self._stage_start_event.done
        text = event.message
        remaining_seconds = event.remaining_seconds
        can_extrapolate = elapsed_seconds > MIN_SECONDS_FOR_ESTIMATE and completed_count > 0
        if remaining_seconds is None and can_extrapolate:
            remaining_seconds = elapsed_seconds * max(event.total - event.done, 0) / completed_count
        if remaining_seconds:
            text += f" (about {format_duration(remaining_seconds)} left)"
        self.show_message(text)

    @Slot(object)
    def _throttle_progress(self, job: _Job) -> None:
        if job is self._job:
            self._progress_throttler.throttle()

    def _flush_progress(self) -> None:
        if (job := self._job) is None or job.cancelled.is_set():
            return
        job.progress_signalled.clear()  # before the queue is read, so that no event goes unsignalled
        events = [job.progress_events.get() for _ in range(job.progress_events.qsize())]
        if events:
            self._show_progress(events[-1])
        if job.on_progress is not None:
            for event in events:
                job.on_progress(event)

    @Slot(object)
    def _finish_job(self, job: _Job) -> None:
        if job is self._job:
            self._flush_progress()
        if job is not self._job:  # checked again, because `on_progress` can start another job
            return
        self._job = None
        self._elapsed_timer.stop()
        self.show_message("")
        self._set_progress_visible(False)
        self.busy_changed.emit(False)
        if job.cancelled.is_set() or isinstance(job.error, Cancelled):
            self.show_message("Cancelled.")
        elif job.error is not None:
            self.show_error(job.error)
        else:
            try:
                job.on_done(job.result)
            except Exception as error:
                self.show_error(error)


def run_in_dialog(title: str, work: Callable[[ProgressCallback], T]) -> T | None:
    """Block in a modal dialog until `work` returns. Return None if it was cancelled or failed."""
    dialog = QDialog(QApplication.activeWindow(), windowTitle=title, minimumWidth=360)
    job_bar = JobBar()
    QVBoxLayout(dialog).addWidget(job_bar)
    results: list[T] = []
    job_bar.cancel_button.clicked.connect(dialog.reject)
    dialog.rejected.connect(job_bar.cancel_job)

    def accept_result(result: T) -> None:
        results.append(result)
        dialog.accept()

    job_bar.start_job(work, accept_result, message=f"{title}…")
    dialog.exec()
    dialog.deleteLater()
    return results[0] if results else None
