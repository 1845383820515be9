"""The dialogs of the model picker. Names and descriptions are displayed as plain text."""

from pathlib import Path

from qtpy.QtCore import Qt
from qtpy.QtWidgets import (
    QDialog,
    QInputDialog,
    QMessageBox,
    QPlainTextEdit,
    QVBoxLayout,
    QWidget,
)

from napari_fedcell.measurement.export_context import sanitise_file_name
from napari_fedcell.widgets.common import controls


def show_model_card(parent: QWidget, text: str) -> None:
    dialog = QDialog(parent, windowTitle="Model card")
    dialog.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
    # Qt's standard button has a black icon, also in the dark theme.
    close_button = controls.create_button("Close", "Close the model card", dialog.reject)
    controls.add_to_layout(QVBoxLayout(dialog), QPlainTextEdit(plainText=text, readOnly=True), close_button)
    dialog.resize(640, 400)
    dialog.show()


def prompt_for_name(parent: QWidget, current_name: str) -> str | None:
    name, is_accepted = QInputDialog.getText(parent, "Rename the model", "New name", text=current_name)
    return name if is_accepted else None


def prompt_for_export_path(parent: QWidget, name: str, suffix: str) -> Path | None:
    suggestion = Path(sanitise_file_name(name) + suffix)
    return controls.prompt_for_save_path(parent, "Export the model", suggestion)


def confirm_deletion(parent: QWidget, name: str) -> bool:
    buttons = QMessageBox.StandardButton
    box = QMessageBox(parent)
    box.setWindowTitle("Delete the model")
    box.setTextFormat(Qt.TextFormat.PlainText)
    box.setText(f"Delete '{name}'? This cannot be undone.")
    box.setStandardButtons(buttons.Yes | buttons.Cancel)
    box.setDefaultButton(buttons.Cancel)
    return bool(box.exec() == buttons.Yes)
