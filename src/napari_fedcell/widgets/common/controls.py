"""Factories and base classes for the controls of every panel. User text is never rendered as markup."""

import html
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qtpy.QtCore import QEvent, QPoint, QSize, Qt, QTimer
from qtpy.QtGui import QShowEvent
from qtpy.QtWidgets import (
    QComboBox,
    QDockWidget,
    QDoubleSpinBox,
    QFileDialog,
    QFormLayout,
    QFrame,
    QHBoxLayout,
    QLabel,
    QLayout,
    QLineEdit,
    QMenu,
    QOpenGLWidget,
    QPushButton,
    QScrollArea,
    QSizePolicy,
    QVBoxLayout,
    QWidget,
)
from superqt import QCollapsible

from napari_fedcell.utils.logs import configure_logging, get_logging_environment
from napari_fedcell.widgets.common.jobs import JobBar

if TYPE_CHECKING:
    import napari

PANEL_WIDTH_PIXELS = 340
MAIN_BUTTON_STYLE = (
    "QPushButton:enabled { background: #1f6feb; color: white; } QPushButton:hover { background: #3b82f6; }"
    "QPushButton { font-weight: bold; padding: 6px; }"
)


class Panel(QScrollArea):
    """A dock widget that scrolls, so that it never makes the window taller than the screen."""

    def __init__(self, viewer: "napari.Viewer") -> None:
        super().__init__(widgetResizable=True, frameShape=QFrame.Shape.NoFrame)
        configure_logging(verbose=bool(get_logging_environment()))
        # napari passes plugins a proxy, which breaks identity comparisons between layers.
        self.viewer: napari.Viewer = getattr(viewer, "__wrapped__", viewer)
        self.setMinimumWidth(PANEL_WIDTH_PIXELS)
        self.setWidget(QWidget())
        self.main_layout = QVBoxLayout(self.widget())
        self.main_layout.setContentsMargins(6, 4, 6, 4)
        self.main_layout.setSpacing(5)
        self.viewer.layers.events.removing.connect(self._make_canvas_current)
        self._dock: QDockWidget | None = None
        self.is_exposed = False

    def _make_canvas_current(self) -> None:
        """napari 0.10 frees a layer in whichever OpenGL context is current, which can crash a later draw."""
        window = self.parent()
        while window is not None and window.parent() is not None:
            window = window.parent()
        for canvas in window.findChildren(QOpenGLWidget) if window else ():
            canvas.makeCurrent()

    def sizeHint(self) -> QSize:
        return QSize(PANEL_WIDTH_PIXELS, 600)

    def showEvent(self, event: QShowEvent) -> None:
        super().showEvent(event)
        if isinstance(dock := self.parent(), QDockWidget) and dock is not self._dock:
            self._dock = dock
            dock.setWindowTitle(dock.windowTitle().partition(" ")[0])  # so that four tabs fit
            dock.visibilityChanged.connect(self._set_exposed)  # also emitted on a change of tab
        self._set_exposed(True)

    def _set_exposed(self, is_exposed: bool) -> None:
        was_exposed = self.is_exposed
        self.is_exposed = is_exposed
        if is_exposed and not was_exposed:
            self.on_show()

    def on_show(self) -> None:
        """Called when the panel is opened or its tab is raised."""

    def changeEvent(self, event: QEvent) -> None:
        super().changeEvent(event)
        if event.type() == QEvent.Type.ParentChange and self.parent() is None:
            for job_bar in self.findChildren(JobBar):
                job_bar.cancel_job()
            self.on_close()

    def on_close(self) -> None:
        """Called when napari removes the panel from its window, which sends no close event."""

    def add_items(self, *items: QWidget | QLayout) -> None:
        add_to_layout(self.main_layout, *items)


def open_panel(viewer: "napari.Viewer", name: str) -> Any:
    """Dock one of the plugin's panels if it is not yet, bring it to the front, and return it."""
    dock, panel = viewer.window.add_plugin_dock_widget("napari-fedcell", name)
    dock.show()
    dock.raise_()
    return panel


