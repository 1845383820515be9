"""The Experiment panel: four tabs that lead from raw files to the figure."""

from pathlib import Path
from typing import TYPE_CHECKING

from qtpy.QtWidgets import QSizePolicy, QTabWidget

from napari_fedcell.errors import FedcellError
from napari_fedcell.widgets.common import controls
from napari_fedcell.widgets.experiment.controller import PlotPoint
from napari_fedcell.widgets.experiment.design_section import DesignSection
from napari_fedcell.widgets.experiment.figure_section import FigureSection
from napari_fedcell.widgets.experiment.review_section import ReviewSection
from napari_fedcell.widgets.experiment.run_section import RunSection

if TYPE_CHECKING:
    import napari

    from napari_fedcell.batch.results import BatchResult


class ExperimentWidget(controls.Panel):
    def __init__(self, viewer: "napari.viewer.Viewer") -> None:
        super().__init__(viewer)
        self.design = DesignSection()
        self.run = RunSection(self._start_batch, self._show_batch_result)
        self.figure = FigureSection(self._show_point)
        self.review = ReviewSection(self.viewer, self.figure.controller.update_results)
        self.tabs = QTabWidget(usesScrollButtons=False)
        self.tabs.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Expanding)
        self.tabs.addTab(self.design, "1 Design")
        self.tabs.addTab(self.run, "2 Run")
        self.tabs.addTab(self.review, "3 Review")
        self.tabs.addTab(self.figure, "4 Figure")
        self.add_items(self.tabs)
        self.design.directories_changed.connect(self._load_results)
        self.run.job_bar.busy_changed.connect(self._enable_tabs)
        self.review.blind_changed.connect(self._enable_tabs)
        self.figure.job_bar.error_shown.connect(self._report_update_error)
        self.tabs.currentChanged.connect(self.review.save_corrections)

    def open_directory(self, input_directory: Path) -> None:
        self.design.output_field.line_edit.clear()
        self.design.input_field.line_edit.setText(str(input_directory))

    def on_close(self) -> None:
        self.review.controller.close_image()

    def _start_batch(self) -> None:
        self.design.read_options()
        if not self.review.controller.close_image():
            self.run.job_bar.show_error(
                "The open image's corrections were not saved. The Review tab says why."
            )
        elif self.figure.job_bar.is_busy:
            self.run.job_bar.show_error("The Figure tab is still measuring. Wait for it, or cancel it there.")
            self.run.job_bar.clear_message_when(lambda: not self.figure.job_bar.is_busy)
        else:
            self.run.start_batch(self.design.controller.options)

    def _show_batch_result(self, result: "BatchResult") -> None:
        self.run.replace_model_box.setChecked(False)
        if result.images:
            self.review.controller.load_results(result.output_directory)
            self.figure.controller.load_results(result.output_directory, result)

    def _load_results(self) -> None:
        """Show the results that the chosen directories already have."""
        options = self.design.controller.options
        directory = options.get_output_directory() if options.input_directory else None
        try:
            if directory and not self.run.load_options(directory):
                directory = None
            self.review.controller.load_results(directory)
            self.figure.controller.load_results(directory)
        except FedcellError as error:
            self.design.job_bar.show_error(error)

    def _show_point(self, point: PlotPoint) -> None:
        if image := self.review.controller.find_image(point.image_name):
            self.review.controller.show_image(image, point.cell)

    def _enable_tabs(self) -> None:
        """A running batch leaves only its own tab, and so does blind review: the others show conditions."""
        for index in range(self.tabs.count()):
            section = self.tabs.widget(index)
            is_blocked = self.run.job_bar.is_busy and section is not self.run
            is_hidden = self.review.controller.is_blind and section is not self.review
            self.tabs.setTabEnabled(index, not is_blocked and not is_hidden)

    def _report_update_error(self) -> None:
        self.review.job_bar.show_error("The tables and figures are not up to date. The Figure tab says why.")
        self.review.job_bar.clear_message_when(lambda: not self.figure.job_bar.has_failed)
