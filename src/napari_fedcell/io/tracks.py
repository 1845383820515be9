"""NAME_tracks.tif, the masks in which a cell keeps its label, and its provenance record."""

from pathlib import Path

from napari_fedcell.errors import FedcellError, UnsupportedVersionError
from napari_fedcell.io.provenance import STATE_DIRECTORY_NAME, compute_file_digest
from napari_fedcell.utils.storage import VersionedRecord

TRACKS_SUFFIX = "_tracks.tif"


class TracksRecord(VersionedRecord):
    """`input_digest` covers the masks, their calibration, the corrections and the package's version."""

    input_digest: str
    tracks_digest: str
    nodes: dict[str, list[bool] | list[int] | list[float]]
    drift: list[list[float]]
    notes: list[str]

    def matches_file(self, path: Path) -> bool:
        """Whether `path` exists and is unchanged since it was written."""
        return path.is_file() and self.tracks_digest == compute_file_digest(path)


def get_tracks_record_path(tracks: Path) -> Path:
    return tracks.parent / STATE_DIRECTORY_NAME / f"{tracks.name.removesuffix(TRACKS_SUFFIX)}.tracks.json"


def is_tracks_output(path: Path) -> bool:
    """Whether tracking wrote `path`, so that it is not an input of a later run."""
    return path.name.endswith(TRACKS_SUFFIX) and get_tracks_record_path(path).is_file()


def read_tracks_record(tracks: Path) -> TracksRecord | None:
    """None without a valid record."""
    try:
        return TracksRecord.read_json(get_tracks_record_path(tracks))
    except UnsupportedVersionError:
        raise
    except FedcellError:
        return None
