"""Load a project's manual labels for batches and measurements."""

import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from napari_fedcell.annotation.project import Project, find_project
from napari_fedcell.annotation.records import Annotation, AnnotationStatus
from napari_fedcell.annotation.volume_corrections import VOLUME_CORRECTIONS_NOTE, read_volume_corrections
from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import Image

PROJECT_LABELS_NOTE = "The labels that were finished in its project count for this image."
DRAFT_LABELS_NOTE = "The draft labels in its project count for this image."
PROJECTION_NOTE = "The labels in its project are of single planes, so they do not apply to the projection."


@dataclass(frozen=True)
class ImageCorrections:
    """The edited `planes` of one image by (t, z). `warnings` name project state that does not apply."""

    planes: dict[tuple[int, int], Annotation] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    is_complete: bool = False  # every plane is finished, so nothing of a prediction remains
    volumes: dict[int, np.ndarray] = field(default_factory=dict)  # by channel; see `VolumeCorrectionStore`

    def __bool__(self) -> bool:
        return bool(self.planes or self.volumes)

    @property
    def notes(self) -> list[str]:
        notes = {
            DRAFT_LABELS_NOTE if annotation.status == AnnotationStatus.DRAFT else PROJECT_LABELS_NOTE
            for annotation in self.planes.values()
        }
        if self.volumes:
            notes.add(VOLUME_CORRECTIONS_NOTE)
        return [*sorted(notes), *self.warnings]

    @property
    def recipe(self) -> str:
        """The suffix of a batch's recipe, which changes with the corrections."""
        parts = []
        for (t, z), annotation in sorted(self.planes.items()):
            checksum = zlib.crc32(annotation.labels.tobytes())
            if annotation.is_partial:
                checksum = zlib.crc32(annotation.compute_protected_mask().tobytes(), checksum)
            parts.append(f" {t}.{z}:{checksum}" if z else f" {t}:{checksum}")
        parts += [f" 3D {channel}:{zlib.crc32(array.tobytes())}" for channel, array in self.volumes.items()]
        return "".join(parts)


class CorrectionLoader:
    """Labels that a person has edited or finished override predictions and masks beside the image."""

    def __init__(self) -> None:
        self._projects: dict[Path, Project | None] = {}

    def get_project(self, image_directory: Path) -> Project | None:
        if image_directory not in self._projects:
            self._projects[image_directory] = find_project(image_directory)
        return self._projects[image_directory]

    def load_frames(self, image: Image, scene: int = 0) -> ImageCorrections:
        corrections = self._load_planes(image, scene)
        return (
            replace(corrections, volumes=read_volume_corrections(image, scene)) if image.path else corrections
        )

    def _load_planes(self, image: Image, scene: int) -> ImageCorrections:
        if image.channel_paths:
            return self._load_channel_frames(image, scene)
        if image.path is None:
            return ImageCorrections()
        project = self.get_project(image.path.parent)
        if project is None:
            return ImageCorrections()
        planes = {}
        keys = project.list_edited_planes(image.path.name, scene)
        if keys and image.is_projection:
            return ImageCorrections(warnings=[PROJECTION_NOTE])
        for key in keys:
            project_image = project.open_image(key)
            if project_image.label_shape != image.label_shape:
                raise FedcellError(
                    f"{image.path} has labels in {project.directory} for the axes {project_image.axes}, "
                    f"which do not fit the axes {image.axes}. Use the same axes for both."
                )
            # A stack that does not state its axes may be Z in the project and T here, or the reverse.
            indices = [getattr(key, axis.lower()) for axis in project_image.label_axes[:-2]]
            position = dict(zip(image.label_axes, indices, strict=False))
            planes[position.get("T", 0), position.get("Z", 0)] = project.load_annotation(key, project_image)
        finished_count = sum(annotation.status == AnnotationStatus.FINISHED for annotation in planes.values())
        is_complete = finished_count == image.get_axis_size("T") * image.get_axis_size("Z")
        return ImageCorrections(planes, project.list_warnings(), is_complete)

    def _load_channel_frames(self, image: Image, scene: int) -> ImageCorrections:
        """A project lists each channel file as an image. The labels of any of them apply to all."""
        corrections = {
            path: self._load_planes(replace(image, path=path, channel_paths=()), scene)
            for path in image.channel_paths
        }
        edited_paths = [path for path in corrections if corrections[path]]
        selected = corrections[(edited_paths or image.channel_paths)[0]]
        warnings = [
            f"The labels of {path.name} in its project are superseded by those of {edited_paths[0].name}."
            for path in edited_paths[1:]
        ]
        return replace(selected, warnings=[*selected.warnings, *warnings])
