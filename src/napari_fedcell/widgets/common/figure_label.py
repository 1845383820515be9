"""A rendered figure at the width of a panel."""

from qtpy.QtCore import Qt, Signal
from qtpy.QtGui import QImage, QMouseEvent, QPixmap
from qtpy.QtWidgets import QLabel

from napari_fedcell.widgets.common import controls

FIGURE_WIDTH_PIXELS = controls.PANEL_WIDTH_PIXELS - 36
FIGURE_PIXEL_RATIO = 2


class FigureLabel(QLabel):
    clicked = Signal(float, float)
    """The x and y of a click, as fractions of the figure from its top left corner."""

    def show_png(self, content: bytes) -> None:
        image = QImage.fromData(content).scaledToWidth(
            FIGURE_PIXEL_RATIO * FIGURE_WIDTH_PIXELS, Qt.TransformationMode.SmoothTransformation
        )
        pixmap = QPixmap.fromImage(image)
        pixmap.setDevicePixelRatio(FIGURE_PIXEL_RATIO)
        self.setPixmap(pixmap)
        self.setFixedSize(pixmap.size() / FIGURE_PIXEL_RATIO)

    def mousePressEvent(self, event: QMouseEvent) -> None:
        self.clicked.emit(event.pos().x() / self.width(), event.pos().y() / self.height())
