"""A batch's output directory: which masks it holds, their provenance, and which were edited manually."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from shutil import copy2

from napari_fedcell.batch.run_record import RUN_FILE_NAME, RunRecord
from napari_fedcell.datasets.pairing import find_masks
from napari_fedcell.errors import FedcellError
from napari_fedcell.io.backup import Backup
from napari_fedcell.io.file_names import get_image_name, is_annotation
from napari_fedcell.io.nuclei import NUCLEI_SUFFIX, get_nuclei_record_path
from napari_fedcell.io.provenance import (
    STATE_DIRECTORY_NAME,
    InputFile,
    ProvenanceRecord,
    compute_file_digest,
    get_provenance_path,
    is_unreviewed,
    read_provenance_records,
)
from napari_fedcell.io.tracks import TRACKS_SUFFIX, get_tracks_record_path
from napari_fedcell.measurement.exclusions import get_exclusions_path
from napari_fedcell.measurement.export_context import sanitise_file_name
from napari_fedcell.measurement.manifest import ANNOTATION_SUFFIXES, ExportManifest
from napari_fedcell.measurement.results import check_overwrite_allowed, validate_table_paths
from napari_fedcell.utils.naming import find_unused_name
from napari_fedcell.utils.storage import acquire_file_lock, retry_with_backoff
from napari_fedcell.utils.text import escape_surrogates, normalise_name

logger = logging.getLogger(__name__)


def assign_unique_names(paths: Sequence[Path]) -> list[str]:
    """NAME for each image. Images that share one get their directory's name, or their extension, added."""
    name_formatters: list[Callable[[Path], str]] = [
        lambda path: f"{path.parent.name}_{get_image_name(path)}",
        lambda path: f"{path.parent.parent.name}_{path.parent.name}_{get_image_name(path)}",
        lambda path: path.name.replace(".", "_"),
    ]
    names = [get_image_name(path) for path in paths]
    for format_name in name_formatters:
        name_counts = Counter(map(normalise_name, names))
        alternatives = [format_name(path) for path in paths]
        pair_counts = Counter(zip(map(normalise_name, names), map(normalise_name, alternatives), strict=True))
        names = [
            alternative
            if pair_counts[normalise_name(name), normalise_name(alternative)]
            < name_counts[normalise_name(name)]
            else name
            for name, alternative in zip(names, alternatives, strict=True)
        ]
    return names


def lock_output_directory(path: Path) -> AbstractContextManager[None]:
    return acquire_file_lock(
        path / STATE_DIRECTORY_NAME / "lock", f"Another batch is writing to {path}. Wait, or choose another."
    )


def create_conflict_error(annotation: Path, reason: str) -> FedcellError:
    return FedcellError(
        f"{annotation} {reason}. It was left as it is: move it, or choose another output directory."
    )


