"""Extract ZIP and RAR archives: regular files only, within one directory and a size limit."""

import re
import shutil
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from napari_fedcell.errors import FedcellError
from napari_fedcell.utils.extras import import_extra
from napari_fedcell.utils.progress import Progress, ProgressCallback

ARCHIVE_SUFFIXES = (".zip", ".rar")
MAX_EXTRACTED_BYTES = 50 * 10**9
MAX_FILE_COUNT = 200_000
MAX_DIRECTORY_DEPTH = 16
MAX_COMPRESSION_RATIO = 200  # images compress by a factor of 2 to 10
RESERVED_BYTES = 10**8
ArchiveMember = tuple[str, Iterable[bytes]]


def extract_archive(archive: Path, output_directory: Path, progress: ProgressCallback) -> None:
    """Bytes are counted as they are written, since the sizes that an archive declares may be false."""
    output_directory.mkdir(parents=True, exist_ok=True)
    size_limit = min(MAX_EXTRACTED_BYTES, RESERVED_BYTES + MAX_COMPRESSION_RATIO * archive.stat().st_size)
    free_bytes = shutil.disk_usage(output_directory).free - RESERVED_BYTES
    written_bytes = 0
    iter_members = _iter_zip_members if archive.suffix.lower() == ".zip" else _iter_rar_members
    for count, (name, blocks) in enumerate(iter_members(archive), 1):
        progress(Progress(count, 0, f"Unpacking {archive.name}"))
        if count > MAX_FILE_COUNT:
            raise FedcellError(
                f"{archive} holds over {MAX_FILE_COUNT:,} files. Unpack a part of it yourself."
            )
        target = output_directory.joinpath(*_split_member_name(name, archive))
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("xb") as file:
                for block in blocks:
                    written_bytes += len(block)
                    if written_bytes > min(size_limit, free_bytes):
                        limit = (
                            "the limit for its size"
                            if size_limit < free_bytes
                            else f"the free space in {output_directory.parent}"
                        )
                        raise FedcellError(
                            f"{archive} unpacks to over {min(size_limit, free_bytes) / 1e9:.1f} GB, {limit}. "
                            "Unpack it yourself."
                        )
                    file.write(block)
        except OSError as error:
            raise FedcellError(f"Cannot unpack '{name}' from {archive}: {error.strerror}.") from error


def _split_member_name(name: str, archive: Path) -> list[str]:
    parts = [part for part in re.split(r"[/\\]", name) if part not in ("", ".")]
    # Windows drops the dots and spaces that end a name, and reads what precedes a colon as a drive.
    if (
        name.startswith(("/", "\\"))
        or not parts
        or any(not part.strip(". ") or part[1:2] == ":" for part in parts)
    ):
        raise FedcellError(f"{archive} is refused: its file '{name}' would lie outside its directory.")
    if len(parts) > MAX_DIRECTORY_DEPTH:
        raise FedcellError(
            f"{archive} is refused: it nests directories more than {MAX_DIRECTORY_DEPTH} deep."
        )
    return parts


def _iter_zip_members(archive: Path) -> Iterator[ArchiveMember]:
    errors = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, NotImplementedError)

    def iter_blocks(entry: zipfile.ZipInfo) -> Iterator[bytes]:
        try:
            with zip_file.open(entry) as file:
                yield from iter(partial(file.read, 2**20), b"")
        except errors as error:
            cause = "it has a password" if entry.flag_bits & 1 else error
            raise _create_read_error(archive, cause) from error

    try:
        zip_file = zipfile.ZipFile(archive)
    except errors as error:
        raise _create_read_error(archive, error) from error
    with zip_file:
        yield from (
            (entry.filename, iter_blocks(entry)) for entry in zip_file.infolist() if not entry.is_dir()
        )


def _iter_rar_members(archive: Path) -> Iterator[ArchiveMember]:
    try:
        libarchive = import_extra("libarchive", "grading", "Reading RAR archives")
    except (OSError, TypeError, AttributeError) as error:
        raise _create_read_error(
            archive, "this computer lacks the library libarchive; unpack it first"
        ) from error

    def iter_blocks(entry: object) -> Iterator[bytes]:
        try:
            yield from entry.get_blocks(2**20)  # type: ignore[attr-defined]
        except libarchive.ArchiveError as error:
            raise _create_read_error(archive, error.msg) from error

    try:
        with libarchive.file_reader(str(archive)) as entries:
            for entry in entries:
                if entry.isreg and not entry.islnk:
                    yield str(entry.pathname), iter_blocks(entry)
    except libarchive.ArchiveError as error:
        raise _create_read_error(archive, error.msg) from error


def _create_read_error(archive: Path, cause: object) -> FedcellError:
    return FedcellError(f"Cannot unpack {archive}: {str(cause).rstrip('.')}.")
