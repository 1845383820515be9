"""Pairing the scans in a directory with their masks and patients."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from napari_fedcell.datasets.dataset import Exclusion
from napari_fedcell.datasets.grouping import (
    TEST_DIRECTORY_EXCLUSION,
    MetadataTable,
    guess_patients_from_paths,
    is_in_test_directory,
    list_files,
)
from napari_fedcell.errors import FedcellError
from napari_fedcell.utils.text import normalise_name

PREDICTION_SUFFIX = "_lesions.nii.gz"
_FILE_NAME_PATTERN = re.compile(
    r"(.+?)(?:_img|(?P<mask>[_-](?:masks?|msk|seg))|(?P<prediction>_lesions))?\.nii(?:\.gz)?", re.IGNORECASE
)


@dataclass(frozen=True)
class ScanEntry:
    name: str
    """It includes the subdirectory."""
    scan_path: Path
    mask_path: Path
    patient_id: str


@dataclass(frozen=True)
class ExcludedScan:
    name: str
    exclusion: Exclusion


def get_scan_name(path: Path) -> str | None:
    """The NAME of NAME.nii.gz or NAME_img.nii.gz; None for a mask or any other file."""
    match = _FILE_NAME_PATTERN.fullmatch(path.name)
    return match[1] if match and not (match["mask"] or match["prediction"]) else None


def find_scans(directory: Path) -> list[ScanEntry | ExcludedScan]:
    if not directory.is_dir():
        raise FedcellError(f"{directory} is not a directory.")
    files = list_files(directory)
    names: dict[str, PurePosixPath] = {}
    scans: dict[PurePosixPath, PurePosixPath] = {}
    masks: dict[PurePosixPath, PurePosixPath] = {}
    for file in files:
        match = _FILE_NAME_PATTERN.fullmatch(file.name)
        if not match or match["prediction"]:
            continue
        name = names.setdefault(normalise_name(str(file.parent / match[1])), file.parent / match[1])
        first_file = (masks if match["mask"] else scans).setdefault(name, file)
        if first_file != file:
            raise FedcellError(f"{files[first_file]} and {files[file]} are both files of '{name}'. Keep one.")
    paired_names = [name for name in scans if name in masks and not is_in_test_directory(name)]
    if not paired_names:
        raise FedcellError(
            f"{directory} has no scan with its mask, such as NAME.nii.gz beside NAME_masks.nii.gz."
        )
    table = MetadataTable(files, directory)
    patients = guess_patients_from_paths(paired_names)

    def create_entry(name: PurePosixPath) -> ScanEntry | ExcludedScan:
        if name in patients:
            patient_id = table.get_row(scans[name]).get("case_id") or patients[name]
            return ScanEntry(str(name), files[scans[name]], files[masks[name]], patient_id)
        if is_in_test_directory(name):
            return ExcludedScan(str(name), TEST_DIRECTORY_EXCLUSION)
        return ExcludedScan(str(name), Exclusion("without a mask" if name in scans else "without a scan"))

    return [create_entry(name) for name in names.values()]
