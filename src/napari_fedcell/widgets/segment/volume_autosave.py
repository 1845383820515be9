"""Saves each edit of 3D cells in the project of their stack. It imports neither Qt nor napari."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from napari_fedcell.annotation.volume_corrections import VolumeCorrectionStore, encode_corrections
from napari_fedcell.widgets.common.job_runner import format_error_message

# One thread, so that a read follows all earlier writes. Python joins it at exit.
_executor = ThreadPoolExecutor(1, "fedcell-save-volume")


class VolumeAutosave:
    """Applies the stored corrections to the predicted `labels` in place. Create it on a worker thread."""

    def __init__(self, store: VolumeCorrectionStore, labels: np.ndarray) -> None:
        from napari_fedcell.measurement.corrections import apply_volume_corrections

        self._store = store
        self._restored = _executor.submit(store.read_corrections).result()
        if self._restored is not None:
            apply_volume_corrections(labels, self._restored)
        self._initial_labels = labels.copy()
        self._saved_labels = self._initial_labels
        self._future: Future[None] | None = None

    @property
    def has_restored_corrections(self) -> bool:
        return self._restored is not None

    @property
    def is_saved(self) -> bool:
        return self._future is None or self._future.done()

    def enqueue_labels(self, labels: np.ndarray, on_failed: Callable[[str], None]) -> None:
        """Save `labels` if they have changed. `on_failed` runs on the writer thread."""
        if self._future is not None:
            self._future.cancel()  # only the latest state is written
        self._future = _executor.submit(self._write_labels, labels, on_failed)

    def _write_labels(self, labels: np.ndarray, on_failed: Callable[[str], None]) -> None:
        if labels.shape != self._saved_labels.shape or np.array_equal(labels, self._saved_labels):
            return
        labels = labels.copy()  # an edit during the copy enqueues another write
        try:
            self._store.write_corrections(encode_corrections(self._initial_labels, labels, self._restored))
        except Exception as error:
            on_failed(
                f"Your 3D corrections are not saved. {format_error_message(error)} Export them from Measure."
            )
        else:
            self._saved_labels = labels
