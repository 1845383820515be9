"""Saves annotations in the background, and retains those that cannot be saved."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from napari_fedcell.annotation.project import Project
from napari_fedcell.annotation.records import Annotation, AnnotationStatus, PlaneKey
from napari_fedcell.annotation.windows import PlaneWindow
from napari_fedcell.errors import FedcellError
from napari_fedcell.io.masks import write_masks
from napari_fedcell.utils.storage import get_data_directory

logger = logging.getLogger(__name__)

_PendingAnnotations = dict[tuple[Project, PlaneKey], tuple[Annotation, PlaneWindow | None]]


class AnnotationWriter:
    """Writes on one background thread, which Python joins at exit. The callbacks run on that thread.

    Only a plane's latest state is written. A failed write stays queued, and is retried with the next.
    """

    def __init__(
        self,
        on_saved: Callable[[], None],
        on_failed: Callable[[str], None],
        format_error: Callable[[Exception], str] = str,
    ) -> None:
        self._on_saved = on_saved
        self._on_failed = on_failed
        self._format_error = format_error
        self._pending: _PendingAnnotations = {}
        self._lock = threading.Lock()
        self._executor = ThreadPoolExecutor(1, "fedcell-save")

    @property
    def is_saved(self) -> bool:
        return not self._pending

    def enqueue_annotation(
        self, project: Project, plane_key: PlaneKey, annotation: Annotation, window: PlaneWindow | None = None
    ) -> None:
        """With `window`, `annotation` covers only that window, and is merged into its plane when written."""
        with self._lock:
            self._pending[project, plane_key] = (annotation, window)
        self._executor.submit(self._write_pending)

    def flush(self) -> None:
        """Block until every annotation is on disk, or raise a FedcellError with the cause."""
        if error_message := self._executor.submit(self._write_pending).result():
            raise FedcellError(error_message)

    def _write_pending(self) -> str | None:
        pending = self._pending.copy()
        for (project, plane_key), entry in pending.items():
            try:
                annotation = _expand_to_plane(*entry)
                project.save_annotation(plane_key, annotation)
                if annotation.status != AnnotationStatus.PREDICTED:
                    project.set_as_current()
            except Exception as error:
                cause = self._format_error(error)
                error_message = f"Your labels are not saved. {cause}{_write_recovery_copies(pending)}"
                logger.info("Saving %s failed: %s", plane_key.name, cause)
                self._on_failed(error_message)
                return error_message
            logger.debug("Saved %s with status %s", plane_key.name, annotation.status)
            with self._lock:
                if self._pending[project, plane_key] is entry:
                    del self._pending[project, plane_key]
        if pending:
            self._on_saved()
        return None


def _expand_to_plane(annotation: Annotation, window: PlaneWindow | None) -> Annotation:
    return annotation if window is None else window.merge_annotation(annotation)


def _write_recovery_copies(pending: _PendingAnnotations) -> str:
    """Copy unsaved labels to the data directory. Return the sentence that names the location."""
    try:
        for (project, plane_key), entry in pending.items():
            annotation = _expand_to_plane(*entry)
            directory = get_data_directory() / "unsaved" / project.image_directory.name
            write_masks(
                directory / f"{plane_key.name}_masks.tif",
                annotation.labels,
                is_prediction=annotation.status == AnnotationStatus.PREDICTED,
            )
    except FedcellError:
        return ""
    return f" A copy is in {directory}"
