"""The gallery of a batch. Only the thumbnails that Qt paints are read, in the background."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
from qtpy.QtCore import QAbstractListModel, QModelIndex, QSize, Qt, QTimer
from qtpy.QtGui import QColor, QImage, QPainter, QPen, QPixmap
from qtpy.QtWidgets import QListView, QSizePolicy

from napari_fedcell.errors import FedcellError
from napari_fedcell.widgets.common import controls
from napari_fedcell.widgets.common.jobs import JobBar
from napari_fedcell.widgets.experiment.review_controller import ReviewController

if TYPE_CHECKING:
    from napari_fedcell.batch.review import ReviewImage

THUMBNAIL_SIZE = QSize(140, 112)
MAX_CACHED_THUMBNAILS = 300
MAX_PENDING_THUMBNAILS = 24
THUMBNAILS_PER_JOB = 4
DOUBT_COLOUR = "#e08a1e"
EXCLUSION_COLOUR = "#ff4d4d"


class GalleryModel(QAbstractListModel):
    def __init__(self, controller: ReviewController, jobs: JobBar) -> None:
        super().__init__()
        self._controller = controller
        self._jobs = jobs
        self.images: list[ReviewImage] = []
        self.thumbnails: dict[ReviewImage, QPixmap] = {}
        self._pending: list[ReviewImage] = []
        self._placeholder = QPixmap(THUMBNAIL_SIZE)
        self._placeholder.fill(QColor("black"))
        self._timer = QTimer(self, singleShot=True, interval=0)
        self._timer.timeout.connect(self._start_loading)

    def reset_images(self) -> None:
        self.beginResetModel()
        self.images = list(self._controller.images)
        self._pending = []
        self.endResetModel()

    def refresh_items(self) -> None:
        if self.images:
            self.dataChanged.emit(self.index(0), self.index(len(self.images) - 1))

    def rowCount(self, parent: QModelIndex | None = None) -> int:
        return len(self.images)

    def data(self, index: QModelIndex, role: int = 0) -> Any:
        image = self.images[index.row()]
        controller = self._controller
        if role == Qt.ItemDataRole.DecorationRole:
            return self._get_thumbnail(image)
        if role == Qt.ItemDataRole.DisplayRole:
            return f"{controller.get_title(image)}\n{controller.format_status(image)}"
        if role == Qt.ItemDataRole.ToolTipRole:
            condition = "" if controller.is_blind else image.condition
            phrases = (controller.get_title(image), condition, controller.format_status(image))
            return controls.escape_tooltip(", ".join(filter(None, phrases)))
        if role == Qt.ItemDataRole.ForegroundRole and controller.format_status(image):
            return QColor(EXCLUSION_COLOUR if image.get_exclusion() else DOUBT_COLOUR)
        return None

    def _get_thumbnail(self, image: "ReviewImage") -> QPixmap:
        if image not in self.thumbnails and image not in self._pending:
            # Older requests are for rows that have scrolled out of view.
            self._pending = [*self._pending, image][-MAX_PENDING_THUMBNAILS:]
            self._timer.start()
        thumbnail = self.thumbnails.get(image, self._placeholder)
        return _draw_cross(thumbnail) if image.get_exclusion() else thumbnail

    def _start_loading(self) -> None:
        images = self._pending[-THUMBNAILS_PER_JOB:]
        if images and not self._jobs.is_busy:
            self._jobs.start_job(
                lambda _: {image: _render_thumbnail(image) for image in images}, self._add_thumbnails
            )

    def _add_thumbnails(self, thumbnails: dict["ReviewImage", np.ndarray | None]) -> None:
        for image, rgb in thumbnails.items():
            self.thumbnails[image] = self._placeholder if rgb is None else _create_pixmap(rgb)
        self._pending = [image for image in self._pending if image not in thumbnails]
        self.thumbnails = dict(list(self.thumbnails.items())[-MAX_CACHED_THUMBNAILS:])
        self.refresh_items()
        self._start_loading()


def create_gallery_view(model: GalleryModel) -> QListView:
    view = QListView()
    view.setViewMode(QListView.ViewMode.IconMode)
    view.setMovement(QListView.Movement.Static)
    view.setResizeMode(QListView.ResizeMode.Adjust)
    view.setUniformItemSizes(True)  # otherwise the layout requests every thumbnail
    view.setTextElideMode(Qt.TextElideMode.ElideMiddle)
    view.setIconSize(THUMBNAIL_SIZE)
    view.setGridSize(THUMBNAIL_SIZE + QSize(6, 2 * view.fontMetrics().height() + 12))
    view.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Ignored)
    view.setMinimumHeight(170)
    view.setModel(model)
    return view


def _render_thumbnail(image: "ReviewImage") -> np.ndarray | None:
    with suppress(FedcellError, OSError):  # its caption says "unreadable"
        return image.render_thumbnail()
    return None


def _create_pixmap(rgb: np.ndarray) -> QPixmap:
    """Centre the image on black, so that all items have one size."""
    height, width = rgb.shape[:2]
    content = rgb.tobytes()
    image = QImage(content, width, height, 3 * width, QImage.Format.Format_RGB888).scaled(
        THUMBNAIL_SIZE, Qt.AspectRatioMode.KeepAspectRatio, Qt.TransformationMode.SmoothTransformation
    )
    pixmap = QPixmap(THUMBNAIL_SIZE)
    pixmap.fill(QColor("black"))
    painter = QPainter(pixmap)
    painter.drawImage(pixmap.rect().center() - image.rect().center(), image)
    painter.end()
    return pixmap


def _draw_cross(thumbnail: QPixmap) -> QPixmap:
    pixmap = thumbnail.copy()
    painter = QPainter(pixmap)
    painter.setPen(QPen(QColor(EXCLUSION_COLOUR), 3))
    painter.drawLine(pixmap.rect().topLeft(), pixmap.rect().bottomRight())
    painter.drawLine(pixmap.rect().bottomLeft(), pixmap.rect().topRight())
    painter.end()
    return pixmap
