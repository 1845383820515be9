"""The view of the model selection."""

from collections.abc import Callable
from functools import partial

from qtpy.QtCore import Qt, QTimer, Signal
from qtpy.QtGui import QAction
from qtpy.QtWidgets import QLabel, QWidget

from napari_fedcell.models.store import StoredModel
from napari_fedcell.widgets.common import controls, model_dialogs
from napari_fedcell.widgets.common.jobs import JobBar
from napari_fedcell.widgets.common.model_controller import (
    ModelController,
    format_model_description,
    format_model_title,
)

POLL_INTERVAL_MILLISECONDS = 400
EXPORT_TITLES = {
    ".safetensors": "Export for another lab…",
    ".pt": "Export for Cellpose 3…",
    ".zip": "Export for BioImage.IO…",
}


class ModelPicker(QWidget):
    selection_changed = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.job_bar = JobBar()
        self.controller = ModelController(self.job_bar, self._show_models)
        self.combo_box = controls.create_combo_box(
            "The model that finds the cells. Your choice is remembered."
        )
        self.combo_box.activated.connect(lambda: self.controller.select_model(self.combo_box.currentData()))
        self.menu_button = controls.create_menu_button(
            "Manage", "Add, inspect, rename, export or delete a model", {}
        )
        self.previous_action = self._add_action(
            "Use the previous model", self.controller.restore_previous_model
        )
        self._add_action("Add from a file…", self._prompt_for_model)
        self.menu_button.menu().addSeparator()
        self.card_action = self._add_model_action("Show model card", self._show_card)
        self.rename_action = self._add_model_action("Rename…", self._prompt_for_name)
        self.export_actions = [
            self._add_model_action(title, partial(self._prompt_for_export, suffix))
            for suffix, title in EXPORT_TITLES.items()
        ]
        self.delete_action = self._add_model_action("Delete…", self._prompt_for_deletion)
        self.description_label = controls.MessageLabel()
        self.download_button = controls.create_button(
            "Download",
            "Fetch this model from its authors, once, under the terms above",
            self.controller.download_model,
        )
        row = controls.create_row(QLabel("Model"), self.combo_box, self.menu_button, stretch=1)
        controls.create_column(self, row, self.description_label, self.download_button, self.job_bar)

        self._poll_timer = QTimer(self, interval=POLL_INTERVAL_MILLISECONDS)
        self._poll_timer.timeout.connect(self.controller.poll_store)
        self._poll_timer.start()
        self.controller.refresh_models()

    def get_selected_name(self) -> str:
        return self.controller.get_selected_name()

    def _add_action(self, title: str, callback: Callable[[], None]) -> QAction:
        action = self.menu_button.menu().addAction(title)
        action.triggered.connect(lambda: callback())
        return action

    def _add_model_action(self, title: str, callback: Callable[[StoredModel], None]) -> QAction:
        """Bind the selection when triggered, since another process may change it while a dialog is open."""

        def apply_to_selection() -> None:
            if model := self.controller.selected_model:
                callback(model)

        return self._add_action(title, apply_to_selection)

    def _show_card(self, model: StoredModel) -> None:
        self.controller.load_model_card(model, partial(model_dialogs.show_model_card, self))

    def _prompt_for_name(self, model: StoredModel) -> None:
        if (new_name := model_dialogs.prompt_for_name(self, model.name)) is not None:
            self.controller.rename_model(model.name, new_name)

    def _prompt_for_export(self, suffix: str, model: StoredModel) -> None:
        if path := model_dialogs.prompt_for_export_path(self, model.name, suffix):
            self.controller.export_model(model.name, path)

    def _prompt_for_deletion(self, model: StoredModel) -> None:
        if model_dialogs.confirm_deletion(self, model.name):
            self.controller.delete_model(model.name)

    def _prompt_for_model(self) -> None:
        if path := controls.prompt_for_file(self, "Add a model"):
            self.controller.add_model_file(path)

    def _show_models(self) -> None:
        if (selected := self.controller.selected_model) is None:
            return
        models = self.controller.models.values()
        titles = {format_model_title(model): model.name for model in models}
        controls.set_combo_items(self.combo_box, titles, selected.name)
        for index, model in enumerate(models):
            self.combo_box.setItemData(
                index, controls.escape_tooltip(model.origin), Qt.ItemDataRole.ToolTipRole
            )
        self.previous_action.setEnabled(self.controller.previous_name is not None)
        for action in (self.card_action, *self.export_actions):
            action.setEnabled(selected.path is not None)
        self.rename_action.setEnabled(selected.is_renamable)
        self.delete_action.setEnabled(selected.is_removable)
        self.description_label.setText(format_model_description(selected))
        self.description_label.setToolTip(
            controls.escape_tooltip(selected.licence) if selected.licence else ""
        )
        self.download_button.setText(f"Download {selected.name}")
        self.download_button.setVisible(selected.path is None)
        self.selection_changed.emit()
