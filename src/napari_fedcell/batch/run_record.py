"""run.json: a batch's settings, and its outcome for each image."""

from collections.abc import Iterable
from pathlib import Path
from typing import Self

from pydantic import Field

from napari_fedcell.errors import FedcellError, UnsupportedVersionError
from napari_fedcell.measurement import ELONGATION_THRESHOLD
from napari_fedcell.segmentation.settings import SegmentSettings
from napari_fedcell.utils.storage import Settings, VersionedRecord

RUN_FILE_NAME = "run.json"


class BatchOptions(Settings):
    """A batch's options other than the segmentation settings."""

    axes: str | None
    pixel_size: float | None
    elongation_threshold: float = Field(ge=1)
    nuclei: bool = False
    track: bool = False
    frame_interval: float | None = None
    filters: tuple[str, ...] = ()


class ImageRecord(Settings):
    """One scene of one file. `skipped` means that its masks were there already."""

    name: str
    source: str
    scene: int
    skipped: bool
    cells: int
    frames: int
    axes: str
    axes_guessed: bool
    pixel_size: dict[str, float]
    channels: str
    diameter: float
    notes: list[str]


class FailureRecord(Settings):
    source: str
    message: str

    def __str__(self) -> str:
        return self.message


class RunRecord(VersionedRecord):
    """run.json. `images` lists every mask in the directory; `finished` is false after a cancel."""

    format_version: int = 2
    model: str
    hash: str
    settings: SegmentSettings
    options: BatchOptions
    versions: dict[str, str]
    finished: bool
    images: list[ImageRecord]
    failures: list[FailureRecord]
    reference: str | None = None

    @classmethod
    def read_if_valid(cls, directory: Path) -> Self | None:
        """None if the directory has no run.json, or another program's."""
        try:
            return cls.read_json(directory / RUN_FILE_NAME)
        except UnsupportedVersionError:
            raise
        except FedcellError:
            return None


def read_batch_options(inputs: list[Path]) -> BatchOptions:
    """The options in run.json, if `inputs` are one batch's output directory or masks in it; else defaults."""
    directories = {(path if path.is_dir() else path.parent).resolve() for path in inputs}
    record = RunRecord.read_if_valid(directories.pop()) if len(directories) == 1 else None
    return (
        record.options
        if record
        else BatchOptions(axes=None, pixel_size=None, elongation_threshold=ELONGATION_THRESHOLD)
    )


def update_run_record(directory: Path, filters: Iterable[str], reference: str | None) -> None:
    """Make run.json, if `directory` has one, agree with the tables that `measure` wrote there."""
    record = RunRecord.read_if_valid(directory)
    if record is None:
        return
    options = record.options.model_copy(update={"filters": tuple(text for text in filters if text)})
    updated_record = record.model_copy(update={"options": options, "reference": reference})
    if updated_record != record:
        updated_record.format_version = RunRecord.model_fields["format_version"].default
        updated_record.write_json(directory / RUN_FILE_NAME)
