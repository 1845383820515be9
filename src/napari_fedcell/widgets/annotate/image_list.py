"""The list of a project's images, each with its annotation status."""

from qtpy.QtCore import QSize, Qt, Signal
from qtpy.QtGui import QColor, QIcon, QPainter, QPen, QPixmap, QResizeEvent
from qtpy.QtWidgets import QListWidget, QSizePolicy

from napari_fedcell.annotation.records import AnnotationStatus

# status: (colour, filled fraction of the circle, suffix of the file name)
_STATUS_STYLES = {
    AnnotationStatus.NEW: ("#8a8f98", 0.0, ""),
    AnnotationStatus.PREDICTED: ("#2f9fe0", 0.0, " – not reviewed"),
    AnnotationStatus.DRAFT: ("#e08a1e", 0.25, " – draft"),
    AnnotationStatus.REGIONS: ("#2da44e", 0.5, " – regions"),
    AnnotationStatus.FINISHED: ("#2da44e", 1.0, " – finished"),
}


class ImageList(QListWidget):
    file_selected = Signal(str)

    def __init__(self) -> None:
        super().__init__(uniformItemSizes=True, minimumHeight=70, focusPolicy=Qt.FocusPolicy.NoFocus)
        self.setToolTip("The folder's images. Only those marked in green are trained on.")
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setTextElideMode(Qt.TextElideMode.ElideMiddle)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Expanding)
        self.setStyleSheet("QListWidget::item:selected { background: #1f6feb; color: white; }")
        self.itemClicked.connect(lambda item: self.file_selected.emit(list(self.statuses)[self.row(item)]))
        self._icons = {
            status: _create_icon(colour, fraction) for status, (colour, fraction, _) in _STATUS_STYLES.items()
        }
        self.statuses: dict[str, AnnotationStatus] = {}

    def sizeHint(self) -> QSize:
        """With `Policy.Ignored`, a scrolling panel would omit this height and compress the tools instead."""
        return self.minimumSize()

    def show_statuses(self, statuses: dict[str, AnnotationStatus], selected_index: int) -> None:
        if list(statuses) != list(self.statuses):
            self.statuses = {}
            self.clear()
            self.addItems(list(statuses))
        for row, (file_name, status) in enumerate(statuses.items()):
            if status != self.statuses.get(file_name):
                *_, suffix = _STATUS_STYLES[status]
                self.item(row).setIcon(self._icons[status])
                self.item(row).setText(file_name + suffix)
        self.statuses = statuses
        if selected_index != self.currentRow():
            self.setCurrentRow(selected_index)

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        self.scrollTo(self.currentIndex())


def _create_icon(colour: str, filled_fraction: float) -> QIcon:
    pixmap = QPixmap(32, 32)
    pixmap.fill(Qt.GlobalColor.transparent)
    painter = QPainter(pixmap)
    painter.setRenderHint(QPainter.RenderHint.Antialiasing)
    painter.setPen(QPen(QColor(colour), 3))
    painter.drawEllipse(5, 5, 22, 22)
    painter.setBrush(QColor(colour))
    if filled_fraction:
        painter.drawPie(5, 5, 22, 22, 90 * 16, -round(filled_fraction * 360 * 16))  # in 1/16 degree
    painter.end()
    return QIcon(pixmap)