class OutputDirectory:
    """Writes results, and replaces only the unmodified output of a previous batch."""

    def __init__(self, path: Path, inputs: Sequence[Path]) -> None:
        validate_table_paths(path)
        if RunRecord.read_if_valid(path) is None:
            check_overwrite_allowed(path / RUN_FILE_NAME, b"elongation_threshold")
        self.path = path
        self._state = path / STATE_DIRECTORY_NAME
        self._inputs = {escape_surrogates(input_path) for input_path in inputs}
        self.backup = Backup(path)
        self._has_backup = False
        self._exports = ExportManifest(path, backup=self.backup)
        self._records = {normalise_name(record.name): record for record in read_provenance_records(path)}
        self._preferred = {normalise_name(name): files[0] for name, files in find_masks(path).items()}
        self._names = {(record.source, record.scene): record.name for record in self._records.values()}
        self._orphans = [orphan for orphan in self._records.values() if not os.path.lexists(orphan.source)]
        self._reserved_names: set[str] = set()
        written = {
            record.name + suffix
            for record in self._records.values()
            for suffix in ANNOTATION_SUFFIXES.values()
        }
        self._annotations = {
            normalise_name(get_image_name(file)): file
            for file in path.iterdir()
            if is_annotation(file) and file.name not in written and "_cp_masks." not in file.name
        }

    def save_manifest(self) -> None:
        """Record the exports that were detected without a manifest, before their masks change."""
        self._exports.save()

    def get_manual_annotation(self, name: str) -> Path | None:
        """A manual annotation of NAME that takes precedence over NAME_masks.tif."""
        path = self._preferred.get(normalise_name(name))
        if path is None or path == self.get_masks_path(name) or not is_annotation(path) or not path.exists():
            return None
        return None if self._exports.is_unmodified(path) or is_unreviewed(path) else path

    def list_masks(self) -> dict[str, Path]:
        """The annotation that counts for each NAME in the directory."""
        masks = {name: files[0] for name, files in find_masks(self.path).items() if is_annotation(files[0])}
        batch_masks = {record.name: self.get_masks_path(record.name) for record in self._records.values()}
        aliases = {get_image_name(path) for path in batch_masks.values()}
        return {
            name: self.get_manual_annotation(name) or path
            for name, path in batch_masks.items()
            if path.exists() or self.get_manual_annotation(name)
        } | {name: path for name, path in masks.items() if name not in aliases}

    def get_provenance(self, name: str) -> ProvenanceRecord | None:
        return self._records.get(normalise_name(name))

    def find_external_annotation(self, name: str) -> Path | None:
        """An annotation of NAME that no batch wrote, which a new NAME_masks.tif would replace or hide."""
        return self._annotations.get(normalise_name(name))

    def reserve_name(
        self, requested_name: str, source: InputFile, scene: int
    ) -> tuple[str, ProvenanceRecord | None]:
        """A name that no other input has, in this batch or a previous one, and its record if any."""
        if source.channel_files:
            self._back_up_channel_masks(source, scene)
        name = self._names.get((escape_surrogates(source.path), scene))
        if name is None:
            name = find_unused_name(
                sanitise_file_name(escape_surrogates(requested_name)),
                lambda candidate: not self._is_name_available(candidate, source, scene),
                "{name}_{number}",
            )
            name = self._follow_rename(name, source, scene)
        self._reserved_names.add(normalise_name(name))
        record = self._records.get(normalise_name(name))
        return (record.name if record else name), record

    def has_channel_masks(self, source: InputFile) -> bool:
        """Whether a previous batch segmented several of the channel files of `source` as separate images."""
        return sum((escape_surrogates(path), 0) in self._names for path in source.paths) > 1

    def _back_up_channel_masks(self, source: InputFile, scene: int) -> None:
        """Move out the masks of single channel files, or the tables would count their cells again."""
        keys = [(escape_surrogates(path), scene) for path in source.paths]
        records = [self._records[normalise_name(self._names[key])] for key in keys if key in self._names]
        records = [item for item in records if not item.channel_files or item.source != keys[0][0]]
        for record in records:
            annotation = self.get_manual_annotation(record.name)
            masks_path = self.get_masks_path(record.name)
            if annotation or (masks_path.exists() and not self.is_unmodified(record)):
                raise FedcellError(
                    f"{annotation or masks_path} was corrected for one channel of an image that now has "
                    f"{len(source.paths)}. It was left as it is: move it, or choose another output directory."
                )
        for record in records:
            self.back_up_results()
            self.backup.add_file(self.get_masks_path(record.name))
            self.backup.add_file(get_provenance_path(self.get_masks_path(record.name)))
            nuclei_path = self.get_nuclei_path(record.name)
            if get_nuclei_record_path(nuclei_path).exists():
                self.backup.add_file(nuclei_path)
                self.backup.add_file(get_nuclei_record_path(nuclei_path))
            del self._records[normalise_name(record.name)]
            del self._names[record.source, scene]

    def _follow_rename(self, name: str, source: InputFile, scene: int) -> str:
        """Give a renamed input its previous masks, or the tables would count its cells twice."""
        if normalise_name(name) in self._records or self.find_external_annotation(name):
            return name
        matches = (
            record
            for record in self._orphans
            if record.scene == scene
            and normalise_name(record.name) not in self._reserved_names
            and source.has_digest(record.source_digest)
        )
        if (record := next(matches, None)) is None:
            return name
        if self.get_manual_annotation(record.name):  # a manual annotation is paired by its name
            return record.name
        previous_path = self.get_masks_path(record.name)
        logger.info("Renaming %s to follow its input %s", previous_path, source.path)
        self._rename_nuclei(record.name, name)
        del self._records[normalise_name(record.name)]
        record.name = name
        self._save_record(record)
        with suppress(FileNotFoundError):
            get_exclusions_path(previous_path).replace(get_exclusions_path(self.get_masks_path(name)))
        if previous_path.exists():
            retry_with_backoff(lambda: previous_path.rename(self.get_masks_path(name)))
        get_provenance_path(previous_path).unlink()
        return name

    def _rename_nuclei(self, previous_name: str, name: str) -> None:
        previous_path = self.get_nuclei_path(previous_name)
        path = self.get_nuclei_path(name)
        if previous_path.exists() and not os.path.lexists(path):
            with suppress(FileNotFoundError):  # manual nuclei have no record
                copy2(get_nuclei_record_path(previous_path), get_nuclei_record_path(path))
            retry_with_backoff(lambda: previous_path.rename(path))
            get_nuclei_record_path(previous_path).unlink(missing_ok=True)

    def _is_name_available(self, name: str, source: InputFile, scene: int) -> bool:
        if normalise_name(name) in self._reserved_names:
            return False
        record = self._records.get(normalise_name(name))
        # An input that was moved or copied keeps its name, and so its corrections.
        return record is None or (
            record.scene == scene
            and record.source not in self._inputs
            and source.has_digest(record.source_digest)
        )

    def get_masks_path(self, name: str) -> Path:
        return self.path / f"{name}_masks.tif"

    def get_nuclei_path(self, name: str) -> Path:
        return self.path / f"{name}{NUCLEI_SUFFIX}"

    def is_unmodified(self, record: ProvenanceRecord | None) -> bool:
        """Whether the record's masks are there, just as a batch wrote them."""
        return record is not None and record.matches_masks(self.get_masks_path(record.name))

    def commit_masks(
        self,
        record: ProvenanceRecord,
        previous_record: ProvenanceRecord | None,
        write: Callable[[Path], object],
    ) -> bool:
        """Write masks and their record; or return False, if manually edited masks would be replaced."""
        temporary_path = self._state / "draft.tif"
        target = self.get_masks_path(record.name)
        write(temporary_path)
        record.masks_digest = compute_file_digest(temporary_path)
        if os.path.lexists(target) and not self.is_unmodified(previous_record):
            temporary_path.unlink()
            return False
        # In this order a crash leaves the masks missing, and never masks that the record does not know.
        if target.exists():
            self.back_up_results()
            self.backup.add_file(get_provenance_path(target), keep_original=True)
            self.backup.add_file(target)
            tracks_path = self.path / f"{record.name}{TRACKS_SUFFIX}"
            if get_tracks_record_path(tracks_path).exists():
                self.backup.add_file(tracks_path)
        self._save_record(record)
        retry_with_backoff(lambda: temporary_path.replace(target))
        return True

    def update_source_path(self, record: ProvenanceRecord, source: InputFile) -> None:
        """Update the record of an unchanged input that has moved, or whose digest has an older format."""
        channel_files = source.get_relative_channel_files()
        identity = (escape_surrogates(source.path), source.digest, channel_files)
        if (record.source, record.source_digest, record.channel_files) != identity:
            record.channel_files = channel_files
            record.source = escape_surrogates(source.path)
            record.source_digest = source.digest
            self._save_record(record)

    def back_up_results(self) -> None:
        """Move out the tables and exports before the first mask is replaced, so a crash leaves none stale."""
        if self._has_backup:
            return
        self._exports.back_up_stale_files()
        for path in validate_table_paths(self.path):
            self.backup.add_file(path)
        self.backup.add_file(self.path / RUN_FILE_NAME, keep_original=True)
        self._has_backup = True

    def _save_record(self, record: ProvenanceRecord) -> None:
        self._records[normalise_name(record.name)] = record
        record.format_version = ProvenanceRecord.model_fields["format_version"].default
        record.write_json(get_provenance_path(self.get_masks_path(record.name)))
