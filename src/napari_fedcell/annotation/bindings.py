"""Trace stored annotations to their images, also after an image was renamed, moved or replaced."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from napari_fedcell.annotation.records import AnnotationStatus, PlaneKey
from napari_fedcell.annotation.sources import PlaneSource, SourceReader, get_file_size, is_same_source
from napari_fedcell.annotation.store import (
    PROJECT_DIRECTORY_NAME,
    PROJECT_FILE_NAME,
    AnnotationEntry,
    PlaneFiles,
    ProjectDescription,
    list_registered_projects,
)
from napari_fedcell.errors import FedcellError
from napari_fedcell.utils.naming import find_unused_name
from napari_fedcell.utils.storage import get_size_and_mtime


@dataclass(frozen=True)
class Binding:
    """A stored annotation and its image. `source` is None until the image is first read."""

    files: PlaneFiles
    entry: AnnotationEntry
    source: PlaneSource | None

    @property
    def is_edited(self) -> bool:
        return self.entry.status != AnnotationStatus.PREDICTED

    @property
    def key(self) -> PlaneKey:
        """The image's last known name. Without a source, it is derived from the annotation's file stem."""
        key = self.entry.place
        plane_suffix = key.name.removeprefix(key.file)
        file = self.source.file if self.source else self.files.stem.removesuffix(plane_suffix)
        return key.model_copy(update={"file": file})


class BindingTable:
    """The annotations of one image directory by plane, and the orphans whose image is missing.

    `stated_axes` holds the user's axes by file name. `on_source_change(key, previous_binding, source)`
    is called when an annotation is bound to a source other than its stored one.
    """

    def __init__(
        self,
        image_directory: Path,
        stated_axes: dict[str, str],
        on_source_change: Callable[[PlaneKey, Binding, PlaneSource], None],
    ) -> None:
        self.bindings: dict[PlaneKey, Binding] = {}
        self.orphans: list[Binding] = []
        self._image_directory = image_directory
        self._stated_axes = stated_axes
        self._on_source_change = on_source_change
        self._reader = SourceReader(image_directory)
        self._verified_sources: dict[PlaneKey, PlaneSource | None] = {}

    def bind_images(self, bindings: list[Binding], file_names: list[str]) -> None:
        """Bind each annotation to the image with its pixels: by the last known name, or else by digest."""
        unbound = []
        for binding in sorted(bindings, key=lambda binding: not binding.is_edited):
            if not self._bind_by_name(binding):
                unbound.append(binding)
        for binding in unbound:
            if not self._bind_by_digest(binding, file_names):
                self.orphans.append(binding)
        for binding in find_moved_bindings(self._image_directory):
            self._bind_by_digest(binding, file_names)

    def rebind_plane(self, key: PlaneKey, axes: str) -> None:
        """Bind a plane's annotation to the pixels that its file has with `axes`."""
        self._bind_plane(key, self.bindings[key], self._reader.read_source(key, axes))

    def has_manual_edits(self, key: PlaneKey) -> bool:
        return key in self.bindings and self.bindings[key].is_edited

    def verify_source(self, key: PlaneKey) -> None:
        """Record the plane's current source, and orphan labels that were drawn on other pixels."""
        binding = self.bindings.get(key)
        source = self._read_current_source(key, binding)
        self._verified_sources[key] = source
        if binding is not None and not is_same_source(binding.source, source):
            self.orphans.append(self.bindings.pop(key))

    def get_verified_source(self, key: PlaneKey) -> PlaneSource | None:
        """The source that the plane had when it was loaded, even if the file has changed since."""
        if key not in self._verified_sources:
            self.verify_source(key)
        return self._verified_sources[key]

    def write_entry(self, binding: Binding) -> None:
        binding.entry.write_json(binding.files.entry_path)
        self.bindings[binding.entry.place] = binding

    def allocate_files(self, key: PlaneKey, project_directory: Path) -> PlaneFiles:
        """The files of the first stem that no other annotation in `project_directory` uses."""
        used_stems = {
            binding.files.stem.casefold()
            for binding in (*self.bindings.copy().values(), *self.orphans)
            if binding.files.project_directory == project_directory
        }
        stem = find_unused_name(key.name, lambda name: name.casefold() in used_stems, "{name}~{number}")
        return PlaneFiles(project_directory, stem)

    def _bind_by_name(self, binding: Binding) -> bool:
        key = binding.key
        if key in self.bindings or not (self._image_directory / key.file).exists():
            return False
        source = self._read_current_source(key, binding)
        if not is_same_source(binding.source, source):
            return False
        self._bind_plane(key, binding, source or binding.source)
        return True

    def _bind_by_digest(self, binding: Binding, file_names: list[str]) -> bool:
        """Search the files of the same size or stem for the annotation's pixels. Return whether bound."""
        expected = binding.source
        if expected is None or not binding.is_edited:
            return False
        for file in file_names:
            path = self._image_directory / file
            if get_file_size(path) != expected.file_size and path.stem != Path(expected.file).stem:
                continue
            key = binding.entry.place.model_copy(update={"file": file})
            source = None if self.has_manual_edits(key) else self._reader.read_source(key, expected.axes)
            if source is not None and source.digest == expected.digest:
                if key in self.bindings:
                    self.orphans.append(self.bindings.pop(key))  # a prediction
                self._bind_plane(key, binding, source)
                return True
        return False

    def _bind_plane(self, key: PlaneKey, binding: Binding, source: PlaneSource | None) -> None:
        entry = binding.entry.model_copy(update={"place": key})
        self.bindings[key] = Binding(binding.files, entry, source)
        self._verified_sources.pop(key, None)
        if source is not None and source != binding.source:
            self._on_source_change(key, binding, source)

    def _read_current_source(self, key: PlaneKey, binding: Binding | None) -> PlaneSource | None:
        if binding is None or binding.source is None:
            return self._reader.read_source(key, self._stated_axes.get(key.file))
        return self._reader.refresh_source(key, binding.source)


def read_bindings(project_directory: Path) -> list[Binding]:
    bindings = []
    for path in sorted((project_directory / "annotations").glob("[!.]*.json")):
        files = PlaneFiles(project_directory, path.stem)
        source = PlaneSource.read_json(files.source_path) if files.source_path.is_file() else None
        bindings.append(Binding(files, AnnotationEntry.read_json(path), source))
    return bindings


def find_moved_bindings(image_directory: Path) -> list[Binding]:
    """The edited annotations of other projects whose image has left their directory, newest first."""
    directories = [image_directory.parent / PROJECT_DIRECTORY_NAME, *list_registered_projects()]
    moved = []
    for directory in dict.fromkeys(directories):
        with suppress(FedcellError, OSError):  # a corrupt project is reported when it is opened itself
            description = ProjectDescription.read_json(directory / PROJECT_FILE_NAME)
            origin = (directory / description.images).resolve()
            if origin != image_directory:
                moved += [
                    binding
                    for binding in read_bindings(directory)
                    if binding.is_edited and not (origin / binding.key.file).exists()
                ]
    return sorted(moved, key=_get_labels_mtime, reverse=True)


def _get_labels_mtime(binding: Binding) -> int:
    _, mtime = get_size_and_mtime(binding.files.labels_path) or (0, 0)
    return mtime
