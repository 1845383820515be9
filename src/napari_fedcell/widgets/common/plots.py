"""Small live plots drawn with QPainter, which follow the theme and need no matplotlib import."""

import bisect
from collections.abc import Sequence

import numpy as np
from qtpy.QtCore import QPointF, QRectF, Qt
from qtpy.QtGui import QColor, QPainter, QPaintEvent, QPen, QPolygonF
from qtpy.QtWidgets import QWidget

LOSS_COLOUR = "#e08a1e"
SCORE_COLOUR = "#2f9fe0"
MAX_PLOT_POINTS = 200
TICK_GAP_PIXELS = 4
ALIGN_LEFT = Qt.AlignmentFlag.AlignLeft
ALIGN_CENTRE = Qt.AlignmentFlag.AlignHCenter
ALIGN_RIGHT = Qt.AlignmentFlag.AlignRight


class _Plot(QWidget):
    """Two axes, with the y title above them. Subclasses draw in coordinates from 0 to 1."""

    def __init__(self, tooltip: str, height: int) -> None:
        super().__init__(toolTip=tooltip)
        self.setFixedHeight(height)
        self._left_margin = 0
        self._right_margin = 0
        self.hide()

    def paintEvent(self, event: QPaintEvent) -> None:
        painter = QPainter(self)
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        self.draw_content(painter)
        painter.end()

    def draw_content(self, painter: QPainter) -> None:
        raise NotImplementedError

    def _draw_axes(
        self, painter: QPainter, x_labels: Sequence[str], y_maximum: str, right_maximum: str = ""
    ) -> None:
        """Call this first: it sets the margins. `x_labels` are the minimum, the title and the maximum.

        A y axis starts at 0. An empty maximum omits that axis.
        """
        metrics = self.fontMetrics()
        self._left_margin = metrics.horizontalAdvance(y_maximum) + TICK_GAP_PIXELS
        self._right_margin = metrics.horizontalAdvance(right_maximum) + TICK_GAP_PIXELS
        for text, alignment in zip(x_labels, (ALIGN_LEFT, ALIGN_CENTRE, ALIGN_RIGHT), strict=True):
            self._draw_text(painter, text, alignment)
        painter.drawLine(self._map_point(0, 0), self._map_point(1, 0))
        for x, maximum, alignment in ((0, y_maximum, ALIGN_LEFT), (1, right_maximum, ALIGN_RIGHT)):
            if maximum:
                painter.drawLine(self._map_point(x, 0), self._map_point(x, 1))
                area = QRectF(self.rect()).adjusted(0, metrics.height(), 0, -metrics.height())
                painter.drawText(area, alignment | Qt.AlignmentFlag.AlignTop, maximum)
                painter.drawText(area, alignment | Qt.AlignmentFlag.AlignBottom, "0")

    def _get_text_colour(self) -> QColor:
        return self.palette().color(self.foregroundRole())

    def _map_point(self, x: float, y: float) -> QPointF:
        line_height = self.fontMetrics().height() + 1
        width = self.width() - self._left_margin - self._right_margin
        return QPointF(
            self._left_margin + x * width, self.height() - line_height - y * (self.height() - 2 * line_height)
        )

    def _draw_text(
        self,
        painter: QPainter,
        text: str,
        alignment: Qt.AlignmentFlag,
        *,
        top: bool = False,
        colour: str = "",
    ) -> None:
        painter.setPen(QColor(colour) if colour else self._get_text_colour())
        vertical_alignment = Qt.AlignmentFlag.AlignTop if top else Qt.AlignmentFlag.AlignBottom
        area = self.rect() if top else self.rect().adjusted(self._left_margin, 0, -self._right_margin, 0)
        painter.drawText(area, alignment | vertical_alignment, text)


class Histogram(_Plot):
    """Bars in the colours of the cells, so that it is their legend too."""

    def __init__(self) -> None:
        super().__init__("How many cells have each value, in the colours that they have in the viewer", 92)
        self.counts = np.zeros(0, int)

    def show_bars(
        self,
        name: str,
        counts: np.ndarray,
        axis_labels: Sequence[str],
        colours: np.ndarray,
        marker_position: float | None = None,
    ) -> None:
        """`axis_labels` label both ends of the x axis; `marker_position` is from 0 to 1."""
        self.name = name
        self.counts = counts
        self._axis_labels = axis_labels
        self._colours = colours
        self._marker_position = marker_position
        self.setVisible(bool(counts.any()))
        self.update()

    def draw_content(self, painter: QPainter) -> None:
        max_count = max(1, self.counts.max(initial=0))
        self._draw_axes(painter, (self._axis_labels[0], self.name, self._axis_labels[-1]), f"{max_count:,}")
        bin_count = len(self.counts)
        for index, (count, colour) in enumerate(zip(self.counts, self._colours, strict=True)):
            corners = (
                self._map_point(index / bin_count, count / max_count),
                self._map_point((index + 0.92) / bin_count, 0),
            )
            painter.fillRect(QRectF(*corners), QColor.fromRgbF(*map(float, colour[:3])))
        if self._marker_position is not None and 0 <= self._marker_position <= 1:
            painter.setPen(QPen(self._get_text_colour(), 1, Qt.PenStyle.DashLine))
            painter.drawLine(
                self._map_point(self._marker_position, 0), self._map_point(self._marker_position, 1)
            )
            self._draw_text(painter, "dashed: elongated from here", ALIGN_RIGHT, top=True)
        self._draw_text(painter, "Cells", ALIGN_LEFT, top=True)


