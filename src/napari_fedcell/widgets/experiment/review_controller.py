"""The review of a batch: its images in order of doubt, the open image, exclusions and corrections."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import Pixels
from napari_fedcell.io.backup import Backup
from napari_fedcell.io.provenance import compute_file_digest
from napari_fedcell.measurement.exclusions import MatchedExclusions, create_cell_exclusion
from napari_fedcell.measurement.results import ImageLabels
from napari_fedcell.utils.progress import Progress, ProgressCallback
from napari_fedcell.utils.text import format_count
from napari_fedcell.widgets.common.job_runner import JobRunner
from napari_fedcell.widgets.common.layer_data import LayerData, create_image_layer_data

if TYPE_CHECKING:
    from napari_fedcell.batch.review import ReviewImage
    from napari_fedcell.measurement.doubt import Doubt

CellKey = tuple[int, int]
"""A cell's frame and label."""


@dataclass(eq=False)
class OpenImage:
    """`result` and `masks_digest` are of the masks as they were last read or saved."""

    image: "ReviewImage"
    result: ImageLabels
    masks_digest: str
    layer_data: list[LayerData]
    selected_cell: CellKey | None = None

    def match_exclusions(self) -> MatchedExclusions:
        return self.image.exclusions.match_masks(self.result, self.image.file.provenance)


class ReviewView(Protocol):
    def show_gallery(self) -> None:
        """The images, their order or their captions have changed."""

    def show_open_image(self) -> None:
        """Replace the layers by those of `open_image`, or remove them if it is None."""

    def show_exclusions(self) -> None:
        """The open image's exclusions, masks or selected cell have changed."""

    def get_edited_labels(self) -> Pixels | None:
        """The labels of the open image as they are in the viewer; None if they cannot be edited."""


