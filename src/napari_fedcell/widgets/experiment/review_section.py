"""The Review tab: the gallery, exclusions with a reason, corrections, and blind review."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from qtpy.QtCore import QModelIndex, Signal
from qtpy.QtWidgets import QApplication, QCheckBox, QLabel, QWidget

from napari_fedcell.image.image import Pixels
from napari_fedcell.widgets.common import controls
from napari_fedcell.widgets.common.jobs import JobBar
from napari_fedcell.widgets.experiment.gallery import GalleryModel, create_gallery_view
from napari_fedcell.widgets.experiment.review_controller import ReviewController
from napari_fedcell.widgets.experiment.review_layers import ReviewLayers

if TYPE_CHECKING:
    import napari

COMMON_REASONS = ("out of focus", "saturated", "debris", "wrong outline", "dead or dividing")


class ReviewSection(QWidget):
    """The `ReviewView` of a `ReviewController`."""

    blind_changed = Signal()

    def __init__(self, viewer: "napari.Viewer", on_edited: Callable[[], None]) -> None:
        super().__init__()
        self.job_bar = JobBar()
        self.scoring_bar = JobBar()
        self._thumbnail_jobs = JobBar()
        self._thumbnail_jobs.setParent(self)
        self._thumbnail_jobs.hide()
        self.controller = ReviewController(self, self.job_bar, self.scoring_bar, on_edited)
        self.layers = ReviewLayers(viewer, self.controller.select_cell)
        self.gallery_model = GalleryModel(self.controller, self._thumbnail_jobs)
        self.gallery = create_gallery_view(self.gallery_model)
        self._displayed_digest = ""
        self._create_controls()
        self.gallery.selectionModel().currentChanged.connect(self._open_item)
        self.gallery.clicked.connect(self._open_item)
        viewer.layers.events.removed.connect(self._close_removed_image)
        QApplication.instance().aboutToQuit.connect(self.save_corrections)
        self.show_gallery()

    def _create_controls(self) -> None:
        controller = self.controller
        self.counts_label = controls.MessageLabel()
        self.blind_box = QCheckBox("Blind", toolTip="Hide conditions, file names and the figure")
        self.blind_box.clicked.connect(self._set_blind)
        self.reason_box = controls.create_combo_box(
            "Choose or type the reason, which the methods text states"
        )
        self.reason_box.setEditable(True)
        self.reason_box.addItems(COMMON_REASONS)
        self.reason_box.setCurrentIndex(-1)
        self.image_button = controls.create_button(
            "",
            "Leave the open image out of the tables and figures, or take it back",
            lambda: controller.toggle_image_exclusion(self.reason_box.currentText()),
        )
        self.cell_button = controls.create_button(
            "",
            "Click a cell in the viewer first",
            lambda: controller.toggle_cell_exclusion(self.reason_box.currentText()),
        )
        self.save_button = controls.create_button(
            "Save mask",
            "Correct the cells layer with napari's brush, eraser and fill. Opening another image saves too.",
            self.save_corrections,
        )
        self.notes_label = controls.MessageLabel()
        controls.create_column(
            self,
            controls.create_row(self.counts_label, self.blind_box, stretch=0),
            self.scoring_bar,
            self.gallery,
            controls.create_row(QLabel("Reason"), self.reason_box, stretch=1),
            controls.create_row(self.image_button, self.cell_button, self.save_button),
            self.notes_label,
            self.job_bar,
        )

    def save_corrections(self) -> None:
        self.controller.save_corrections()

    def get_edited_labels(self) -> Pixels | None:
        return self.layers.get_edited_labels()

    def show_gallery(self) -> None:
        self.blind_box.setChecked(self.controller.is_blind)
        self.gallery_model.reset_images()
        self._select_open_item()
        self.show_exclusions()

    def show_open_image(self) -> None:
        if opened := self.controller.open_image:
            self._displayed_digest = opened.masks_digest
            self.layers.show_image(opened, self.controller.get_title(opened.image))
        else:
            self.layers.remove_layers()
        self._select_open_item()
        self.show_exclusions()

    def show_exclusions(self) -> None:
        controller = self.controller
        opened = controller.open_image
        matched = opened.match_exclusions() if opened else None
        excluded_cells = list(matched.cells) if matched else []
        selected_cell = opened.selected_cell if opened else None
        if opened and opened.masks_digest != self._displayed_digest:
            self._displayed_digest = opened.masks_digest
            self.gallery_model.thumbnails.pop(opened.image, None)
        self.layers.show_markers(excluded_cells, selected_cell)
        self.gallery_model.refresh_items()
        self.counts_label.setText(controller.format_counts() if controller.images else "Run the batch first.")
        self.image_button.setText("Include image" if matched and matched.image else "Exclude image")
        self.cell_button.setText("Include cell" if selected_cell in excluded_cells else "Exclude cell")
        self.image_button.setEnabled(opened is not None)
        self.save_button.setEnabled(self.get_edited_labels() is not None)
        self.cell_button.setEnabled(selected_cell is not None)
        self.notes_label.setText(controller.format_notes())

    def _select_open_item(self) -> None:
        opened = self.controller.open_image
        images = self.gallery_model.images
        if opened and opened.image in images:
            self.gallery.setCurrentIndex(self.gallery_model.index(images.index(opened.image)))

    def _open_item(self, index: QModelIndex) -> None:
        opened = self.controller.open_image
        if index.isValid():
            image = self.gallery_model.images[index.row()]
            if opened is None or opened.image is not image or self.job_bar.is_busy:
                self.controller.show_image(image)

    def _set_blind(self, is_blind: bool) -> None:
        self.controller.set_blind(is_blind)
        self.blind_changed.emit()

    def _close_removed_image(self, event: Any) -> None:
        """Deleting the labels layer saves it. The other layers stay, as napari may be removing them too."""
        if event.value is self.layers.labels_layer:
            self.controller.release_image()
            self.layers.labels_layer = None
            self.layers.markers_layer = None
            self.show_exclusions()
