"""The identity of the image plane that a project's labels were drawn on."""

import hashlib
from pathlib import Path

import numpy as np

from napari_fedcell.annotation.records import PlaneKey
from napari_fedcell.errors import FedcellError
from napari_fedcell.io.readers import open_scene
from napari_fedcell.utils.storage import VersionedRecord


class PlaneSource(VersionedRecord):
    """`digest` covers the pixels of all channels, and not the file's name, container or calibration."""

    file: str
    axes: str | None  # as stated by the user
    digest: str
    file_size: int
    file_signature: str  # while it is unchanged, the pixels need not be read


class SourceReader:
    """Reads the sources of one directory's planes, and caches them until their file changes."""

    def __init__(self, image_directory: Path) -> None:
        self._image_directory = image_directory
        self._cache: dict[tuple[PlaneKey, str | None, str], PlaneSource | None] = {}

    def read_source(self, key: PlaneKey, axes: str | None) -> PlaneSource | None:
        """None if the image is unreadable. The digest of a plane that the image lacks matches no other."""
        path = self._image_directory / key.file
        signature = _get_file_signature(path)
        cache_key = (key, axes, signature)
        if cache_key not in self._cache or not signature:
            self._cache[cache_key] = _read_source(path, key, axes, signature)
        return self._cache[cache_key]

    def refresh_source(self, key: PlaneKey, source: PlaneSource) -> PlaneSource | None:
        """Return `source` while the file's signature is unchanged, and otherwise read it again."""
        signature = _get_file_signature(self._image_directory / key.file)
        if signature and signature == source.file_signature:
            return source
        return self.read_source(key, source.axes)


def is_same_source(expected: PlaneSource | None, actual: PlaneSource | None) -> bool:
    """An unreadable image is no evidence of a replacement; reading it reports the error."""
    return expected is None or actual is None or expected.digest == actual.digest


def get_file_size(path: Path) -> int:
    """In bytes; 0 for a directory or a missing file."""
    return path.stat().st_size if path.is_file() else 0


def _get_file_signature(path: Path) -> str:
    """Changes when the file is written or replaced. Empty for a directory, whose times prove nothing."""
    if not path.is_file():
        return ""
    status = path.stat()
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"


def _read_source(path: Path, key: PlaneKey, axes: str | None, signature: str) -> PlaneSource | None:
    digest = hashlib.sha256()
    try:
        image = open_scene(path, axes=axes, scene=key.scene)
        has_plane = key.t < image.get_axis_size("T") and key.z < image.get_axis_size("Z")
        for channel in range(len(image.channel_labels) if has_plane else 0):
            plane = np.ascontiguousarray(image.plane((channel,), key.t, key.z), "<f4")
            digest.update(repr(plane.shape).encode())
            digest.update(plane.data)
    except FedcellError:
        return None
    return PlaneSource(
        file=path.name,
        axes=axes,
        digest=digest.hexdigest(),
        file_size=get_file_size(path),
        file_signature=signature,
    )
