"""A sortable table view that stays fast with many rows."""

from typing import Any

import numpy as np
import pandas as pd
from qtpy.QtCore import QAbstractTableModel, QModelIndex, Qt, Signal
from qtpy.QtGui import QKeyEvent, QKeySequence
from qtpy.QtWidgets import QAbstractItemView, QApplication, QHeaderView, QSizePolicy, QTableView

from napari_fedcell.measurement.morphology import format_column_title

_NO_PARENT = QModelIndex()


class _TableModel(QAbstractTableModel):
    """Sorting only permutes `order`, and only visible cells are formatted."""

    def __init__(self) -> None:
        super().__init__()
        self.columns: list[np.ndarray] = []
        self.titles: list[str] = []
        self.order = np.zeros(0, int)

    def rowCount(self, parent: QModelIndex = _NO_PARENT) -> int:
        return len(self.order)

    def columnCount(self, parent: QModelIndex = _NO_PARENT) -> int:
        return len(self.columns)

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = 0) -> str | None:
        is_title = role == Qt.ItemDataRole.DisplayRole and orientation == Qt.Orientation.Horizontal
        return self.titles[section] if is_title else None

    def data(self, index: QModelIndex, role: int = 0) -> str | None:
        if role != Qt.ItemDataRole.DisplayRole:
            return None
        return _format_value(self.columns[index.column()][self.order[index.row()]])


class DataFrameView(QTableView):
    """Row indices refer to the DataFrame, independently of the sort order."""

    row_selected = Signal(int)

    def __init__(self, tooltip: str) -> None:
        super().__init__(toolTip=tooltip, minimumHeight=110, wordWrap=False)
        self._model = _TableModel()
        self._is_selecting = False
        self.setModel(self._model)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Ignored)
        self.setSelectionBehavior(QAbstractItemView.SelectionBehavior.SelectRows)
        self.setSelectionMode(QAbstractItemView.SelectionMode.SingleSelection)
        self.verticalHeader().hide()
        self.verticalHeader().setSectionResizeMode(QHeaderView.ResizeMode.Fixed)
        self.verticalHeader().setDefaultSectionSize(self.fontMetrics().height() + 5)
        header = self.horizontalHeader()
        header.setSectionsClickable(True)
        header.setSortIndicatorShown(True)
        header.setSortIndicator(-1, Qt.SortOrder.AscendingOrder)
        header.sortIndicatorChanged.connect(self._sort_rows)
        self.selectionModel().currentRowChanged.connect(self._emit_selected_row)

    @property
    def selected_row(self) -> int | None:
        index = self.currentIndex()
        return int(self._model.order[index.row()]) if index.isValid() else None

    def show_table(self, table: pd.DataFrame, columns: list[str]) -> None:
        model = self._model
        first_row = table.head(1)
        titles = [format_column_title(first_row, name) for name in columns]
        are_new_columns = titles != model.titles
        model.beginResetModel()
        model.columns = [table[name].to_numpy() for name in columns]
        model.titles = titles
        model.order = self._compute_row_order()
        model.endResetModel()
        for index, title in enumerate(titles if are_new_columns else ()):
            self.setColumnWidth(index, self.fontMetrics().horizontalAdvance(title) + 26)

    def select_row(self, row: int | None) -> None:
        """Select a row and scroll to it, without a signal."""
        if row is not None:
            self._is_selecting = True
            index = self._model.index(int(np.argmax(self._model.order == row)), max(0, self.columnAt(0)))
            self.setCurrentIndex(index)
            self._is_selecting = False

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.matches(QKeySequence.StandardKey.Copy) and (row := self.selected_row) is not None:
            QApplication.clipboard().setText(
                "\t".join(_format_value(column[row]) for column in self._model.columns)
            )
        else:
            super().keyPressEvent(event)

    def _compute_row_order(self) -> np.ndarray:
        header = self.horizontalHeader()
        columns = self._model.columns
        if not 0 <= header.sortIndicatorSection() < len(columns):
            return np.arange(len(columns[0]) if columns else 0)
        ascending = header.sortIndicatorOrder() == Qt.SortOrder.AscendingOrder
        values = pd.Series(columns[header.sortIndicatorSection()])
        return values.sort_values(ascending=ascending, kind="stable").index.to_numpy()

    def _sort_rows(self) -> None:
        self._model.beginResetModel()
        self._model.order = self._compute_row_order()
        self._model.endResetModel()
        self.scrollToTop()

    def _emit_selected_row(self) -> None:
        if not self._is_selecting and (row := self.selected_row) is not None:
            self.row_selected.emit(row)


def _format_value(value: Any) -> str:
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, float | np.floating):
        if np.isnan(value):
            return ""
        return f"{value:.0f}" if abs(float(value)) >= 1000 else f"{value:.4g}"
    return str(value)
