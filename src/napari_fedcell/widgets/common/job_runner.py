"""The interface through which a controller runs background jobs without importing Qt."""

import logging
from collections.abc import Callable
from typing import Protocol, TypeVar

from napari_fedcell.errors import get_user_message
from napari_fedcell.utils.progress import ProgressCallback

T = TypeVar("T")

logger = logging.getLogger(__name__)


class JobRunner(Protocol):
    """Runs one job at a time, and displays one status message. `jobs.JobBar` implements it."""

    @property
    def is_busy(self) -> bool: ...

    @property
    def message(self) -> str: ...

    def start_job(
        self,
        work: Callable[[ProgressCallback], T],
        on_done: Callable[[T], None],
        on_progress: ProgressCallback | None = None,
        *,
        message: str = "Starting…",
    ) -> None:
        """Start a job. A running job is cancelled, and its result is discarded.

        Parameters
        ----------
        work
            Runs in a worker thread. Its progress callback raises `Cancelled` after `cancel_job`.
        on_done
            Receives the result on the main thread. An exception from it or from `work` is displayed.
        on_progress
            Receives every progress event on the main thread, in order and before `on_done`.
        message
            Displayed until the first progress event.
        """

    def cancel_job(self) -> None:
        """Request cancellation. `is_busy` stays true until `work` returns; its result is discarded."""

    def show_message(self, text: str) -> None: ...

    def show_error(self, error: BaseException | str) -> None: ...

    def clear_message_when(self, is_outdated: Callable[[], bool]) -> None:
        """Remove the current message once `is_outdated`, which is polled, returns True."""


def format_error_message(error: BaseException) -> str:
    """Return the user-facing message for `error`. An unexpected error is logged with its traceback."""
    if isinstance(error, MemoryError):
        return "This computer ran out of memory. Close other programs, or use a smaller image."
    if (message := get_user_message(error)) is not None:
        return message
    logger.error("Unexpected error", exc_info=error)
    return f"Unexpected error in napari-fedcell ({type(error).__name__}: {error})."
