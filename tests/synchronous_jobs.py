"""A `JobRunner` for controller tests, with no thread and no Qt."""

from napari_fedcell.errors import Cancelled, FedcellError
from napari_fedcell.widgets.common.job_runner import format_error_message


class SynchronousJobRunner:
    """Runs each job inside `start_job`. An unexpected exception propagates to the test."""

    def __init__(self):
        self.message = ""
        self.has_failed = False
        self.is_busy = False
        self._is_cancelled = False

    def start_job(self, work, on_done, on_progress=None, *, message="Starting…"):
        def report_progress(event):
            if self._is_cancelled:
                raise Cancelled
            if on_progress is not None:
                on_progress(event)

        self._is_cancelled = False
        self.is_busy = True
        self.show_message(message)
        try:
            try:
                result = work(report_progress)
            finally:
                self.is_busy = False
            if self._is_cancelled:
                raise Cancelled
            self.show_message("")
            on_done(result)
        except Cancelled:
            self.show_message("Cancelled.")
        except (FedcellError, OSError) as error:
            self.show_error(error)

    def cancel_job(self):
        self._is_cancelled = self.is_busy

    def show_message(self, text):
        self.message = text
        self.has_failed = False

    def clear_message_when(self, is_outdated):
        """There is no event loop to poll in, so the condition is checked once."""
        if is_outdated():
            self.show_message("")

    def show_error(self, error):
        self.message = error if isinstance(error, str) else format_error_message(error)
        self.has_failed = True
