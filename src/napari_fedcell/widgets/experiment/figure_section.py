"""The Figure tab: the SuperPlot, whose points lead to their cells, with its statistics and exports."""

from collections.abc import Callable

from qtpy.QtCore import Qt, QUrl
from qtpy.QtGui import QDesktopServices
from qtpy.QtWidgets import QCheckBox, QPlainTextEdit, QSizePolicy, QWidget

from napari_fedcell.analysis.replicates import AnalysisUnit
from napari_fedcell.measurement import REPLICATE_COLUMN
from napari_fedcell.measurement.filters import describe_removed_cells
from napari_fedcell.widgets.common import controls
from napari_fedcell.widgets.common.comparison_plot import ComparisonResult
from napari_fedcell.widgets.common.exports import ExportButton
from napari_fedcell.widgets.common.figure_label import FigureLabel
from napari_fedcell.widgets.common.jobs import JobBar
from napari_fedcell.widgets.experiment.controller import PlotPoint, ResultsController


class FigureSection(QWidget):
    def __init__(self, on_point_clicked: Callable[[PlotPoint], None]) -> None:
        super().__init__()
        self._on_point_clicked = on_point_clicked
        self.job_bar = JobBar()
        self.export_bar = JobBar()
        self.controller = ResultsController(self.job_bar, self._show_result)
        self.measure_box = controls.create_combo_box("What to compare")
        self.measure_box.activated.connect(self._select_comparison)
        self.independent_box = QCheckBox(
            "Each image is an independent sample",
            toolTip="Only if each image is of another dish or animal. Otherwise state the replicates.",
        )
        self.independent_box.clicked.connect(self._select_comparison)
        self.figure_label = FigureLabel(toolTip="Click a small dot to see its cell")
        self.figure_label.clicked.connect(self._show_point)
        self.summary_text = QPlainTextEdit(readOnly=True)
        self.summary_text.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Ignored)
        self.summary_text.setMinimumHeight(60)
        self.update_button = controls.create_button(
            "Update", "Measure again, and rewrite the tables and figures", self.controller.update_results
        )
        self.show_button = controls.create_button(
            "Show results",
            "Open the directory with the figures, tables and methods text",
            self._open_directory,
        )
        self.exporter = ExportButton(self.controller.create_export_source, self.export_bar)
        controls.create_column(
            self,
            self.measure_box,
            self.independent_box,
            self.figure_label,
            self.summary_text,
            controls.create_row(self.update_button, self.show_button, self.exporter),
            self.job_bar,
            self.export_bar,
        )
        self.layout().setAlignment(self.figure_label, Qt.AlignmentFlag.AlignHCenter)
        self._show_result(None)

    def _select_comparison(self) -> None:
        replicate = AnalysisUnit.IMAGE.value if self.independent_box.isChecked() else REPLICATE_COLUMN
        self.controller.select_comparison(self.measure_box.currentData(), replicate)

    def _show_point(self, x: float, y: float) -> None:
        if point := self.controller.find_point(x, y):
            self._on_point_clicked(point)

    def _open_directory(self) -> None:
        if directory := self.controller.output_directory:
            QDesktopServices.openUrl(QUrl.fromLocalFile(str(directory.resolve())))

    def _show_result(self, result: ComparisonResult | None) -> None:
        controller = self.controller
        has_directory = controller.output_directory is not None
        for control in (self.update_button, self.show_button, self.exporter):
            control.setEnabled(has_directory)
        self.figure_label.setEnabled(result is not None)  # an outdated figure is greyed
        self.figure_label.setVisible(has_directory)
        if result is None:
            self.summary_text.setPlainText("" if has_directory else "Run the batch first.")
        else:
            measurements = result.measurements
            controls.set_combo_items(self.measure_box, result.measure_by_title, result.measure)
            self.independent_box.setChecked(controller.replicate == AnalysisUnit.IMAGE)
            self.figure_label.show_png(result.figure_png)
            self.exporter.output_directory = controller.output_directory
            self.exporter.options = {"compare_by": result.measure, "replicate": controller.replicate}
            messages = [*describe_removed_cells(measurements), *measurements.failures, *measurements.notes]
            self.summary_text.setPlainText("\n".join([result.summary, *messages]))
        for control in (self.measure_box, self.independent_box):
            control.setEnabled(has_directory and self.measure_box.count() > 0)
