"""Intermediate results on disk, from which an interrupted run resumes."""

import hashlib
import shutil
from collections.abc import Iterator, MutableMapping
from pathlib import Path

from napari_fedcell import __version__
from napari_fedcell.utils.storage import write_bytes


class FrameCheckpoint(MutableMapping[int, bytes]):
    """A file for each finished frame. `inputs` identifies all that they depend on; others are not visible."""

    def __init__(self, directory: Path, inputs: str) -> None:
        self._root = directory
        self._directory = directory / hashlib.sha256(f"{__version__} {inputs}".encode()).hexdigest()[:16]

    def __getitem__(self, frame: int) -> bytes:
        try:
            return (self._directory / str(frame)).read_bytes()
        except FileNotFoundError:
            raise KeyError(frame) from None

    def __setitem__(self, frame: int, content: bytes) -> None:
        write_bytes(self._directory / str(frame), content)

    def __delitem__(self, frame: int) -> None:
        (self._directory / str(frame)).unlink()

    def __iter__(self) -> Iterator[int]:
        return (int(path.name) for path in self._directory.glob("[0-9]*"))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def clear(self) -> None:
        """Also removes the frames of other inputs."""
        shutil.rmtree(self._root, ignore_errors=True)
