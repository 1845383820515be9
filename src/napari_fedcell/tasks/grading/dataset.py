"""Finding each image's class, case and magnification in directories and archives."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path, PurePosixPath

from napari_fedcell.datasets.dataset import Exclusion
from napari_fedcell.datasets.grouping import (
    METADATA_FILE_NAME,
    TEST_DIRECTORY_EXCLUSION,
    FileIndex,
    MetadataTable,
    guess_patient_from_stem,
    is_in_test_directory,
    list_files,
)
from napari_fedcell.errors import FedcellError
from napari_fedcell.io.archives import ARCHIVE_SUFFIXES, extract_archive
from napari_fedcell.io.spreadsheets import normalise_number
from napari_fedcell.tasks.grading.slides import SLIDE_SUFFIXES, TILE_IMAGE_SUFFIXES
from napari_fedcell.utils.progress import ProgressCallback
from napari_fedcell.utils.text import format_name_list, normalise_name

MIN_IMAGES_FOR_CASE_CHECK = 10
_FACTOR = r"(\d{1,3}(?:\.\d+)?)"
_MAGNIFICATION = re.compile(rf"(?<![a-z\d.])(?:{_FACTOR}\s?[x×]|(?:[x×]|mag[_ ]?){_FACTOR})(?![a-z\d])", re.I)
_COORDINATES = re.compile(r"(?<![a-z])x[-_=]?\d+[\W_]*y[-_=]?\d+", re.IGNORECASE)
_SPLITS = ("train", "training", "val", "valid", "validation", "test", "testing")


@dataclass(frozen=True)
class ImageEntry:
    name: str
    path: Path
    grade: str = ""
    case_id: str = ""
    magnification: str = ""
    exclusion: Exclusion | None = None


@dataclass(frozen=True)
class _ClassLocation:
    grade: str
    subdirectory: str
    """The directory below that of the class. Empty if there is none."""


@contextmanager
def open_dataset(
    root: Path, classes: Sequence[str], progress: ProgressCallback
) -> Iterator[list[ImageEntry]]:
    """The entries' paths are valid until the block ends. Errors name `root`, not the temporary directory."""
    with tempfile.TemporaryDirectory(prefix="fedcell-", ignore_cleanup_errors=True) as temporary_directory:
        entries = _create_entries(_index_files(root, Path(temporary_directory), progress), classes, root)
        try:
            yield entries
        except FedcellError as error:
            raise FedcellError(str(error).replace(temporary_directory, str(root))) from error


def _index_files(root: Path, temporary_directory: Path, progress: ProgressCallback) -> FileIndex:
    """An archive counts as a directory with its name."""
    if root.is_file() and root.suffix.lower() in ARCHIVE_SUFFIXES:
        extract_archive(root, temporary_directory, progress)
        return list_files(temporary_directory)
    if not root.is_dir():
        raise FedcellError(f"{root} is neither a directory nor a ZIP or RAR archive.")
    files = list_files(root)
    for name in [name for name in files if name.suffix.lower() in ARCHIVE_SUFFIXES]:
        extract_archive(files[name], temporary_directory / name, progress)
        for inner, path in list_files(temporary_directory / name).items():
            is_wrapped = len(inner.parts) > 1 and normalise_name(inner.parts[0]) == normalise_name(name.stem)
            files.setdefault((name.parent if is_wrapped else name.with_suffix("")) / inner, path)
    return files


def _create_entries(files: FileIndex, classes: Sequence[str], root: Path) -> list[ImageEntry]:
    names = [name for name in files if name.suffix.lower() in TILE_IMAGE_SUFFIXES + SLIDE_SUFFIXES]
    if not names:
        raise FedcellError(f"{root} holds no images or slides.")
    classes_by_key = {normalise_name(name): name for name in classes or _find_classes(names, root)}
    locations = {
        name: location
        for name in names
        if not is_in_test_directory(name) and (location := _locate_class(name, classes_by_key))
    }
    if not locations:
        raise FedcellError(
            f"{root} has no directory of the classes {', '.join(classes_by_key.values())} to train on."
        )
    table = MetadataTable(files, root)
    case_ids = {name: table.get_row(name).get("case_id", "") for name in locations}
    if not all(case_ids.values()):
        case_ids = _guess_case_ids(locations, root)

    def create_entry(name: PurePosixPath) -> ImageEntry:
        if name not in locations:
            exclusion = TEST_DIRECTORY_EXCLUSION if is_in_test_directory(name) else Exclusion("in no class")
            return ImageEntry(str(name), files[name], exclusion=exclusion)
        case_id = normalise_name(case_ids[name])
        return ImageEntry(
            str(name), files[name], locations[name].grade, case_id, _get_magnification(name, table)
        )

    return [create_entry(name) for name in names]


def _list_directories(name: PurePosixPath) -> tuple[str, ...]:
    """The directories in `name` that name neither a magnification nor a split."""
    return tuple(
        part
        for part in name.parts[:-1]
        if not _MAGNIFICATION.fullmatch(part) and normalise_name(part) not in _SPLITS
    )


def _find_classes(names: Sequence[PurePosixPath], root: Path) -> list[str]:
    """The directories that hold the images, if they have one parent."""
    directories = sorted(set(map(_list_directories, names)) - {()})
    if len(directories) < 2:
        raise FedcellError(f"{root} needs a directory of images for each class, and at least two.")
    if len({parts[:-1] for parts in directories}) > 1:
        examples = format_name_list(["/".join(parts) for parts in directories], 8)
        raise FedcellError(
            f"It is not clear which directories of {root} are the classes, among {examples}. "
            "Name them, as in --classes A,B,C."
        )
    return [parts[-1] for parts in directories]


def _locate_class(name: PurePosixPath, classes_by_key: dict[str, str]) -> _ClassLocation | None:
    for directory, subdirectory in pairwise((*_list_directories(name), "")):
        if normalise_name(directory) in classes_by_key:
            return _ClassLocation(classes_by_key[normalise_name(directory)], subdirectory)
    return None


def _guess_case_ids(locations: dict[PurePosixPath, _ClassLocation], root: Path) -> dict[PurePosixPath, str]:
    """A subdirectory of a class is a case, unless all subdirectories have one name, such as "images"."""
    has_case_directories = len({location.subdirectory for location in locations.values()}) > 1
    case_ids = {}
    for name, location in locations.items():
        if has_case_directories and location.subdirectory:
            case_ids[name] = location.subdirectory
        else:
            case_ids[name] = guess_patient_from_stem(_MAGNIFICATION.sub("", _COORDINATES.sub("", name.stem)))
    distinct_ids = sorted(set(case_ids.values()))
    class_count = len({location.grade for location in locations.values()})
    if len(case_ids) >= MIN_IMAGES_FOR_CASE_CHECK and len(distinct_ids) < 2 * class_count:
        raise FedcellError(
            f"The names in {root} do not tell the cases apart: they give only "
            f"{format_name_list(distinct_ids, 5)}. Give each case a directory inside its class, or add a "
            f"{METADATA_FILE_NAME} with the columns file and case_id."
        )
    return case_ids


def _get_magnification(name: PurePosixPath, table: MetadataTable) -> str:
    factor = normalise_number(table.get_row(name).get("magnification", "").strip("xX× "))
    match = _MAGNIFICATION.search(_COORDINATES.sub("", str(name)))
    if match and not factor:
        factor = match[1] or match[2]
    return f"{factor}x" if factor else ""
