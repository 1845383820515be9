"""Keeps cyclic garbage collection on the main thread while jobs run.

Python collects on whichever thread allocates. A worker that destroys a Qt object in that way can deadlock
with the main thread, each holding one of the GIL and Qt's connection mutex.
"""

import gc

from qtpy.QtCore import QObject, QTimer

COLLECTION_INTERVAL_MILLISECONDS = 200
INTERVALS_PER_FULL_COLLECTION = 150  # a full collection stalls the viewer


class MainThreadCollector(QTimer):
    """Replaces automatic collection, if that is enabled, while at least one job is registered."""

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self._job_count = 0
        self.setInterval(COLLECTION_INTERVAL_MILLISECONDS)
        self.timeout.connect(self._collect_garbage)

    def register_job(self) -> None:
        self._job_count += 1
        if gc.isenabled():
            gc.disable()
            self.start()

    def unregister_job(self, _job: object) -> None:
        self._job_count -= 1
        if self.isActive() and not self._job_count:
            self.stop()
            gc.enable()

    def _collect_garbage(self) -> None:
        gc.collect(2 if gc.get_count()[2] >= INTERVALS_PER_FULL_COLLECTION else 1)