class TrainingPlot(_Plot):
    """Loss and score against the completed fraction of the run."""

    def __init__(self) -> None:
        tooltip = "Loss should fall. AP50, from 0 to 1, is the score on held-out images: it should rise."
        super().__init__(tooltip, 100)
        self.losses: list[tuple[float, float]] = []
        self.scores: list[tuple[float, float]] = []
        self.score_title = "AP50"

    def clear_curves(self) -> None:
        self.losses = []
        self.scores = []
        self.hide()

    def add_point(self, fraction: float, loss: float | None, score: float | None) -> None:
        for curve, value in ((self.losses, loss), (self.scores, score)):
            if value is not None and np.isfinite(value):
                bisect.insort(curve, (fraction, value))
                self.show()
                self.update()

    def draw_content(self, painter: QPainter) -> None:
        x_labels = ("0%", "Training progress", "100%")
        score_maximum = "1" if self.scores else ""
        if self.losses:
            chunks = np.array_split(np.array(self.losses), min(MAX_PLOT_POINTS, 1 + len(self.losses) // 4))
            means = np.array([chunk.mean(axis=0) for chunk in chunks])
            max_loss = max(means[:, 1].max(), 1e-9)
            self._draw_axes(painter, x_labels, f"{max_loss:.2f}", score_maximum)
            self._draw_curve(painter, means / (1, max_loss), LOSS_COLOUR)
            self._draw_text(painter, f"Loss {means[-1, 1]:.2f}", ALIGN_LEFT, top=True, colour=LOSS_COLOUR)
        else:
            self._draw_axes(painter, x_labels, "", score_maximum)
        if self.scores:
            self._draw_curve(painter, np.array(self.scores), SCORE_COLOUR)
            for score in self.scores:
                painter.drawEllipse(self._map_point(*score), 1.5, 1.5)
            score_text = f"{self.score_title} {self.scores[-1][1]:.2f}"
            self._draw_text(painter, score_text, ALIGN_RIGHT, top=True, colour=SCORE_COLOUR)

    def _draw_curve(self, painter: QPainter, points: np.ndarray, colour: str) -> None:
        painter.setPen(QPen(QColor(colour), 2))
        painter.drawPolyline(QPolygonF([self._map_point(x, y) for x, y in points]))


class TimeCoursePlot(_Plot):
    """One track's values against the frame, with a cursor at the viewer's frame."""

    def __init__(self) -> None:
        super().__init__("The selected cell over time. Orange points are repaired masks.", 130)
        self.frames = np.zeros(0, int)
        self.values = np.zeros(0)
        self.frame = 0

    def show_curve(
        self, title: str, frames: np.ndarray, values: np.ndarray, is_repaired: np.ndarray, frame_count: int
    ) -> None:
        self._title = title
        self.frames = frames
        self.values = values
        self._is_repaired = is_repaired
        self._last_frame = frame_count - 1
        self.setVisible(bool(len(frames)))
        self.update()

    def set_frame(self, frame: int) -> None:
        self.frame = frame
        self.update()

    def draw_content(self, painter: QPainter) -> None:
        self._draw_axes(painter, ("0", "Frame", str(self._last_frame)), f"{self.values.max():.4g}")
        cursor = self.frame / self._last_frame
        painter.setPen(QPen(self._get_text_colour(), 1, Qt.PenStyle.DashLine))
        painter.drawLine(self._map_point(cursor, 0), self._map_point(cursor, 1))
        heights = self.values / self.values.max()
        points = list(map(self._map_point, self.frames / self._last_frame, heights))
        painter.setPen(QPen(QColor(SCORE_COLOUR), 2))
        painter.drawPolyline(QPolygonF(points))
        for point, is_repaired in zip(points, self._is_repaired, strict=True):
            painter.setPen(QPen(QColor(LOSS_COLOUR if is_repaired else SCORE_COLOUR), 4))
            painter.drawPoint(point)
        value_text = "".join(f": {value:.4g}" for value in self.values[self.frames == self.frame])
        self._draw_text(painter, self._title + value_text, ALIGN_LEFT, top=True)
