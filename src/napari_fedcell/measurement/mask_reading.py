"""Reading one mask file with its image, its calibration and the edits in its project."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from napari_fedcell.annotation.corrections import PROJECT_LABELS_NOTE, CorrectionLoader, ImageCorrections
from napari_fedcell.annotation.project import Project
from napari_fedcell.annotation.records import PlaneKey
from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import Image, Pixels, create_isotropic_pixel_size
from napari_fedcell.io.file_names import OUTLINE_SUFFIXES, is_annotation
from napari_fedcell.io.masks import read_labels
from napari_fedcell.io.nuclei import get_nuclei_path, is_channel_file, read_nuclei, read_nuclei_record
from napari_fedcell.io.provenance import ProvenanceRecord, is_unreviewed
from napari_fedcell.io.readers import require_explicit_axes
from napari_fedcell.measurement import ELONGATION_THRESHOLD
from napari_fedcell.measurement.corrections import apply_corrections
from napari_fedcell.measurement.mask_discovery import create_mask_files
from napari_fedcell.measurement.mask_sources import MaskFile, MissingSourceError
from napari_fedcell.measurement.results import ImageLabels

UNAPPLIED_CORRECTIONS_NOTE = (
    "The mask file was edited by hand, so it counts in place of the labels in its project."
)

NoteCallback = Callable[[str], None]


def ignore_note(note: str) -> None:
    pass


@dataclass(frozen=True)
class MaskReader:
    """`pixel_size` (µm) and `axes` override what the files state."""

    pixel_size: float | None = None
    axes: str | None = None
    elongation_threshold: float = ELONGATION_THRESHOLD
    correction_loader: CorrectionLoader = field(default_factory=CorrectionLoader)
    is_tracking: bool = False
    """Whether a stack that does not state its axes is a time-lapse, and files are read one at a time."""

    def group_files(self, files: list[MaskFile]) -> list[MaskFile]:
        """One entry for each image. A subclass may combine several files into one."""
        return files

    def read_path(self, path: Path, name: str, add_note: NoteCallback = ignore_note) -> ImageLabels:
        """Read the masks at `path` under the image name `name`."""
        (file,) = create_mask_files([path])
        return self.read_file(replace(file, name=name), add_note)

    def read_file(self, file: MaskFile, add_note: NoteCallback = ignore_note) -> ImageLabels:
        project = None if is_annotation(file.path) else self.correction_loader.get_project(file.path.parent)
        if project is not None and project.list_edited_planes(file.path.name):
            add_note(f"{file.name}: {PROJECT_LABELS_NOTE}")
            return self._read_project_labels(file, project)
        labels, image = _reconcile_axes(*self._read_labels_and_image(file, add_note))
        if self.is_tracking and labels.axes_guessed and labels.axes == "ZYX":
            labels, image = _reconcile_axes(replace(labels, axes="TYX", axes_guessed=False), image)
        if not self.is_tracking:
            require_explicit_axes(labels)
        record = file.provenance
        corrections = ImageCorrections()
        if image:
            corrections = self.correction_loader.load_frames(image, record.scene if record else 0)
        # As in a batch, a mask file that was edited after segmentation takes precedence.
        is_corrected = bool(corrections) and (record is None or record.matches_masks(file.path))
        if is_corrected:
            channel_indices = (record.channel_indices if record else None) or ()
            data = apply_corrections(
                np.array(labels.data, np.int64), labels.axes, corrections, channel_indices
            )
            labels = replace(labels, data=data)
        for note in [UNAPPLIED_CORRECTIONS_NOTE] if corrections and not is_corrected else corrections.notes:
            add_note(f"{file.name}: {note}")
        return ImageLabels(
            file.name,
            labels.data,
            labels.axes,
            self._override_pixel_size(labels.pixel_size or (image.pixel_size if image else {})),
            image,
            elongation_threshold=self.elongation_threshold,
            channels=record.get_channels(image) if record and image else (),
            path=file.path,
            is_prediction=not corrections.is_complete and is_unreviewed(file.path),
            is_corrected=is_corrected,
            nuclei=read_matching_nuclei(file.path, record, labels.label_shape, labels.axes, add_note),
            frame_interval=labels.frame_interval or (image.frame_interval if image else None),
        )

    def _read_labels_and_image(self, file: MaskFile, add_note: NoteCallback) -> tuple[Image, Image | None]:
        is_outlines = file.path.suffix.lower() in OUTLINE_SUFFIXES
        image = None
        try:
            image = file.open_image()
        except FedcellError as error:
            if is_outlines and not isinstance(error, MissingSourceError):
                raise
            add_note(f"{file.name} has no intensities. {error}")
        labels = read_labels(
            file.path,
            image.label_shape if image else None,
            axes=self.axes,
            fit=True,
            image_orientation=image.orientation if image else None,
        )
        if is_outlines and image is None:
            add_note(
                f"{file.name} has no image beside it, so its outermost outlines are taken as the border."
            )
        if image and image.label_shape != labels.label_shape:
            add_note(
                f"{file.name} has no intensities: {image.display_name} has shape {image.label_shape}, "
                f"and its mask {labels.label_shape}."
            )
            return labels, None
        return labels, image

    def _read_project_labels(self, file: MaskFile, project: Project) -> ImageLabels:
        """The finished labels of an image that has no mask file."""
        image = project.open_image(PlaneKey(file=file.path.name))
        corrections = self.correction_loader.load_frames(image)
        if not corrections.is_complete:
            raise FedcellError(
                f"{file.path} has no masks, and its labels in {project.directory} are not all finished. "
                "Finish them, or segment the image, which keeps them."
            )
        require_explicit_axes(image)
        return ImageLabels(
            file.name,
            apply_corrections(np.zeros(image.label_shape, np.int64), image.label_axes, corrections),
            image.label_axes,
            self._override_pixel_size(image.pixel_size),
            image,
            elongation_threshold=self.elongation_threshold,
            channels=project.channels,
            is_corrected=True,
            frame_interval=image.frame_interval,
        )

    def _override_pixel_size(self, stated: Mapping[str, float]) -> Mapping[str, float]:
        return stated if self.pixel_size is None else create_isotropic_pixel_size(self.pixel_size, stated)


def read_matching_nuclei(
    masks: Path, record: ProvenanceRecord | None, shape: tuple[int, ...], axes: str, add_note: NoteCallback
) -> Pixels | None:
    """The labels of NAME_nuclei.tif beside `masks`. A file that does not belong to them gets a note."""
    path = get_nuclei_path(masks)
    if not path.is_file() or is_channel_file(path):
        return None
    nuclei_record = read_nuclei_record(path)
    if record and nuclei_record and record.source_digest != nuclei_record.source_digest:
        add_note(f"{path} was not measured: it is of another version of the image. Run the batch again.")
        return None
    try:
        return read_nuclei(path, shape, axes).data
    except FedcellError as error:
        add_note(f"The nuclei were not measured. {error}")
        return None


def _reconcile_axes(labels: Image, image: Image | None) -> tuple[Image, Image | None]:
    """Agree on whether a stack's axis is Z or T. If both files state it, the mask takes precedence."""
    if image is None:
        return labels, None
    if labels.axes_guessed and not image.axes_guessed:
        return replace(labels, axes=image.label_axes, axes_guessed=False), image
    if image.label_axes != labels.axes:
        image = replace(image, axes=image.axes.translate(str.maketrans("ZT", "TZ")))
    return labels, image