def add_to_layout(layout: QVBoxLayout, *items: QWidget | QLayout) -> None:
    for item in items:
        if isinstance(item, QLayout):
            layout.addLayout(item)
        else:  # lists and tables expand vertically
            layout.addWidget(item, int(item.sizePolicy().verticalPolicy() == QSizePolicy.Policy.Ignored))


def create_column(parent: QWidget, *items: QWidget | QLayout) -> QWidget:
    """Lay out `items` vertically in `parent`, and return `parent`."""
    layout = QVBoxLayout(parent)
    layout.setContentsMargins(0, 0, 0, 0)
    layout.setSpacing(5)
    add_to_layout(layout, *items)
    return parent


def create_row(*widgets: QWidget, stretch: int | None = None) -> QHBoxLayout:
    """Lay out `widgets` horizontally. Only the one at index `stretch` expands; by default all do."""
    layout = QHBoxLayout()
    layout.setContentsMargins(0, 0, 0, 0)
    layout.setSpacing(4)
    for index, widget in enumerate(widgets):
        layout.addWidget(widget, int(stretch in (None, index)))
    return layout


def create_form(fields: dict[str, QWidget | QLayout]) -> QFormLayout:
    layout = QFormLayout()
    layout.setContentsMargins(0, 0, 0, 0)
    layout.setSpacing(4)
    layout.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
    for name, field in fields.items():
        layout.addRow(name, field)
    return layout


def create_collapsible(title: str, tooltip: str, *items: QWidget | QLayout) -> QCollapsible:
    """Return an initially collapsed section."""
    # Arrows as text, since superqt's icons are black in the dark theme too.
    # The icons are blank and of size 0: superqt ignores a null QIcon, which is falsy in PySide6.
    section = QCollapsible(f"▸ {title}", expandedIcon=" ", collapsedIcon=" ")
    section.toggleButton().setIconSize(QSize(0, 0))
    section.toggled.connect(lambda is_open: section.setText(f"{'▾' if is_open else '▸'} {title}"))
    section.toggled.connect(lambda is_open: scroll_into_view(section) if is_open else None)
    section.setDuration(0)
    section.toggleButton().setToolTip(tooltip)
    section.layout().setContentsMargins(0, 0, 0, 0)
    section.content().layout().setContentsMargins(0, 2, 0, 2)
    section.addWidget(create_column(QWidget(), *items))
    return section


def scroll_into_view(widget: QWidget) -> None:
    """After the pending layout, scroll the enclosing panel to show as much of `widget` as fits."""
    QTimer.singleShot(50, lambda: _scroll_panel(widget))


def _scroll_panel(widget: QWidget) -> None:
    with suppress(RuntimeError):  # the panel has been closed
        panel = widget.parent()
        while panel is not None and not isinstance(panel, Panel):
            panel = panel.parent()
        if panel is not None:
            top = widget.mapTo(panel.widget(), QPoint()).y()
            scroll_bar = panel.verticalScrollBar()
            scroll_bar.setValue(
                min(top, max(scroll_bar.value(), top + widget.height() - panel.viewport().height()))
            )


def create_button(
    text: str, tooltip: str, action: Callable[[], object], *, main: bool = False
) -> QPushButton:
    """Return a button that does not take the keyboard focus from the canvas when clicked."""
    button = QPushButton(text, toolTip=tooltip, focusPolicy=Qt.FocusPolicy.TabFocus)
    button.clicked.connect(lambda: action())
    if main:
        button.setStyleSheet(MAIN_BUTTON_STYLE)
    return button


def make_checkable(button: QPushButton) -> None:
    """Make `button` a toggle whose checked state is visible in both themes."""
    button.setCheckable(True)
    button.setStyleSheet("QPushButton:checked { background: #1f6feb; color: white; }")


