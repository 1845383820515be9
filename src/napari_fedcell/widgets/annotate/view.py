"""The Annotate and train panel: predict, correct, train, go to the next image."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from qtpy.QtCore import Qt, QTimer
from qtpy.QtWidgets import QCheckBox, QWidget

from napari_fedcell.annotation.prompts import Prompt
from napari_fedcell.annotation.records import TRAINABLE_STATUSES, AnnotationStatus, PlaneKey
from napari_fedcell.annotation.store import get_current_project_directory
from napari_fedcell.annotation.writer import AnnotationWriter
from napari_fedcell.errors import FedcellError
from napari_fedcell.widgets.annotate.controller import AnnotationController
from napari_fedcell.widgets.annotate.events import AnnotationEvents
from napari_fedcell.widgets.annotate.image_list import ImageList
from napari_fedcell.widgets.annotate.layer_manager import LayerManager
from napari_fedcell.widgets.annotate.loading import UNEDITED_STATUSES
from napari_fedcell.widgets.annotate.proposal_controller import ProposalController
from napari_fedcell.widgets.annotate.session import AnnotationSession
from napari_fedcell.widgets.annotate.toolbar import AnnotationToolbar
from napari_fedcell.widgets.annotate.tools import TOOL_KEYS
from napari_fedcell.widgets.annotate.training_section import TrainingSection
from napari_fedcell.widgets.common import controls
from napari_fedcell.widgets.common.cell_layer import CellLayer, list_cell_layers
from napari_fedcell.widgets.common.diameter_tool import DiameterTool
from napari_fedcell.widgets.common.flow_selector import FlowSelector
from napari_fedcell.widgets.common.image_options import DiameterBox, ImageOptions
from napari_fedcell.widgets.common.job_runner import format_error_message
from napari_fedcell.widgets.common.jobs import JobBar
from napari_fedcell.widgets.common.model_picker import ModelPicker
from napari_fedcell.widgets.common.prediction import PredictionProvenance

if TYPE_CHECKING:
    import napari
    from napari.layers import Layer

WELCOME_MESSAGE = (
    "Teach the model your cells: open a folder of images, correct what it predicts on a few, and train. "
    "Your work saves by itself, and your images are never changed."
)
STATUS_TITLES = {
    AnnotationStatus.NEW: "No labels yet",
    AnnotationStatus.PREDICTED: "Not reviewed",
    AnnotationStatus.DRAFT: "Draft",
    AnnotationStatus.REGIONS: "Regions finished",
    AnnotationStatus.FINISHED: "Finished",
}


class AnnotateWidget(controls.Panel):
    def __init__(self, napari_viewer: "napari.Viewer") -> None:
        super().__init__(napari_viewer)
        self.job_bar = JobBar()
        self._events = AnnotationEvents(self.viewer)
        writer = AnnotationWriter(
            self._events.emit_saved, self._events.emit_save_failed, format_error_message
        )
        self.controller = AnnotationController(self, LayerManager(self.viewer), self.job_bar, writer)
        self._recent_directory = get_current_project_directory()
        self._import_timer = QTimer(self, singleShot=True, interval=0)
        self._import_timer.timeout.connect(self._import_latest_result)
        self._create_controls()
        self._create_buttons()
        self._create_layout()
        self._events.labels_changed.connect(self.controller.save_edits)
        self._events.sliders_moved.connect(self.controller.open_visible_plane)
        self._events.layer_removed.connect(self._on_layer_removed)
        self._events.saved.connect(self.refresh_controls)
        self._events.save_failed.connect(self._on_save_failed)
        self.refresh_controls()

    def _create_controls(self) -> None:
        controller = self.controller
        self.heading = controls.MessageLabel(WELCOME_MESSAGE)
        self.warnings = controls.MessageLabel()
        self.image_list = ImageList()
        self.image_list.file_selected.connect(lambda name: controller.open_plane(PlaneKey(file=name)))
        self.scene_box = controls.create_combo_box(
            "This file holds several images. Choose the one to annotate."
        )
        self.scene_box.activated.connect(lambda scene: controller.reopen_image(scene=scene))
        self.image_options = ImageOptions()
        self.image_options.axes_selected.connect(lambda axes: controller.reopen_image(axes=axes))
        self.image_options.channels_selected.connect(self._on_channels_selected)
        self.window_label = controls.MessageLabel()
        self.window_label.setToolTip(
            "This image is too large to edit at once. Label every cell that touches the cyan box. "
            "A window that you mark as finished is trained on."
        )
        self.tools = AnnotationToolbar(self.viewer)
        self.tools.message_changed.connect(self._on_tool_message)
        self.tools.add_requested.connect(self._submit_prompt)
        self.proposal_job_bar = JobBar()  # separate, so that a click does not cancel a prediction
        self.proposal_controller = ProposalController(self.proposal_job_bar, self.tools.apply_edits)
        self.proposal_job_bar.busy_changed.connect(
            self._start_next_proposal, Qt.ConnectionType.QueuedConnection
        )
        self.flow_selector = FlowSelector(self.viewer)
        self.status_box = controls.create_combo_box(
            "Only what is finished is trained on. Finished with no cells means background."
        )
        self.status_box.activated.connect(self._on_status_selected)
        self.model_picker = ModelPicker()
        self.diameter_box = DiameterBox()
        self.diameter_tool = DiameterTool(self.viewer, self.diameter_box, self._get_image_layer)
        self.auto_predict = QCheckBox("Predict when an image opens", checked=True)
        self.auto_predict.setToolTip("For images that nobody has corrected yet")
        self.training_section = TrainingSection(controller)
        self.training_section.default_model_changed.connect(self._predict_if_unedited)
        self.training_section.training_requested.connect(self.start_training)

    def _create_buttons(self) -> None:
        create_button = controls.create_button
        self.open_button = create_button(
            "Open a folder…", "Choose a folder of images to annotate", self._prompt_for_directory
        )
        resume_tooltip = controls.escape_tooltip(f"Continue with {self._recent_directory}")
        self.resume_button = create_button("Resume", resume_tooltip, self._resume_project)
        self.previous_button = create_button(
            "Previous", "The previous image. Key: Shift+N", partial(self.controller.open_adjacent_image, -1)
        )
        self.next_button = create_button(
            "Next", "The next image. Key: N", partial(self.controller.open_adjacent_image, 1)
        )
        self.suggest_button = create_button(
            "Suggest", "The image that the model is least sure of. Key: U", self.open_suggested_plane
        )
        self.predict_button = create_button(
            "Predict", "Let the model label what you have not. Key: G", self.predict_labels
        )
        self.move_window_button = create_button(
            "Move here",
            "Edit the part of the image at the centre of the view. Key: W",
            self.controller.open_visible_window,
        )
        finish_tooltip = "Every cell here is right: train on it, and go on. Key: A"
        self.finish_button = create_button("Finished, next", finish_tooltip, self.mark_finished, main=True)
        self.train_button = create_button(
            "Train", "Teach the model with the finished images. Key: T", self.start_training
        )
        self.training_section.job_bar.busy_changed.connect(self.train_button.setDisabled)

    def _create_layout(self) -> None:
        options = controls.create_form(
            {
                "Cell diameter": self.diameter_tool,
                "Under the cells": self.flow_selector,
                "Training epochs": self.training_section.epochs,
                "Training time limit": self.training_section.minutes,
                "Training threads": self.training_section.threads,
            }
        )
        self.session_controls = controls.create_column(
            QWidget(),
            self.scene_box,
            self.image_options,
            controls.create_row(self.window_label, self.move_window_button, stretch=0),
            self.tools,
            self.proposal_job_bar,
            controls.create_row(self.status_box, self.finish_button),
        )
        self.project_controls = controls.create_column(
            QWidget(),
            self.image_list,
            controls.create_row(
                self.previous_button, self.next_button, self.suggest_button, self.predict_button
            ),
            self.session_controls,
        )
        self.model_controls = controls.create_column(
            QWidget(),
            self.model_picker,
            controls.create_row(self.train_button, self.training_section.auto_train, stretch=0),
            self.training_section,
            controls.create_collapsible(
                "Options", "Cell diameter, flows, and the limits of training", options, self.auto_predict
            ),
        )
        self.add_items(controls.create_row(self.open_button, self.resume_button), self.heading, self.warnings)
        self.main_layout.addWidget(self.project_controls, 100)
        self.add_items(self.job_bar, self.model_controls)
        self.main_layout.addStretch(1)

    def on_show(self) -> None:
        self._import_timer.start()  # deferred, because the caller may import a layer itself

    def _import_latest_result(self) -> None:
        """Without a project, import the Segment panel's latest result for correction."""
        predictions = [cell_layer for cell_layer in list_cell_layers(self.viewer) if cell_layer.provenance]
        if predictions and self.controller.project is None and not self.job_bar.is_busy:
            self.import_cell_layer(predictions[-1])

    def on_close(self) -> None:
        self._import_timer.stop()
        self.diameter_tool.hide_disc()
        self.flow_selector.show_image()
        self.controller.close_session()

    def open_directory(self, directory: Path) -> None:
        self.controller.open_directory(directory)

    def import_cell_layer(self, cell_layer: CellLayer) -> None:
        with self._report_errors():
            self.controller.import_cell_layer(cell_layer)

    def predict_labels(self) -> None:
        with self._report_errors():
            self.controller.predict_labels(self.model_picker.get_selected_name(), self.diameter_box.diameter)

    def mark_finished(self) -> None:
        """A clicked cell that was still pending would be missing from the finished labels."""
        self.proposal_controller.call_after_prompts(self.controller.mark_finished)

    def open_suggested_plane(self) -> None:
        with self._report_errors():
            model_name = self.model_picker.get_selected_name()
            self.controller.open_suggested_plane(model_name, self.diameter_box.diameter)

    def start_training(self) -> None:
        section = self.training_section
        try:
            section.controller.start_training(self.model_picker.get_selected_name(), section.get_settings())
        except FedcellError as error:
            section.job_bar.show_error(error)

    def on_plane_finished(self) -> None:
        self.training_section.controller.queue_training()

    def attach_session(self, session: AnnotationSession, is_new_image: bool) -> None:
        self._events.watch_cell_layer(session.cell_layer)
        self.proposal_controller.attach_session(session)
        self.flow_selector.set_cell_layer(session.cell_layer)
        self.tools.attach_session(session)
        for key, action in self._create_shortcuts(session).items():
            session.cell_layer.layer.bind_key(key, lambda _, action=action: action(), overwrite=True)
        self.image_options.show_image(session.image, session.project.channels)
        scenes = {f"Scene {index + 1}: {name}": index for index, name in enumerate(session.scene_names)}
        controls.set_combo_items(self.scene_box, scenes, session.plane_key.scene)
        self.scene_box.setVisible(len(scenes) > 1)
        if provenance := session.cell_layer.provenance:
            self.show_provenance(provenance)
        if is_new_image:
            self._predict_if_unedited()

    def detach_session(self, session: AnnotationSession) -> None:
        self._events.watch_cell_layer(None)
        self.proposal_controller.attach_session(None)
        self.flow_selector.set_cell_layer(None)
        self.diameter_tool.hide_disc()
        self.tools.attach_session(None)
        for key in self._create_shortcuts(session):
            session.cell_layer.layer.bind_key(key, None, overwrite=True)

    def show_provenance(self, provenance: PredictionProvenance) -> None:
        is_estimated = provenance.settings.diameter == "auto"
        self.diameter_box.show_estimate(provenance.diameter if is_estimated else None)

    def refresh_controls(self) -> None:
        project = self.controller.project
        session = self.controller.session
        self.resume_button.setVisible(project is None and self._recent_directory is not None)
        self.project_controls.setVisible(project is not None)
        self.model_controls.setVisible(project is not None)
        self.session_controls.setEnabled(session is not None)
        if project is None:
            return
        statuses = self.controller.get_file_statuses()
        self.image_list.show_statuses(statuses, self.controller.selected_index)
        self.warnings.setText(" ".join(project.list_warnings()))
        self.training_section.controller.clear_outdated_error()
        finished_count = sum(status in TRAINABLE_STATUSES for status in statuses.values())
        save_state = "all saved" if self.controller.writer.is_saved else "saving…"
        self.heading.setText(
            f"{project.image_directory.name}: {finished_count:,} of {len(statuses):,} finished, {save_state}"
        )
        self.heading.setToolTip(controls.escape_tooltip(f"Your labels are saved in {project.directory}"))
        if session is not None:
            choices = {
                title: status.value
                for status, title in STATUS_TITLES.items()
                if status == session.status or status not in UNEDITED_STATUSES
            }
            controls.set_combo_items(self.status_box, choices, str(session.status))
            self.finish_button.setText("Regions done, next" if session.has_regions else "Finished, next")
        self._show_window_state(session)

    def _show_window_state(self, session: AnnotationSession | None) -> None:
        text = ""
        if session and (window := session.window):
            finished_count = len(window.find_finished_tiles(session.status, session.regions))
            text = f"Window {window.tile_number} of {len(window.tiles)}, {finished_count} finished"
        self.window_label.setText(text)
        self.move_window_button.setVisible(bool(text))

    def _create_shortcuts(self, session: AnnotationSession) -> dict[str, Callable[[], object]]:
        return {
            **{key: partial(self.tools.toggle_tool, tool) for tool, key in TOOL_KEYS.items()},
            "G": self.predict_labels,
            "A": self.mark_finished,
            "N": partial(self.controller.open_adjacent_image, 1),
            "Shift-N": partial(self.controller.open_adjacent_image, -1),
            "U": self.open_suggested_plane,
            "W": self.controller.open_visible_window,
            "T": self.start_training,
            "O": session.cell_layer.toggle_outlines,
        }

    @contextmanager
    def _report_errors(self) -> Iterator[None]:
        try:
            yield
        except FedcellError as error:
            self.job_bar.show_error(error)
            self.refresh_controls()

    def _prompt_for_directory(self) -> None:
        directory = controls.prompt_for_directory(self, "Choose a folder of images", self._recent_directory)
        if directory:
            self.open_directory(directory)

    def _resume_project(self) -> None:
        if self._recent_directory:
            self.open_directory(self._recent_directory)

    def _predict_if_unedited(self) -> None:
        if self.auto_predict.isChecked() and self.controller.can_auto_predict:
            self.predict_labels()

    def _get_image_layer(self) -> "Layer | None":
        session = self.controller.session
        return session.cell_layer.image_layer if session else None

    def _submit_prompt(self, prompt: Prompt | None) -> None:
        with self._report_errors():
            model_name = self.model_picker.get_selected_name()
            self.proposal_controller.submit_prompt(prompt, model_name, self.diameter_box.diameter)

    def _start_next_proposal(self) -> None:
        self.proposal_controller.start_next_job()

    def _on_channels_selected(self) -> None:
        with self._report_errors():
            self.controller.set_channels(self.image_options.channels)

    def _on_status_selected(self) -> None:
        with self._report_errors():
            self.controller.set_status(AnnotationStatus(self.status_box.currentData()))

    def _on_tool_message(self, message: str) -> None:
        if not self.job_bar.is_busy:
            self.job_bar.show_message(message)
        if not self.proposal_job_bar.is_busy:
            self.proposal_job_bar.show_message("")

    def _on_layer_removed(self) -> None:
        self.controller.close_session()
        self.refresh_controls()

    def _on_save_failed(self, message: str) -> None:
        self.job_bar.show_error(message)
        self.controller.select_open_image()
