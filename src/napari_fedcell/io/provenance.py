"""The provenance record of each image of a batch, which distinguishes its masks from manual ones."""

import hashlib
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import Field, JsonValue

from napari_fedcell.errors import FedcellError, UnsupportedVersionError
from napari_fedcell.image.image import GREY_CHANNELS, Channels, Image
from napari_fedcell.io.cellpose_seg import is_raw_seg_prediction
from napari_fedcell.io.prediction_marks import has_prediction_mark
from napari_fedcell.utils.storage import VersionedRecord
from napari_fedcell.utils.text import escape_surrogates

STATE_DIRECTORY_NAME = ".fedcell"
_BROWSER_FILES = (".DS_Store", "._", "Thumbs.db", "desktop.ini")


@dataclass(frozen=True)
class InputFile:
    """An input file, or a directory such as an OME-Zarr.

    For an image with one file for each channel, `channel_files` has their names and paths, `path` first.
    """

    path: Path
    channel_files: tuple[tuple[str, Path], ...] = ()

    @property
    def paths(self) -> tuple[Path, ...]:
        return tuple(path for _, path in self.channel_files) or (self.path,)

    def get_relative_channel_files(self) -> dict[str, str]:
        """For `ProvenanceRecord.channel_files`."""
        return {
            channel: escape_surrogates(Path(os.path.relpath(path, self.path.parent)).as_posix())
            for channel, path in self.channel_files
        }

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of a file's content, or of the names and contents of a directory's files."""
        if self.channel_files:
            digests = [(channel, InputFile(path).digest) for channel, path in self.channel_files]
            return hashlib.sha256(repr(digests).encode()).hexdigest()
        if not self.path.is_dir():
            return compute_file_digest(self.path)
        listing = [(name, compute_file_digest(file)) for name, file in self._list_files()]
        return hashlib.sha256(repr(listing).encode()).hexdigest()

    def has_digest(self, digest: str) -> bool:
        """Also accepts a directory's digest in a version 1 record, which covers file sizes and mtimes."""
        if digest == self.digest:
            return True
        listing = [(name, file.stat().st_size, file.stat().st_mtime_ns) for name, file in self._list_files()]
        return digest == hashlib.sha256(repr(listing).encode()).hexdigest()

    def _list_files(self) -> list[tuple[str, Path]]:
        files = (file for file in self.path.rglob("*") if not file.name.startswith(_BROWSER_FILES))
        return sorted((file.relative_to(self.path).as_posix(), file) for file in files if file.is_file())


class ProvenanceRecord(VersionedRecord):
    """How the masks of one image were produced. `recipe` is a digest of the model and the settings."""

    format_version: int = 2
    name: str
    source: str
    scene: int
    axes: str
    source_digest: str
    version: str
    model: str
    model_digest: str
    settings: dict[str, JsonValue]
    recipe: str
    diameter: float
    found_cells: bool
    channels: str
    notes: list[str]
    masks_digest: str = ""
    model_path: str = ""
    """Empty unless the model was given as a file."""
    channel_indices: list[int] | None = None
    """The channels that were segmented. Version 1 has only their names, in `channels`."""
    channel_files: dict[str, str] = Field(default_factory=dict)
    """For an image joined from several files: each channel's path, relative to the directory of `source`."""
    volume_methods: tuple[str, ...] = ()
    """The methods that segmented a Z-stack. Version 1, which always stitched, has none."""

    @property
    def ignores_orientation(self) -> bool:
        """Whether release 0.1.0 made the masks, on the image's stored rows and columns."""
        return self.channel_indices is None

    def get_input(self, path: Path) -> InputFile:
        """The input that was segmented, if its first file is now at `path`."""
        files = self.channel_files.items()
        return InputFile(
            path, tuple((name, Path(os.path.normpath(path.parent / file))) for name, file in files)
        )

    def get_channels(self, image: Image) -> Channels:
        """The channels of `image` that were segmented, the cell channel first."""
        if (self.channels,) == GREY_CHANNELS and image.default_channels:
            return GREY_CHANNELS
        if self.channel_indices is not None:
            return tuple(self.channel_indices)
        name = self.channels.removeprefix("cells: ").partition(", nuclei: ")[0]
        return (name,) if name in image.channel_labels else ()

    def matches_masks(self, masks: Path) -> bool:
        """Whether `masks` exists and is unchanged since the batch wrote it."""
        return masks.is_file() and self.masks_digest == compute_file_digest(masks)


def get_provenance_path(masks: Path) -> Path:
    return masks.parent / STATE_DIRECTORY_NAME / f"{masks.name.removesuffix('_masks.tif')}.receipt.json"


def read_provenance(masks: Path) -> ProvenanceRecord | None:
    """None without a valid record: such masks count as manual, and are never replaced."""
    if not masks.name.endswith("_masks.tif"):
        return None
    try:
        return ProvenanceRecord.read_json(get_provenance_path(masks))
    except UnsupportedVersionError:
        raise
    except FedcellError:
        return None


def read_provenance_records(directory: Path) -> list[ProvenanceRecord]:
    """The valid provenance records of an output directory, sorted by name."""
    paths = sorted((directory / STATE_DIRECTORY_NAME).glob("*.receipt.json"))
    records = (
        read_provenance(directory / f"{path.name.removesuffix('.receipt.json')}_masks.tif") for path in paths
    )
    return [record for record in records if record]


class _Reference(VersionedRecord):
    directory: str


def read_reference_directory(output_directory: Path) -> Path | None:
    """The input directory that the user named as the reference condition of a batch."""
    path = output_directory / STATE_DIRECTORY_NAME / "reference.json"
    return Path(_Reference.read_json(path).directory) if path.is_file() else None


def write_reference_directory(output_directory: Path, directory: Path) -> None:
    _Reference(directory=str(directory)).write_json(
        output_directory / STATE_DIRECTORY_NAME / "reference.json"
    )


def is_unreviewed(masks: Path) -> bool:
    """Whether a file is Cellpose's raw prediction, or an unedited one of this package."""
    record = read_provenance(masks)
    if "_cp_masks." in masks.name or (record is not None and record.matches_masks(masks)):
        return True
    return is_raw_seg_prediction(masks) if masks.suffix.lower() == ".npy" else has_prediction_mark(masks)


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
