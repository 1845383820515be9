"""The plane that is being annotated: its status, its finished regions, and saving after every change."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from napari_fedcell.annotation.records import (
    TRAINABLE_STATUSES,
    Annotation,
    AnnotationStatus,
    Polygon,
)
from napari_fedcell.annotation.writer import AnnotationWriter
from napari_fedcell.errors import FedcellError
from napari_fedcell.image.outlines import fill_polygons
from napari_fedcell.widgets.annotate.loading import UNEDITED_STATUSES, LoadedPlane, extract_plane
from napari_fedcell.widgets.common.job_runner import JobRunner

if TYPE_CHECKING:
    from napari_fedcell.widgets.common.cell_layer import CellLayer


class AnnotationSession:
    """Locks a labels layer to one plane of a project until `close`.

    Any difference between the layer and `loaded.annotation` is a manual edit. With a `window`, the layer,
    `plane` and `regions` are in the window's coordinates, and `status` is that of the whole plane.
    """

    def __init__(
        self,
        loaded: LoadedPlane,
        cell_layer: "CellLayer",
        writer: AnnotationWriter,
        on_changed: Callable[[], None],
    ) -> None:
        stored = loaded.annotation
        self.project = loaded.project
        self.plane_key = loaded.plane_key
        self.image = loaded.image
        self.scene_names = loaded.scene_names
        self.window = loaded.window
        self.plane = extract_plane(loaded.image, loaded.plane_key, loaded.window)
        self.save_count = 0
        self.cell_layer = cell_layer
        self.status = stored.status
        self.regions = stored.regions
        self._writer = writer
        self._on_changed = on_changed
        self._saved = replace(stored, labels=stored.labels.copy())
        # The pixels that count as erased whenever they have no label.
        self._baseline_mask = stored.labels > 0
        if stored.erased is not None:
            self._baseline_mask |= stored.erased
        cell_layer.is_locked = True
        cell_layer.is_prediction = stored.status == AnnotationStatus.PREDICTED

    @property
    def annotation(self) -> Annotation:
        """A copy of the last saved state."""
        return replace(self._saved, labels=self._saved.labels.copy())

    @property
    def has_regions(self) -> bool:
        """Whether the plane has a region or, in a window, whether its tile has one."""
        return self.window.has_region_in_tile(self.regions) if self.window else bool(self.regions)

    @property
    def is_finished(self) -> bool:
        """Whether the plane is trained on or, in a window, whether its tile is."""
        return self.status == AnnotationStatus.FINISHED or (
            self.status == AnnotationStatus.REGIONS and self.has_regions
        )

    @property
    def has_labels(self) -> bool:
        """Whether the plane has a labelled pixel or, in a window, whether its tile has one."""
        labels = self.cell_layer.labels
        return bool((labels[self.window.local_tile.slices] if self.window else labels).any())

    @property
    def is_unedited(self) -> bool:
        """Whether nobody has edited the plane or, in a window, whether its tile has no cell and no region."""
        if self.window is None:
            return self.status in UNEDITED_STATUSES
        labels = self._saved.labels
        areas = np.bincount(labels[labels > 0])
        tile_areas = np.bincount(labels[self.window.local_tile.slices].ravel(), minlength=len(areas))
        # A cell that enters the tile from an adjacent one also has pixels in the margin.
        has_own_cells = ((tile_areas[: len(areas)] == areas) & (areas > 0)).any()
        return not (self.is_finished or self.has_regions or has_own_cells)

    def matches_plane(self, loaded: LoadedPlane) -> bool:
        return (
            loaded.project.directory == self.project.directory
            and loaded.plane_key == self.plane_key
            and loaded.image.label_shape[-2:] == self.image.label_shape[-2:]
        )

    def save_edits(self) -> None:
        """Save the user's changes, if there are any."""
        self._save_state(is_manual=True)

    def save_with_status(self, status: AnnotationStatus) -> None:
        """Save labels that the program has written into the layer."""
        self.status = status
        self._save_state(is_manual=False)

    def set_status(self, status: AnnotationStatus) -> None:
        """In a window, `FINISHED` adds the tile as a finished region: the rest has not been reviewed."""
        if self.window and status == AnnotationStatus.FINISHED != self.status:
            status = AnnotationStatus.REGIONS
            if (polygon := self.window.local_tile.polygon) not in self.regions:
                self.regions = (*self.regions, polygon)
        if status == AnnotationStatus.REGIONS and not self.regions:
            raise FedcellError("First mark a region in which every cell is labelled, with the Region tool.")
        self.status = status
        if status == AnnotationStatus.REGIONS:
            self.cell_layer.protect_pixels(self._compute_reviewed_mask())
        elif status in TRAINABLE_STATUSES:
            self.cell_layer.protect_pixels(self.cell_layer.labels > 0)
        self.save_edits()

    def set_regions(self, regions: tuple[Polygon, ...]) -> None:
        """Adding a region, or removing the last, resets the status to draft."""
        if len(regions) > len(self.regions) or not regions:
            self.status = AnnotationStatus.DRAFT
        self.regions = regions
        self.save_edits()

    def check_can_predict(self) -> None:
        if self.status == AnnotationStatus.FINISHED:
            raise FedcellError("This image is finished. Set it to Draft to let the model add cells.")

    def apply_prediction(self, labels: np.ndarray, jobs: JobRunner, on_done: Callable[[bool], None]) -> None:
        """Show a prediction, except where the user has corrected or finished the labels."""
        self.check_can_predict()
        if self.status == AnnotationStatus.REGIONS:
            self.cell_layer.protect_pixels(self._compute_reviewed_mask())
        if self.window:  # only the tile's cells are replaced, and only by cells that are complete
            current = self.cell_layer.labels
            self.cell_layer.protect_pixels((current > 0) & ~self.window.compute_tile_cell_mask(current))
            labels = labels * self.window.compute_tile_cell_mask(labels)

        def save_prediction(has_corrections: bool) -> None:
            is_new = self.status == AnnotationStatus.NEW
            self.save_with_status(AnnotationStatus.PREDICTED if is_new else self.status)
            on_done(has_corrections)

        self.cell_layer.apply_prediction(labels, jobs, save_prediction)

    def close(self) -> None:
        self.save_edits()
        self.cell_layer.is_locked = False
        if self.plane is not self.image:  # with a provenance, the layer counts as the whole image's result
            self.cell_layer.provenance = None

    def _save_state(self, *, is_manual: bool) -> None:
        labels = self.cell_layer.labels
        saved = self._saved
        if labels.shape != saved.labels.shape:
            return  # other code has assigned another image's labels to the layer
        is_edited = not np.array_equal(labels, saved.labels)
        if is_edited and is_manual and self.status in UNEDITED_STATUSES:
            self.status = AnnotationStatus.DRAFT
        self.cell_layer.is_prediction = self.status == AnnotationStatus.PREDICTED
        if is_edited or self.status != saved.status or self.regions != saved.regions:
            if not is_manual:
                self._baseline_mask = (labels > 0) | self.cell_layer.find_erased()
            erased = self._baseline_mask & (labels == 0)
            self._saved = Annotation(labels.copy(), self.status, self.regions, erased)
            self._writer.enqueue_annotation(self.project, self.plane_key, self._saved, self.window)
            self.save_count += 1
            self._on_changed()

    def _compute_reviewed_mask(self) -> np.ndarray:
        """The union of the regions and of every cell that overlaps one."""
        labels = self.cell_layer.labels
        region_mask = fill_polygons(self.regions, labels.shape)
        return region_mask | (np.isin(labels, np.unique(labels[region_mask])) & (labels > 0))
