"""Backups of the files that one run replaces in an output directory."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from shutil import copy2

from napari_fedcell.errors import FedcellError
from napari_fedcell.utils.naming import find_unused_name
from napari_fedcell.utils.storage import retry_with_backoff

BACKUP_DIRECTORY = "replaced"


@dataclass
class Backup:
    """One new `replaced/N` directory, created on first use, that mirrors paths below `output_directory`."""

    output_directory: Path
    file_count: int = 0

    @cached_property
    def directory(self) -> Path:
        root = self.output_directory / BACKUP_DIRECTORY
        return root / find_unused_name("1", lambda name: (root / name).exists(), "{number}")

    def add_file(self, path: Path, *, keep_original: bool = False) -> None:
        """Move `path` into the backup, or copy it with `keep_original`. A missing file is skipped."""
        if not path.is_file():
            return
        target = self.directory / path.relative_to(self.output_directory)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            retry_with_backoff(lambda: copy2(path, target) if keep_original else path.rename(target))
        except OSError as error:
            raise FedcellError(
                f"Cannot back up {path} to {target}: {error.strerror}. Is it open in another program?"
            ) from error
        self.file_count += 1

    def describe_location(self) -> list[str]:
        return [f"The files that were replaced are in {self.directory}"] if self.file_count else []
