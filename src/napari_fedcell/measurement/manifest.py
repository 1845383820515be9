"""The manifest of a directory's exports, which binds each file to the measurements that it shows."""

import filecmp
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from pydantic import Field

from napari_fedcell.errors import FedcellError, UnsupportedVersionError
from napari_fedcell.io.backup import Backup
from napari_fedcell.io.masks import read_labels
from napari_fedcell.io.provenance import STATE_DIRECTORY_NAME, compute_file_digest, read_provenance
from napari_fedcell.measurement import AUTOMATIC_GROUPING, REPLICATE_COLUMN
from napari_fedcell.measurement.conditions import DEFAULT_MEASURE, check_grouping, parse_factor_names
from napari_fedcell.measurement.results import Measurements
from napari_fedcell.utils.storage import Settings, VersionedRecord, write_atomically

ANNOTATION_SUFFIXES = {
    "labels": "_masks.tif",
    "rois": "_rois.zip",
    "geojson": ".geojson",
    "cellpose": "_seg.npy",
}
_RENDERED_FORMATS = ("overlay", "figures", "report", "ctc", "geff")
_SIGNATURES = {
    "report.html": ("report", b'name="generator" content="napari-fedcell'),
    "methods.txt": ("methods", b"Cell shape was measured with napari-fedcell"),
    "conditions.csv": ("statistics", b"ci_low,ci_high,measure"),
    "condition_tests.csv": ("statistics", b"p_adjusted,measure"),
}


class _Entry(Settings):
    format: str
    prefix: str = ""
    """The file name prefix of a single image's export; empty for an export of many images."""
    input_digest: str = ""
    file_digest: str = ""


class _ManifestRecord(VersionedRecord):
    compare_by: str = DEFAULT_MEASURE
    replicate: str = REPLICATE_COLUMN
    group_by: str = AUTOMATIC_GROUPING
    files: dict[str, _Entry] = Field(default_factory=dict)


class ExportManifest:
    """The exports with one `prefix` in `directory`. Entries outlive a file's backup, for the rebuild."""

    def __init__(self, directory: Path, prefix: str = "", backup: Backup | None = None) -> None:
        self.directory = directory
        self.prefix = prefix
        self.backup = backup or Backup(directory)
        self.input_digest = ""
        self._path = directory / STATE_DIRECTORY_NAME / "exports.json"
        try:
            self.record = _ManifestRecord.read_json(self._path)
        except UnsupportedVersionError:
            raise
        except FedcellError:
            self.record = _ManifestRecord(files=dict(_detect_exports(directory)))

    def save(self) -> None:
        self.record.write_json(self._path)

    def update_comparison(
        self, measurements: Measurements, compare_by: str | None, replicate: str | None, group_by: str | None
    ) -> None:
        """Record how conditions are compared. None retains the previous value, if its columns still exist."""
        record = self.record
        columns = set(measurements.cells)
        if record.replicate not in columns:
            record.replicate = REPLICATE_COLUMN
        if not set(parse_factor_names(record.group_by)) <= columns:
            record.group_by = AUTOMATIC_GROUPING
        record.compare_by = measurements.choose_measure(compare_by, record.compare_by)
        record.replicate = replicate or record.replicate
        record.group_by = group_by or record.group_by
        check_grouping(measurements.compute_summary(), record.replicate, record.group_by)

    def get_stale_formats(self) -> set[str]:
        return {entry.format for entry in self._get_stale_entries().values()}

    def is_unmodified(self, path: Path) -> bool:
        """Whether `path` is an export that has not changed since it was written."""
        entry = self.record.files.get(self._get_key(path))
        return entry is not None and path.is_file() and entry.file_digest == compute_file_digest(path)

    def write_file(self, path: Path, file_format: str, write: Callable[[Path], object]) -> Path:
        """Write `path`. A different file there is backed up, unless it is an unmodified rendering."""
        is_disposable = file_format in _RENDERED_FORMATS and self.is_unmodified(path)
        if is_disposable or not path.exists():
            write(path)
        else:
            with write_atomically(path) as temporary_path:
                write(temporary_path)
                if not filecmp.cmp(temporary_path, path, shallow=False):
                    self.backup.add_file(path)
        self.add_entry(path, file_format)
        return path

    def add_entry(self, path: Path, file_format: str) -> None:
        self.record.files[self._get_key(path)] = _Entry(
            format=file_format,
            prefix=self.prefix,
            input_digest=self.input_digest,
            file_digest=compute_file_digest(path),
        )

    def remove_entry(self, path: Path) -> None:
        self.record.files.pop(self._get_key(path), None)

    def back_up_stale_files(self, *, remove_entries: bool = False) -> None:
        """Move out the exports of other inputs than `input_digest`. Edited annotations stay."""
        for path, entry in self._get_stale_entries().items():
            if entry.format not in ANNOTATION_SUFFIXES or self.is_unmodified(path):
                self.backup.add_file(path)
            if remove_entries:
                self.remove_entry(path)

    def _get_stale_entries(self) -> dict[Path, _Entry]:
        return {
            self.directory / key: entry
            for key, entry in self.record.files.items()
            if entry.prefix == self.prefix
            and not (self.input_digest and entry.input_digest == self.input_digest)
            and not Path(key).anchor
            and ".." not in Path(key).parts
        }

    def _get_key(self, path: Path) -> str:
        return path.relative_to(self.directory).as_posix()


def _detect_exports(directory: Path) -> Iterator[tuple[str, _Entry]]:
    """Recognise the exports beside a table that has no manifest, as version 0.1.0 wrote them."""
    if not _contains_bytes(directory / "summary.csv", b"spindle_index"):
        return
    for name, (file_format, signature) in _SIGNATURES.items():
        if _contains_bytes(directory / name, signature):
            yield name, _Entry(format=file_format)
    with (
        suppress(OSError, KeyError, zipfile.BadZipFile),
        zipfile.ZipFile(directory / "cells.xlsx") as workbook,
    ):
        if b'name="summary"' in workbook.read("xl/workbook.xml"):
            yield "cells.xlsx", _Entry(format="xlsx")
    for path in directory.glob("figures/*"):
        if path.stem in ("spindle_index", "area", "conditions") and path.suffix in (".png", ".svg"):
            yield f"figures/{path.name}", _Entry(format="figures")
    summary = (directory / "summary.csv").read_text(encoding="utf-8", errors="replace").replace("/", "_")
    for path in directory.glob("*_overlay.png"):
        if f"{path.name.removesuffix('_overlay.png')}," in summary:
            yield path.name, _Entry(format="overlay")
    for file_format in ("rois", "geojson"):
        suffix = ANNOTATION_SUFFIXES[file_format]
        for path in directory.glob(f"*{suffix}"):
            if _has_same_labels(path, directory / f"{path.name.removesuffix(suffix)}_masks.tif"):
                yield path.name, _Entry(format=file_format, file_digest=compute_file_digest(path))


def _contains_bytes(path: Path, signature: bytes) -> bool:
    return path.is_file() and signature in path.read_bytes()


def _has_same_labels(outlines_path: Path, masks_path: Path) -> bool:
    """Whether the outlines are an unedited export of a batch's masks."""
    if read_provenance(masks_path) is None:
        return False
    try:
        masks = read_labels(masks_path)
        return np.array_equal(read_labels(outlines_path, masks.label_shape).data, masks.data)
    except FedcellError:
        return False
