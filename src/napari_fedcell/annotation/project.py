"""A project: a lab's annotations, stored separately from its images, which are never written."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from napari_fedcell.annotation import store
from napari_fedcell.annotation.bindings import Binding, BindingTable, find_moved_bindings, read_bindings
from napari_fedcell.annotation.external_masks import ExternalMasks
from napari_fedcell.annotation.migration import migrate_annotation
from napari_fedcell.annotation.records import TRAINABLE_STATUSES, Annotation, AnnotationStatus, PlaneKey
from napari_fedcell.annotation.sources import PlaneSource, get_file_size
from napari_fedcell.datasets.pairing import find_images
from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import Channels, Image
from napari_fedcell.image.outlines import fill_polygons
from napari_fedcell.io.file_names import is_plain_directory
from napari_fedcell.io.masks import write_masks
from napari_fedcell.io.readers import open_scene
from napari_fedcell.utils.storage import back_up_file, get_size_and_mtime
from napari_fedcell.utils.text import format_name_list

logger = logging.getLogger(__name__)


def find_project(directory: Path) -> "Project | None":
    """The project of `directory`, if it has one or holds an image that was moved out of another."""
    if store.is_project(directory):
        return Project(directory)
    moved = find_moved_bindings(directory.resolve()) if is_plain_directory(directory) else []
    file_sizes = {binding.source.file_size for binding in moved if binding.source}
    if not file_sizes or file_sizes.isdisjoint(map(get_file_size, find_images([directory]))):
        return None
    project = Project(directory)
    return project if project.list_edited_planes() else None


class Project:
    """The annotations of an image directory. No file is written until there is state to save.

    `directory` is the image directory or the project directory. Masks beside the images count as finished,
    as in any training directory, until the project has labels for that image. Labels are bound to the
    pixels that they were drawn on, and not to the file name.
    """

    def __init__(self, directory: Path) -> None:
        if not directory.is_dir():
            raise FedcellError(f"{directory} is not a directory.")
        self.directory = store.locate_project(directory)
        self._description = store.read_description(self.directory, directory)
        self.image_directory = (self.directory / self._description.images).resolve()
        self.file_names = [path.name for path in find_images([self.image_directory])]
        self._warnings: list[str] = []
        self._external_masks = ExternalMasks(self.image_directory)
        self._label_stamps: dict[PlaneKey, tuple[int, int] | None] = {}  # size and mtime at last access
        self._table = BindingTable(self.image_directory, self._description.axes, self._record_source)
        bindings = read_bindings(self.directory)
        if store.has_project_state(self.directory):
            self._restore_description(bindings)
        self._table.bind_images(bindings, self.file_names)
        logger.debug("Opened project %s with %d stored annotations", self.directory, len(bindings))

    @property
    def channels(self) -> Channels:
        return self._description.channels

    def set_channels(self, channels: Channels) -> None:
        """Store the channels to train on."""
        self._description.channels = channels
        self._write_description()

    def set_axes(self, key: PlaneKey, axes: str) -> None:
        """Store the axes that the user states for a file, unless its edited labels would no longer fit."""
        old = self.open_image(key)
        new = open_scene(self.image_directory / key.file, axes=axes, scene=key.scene)
        file_keys = [other for other in self._table.bindings if other.file == key.file]
        if (old.label_axes, old.label_shape) != (new.label_axes, new.label_shape):
            if any(map(self.has_manual_edits, file_keys)):
                raise FedcellError(f"{key.file} has corrected labels that fit only the axes {old.axes}.")
            for file_key in file_keys:
                self._table.bindings.pop(file_key).files.delete_files()
        self._description.axes[key.file] = axes
        self._write_description()
        for file_key in self._table.bindings.keys() & file_keys:
            self._table.rebind_plane(file_key, axes)

    def set_as_current(self) -> None:
        """Record this as the project to resume, to train on and to federate with."""
        store.set_current_project_directory(self.image_directory)

    def open_image(self, key: PlaneKey) -> Image:
        """The image that holds a plane. Planes are labelled separately, so guessed axes are accepted."""
        axes = self._description.axes.get(key.file)
        return open_scene(self.image_directory / key.file, axes=axes, scene=key.scene)

    def get_statuses(self) -> dict[PlaneKey, AnnotationStatus]:
        """The status of every plane that has labels. Masks beside a stack are listed as its first plane."""
        statuses = {PlaneKey(file=file): status for file, status in self._external_masks.statuses.items()}
        for key, binding in self._table.bindings.copy().items():
            if not self._is_superseded(binding):
                statuses[key] = binding.entry.status
        return statuses

    def has_manual_edits(self, key: PlaneKey) -> bool:
        """Whether the project holds labels of this plane that a person has edited."""
        return self._table.has_manual_edits(key)

    def list_edited_planes(self, file: str | None = None, scene: int = 0) -> list[PlaneKey]:
        """The planes that a person has edited: those of one scene of `file`, or else all."""
        keys = [key for key, binding in self._table.bindings.copy().items() if binding.is_edited]
        return [key for key in keys if file is None or (key.file, key.scene) == (file, scene)]

    def list_warnings(self) -> list[str]:
        """Messages that name the state that was restored, and the labels that have no image."""
        names_by_cause: dict[str, list[str]] = {}
        for orphan in self._table.orphans:
            if orphan.is_edited:
                is_replaced = (self.image_directory / orphan.key.file).exists()
                cause = "replaced" if is_replaced else "moved or deleted"
                names_by_cause.setdefault(cause, []).append(orphan.key.name)
        return self._warnings + [
            f"Labels are not used, because their image was {cause}: {format_name_list(names)}. They stay in "
            f"{self.directory.name}, and count again when the image is back."
            for cause, names in names_by_cause.items()
        ]

    def load_annotation(self, key: PlaneKey, image: Image) -> Annotation:
        """The plane's labels: those of the project, else the masks beside the image, else empty ones."""
        shape = (image.get_axis_size("Y"), image.get_axis_size("X"))
        self._table.verify_source(key)
        binding = self._table.bindings.get(key)
        entry = binding.entry if binding else None
        files = binding.files if binding else self._table.allocate_files(key, self.directory)
        regions = entry.regions if entry else ()
        path = files.labels_path
        self._label_stamps[key] = get_size_and_mtime(path)
        is_superseded = binding is not None and self._is_superseded(binding)
        if path.is_file() and not is_superseded:
            status = entry.status if entry else AnnotationStatus.DRAFT
            annotation = Annotation(files.read_labels(), status, regions, files.read_erased_mask())
            if entry:
                annotation = migrate_annotation(annotation, entry.format_version, image.orientation)
        elif entry and entry.status != AnnotationStatus.DRAFT and not is_superseded:
            raise FedcellError(f"{path} is missing. Restore it, or delete {files.entry_path.name} beside it.")
        elif self._external_masks.has_plane(key):
            path = self._external_masks.paths[key.file]
            labels = self._external_masks.read_plane(key, image)
            annotation = Annotation(labels, self._external_masks.statuses[key.file], regions)
        else:
            return Annotation(np.zeros(shape, np.int32))
        labels = annotation.labels
        if labels.shape != shape:
            raise FedcellError(f"{path} has shape {labels.shape}, but its image {key.file} has {shape}.")
        return replace(annotation, labels=labels.astype(np.int32, order="C"))

    def save_annotation(self, key: PlaneKey, annotation: Annotation) -> None:
        """Store an annotation. Its entry is a draft while labels are written, so a crash promotes none."""
        if not (self.directory / store.PROJECT_FILE_NAME).is_file():
            self._write_description()
        source = self._table.get_verified_source(key)
        old = self._table.bindings.get(key)
        if old is not None and old.files.project_directory != self.directory:
            old = None
        files = old.files if old else self._table.allocate_files(key, self.directory)
        entry = store.AnnotationEntry(place=key, status=annotation.status, regions=annotation.regions)
        if source is not None and (old is None or old.source != source):
            source.write_json(files.source_path)
        if old is None or old.entry != entry:
            draft_entry = entry.model_copy(update={"status": AnnotationStatus.DRAFT})
            self._table.write_entry(Binding(files, draft_entry, source))
        self._back_up_concurrent_save(key, files.labels_path)
        is_prediction = annotation.status == AnnotationStatus.PREDICTED
        write_masks(files.labels_path, annotation.labels, is_prediction=is_prediction)
        self._label_stamps[key] = get_size_and_mtime(files.labels_path)
        files.write_erased_mask(None if is_prediction else annotation.erased)
        if entry != self._table.bindings[key].entry:
            self._table.write_entry(Binding(files, entry, source))
        logger.debug("Saved %s with status %s", files.labels_path, entry.status)

    def iter_finished_planes(self) -> Iterator[tuple[str, Image, int, int, np.ndarray, np.ndarray | None]]:
        """Yield (name, image, t, z, labels, mask of the finished regions or None) of each trainable plane."""
        scenes = {
            (key.file, key.scene)
            for key, status in self.get_statuses().items()
            if status in TRAINABLE_STATUSES
        }
        for file, scene in sorted(scenes):
            if not (self.image_directory / file).exists():
                continue
            image = self.open_image(PlaneKey(file=file, scene=scene))
            for t, z in np.ndindex(image.get_axis_size("T"), image.get_axis_size("Z")):
                key = PlaneKey(file=file, scene=scene, t=t, z=z)
                if key not in self._table.bindings and not self._external_masks.has_plane(key):
                    continue
                annotation = self.load_annotation(key, image)
                labels = annotation.labels
                region = None
                if annotation.status == AnnotationStatus.REGIONS:
                    region = fill_polygons(annotation.regions, labels.shape)
                    labels = np.where(np.isin(labels, np.unique(labels[region])), labels, 0)
                if annotation.status in TRAINABLE_STATUSES and (region is None or region.any()):
                    yield key.name, image, t, z, labels, region

    def _back_up_concurrent_save(self, key: PlaneKey, path: Path) -> None:
        """Back up the labels that another window has saved since this one loaded the plane."""
        stamp = get_size_and_mtime(path)
        if path.exists() and self._label_stamps.get(key, stamp) != stamp:
            back_up_file(path)
            self._warnings.append(
                f"Another window also saved labels of {key.name}. Those are in {path.parent / 'replaced'}."
            )

    def _restore_description(self, bindings: list[Binding]) -> None:
        """Rewrite a missing description or backup, unless stated channels or axes would be lost."""
        path = self.directory / store.PROJECT_FILE_NAME
        has_backup = (self.directory / store.BACKUP_NAME).is_file()
        if path.is_file() and has_backup:
            store.register_project(self.directory)
            return
        if not path.is_file():
            keys = [binding.key for binding in bindings if binding.is_edited]
            if not has_backup and not all(map(self._is_single_plane, keys)):
                raise FedcellError(
                    f"{path} is missing, and with it the channels and axes that the labels were drawn on. "
                    f"Restore it, or create it with the text {self._description.model_dump_json()} and "
                    "choose the channels and axes again."
                )
            self._warnings.append(f"{path} was missing, and has been rebuilt.")
        with suppress(FedcellError):  # a read-only project is restored each time that it opens
            self._write_description()

    def _is_single_plane(self, key: PlaneKey) -> bool:
        return key.file in self.file_names and self.open_image(key).axes == "YX"

    def _write_description(self) -> None:
        store.write_description(self.directory, self._description)

    def _record_source(self, key: PlaneKey, previous: Binding, source: PlaneSource) -> None:
        """Store an annotation's new source, or copy it from another project, if this one is writable."""
        logger.debug("Bound annotation %s to %s", previous.files.entry_path, key.name)
        if source.axes:
            self._description.axes[key.file] = source.axes
        else:
            self._description.axes.pop(key.file, None)
        origin_directory = previous.files.project_directory
        with suppress(FedcellError):
            if origin_directory == self.directory:
                source.write_json(previous.files.source_path)
            else:
                origin = store.ProjectDescription.read_json(origin_directory / store.PROJECT_FILE_NAME)
                if not store.has_project_state(self.directory):
                    self._description.channels = origin.channels
                self.save_annotation(key, self.load_annotation(key, self.open_image(key)))
            if previous.key.file != key.file:
                self._write_description()

    def _is_superseded(self, binding: Binding) -> bool:
        """Whether this is a prediction for an image that now has reviewed masks beside it."""
        key = binding.entry.place
        if binding.is_edited or not self._external_masks.has_plane(key):
            return False
        return self._external_masks.statuses[key.file] == AnnotationStatus.FINISHED
