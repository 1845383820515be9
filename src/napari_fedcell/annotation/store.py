"""The files of a project directory, its location, and the index of all projects."""

import hashlib
import os
import re
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import Field

from napari_fedcell.annotation.records import AnnotationStatus, PlaneKey, Polygon
from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import Image
from napari_fedcell.io.masks import write_masks
from napari_fedcell.io.readers import open_scene
from napari_fedcell.utils.storage import VersionedRecord, get_data_directory, is_writable, write_atomically

PROJECT_DIRECTORY_NAME = "fedcell-project"
PROJECT_FILE_NAME = "fedcell-project.json"
BACKUP_NAME = ".fedcell-project.backup.json"
_RECENT_FILE_NAME = "recent-project.json"


class ProjectDescription(VersionedRecord):
    """The content of `PROJECT_FILE_NAME` and of its backup."""

    images: str  # the image directory, relative to the project directory if they can move together
    channels: tuple[int | str, ...] = ()
    axes: dict[str, str] = Field(default_factory=dict)  # by file, if the user has stated them


class AnnotationEntry(VersionedRecord):
    """The metadata of one plane's labels."""

    format_version: int = 2
    place: PlaneKey
    status: AnnotationStatus
    regions: tuple[Polygon, ...] = ()


class _DirectoryRecord(VersionedRecord):
    folder: Path


@dataclass(frozen=True)
class PlaneFiles:
    """The files of one plane's annotation. They keep their `stem` when the image is renamed."""

    project_directory: Path
    stem: str

    @property
    def entry_path(self) -> Path:
        return self.project_directory / "annotations" / f"{self.stem}.json"

    @property
    def labels_path(self) -> Path:
        return self.project_directory / "annotations" / f"{self.stem}_masks.tif"

    @property
    def source_path(self) -> Path:
        return self.project_directory / "sources" / f"{self.stem}.json"

    @property
    def erased_path(self) -> Path:
        return self.project_directory / "erased" / f"{self.stem}.tif"

    def read_labels(self) -> np.ndarray:
        return _read_plane(self.labels_path)

    def read_erased_mask(self) -> np.ndarray | None:
        return _read_plane(self.erased_path) > 0 if self.erased_path.is_file() else None

    def write_erased_mask(self, erased: np.ndarray | None) -> None:
        if erased is None:
            self.erased_path.unlink(missing_ok=True)
        else:
            write_masks(self.erased_path, erased.astype(np.uint8))

    def delete_files(self) -> None:
        for path in (self.entry_path, self.labels_path, self.source_path, self.erased_path):
            path.unlink(missing_ok=True)


def is_project(directory: Path) -> bool:
    """Whether `directory` is a project directory, or an image directory that has one."""
    return any(map(has_project_state, _list_candidate_directories(directory)))


def has_project_state(directory: Path) -> bool:
    if (directory / PROJECT_FILE_NAME).is_file() or (directory / BACKUP_NAME).is_file():
        return True
    is_project_path = (
        directory.name == PROJECT_DIRECTORY_NAME or directory.parent == get_data_directory() / "projects"
    )
    return is_project_path and any((directory / "annotations").glob("[!.]*"))


def locate_project(directory: Path) -> Path:
    """The existing or future project directory. It is external only if `directory` is read-only."""
    candidates = _list_candidate_directories(directory)
    for candidate in candidates:
        if has_project_state(candidate):
            return candidate
    resolved, internal, external = candidates
    return internal if internal.is_dir() or is_writable(resolved) else external


def read_description(project_directory: Path, image_directory: Path) -> ProjectDescription:
    """The stored description, else its backup, else a new one for `image_directory`."""
    for name in (PROJECT_FILE_NAME, BACKUP_NAME):
        if (project_directory / name).is_file():
            return ProjectDescription.read_json(project_directory / name)
    is_internal = project_directory.name == PROJECT_DIRECTORY_NAME
    return ProjectDescription(images=".." if is_internal else str(image_directory.resolve()))


def write_description(project_directory: Path, description: ProjectDescription) -> None:
    description.write_json(project_directory / PROJECT_FILE_NAME)
    description.write_json(project_directory / BACKUP_NAME)
    register_project(project_directory)


def ensure_project(image_directory: Path) -> None:
    """Create the project of `image_directory`, and that directory, unless they exist."""
    image_directory.mkdir(parents=True, exist_ok=True)
    project_directory = locate_project(image_directory)
    if not has_project_state(project_directory):
        write_description(project_directory, read_description(project_directory, image_directory))


def register_project(project_directory: Path) -> None:
    """Add the project to the index, so that an image that is moved out of it can be traced back."""
    path = get_data_directory() / "project-index" / f"{_hash_path(project_directory)[:16]}.json"
    if not path.is_file():
        with suppress(FedcellError, ValueError):  # ValueError: a path that is not valid Unicode
            _DirectoryRecord(folder=project_directory).write_json(path)


def list_registered_projects() -> list[Path]:
    directories = []
    for path in sorted((get_data_directory() / "project-index").glob("[!.]*.json")):
        with suppress(FedcellError):
            directories.append(_DirectoryRecord.read_json(path).folder)
    return directories


def get_current_project_directory() -> Path | None:
    """The image directory of the most recently used project."""
    try:
        directory = _DirectoryRecord.read_json(get_data_directory() / _RECENT_FILE_NAME).folder
    except FedcellError:
        return None
    return directory if directory.is_dir() else None


def set_current_project_directory(image_directory: Path) -> None:
    _DirectoryRecord(folder=image_directory).write_json(get_data_directory() / _RECENT_FILE_NAME)


def get_in_memory_image_directory() -> Path:
    return get_data_directory() / "projects" / "images without a file"


def save_in_memory_image(image: Image) -> Path:
    """Write an image that has no file into the data directory, so that it can belong to a project."""
    import tifffile

    axes = "".join(axis for axis in "TZCYXS" if axis in image.axes)
    pixels = np.ascontiguousarray(np.asarray(image.data).transpose([image.axes.index(axis) for axis in axes]))
    name = re.sub(r"[^\w -]", "_", image.name)[:80]
    path = get_in_memory_image_directory() / f"{name}-{zlib.crc32(pixels.data):08x}.ome.tif"
    metadata: dict[str, object] = {f"PhysicalSize{axis}": size for axis, size in image.pixel_size.items()}
    if image.channel_names:
        metadata["Channel"] = {"Name": list(image.channel_names)}
    if pixels.dtype.kind == "b" or pixels.itemsize == 8 or pixels.dtype == np.float16:  # not in OME's types
        pixels = pixels.astype(np.float32)
    photometric = "rgb" if "S" in axes else "minisblack"
    with write_atomically(path) as temporary_path:
        tifffile.imwrite(
            temporary_path, pixels, ome=True, photometric=photometric, metadata={"axes": axes, **metadata}
        )
    return path


def _list_candidate_directories(directory: Path) -> tuple[Path, Path, Path]:
    """The possible project directories: `directory`, its subdirectory, and one in the data directory."""
    directory = directory.resolve()
    external = get_data_directory() / "projects" / f"{directory.name}-{_hash_path(directory)[:8]}"
    return directory, directory / PROJECT_DIRECTORY_NAME, external


def _hash_path(path: Path) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()


def _read_plane(path: Path) -> np.ndarray:
    """Unlike `read_masks`, this does not split a single cell of two components as a binary mask."""
    labels = np.asarray(open_scene(path, as_labels=True).data)
    return labels.reshape(labels.shape[-2:])
