"""The part of the Measure panel that compares directories of masks in a plot."""

from pathlib import Path

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QWidget

from napari_fedcell.widgets.common import controls
from napari_fedcell.widgets.common.comparison_plot import ComparisonResult
from napari_fedcell.widgets.common.exports import ExportButton
from napari_fedcell.widgets.common.figure_label import FigureLabel
from napari_fedcell.widgets.common.jobs import JobBar
from napari_fedcell.widgets.measure.comparison_controller import ComparisonController


class ComparisonSection(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.job_bar = JobBar()
        self.controller = ComparisonController(self.job_bar, self._show_result)
        add_tooltip = "A folder of masks, such as the results of a batch. The first is the reference."
        self.add_button = controls.create_button("Add a folder…", add_tooltip, self._prompt_for_directory)
        self.clear_button = controls.create_button(
            "Clear", "Start again with no folders", lambda: self.compare_directories([])
        )
        self.measure_box = controls.create_combo_box("What to compare.")
        self.measure_box.activated.connect(
            lambda: self.controller.select_measure(self.measure_box.currentData())
        )
        self.exporter = ExportButton(self.controller.create_export_source, self.job_bar)
        self.figure_label = FigureLabel()
        self.summary_label = controls.MessageLabel()
        self.summary_label.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self._result_controls = controls.create_column(
            QWidget(), self.measure_box, self.figure_label, self.summary_label, self.exporter
        )
        self._result_controls.hide()
        button_row = controls.create_row(self.add_button, self.clear_button)
        controls.create_column(self, button_row, self._result_controls, self.job_bar)

    def compare_directories(self, directories: list[Path]) -> None:
        self.controller.compare_directories(directories)

    def _prompt_for_directory(self) -> None:
        directories = self.controller.directories
        initial_directory = directories[-1].parent if directories else None
        if directory := controls.prompt_for_directory(self, "Choose a folder of masks", initial_directory):
            self.controller.add_directory(directory)

    def _show_result(self, result: ComparisonResult | None) -> None:
        if result is None:
            return self._result_controls.hide()
        controls.set_combo_items(self.measure_box, result.measure_by_title, result.measure)
        self.measure_box.setVisible(result.measurements.has_conditions)
        self.exporter.options = {"compare_by": self.measure_box.currentData()}
        self.figure_label.show_png(result.figure_png)
        self.summary_label.setText(result.summary)
        self._result_controls.show()
        controls.scroll_into_view(self)
