"""The Design tab: the directories, the pattern and the design file, with the table that they give."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from qtpy.QtCore import QAbstractTableModel, QModelIndex, Qt, Signal
from qtpy.QtWidgets import QCheckBox, QHeaderView, QLineEdit, QSizePolicy, QTableView, QWidget

from napari_fedcell.widgets.common import controls
from napari_fedcell.widgets.common.jobs import JobBar
from napari_fedcell.widgets.experiment.design_controller import DesignController
from napari_fedcell.widgets.segment.batch_controller import RESULTS_DIRECTORY_NAME

MAX_DISPLAYED_NOTES = 4


class DesignTableModel(QAbstractTableModel):
    value_edited = Signal(int, str, str)

    def __init__(self) -> None:
        super().__init__()
        self.table = pd.DataFrame()

    def set_table(self, table: pd.DataFrame) -> None:
        """A table with the same rows and columns keeps the view's position and its open editor."""
        if len(table) and table.shape == self.table.shape and list(table) == list(self.table):
            self.table = table
            self.dataChanged.emit(self.index(0, 0), self.index(len(table) - 1, table.shape[1] - 1))
        else:
            self.beginResetModel()
            self.table = table
            self.endResetModel()

    def rowCount(self, parent: QModelIndex | None = None) -> int:
        return len(self.table)

    def columnCount(self, parent: QModelIndex | None = None) -> int:
        return self.table.shape[1]

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = 0) -> Any:
        is_title = role == Qt.ItemDataRole.DisplayRole and orientation == Qt.Orientation.Horizontal
        return self.table.columns[section] if is_title else None

    def flags(self, index: QModelIndex) -> Qt.ItemFlag:
        flags = super().flags(index)
        return flags | Qt.ItemFlag.ItemIsEditable if index.column() else flags

    def data(self, index: QModelIndex, role: int = 0) -> Any:
        is_text = role in (Qt.ItemDataRole.DisplayRole, Qt.ItemDataRole.EditRole)
        return self.table.iat[index.row(), index.column()] if is_text else None

    def setData(self, index: QModelIndex, value: Any, role: int = 0) -> bool:
        self.value_edited.emit(index.row(), self.table.columns[index.column()], str(value))
        return True


class DesignSection(QWidget):
    directories_changed = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.job_bar = JobBar()
        self.controller = DesignController(self.job_bar, self._show_design)
        self.input_field = controls.DirectoryField("The directory of the experiment's images")
        self.output_field = controls.DirectoryField("The output directory; by default, inside the images'")
        self.output_field.line_edit.setPlaceholderText(RESULTS_DIRECTORY_NAME)
        self._directories: tuple[Path | None, Path | None] = (None, None)
        self.recursive_box = QCheckBox(
            "Search subfolders", toolTip="Without a pattern, CONDITION/REPLICATE/image states the design"
        )
        self.pattern_field = QLineEdit(
            toolTip="What the file names mean, such as {condition}_rep{replicate}_{field}_{channel}"
        )
        self.suggest_button = controls.create_button(
            "Suggest", "Use the pattern that the file names suggest", self.controller.apply_suggestion
        )
        self.design_field = QLineEdit(
            placeholderText="none", toolTip="A table or a plate map, in CSV or Excel"
        )
        design_button = controls.create_button(
            "Choose…", self.design_field.toolTip(), self._prompt_for_design
        )
        self.table_model = DesignTableModel()
        self.table_view = QTableView(toolTip="Double-click a value to change it")
        self.table_view.setModel(self.table_model)
        self.table_view.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Ignored)
        self.table_view.setMinimumHeight(120)
        self.table_view.verticalHeader().hide()
        self.table_view.verticalHeader().setDefaultSectionSize(self.fontMetrics().height() + 6)
        self.table_view.horizontalHeader().setResizeContentsPrecision(20)
        self.table_view.horizontalHeader().setSectionResizeMode(QHeaderView.ResizeMode.ResizeToContents)
        self.notes_label = controls.MessageLabel()
        fields = {
            "Images": self.input_field,
            "Results": self.output_field,
            "": self.recursive_box,
            "Pattern": controls.create_row(self.pattern_field, self.suggest_button, stretch=0),
            "Design": controls.create_row(self.design_field, design_button, stretch=0),
        }
        controls.create_column(
            self, controls.create_form(fields), self.table_view, self.notes_label, self.job_bar
        )
        for field in (self.input_field, self.output_field):
            field.line_edit.editingFinished.connect(self._open_directories)
            field.line_edit.textChanged.connect(self._open_chosen_directories)
        self.recursive_box.clicked.connect(self.read_options)
        self.pattern_field.editingFinished.connect(self.read_options)
        self.design_field.editingFinished.connect(self.read_options)
        self.table_model.value_edited.connect(self._edit_value)
        self._show_design()

    def read_options(self) -> None:
        """Preview the form's values, if they have changed."""
        self._open_directories()
        design_text = self.design_field.text().strip().strip('"')
        options = replace(
            self.controller.options,
            recursive=self.recursive_box.isChecked(),
            pattern=self.pattern_field.text().strip(),
            design_path=Path(design_text).expanduser() if design_text else None,
        )
        if options != self.controller.options:
            self.controller.set_options(options)

    def _open_chosen_directories(self) -> None:
        """A path from the dialog is complete, unlike one that is being typed."""
        if not self.sender().isModified():
            self._open_directories()

    def _open_directories(self) -> None:
        directories = (self.input_field.path, self.output_field.path)
        if directories != self._directories:
            self._directories = directories
            self.controller.open_directories(*directories)
            self.directories_changed.emit()

    def _prompt_for_design(self) -> None:
        if path := controls.prompt_for_file(self, "Choose the design", "Tables (*.csv *.tsv *.txt *.xlsx)"):
            self.design_field.setText(str(path))
            self.read_options()

    def _edit_value(self, row: int, column: str, text: str) -> None:
        self.controller.edit_value(row, column, text)
        self._show_design()

    def _show_design(self) -> None:
        options = self.controller.options
        preview = self.controller.preview
        self.recursive_box.setChecked(options.recursive)
        self.pattern_field.setText(options.pattern)
        self.design_field.setText(str(options.design_path or ""))
        suggestion = preview.suggested_pattern if preview else None
        self.pattern_field.setPlaceholderText(suggestion or "none")
        self.suggest_button.setEnabled(suggestion not in (None, options.pattern))
        self.table_model.set_table(preview.table if preview else pd.DataFrame())
        notes = preview.notes if preview else []
        self.notes_label.setText("\n".join(notes[:MAX_DISPLAYED_NOTES]))
        self.notes_label.setToolTip(controls.escape_tooltip(" ".join(notes)))
