"""The training part of the Annotate panel: the data summary, the live plot and the result."""

import os

from qtpy.QtCore import Signal
from qtpy.QtWidgets import QCheckBox, QDoubleSpinBox, QSpinBox, QWidget

from napari_fedcell.tasks.training_process import TrainingEvent, TrainingSummary
from napari_fedcell.training.settings import TrainSettings
from napari_fedcell.widgets.annotate.controller import AnnotationController
from napari_fedcell.widgets.annotate.training_controller import TrainingController
from napari_fedcell.widgets.common import controls
from napari_fedcell.widgets.common.jobs import JobBar
from napari_fedcell.widgets.common.plots import TrainingPlot


class TrainingSection(QWidget):
    default_model_changed = Signal()
    training_requested = Signal()

    def __init__(self, annotation: AnnotationController) -> None:
        super().__init__()
        self.epochs = QSpinBox(minimum=1, maximum=100_000, value=TrainSettings().epochs)
        self.epochs.setToolTip("How many times training goes through the finished images")
        self.minutes = QDoubleSpinBox(maximum=10_000, decimals=1, suffix=" min", specialValueText="none")
        self.minutes.setToolTip("Finish within this time, scoring included, with fewer epochs if necessary")
        self.threads = QSpinBox(maximum=os.cpu_count() or 1, specialValueText="all")
        self.threads.setToolTip("The most processor threads that training uses")
        self.auto_train = QCheckBox("Train after each finished image")
        self.auto_train.setToolTip("In the background, while you go on annotating")
        self.data_summary_label = controls.MessageLabel()
        self.plot = TrainingPlot()
        self.job_bar = JobBar()
        self.controller = TrainingController(self, annotation, self.job_bar)
        self.stop_button = controls.create_button(
            "Stop and keep the best so far",
            "End the training, and compare its best model with the current one. Cancel discards it.",
            self._stop_training,
        )
        self.stop_button.hide()
        self.job_bar.busy_changed.connect(self.stop_button.hide)
        self.job_bar.cancel_button.setToolTip("End the training, and discard its model")
        controls.create_column(self, self.job_bar, self.stop_button, self.plot, self.data_summary_label)

    def get_settings(self) -> TrainSettings:
        return TrainSettings(
            epochs=self.epochs.value(),
            minutes=self.minutes.value() or None,
            threads=self.threads.value() or None,
        )

    def start_queued_training(self) -> None:
        if self.auto_train.isChecked():
            self.training_requested.emit()

    def clear_results(self) -> None:
        self.data_summary_label.setText("")
        self.job_bar.setToolTip("")
        self.plot.clear_curves()

    def show_event(self, event: TrainingEvent) -> None:
        if event.data_summary:
            self.data_summary_label.setText(event.data_summary)
        if event.loss is not None and not self.controller.is_stopping:
            self.stop_button.show()
        self.plot.add_point(event.done / max(1, event.total), event.loss, event.ap50)

    def show_summary(self, summary: TrainingSummary, is_new_default: bool) -> None:
        self.job_bar.setToolTip(controls.escape_tooltip(self.data_summary_label.text()))
        self.data_summary_label.hide()  # the image list needs the space
        if summary.comparison is not None:
            if not self.plot.scores:  # a cross-validated run has no scores before its end
                end_fraction = max((fraction for fraction, _ in self.plot.losses), default=1.0)
                self.plot.add_point(end_fraction, None, summary.final_ap50)
            self.plot.add_point(0.0, None, summary.initial_ap50)
        if is_new_default:
            self.default_model_changed.emit()

    def _stop_training(self) -> None:
        self.controller.stop_training()
        self.stop_button.hide()
