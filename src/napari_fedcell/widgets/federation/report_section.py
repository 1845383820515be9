"""The table and the overlays of what joining gave the lab."""

import html
from pathlib import Path

from qtpy.QtCore import Qt, QUrl
from qtpy.QtGui import QDesktopServices
from qtpy.QtWidgets import QLabel, QWidget

from napari_fedcell.federation.client.options import JoiningReport
from napari_fedcell.widgets.common import controls
from napari_fedcell.widgets.common.figure_label import FigureLabel


class ReportSection(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.setStyleSheet("QLabel { font-size: 11px; }")  # so that the table fits the panel's width
        self._report_path = Path()
        self.table = QLabel(textFormat=Qt.TextFormat.RichText, toolTip="The score of each model, from 0 to 1")
        self.table.setWordWrap(True)
        self.caption = controls.MessageLabel()
        self.preview_titles = QLabel(textFormat=Qt.TextFormat.RichText)
        self.preview = FigureLabel(toolTip="Held-out cells, as you labelled them and as each model does")
        self.open_button = controls.create_button(
            "Open the report", "Show the comparisons and larger overlays in a browser", self._open_report
        )
        controls.create_column(
            self, self.table, self.caption, self.preview_titles, self.preview, self.open_button
        )

    def show_report(self, report: JoiningReport) -> None:
        rows = [_format_row(report.header, "th", 'align="left"'), *map(_format_row, report.rows)]
        self.table.setText(f'<table width="100%">{"".join(rows)}</table>')
        self.caption.setText(" ".join([report.caption, *report.notes]))
        attributes = f'align="center" width="{100 // len(report.preview_titles)}%"'
        titles = _format_row(report.preview_titles, "td", attributes)
        self.preview_titles.setText(f'<table width="100%">{titles}</table>')
        self.preview.show_png(report.preview_png)
        self.preview_titles.setFixedWidth(self.preview.width())
        self._report_path = report.path

    def _open_report(self) -> None:
        QDesktopServices.openUrl(QUrl.fromLocalFile(str(self._report_path)))


def _format_row(cells: list[str], tag: str = "td", attributes: str = "") -> str:
    return "<tr>" + "".join(f"<{tag} {attributes}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"