def create_menu_button(text: str, tooltip: str, actions: dict[str, Callable[[], object]]) -> QPushButton:
    button = QPushButton(text, toolTip=tooltip, focusPolicy=Qt.FocusPolicy.TabFocus)
    button.setMenu(QMenu(button))
    for title, action in actions.items():
        button.menu().addAction(title).triggered.connect(lambda _=False, action=action: action())
    return button


def create_combo_box(tooltip: str) -> QComboBox:
    """Return a combo box whose width is independent of its items."""
    box = QComboBox(toolTip=tooltip, minimumContentsLength=2)
    box.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
    box.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
    box.setMinimumWidth(60)
    return box


def set_combo_items(box: QComboBox, items: dict[str, Any], selected: Any) -> None:
    """Replace the items without a signal, and select the value `selected`, or else index 0."""
    box.blockSignals(True)
    box.clear()
    for text, value in items.items():
        box.addItem(text, value)
    box.setCurrentIndex(max(0, box.findData(selected)))
    box.blockSignals(False)
    widths = [box.fontMetrics().horizontalAdvance(text) for text in items]
    box.view().setMinimumWidth(min(600, max(widths, default=0) + 30))  # the popup shows full names


class MessageLabel(QLabel):
    """A word-wrapped plain-text label that is hidden while empty."""

    def __init__(self, text: str = "") -> None:
        super().__init__(wordWrap=True, textFormat=Qt.TextFormat.PlainText)
        self.setMinimumWidth(50)
        super().setText(text)
        if not text:
            self.hide()

    def setText(self, text: str) -> None:
        super().setText(text)
        self.setVisible(bool(text))


class DirectoryField(QWidget):
    """A line edit for a directory path, with a browse button."""

    def __init__(self, tooltip: str) -> None:
        super().__init__()
        self.line_edit = QLineEdit(toolTip=tooltip)
        create_column(
            self,
            create_row(
                self.line_edit, create_button("Choose…", tooltip, self._prompt_for_directory), stretch=0
            ),
        )

    @property
    def path(self) -> Path | None:
        text = self.line_edit.text().strip().strip('"')  # Windows copies a path with quotes around it
        return Path(text).expanduser() if text else None

    def _prompt_for_directory(self) -> None:
        if directory := prompt_for_directory(self, self.line_edit.toolTip(), self.path):
            self.line_edit.setText(str(directory))


def create_pixel_size_box(unset_text: str) -> QDoubleSpinBox:
    """Return a spin box for a pixel size in µm, where 0 means unset."""
    box = QDoubleSpinBox(decimals=4, maximum=10_000, singleStep=0.05, suffix=" µm", keyboardTracking=False)
    box.setSpecialValueText(unset_text)
    box.setToolTip("The width of a pixel, if the file does not state it. Type 0 to use the file's.")
    return box


def escape_tooltip(text: str) -> str:
    """Escape `text`, because Qt renders a tooltip that resembles HTML as HTML."""
    return f"<p>{html.escape(text)}</p>"


def prompt_for_directory(parent: QWidget, title: str, initial_directory: Path | None = None) -> Path | None:
    selected = QFileDialog.getExistingDirectory(parent, title, str(initial_directory or ""))
    return Path(selected) if selected else None


def prompt_for_file(parent: QWidget, title: str, name_filter: str = "") -> Path | None:
    selected, _ = QFileDialog.getOpenFileName(parent, title, "", name_filter)
    return Path(selected) if selected else None


def prompt_for_save_path(parent: QWidget, title: str, suggestion: Path) -> Path | None:
    """Prompt for a path with the suffix of `suggestion`. The dialog confirms an overwrite."""
    dialog = QFileDialog(parent, title, str(suggestion), f"*{suggestion.suffix}")
    dialog.setAcceptMode(QFileDialog.AcceptMode.AcceptSave)
    dialog.setDefaultSuffix(suggestion.suffix)
    return Path(dialog.selectedFiles()[0]) if dialog.exec() else None
