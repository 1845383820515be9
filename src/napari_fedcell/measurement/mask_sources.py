"""A mask file, and the image that it belongs to."""

import glob
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from napari_fedcell.annotation.project import find_project
from napari_fedcell.datasets.pairing import find_images, require_single_file
from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import Image
from napari_fedcell.image.projection import project_maximum
from napari_fedcell.io.channel_files import open_input
from napari_fedcell.io.provenance import (
    STATE_DIRECTORY_NAME,
    InputFile,
    ProvenanceRecord,
    read_provenance_records,
)
from napari_fedcell.utils.storage import get_size_and_mtime


class MissingSourceError(FedcellError):
    """The image that a batch segmented was not found."""


@dataclass(frozen=True, eq=False)
class MaskFile:
    """`name` is the image's name in tables; `image_paths` are the images of the same NAME beside `path`."""

    path: Path
    name: str
    image_paths: list[Path]
    provenance: ProvenanceRecord | None
    channel_source: InputFile | None = None
    """The files beside `path` that are the channels of its image."""
    frames: tuple["MaskFile", ...] = ()
    """For a time-lapse with a file for each frame: all of them. The other fields describe the first."""

    @cached_property
    def source_path(self) -> Path | None:
        """The image beside the masks; for a batch's masks, the file with the recorded digest."""
        if self.provenance is None:
            if self.channel_source:
                return self.channel_source.path
            return require_single_file(self.name, self.image_paths) if self.image_paths else None
        return self._find_segmented_file(self.provenance)

    @property
    def source(self) -> InputFile | None:
        """`source_path` with the image's other channel files."""
        if self.source_path is None:
            return None
        if self.provenance is None:
            return self.channel_source or InputFile(self.source_path)
        return self.provenance.get_input(self.source_path)

    def open_image(self) -> Image | None:
        source = self.source
        if source is None:
            return None
        if self.provenance is None:
            return open_input(source)
        image = open_input(source, axes=self.provenance.axes, scene=self.provenance.scene)
        return project_maximum(image) if self.provenance.settings.get("project") else image

    def _find_segmented_file(self, record: ProvenanceRecord) -> Path:
        recorded_path = Path(record.source)
        # The last candidate is for a directory of images that was moved along with its results.
        candidates = (*self.image_paths, recorded_path, self.path.parent.parent / recorded_path.name)
        existing_paths = [path for path in candidates if path.exists()]
        try:
            for path in existing_paths:
                if record.get_input(path).has_digest(record.source_digest):
                    return path
        except OSError as error:
            raise FedcellError(f"Cannot read {error.filename}: {error.strerror}.") from error
        for path in _iter_relocation_candidates(recorded_path, self.path.parent):
            if self._is_relocated_source(path, record.source_digest):
                return path
        if existing_paths:
            file_names = " or ".join(map(str, record.get_input(existing_paths[0]).paths))
            raise FedcellError(
                f"{file_names} is not the file that was segmented: its SHA-256 differs. "
                "Segment it again, or restore the original."
            )
        raise MissingSourceError(
            f"{recorded_path} was moved or deleted, so any later edits of its labels in a project do not "
            "count. Restore it, or run the batch on its new location."
        )

    def _is_relocated_source(self, path: Path, digest: str) -> bool:
        """Whether `path` has `digest` and is not an identical input that has its own masks."""
        with suppress(OSError):
            if _get_input_file(path, get_size_and_mtime(path)).has_digest(digest):
                masks_directory = self.path.parent
                signature = get_size_and_mtime(masks_directory / STATE_DIRECTORY_NAME)
                is_other_input = (str(path), digest) in _read_recorded_sources(masks_directory, signature)
                return not is_other_input and InputFile(path).has_digest(digest)
        return False


def _iter_relocation_candidates(recorded_path: Path, masks_directory: Path) -> Iterator[Path]:
    """The files that an image may have become: renamed, or moved with edits to an adjacent directory."""
    directory = recorded_path.parent
    for candidate_directory in dict.fromkeys([directory, masks_directory, masks_directory.parent]):
        with suppress(FedcellError, OSError):
            if candidate_directory.is_dir():
                yield from find_images([candidate_directory])
    name = glob.escape(recorded_path.name)
    for root, pattern in (
        (directory, f"*/{name}"),
        (directory.parent, f"*/{name}"),
        (directory.parent, name),
    ):
        with suppress(FedcellError, OSError):
            yield from filter(_has_project_edits, sorted(root.glob(pattern)))


def _has_project_edits(image_path: Path) -> bool:
    project = find_project(image_path.parent)
    return project is not None and bool(project.list_edited_planes(image_path.name))


@lru_cache(maxsize=1)
def _read_recorded_sources(directory: Path, size_and_mtime: tuple[int, int] | None) -> set[tuple[str, str]]:
    return {(record.source, record.source_digest) for record in read_provenance_records(directory)}


@lru_cache(maxsize=4096)
def _get_input_file(path: Path, size_and_mtime: tuple[int, int] | None) -> InputFile:
    """Shares digests between searches, so that a directory of renamed images is hashed once."""
    return InputFile(path)