class ReviewController:
    """`on_edited` is called after each change that the tables must follow."""

    def __init__(
        self, view: ReviewView, jobs: JobRunner, scoring_jobs: JobRunner, on_edited: Callable[[], None]
    ) -> None:
        self._view = view
        self._jobs = jobs
        self._scoring_jobs = scoring_jobs
        self._on_edited = on_edited
        self.images: list[ReviewImage] = []
        self.doubts: dict[str, Doubt] = {}
        self.open_image: OpenImage | None = None
        self.is_blind = False
        self._backup = Backup(Path())

    def load_results(self, output_directory: Path | None) -> None:
        """List the images at once, and sort them when all are scored. None clears the review."""
        if not self.close_image():
            return
        self.images = []
        self.doubts = {}
        self._view.show_gallery()
        if output_directory is None:
            return self._scoring_jobs.cancel_job()
        self._backup = Backup(output_directory)
        self._scoring_jobs.start_job(
            lambda _: _list_images(output_directory), self._start_scoring, message="Listing the images…"
        )

    def set_blind(self, is_blind: bool) -> None:
        """The open image is closed, since its name was shown, or its layers have none."""
        if self.close_image():
            self.is_blind = is_blind
            self._jobs.show_message("")
        self._view.show_gallery()

    def get_title(self, image: "ReviewImage") -> str:
        return image.blind_name if self.is_blind else image.file.name

    def format_status(self, image: "ReviewImage") -> str:
        """The reason of an exclusion, or else the causes of doubt and the number of excluded cells."""
        if exclusion := image.get_exclusion():
            return exclusion.reason
        doubt = self.doubts.get(image.file.name)
        phrases = list(doubt.causes) if doubt else []
        if image.exclusions.cells:
            phrases.append(f"{format_count(len(image.exclusions.cells), 'cell')} excluded")
        return ", ".join(phrases)

    def format_counts(self) -> str:
        doubtful_count = sum(bool(doubt.causes) for doubt in self.doubts.values())
        excluded_count = sum(image.get_exclusion() is not None for image in self.images)
        doubtful_text = f", {doubtful_count:,} doubtful" if self.doubts else ""
        return f"{format_count(len(self.images), 'image')}{doubtful_text}, {excluded_count:,} excluded"

    def format_notes(self) -> str:
        """The open image's exclusions that no longer apply."""
        if (opened := self.open_image) is None:
            return ""
        result = replace(opened.result, name=self.get_title(opened.image))
        return "\n".join(opened.image.exclusions.match_masks(result, opened.image.file.provenance).notes)

    def find_image(self, name: str) -> "ReviewImage | None":
        return next((image for image in self.images if image.file.name == name), None)

    def show_image(self, image: "ReviewImage", cell: CellKey | None = None) -> None:
        """Save the corrections of the open image, then open `image` with `cell` selected."""

        def read_image(progress: ProgressCallback) -> OpenImage:
            with self._hide_error_names():
                digest = compute_file_digest(image.file.path)
                result = image.read_labels()
                layer_data = create_image_layer_data(result.image) if result.image else []
            return OpenImage(image, result, digest, layer_data, cell)

        def show_layers(opened: OpenImage) -> None:
            if self.save_corrections():  # the user may have painted meanwhile
                self.open_image = opened
                self._view.show_open_image()

        if self.save_corrections():
            self._jobs.start_job(read_image, show_layers, message="")

    def close_image(self) -> bool:
        """False if the image stays open, because its corrections could not be saved."""
        if not self.save_corrections():
            return False
        self._jobs.cancel_job()
        self.open_image = None
        self._view.show_open_image()
        return True

    def release_image(self) -> None:
        """The user deleted the labels layer, so the image closes even if saving fails."""
        self.save_corrections()
        self.open_image = None

    def select_cell(self, cell: CellKey | None) -> None:
        if self.open_image:
            self.open_image.selected_cell = cell
            self._view.show_exclusions()

    def toggle_image_exclusion(self, reason: str) -> None:
        if self.open_image is None:
            return
        image = self.open_image.image
        with self._apply_edit():
            image.set_exclusion(None if image.get_exclusion() else reason, is_blind=self.is_blind)

    def toggle_cell_exclusion(self, reason: str) -> None:
        """Exclude the selected cell or include it again. Exclusions that match no cell are removed."""
        opened = self.open_image
        if opened is None or opened.selected_cell is None or not self.save_corrections():
            return
        with self._apply_edit(), opened.image.edit_exclusions() as record:
            cells = record.match_masks(opened.result, opened.image.file.provenance).cells
            if cells.pop(opened.selected_cell, None) is None:
                cells[opened.selected_cell] = create_cell_exclusion(
                    opened.result, *opened.selected_cell, reason, is_blind=self.is_blind
                )
            record.cells = list(cells.values())

    def save_corrections(self) -> bool:
        """Write the edited labels over the batch's masks. False if that failed."""
        opened = self.open_image
        labels = self._view.get_edited_labels()
        if opened is None or labels is None or np.array_equal(labels, opened.result.labels):
            return True
        from napari_fedcell.batch.review import save_corrected_masks

        corrected = replace(opened.result, labels=np.array(labels))
        with self._apply_edit():
            path = opened.image.file.path
            opened.masks_digest = save_corrected_masks(corrected, path, opened.masks_digest, self._backup)
            opened.result = corrected
        return opened.result is corrected

    @contextmanager
    def _apply_edit(self) -> Iterator[None]:
        try:
            with self._hide_error_names():
                yield
        except FedcellError as error:
            return self._jobs.show_error(error)
        self._jobs.show_message("")
        self._view.show_exclusions()
        self._on_edited()

    @contextmanager
    def _hide_error_names(self) -> Iterator[None]:
        """During blind review, replace an error that names an image's files."""
        try:
            yield
        except (FedcellError, OSError) as error:
            names = (name for image in self.images for name in _list_file_names(image))
            if self.is_blind and any(name in str(error) for name in names):
                raise FedcellError(
                    "This image's files could not be read or saved. The cause names them, so it is hidden "
                    "during blind review."
                ) from error
            raise FedcellError(str(error)) from error

    def _start_scoring(self, images: list["ReviewImage"]) -> None:
        self.images = images
        self._view.show_gallery()
        self._scoring_jobs.start_job(lambda progress: _score_images(images, progress), self._sort_images)

    def _sort_images(self, doubts: dict[str, "Doubt"]) -> None:
        self.doubts = doubts
        self.images = sorted(self.images, key=lambda image: -doubts[image.file.name].score)
        self._view.show_gallery()


def _list_file_names(image: "ReviewImage") -> list[str]:
    provenance = image.file.provenance
    return [image.file.name, *([Path(provenance.source).stem] if provenance else [])]


def _list_images(output_directory: Path) -> list["ReviewImage"]:
    from napari_fedcell.batch.review import list_review_images

    return list_review_images(output_directory)


def _score_images(images: list["ReviewImage"], progress: ProgressCallback) -> dict[str, "Doubt"]:
    from napari_fedcell.measurement.doubt import Doubt, score_doubt

    qualities = {}
    for index, image in enumerate(images):
        progress(Progress(index, len(images), "Scoring the images"))
        with suppress(FedcellError, OSError):
            qualities[image.file.name] = image.measure_quality()
    conditions = {image.file.name: image.condition for image in images}
    return dict.fromkeys(conditions, Doubt(np.inf, ("unreadable",))) | score_doubt(qualities, conditions)
