"""Which patient or source image a file belongs to: from a labels.csv, or guessed from its path.

Every guess prefers merging: two patients in one group cost little, but one patient in two groups leaks.
"""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath, PurePosixPath

from napari_fedcell.datasets.dataset import Exclusion
from napari_fedcell.errors import FedcellError
from napari_fedcell.io.spreadsheets import normalise_cell_text, normalise_number, read_table
from napari_fedcell.utils.text import normalise_name

METADATA_FILE_NAME = "labels.csv"
TEST_DIRECTORY_EXCLUSION = Exclusion("in a directory called test")
SOURCE_PATTERN = re.compile(r".+(?=_\d+$)")
"""The source of a numbered crop: `slide3` of `slide3_12`."""
MAX_SCANS_PER_PATIENT = 4
MAX_NUMBERED_SITES = 4
_METADATA_FILE_PATTERN = re.compile(r"labels(\.csv)?\.(csv|tsv|txt|xlsx?|ods)", re.IGNORECASE)
_BIDS_SUBJECT_PATTERN = re.compile(r"\bsub-[^_/]+")
_TCGA_PARTICIPANT_PATTERN = re.compile(r"TCGA-\w{2}-\w{4}", re.IGNORECASE)
_NUMBER_PATTERN = re.compile(r"\d+")
FileIndex = Mapping[PurePosixPath, Path]
"""The location of each file, by its path relative to the dataset."""


def list_files(directory: Path) -> dict[PurePosixPath, Path]:
    """The visible files in `directory` and its subdirectories."""
    paths = {
        PurePosixPath(path.relative_to(directory).as_posix()): path for path in sorted(directory.rglob("*"))
    }
    return {
        name: path
        for name, path in paths.items()
        if not any(part.startswith((".", "__")) for part in name.parts) and path.is_file()
    }


def is_metadata_table(name: PurePath) -> bool:
    return bool(_METADATA_FILE_PATTERN.fullmatch(name.name))


def is_in_test_directory(name: PurePosixPath) -> bool:
    return any(normalise_name(directory) in ("test", "testing") for directory in name.parts[:-1])


class MetadataTable:
    """The rows of every labels.csv in a dataset. A row names its file by path, or by bare name."""

    def __init__(self, files: FileIndex, root: Path) -> None:
        self._root = root
        self._rows: dict[str, dict[str, str]] = {}
        spellings: dict[str, str] = {}
        # Within a directory, labels.csv takes precedence over a table with another suffix.
        tables = sorted(
            filter(is_metadata_table, files), key=lambda name: normalise_name(name.name) == METADATA_FILE_NAME
        )
        self._has_table = bool(tables)
        for name in {name.parent: name for name in tables}.values():
            for row in read_table(files[name], ("file", "case_id"), shown_as=root / name):
                file = row["file"].replace("\\", "/")
                if not file:
                    continue
                key = _get_file_key(name.parent / file if "/" in file else file)
                case_key = normalise_name(normalise_number(row["case_id"]))
                row["case_id"] = spellings.setdefault(case_key, row["case_id"])
                if self._rows.setdefault(key, row)["case_id"] != row["case_id"]:
                    raise FedcellError(
                        f"{root / name} gives '{file}' two cases. Add its directory in the column 'file'."
                    )

    def get_row(self, name: PurePosixPath) -> dict[str, str]:
        """Empty only if there is no table."""
        row = self._rows.get(_get_file_key(name)) or self._rows.get(_get_file_key(name.name), {})
        if self._has_table and not row.get("case_id"):
            raise FedcellError(
                f"The {METADATA_FILE_NAME} in {self._root} gives no case for {name}. Add its row."
            )
        return row


def _get_file_key(name: PurePosixPath | str) -> str:
    return normalise_name(normalise_cell_text(str(name)))


def guess_source_from_file_name(file_name: str, pattern: re.Pattern[str] = SOURCE_PATTERN) -> str:
    """For cell images: the start of `file_name` that matches `pattern`, or an empty string."""
    match = pattern.match(file_name)
    return match[0] if match else ""


def guess_patient_from_stem(stem: str) -> str:
    """For tissue tiles: the TCGA participant, or else the first number, or else the whole `stem`."""
    match = _TCGA_PARTICIPANT_PATTERN.search(stem) or _NUMBER_PATTERN.search(stem)
    return match[0] if match else stem


def guess_patients_from_paths(names: Sequence[PurePosixPath]) -> dict[PurePosixPath, str]:
    """For scans: the BIDS subject, or else a numbered directory, or else the name up to its own number."""
    directories: dict[PurePosixPath, list[PurePosixPath]] = {}
    for name in names:
        directories.setdefault(name.parent, []).append(name)
    patient_directories = _find_patient_directories(directories)
    patients = {}
    for directory, members in directories.items():
        prefix = os.path.commonprefix(list(map(str, members))).rstrip("0123456789")  # noqa: RUF071
        for name in members:
            if subject := _BIDS_SUBJECT_PATTERN.search(str(name)):
                patients[name] = subject[0]
            elif directory in patient_directories:
                patients[name] = str(directory)
            else:
                patients[name] = prefix + re.sub(r"(\d+).*", r"\1", str(name).removeprefix(prefix))
    return patients


def _find_patient_directories(
    directories: Mapping[PurePosixPath, Sequence[PurePosixPath]],
) -> set[PurePosixPath]:
    """All numbered directories, unless they are few and large enough to be sites."""
    numbered = {directory for directory in directories if _NUMBER_PATTERN.search(directory.name)}
    are_sites = len(numbered) <= MAX_NUMBERED_SITES and all(
        len(directories[directory]) > MAX_SCANS_PER_PATIENT for directory in numbered
    )
    return set() if are_sites or len(directories) == 1 else numbered
