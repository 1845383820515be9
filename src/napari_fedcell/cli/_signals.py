"""Graceful shutdown of long-running commands."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def handle_interrupt(handler: Callable[[], None]) -> Iterator[None]:
    """Call `handler` on SIGINT, instead of raising `KeyboardInterrupt`."""
    previous_handler = signal.signal(signal.SIGINT, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def create_stop_event() -> threading.Event:
    """Return an event that SIGINT, SIGTERM or the exit of a napari-fedcell parent process sets.

    A second signal ends the process at once.
    """
    from napari_fedcell.utils.processes import monitor_parent_process

    stop_event = threading.Event()

    def handle_signal(signal_number: int, frame: object) -> None:
        signal.signal(signal_number, signal.SIG_DFL)
        stop_event.set()

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, handle_signal)
    monitor_parent_process(stop_event)
    return stop_event
