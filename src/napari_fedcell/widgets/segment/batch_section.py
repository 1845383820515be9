"""The view of batch segmentation in the Segment panel."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from qtpy.QtCore import QUrl
from qtpy.QtGui import QDesktopServices
from qtpy.QtWidgets import QCheckBox, QLineEdit, QWidget

from napari_fedcell.segmentation.settings import SegmentSettings
from napari_fedcell.widgets.common import controls
from napari_fedcell.widgets.common.exports import ExportButton
from napari_fedcell.widgets.common.jobs import JobBar
from napari_fedcell.widgets.segment.batch_controller import (
    REPLACE_MODEL_LABEL,
    RESULTS_DIRECTORY_NAME,
    BatchController,
    BatchOptions,
)

if TYPE_CHECKING:
    from napari_fedcell.batch.results import BatchResult

START_LABEL = "Segment the folder"


class BatchSection(QWidget):
    def __init__(
        self, get_model_name: Callable[[], str], get_settings: Callable[[], SegmentSettings]
    ) -> None:
        super().__init__()
        self.job_bar = JobBar()
        self.controller = BatchController(self.job_bar, get_model_name, get_settings, self._show_result)
        self.input_directory_field = controls.DirectoryField("The directory of images to segment")
        self.output_directory_field = controls.DirectoryField(
            "The output directory for masks and tables; by default, inside the input directory"
        )
        self.output_directory_field.line_edit.setPlaceholderText(RESULTS_DIRECTORY_NAME)
        self.axes_field = QLineEdit(
            placeholderText="from each file", toolTip="The axes of stacks without axis metadata, such as TYX"
        )
        self.pixel_size_box = controls.create_pixel_size_box("from each file")
        self.replace_model_box = QCheckBox(
            REPLACE_MODEL_LABEL,
            toolTip="Segment them again with the model above. Otherwise a resumed batch keeps its model.",
        )
        self.start_button = controls.create_button(
            START_LABEL, "Images that are already done are skipped, so this also resumes", self.start_batch
        )
        self.show_button = controls.create_button(
            "Show results", "Open the output directory", self._open_output_directory
        )
        self.exporter = ExportButton(lambda: self.controller.measure_results, self.job_bar)
        self._result_buttons = controls.create_column(
            QWidget(), controls.create_row(self.show_button, self.exporter)
        )
        self._result_buttons.hide()
        self.job_bar.busy_changed.connect(self.start_button.setDisabled)
        self.job_bar.busy_changed.connect(self._result_buttons.setDisabled)
        fields = {
            "Images": self.input_directory_field,
            "Results": self.output_directory_field,
            "Axes": self.axes_field,
            "Pixel size": self.pixel_size_box,
        }
        controls.create_column(
            self,
            controls.create_form(fields),
            self.replace_model_box,
            self.start_button,
            self.job_bar,
            self._result_buttons,
        )

    def suggest_directory(self, directory: Path) -> None:
        field = self.input_directory_field
        if self.controller.choose_input_directory(field.path, directory) != field.path:
            field.line_edit.setText(str(directory))

    def start_batch(self) -> None:
        self.controller.start_batch(
            BatchOptions(
                input_directory=self.input_directory_field.path,
                output_directory=self.output_directory_field.path,
                axes=self.axes_field.text().strip() or None,
                pixel_size=self.pixel_size_box.value() or None,
                replace_model=self.replace_model_box.isChecked(),
            )
        )
        if self.controller.is_incomplete:
            self.start_button.setText("Resume")

    def _show_result(self, result: "BatchResult") -> None:
        self.start_button.setText(START_LABEL)
        self.replace_model_box.setChecked(False)
        self.exporter.output_directory = result.output_directory
        self._result_buttons.setVisible(bool(result.images))
        controls.scroll_into_view(self)

    def _open_output_directory(self) -> None:
        if result := self.controller.result:
            QDesktopServices.openUrl(QUrl.fromLocalFile(str(result.output_directory.resolve())))
