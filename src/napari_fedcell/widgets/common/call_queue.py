"""Spreads calls over iterations of the event loop, since napari takes about 100 ms to add each layer."""

from collections import deque
from collections.abc import Callable

from qtpy.QtCore import QTimer

INTERVAL_MILLISECONDS = 1


class CallQueue:
    """Runs one call in each iteration of the main thread's event loop."""

    def __init__(self) -> None:
        self._calls: deque[Callable[[], None]] = deque()
        self._timer = QTimer(singleShot=True, interval=INTERVAL_MILLISECONDS)
        self._timer.timeout.connect(self._run_next_call)

    def replace_calls(self, *calls: Callable[[], None]) -> None:
        """Discard the pending calls, and schedule `calls`."""
        self._calls = deque(calls)
        self._timer.start()

    def clear_calls(self) -> None:
        self._calls.clear()

    def _run_next_call(self) -> None:
        if self._calls:
            self._calls.popleft()()
            self._timer.start()
