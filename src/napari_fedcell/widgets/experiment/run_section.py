"""The Run tab: the model and the options of the batch."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from qtpy.QtWidgets import QCheckBox, QLineEdit, QWidget

from napari_fedcell.batch.run_record import RunRecord
from napari_fedcell.image.image import parse_channels
from napari_fedcell.measurement import ELONGATION_THRESHOLD
from napari_fedcell.segmentation.settings import SegmentSettings
from napari_fedcell.utils.storage import validate_model
from napari_fedcell.widgets.common import controls
from napari_fedcell.widgets.common.jobs import JobBar
from napari_fedcell.widgets.common.model_picker import ModelPicker
from napari_fedcell.widgets.experiment.design_controller import DesignOptions
from napari_fedcell.widgets.segment.batch_controller import REPLACE_MODEL_LABEL, BatchController, BatchOptions

if TYPE_CHECKING:
    from napari_fedcell.batch.results import BatchResult


class RunSection(QWidget):
    """`on_start` is the action of the main button, and calls `start_batch` with the design."""

    def __init__(self, on_start: Callable[[], None], on_result: Callable[["BatchResult"], None]) -> None:
        super().__init__()
        self.job_bar = JobBar()
        self.model_picker = ModelPicker()
        self.controller = BatchController(
            self.job_bar, self.model_picker.get_selected_name, self._read_settings, on_result
        )
        self._previous_run: RunRecord | None = None
        self.channels_field = QLineEdit(
            placeholderText="automatic", toolTip="The cell channel, then the nuclear one, such as GFP,DAPI"
        )
        self.diameter_field = QLineEdit(placeholderText="auto", toolTip="The typical cell's width in pixels")
        self.pixel_size_box = controls.create_pixel_size_box("from each file")
        self.filters_field = QLineEdit(
            placeholderText="such as area=50:2000; nucleus_count=1",
            toolTip="COLUMN=MIN:MAX, separated by semicolons. Cells outside a range are removed and counted.",
        )
        self.nuclei_box = QCheckBox(
            "Measure nuclei", toolTip="Also segment the nuclear channel, and measure nucleus and cytoplasm"
        )
        self.track_box = QCheckBox(
            "Track cells", toolTip="Follow the cells through each time-lapse, and measure their motion"
        )
        self.replace_model_box = QCheckBox(
            REPLACE_MODEL_LABEL, toolTip="Otherwise a batch that has results keeps the model that made them"
        )
        self.start_button = controls.create_button(
            "Segment and measure", "Images that are already done are skipped", on_start, main=True
        )
        self.job_bar.busy_changed.connect(self.start_button.setDisabled)
        fields = {
            "Channels": self.channels_field,
            "Cell diameter": self.diameter_field,
            "Pixel size": self.pixel_size_box,
            "Filters": self.filters_field,
        }
        controls.create_column(
            self,
            self.model_picker,
            controls.create_form(fields),
            controls.create_row(self.nuclei_box, self.track_box),
            self.replace_model_box,
            self.start_button,
            self.job_bar,
        )
        self.layout().addStretch(1)

    def load_options(self, output_directory: Path) -> bool:
        """Show the options of the batch in `output_directory`, so that it resumes. False if it has none."""
        run = RunRecord.read_if_valid(output_directory)
        self._previous_run = run
        if run:
            self.channels_field.setText(",".join(map(str, run.settings.channels)))
            self.diameter_field.setText(str(run.settings.diameter))
            self.pixel_size_box.setValue(run.options.pixel_size or 0)
            self.filters_field.setText("; ".join(run.options.filters))
            self.nuclei_box.setChecked(run.options.nuclei)
            self.track_box.setChecked(run.options.track)
        return run is not None

    def start_batch(self, design: DesignOptions) -> None:
        previous = self._previous_run.options if self._previous_run else None
        self.controller.start_batch(
            BatchOptions(
                input_directory=design.input_directory,
                output_directory=design.results_directory,
                axes=previous.axes if previous else None,
                pixel_size=self.pixel_size_box.value() or None,
                replace_model=self.replace_model_box.isChecked(),
                recursive=design.recursive,
                pattern=design.pattern,
                design=design.design_path or "",
                nuclei=self.nuclei_box.isChecked(),
                track=self.track_box.isChecked(),
                frame_interval=previous.frame_interval if previous else None,
                filters=tuple(text.strip() for text in self.filters_field.text().split(";") if text.strip()),
                elongation_threshold=previous.elongation_threshold if previous else ELONGATION_THRESHOLD,
            )
        )

    def _read_settings(self) -> SegmentSettings:
        """Thresholds, which the form does not have, stay as in the previous run."""
        fields = self._previous_run.settings.model_dump(exclude={"device"}) if self._previous_run else {}
        fields["channels"] = parse_channels(self.channels_field.text().strip() or None)
        fields["diameter"] = self.diameter_field.text().strip() or "auto"
        return validate_model(SegmentSettings, fields)
