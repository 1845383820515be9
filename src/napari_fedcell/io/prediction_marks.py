"""The mark inside a mask file that identifies it as an unreviewed prediction.

The mark holds a digest of the labels, so it follows every copy of the file and is void after an edit.
"""

import hashlib
import json
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import Pixels
from napari_fedcell.image.lazy_array import read_bands, translate_read_errors
from napari_fedcell.io.readers import open_scene

SOFTWARE_NAME = "napari-fedcell"
MARK_PREFIX = f"{SOFTWARE_NAME} unreviewed prediction sha256:"
GEOJSON_MARK_KEY = "fedcell_prediction"
_GEOJSON_TAIL_BYTES = 256


def compute_labels_mark(labels: Pixels) -> str:
    """The value of a label TIFF's Software tag."""
    return _compute_mark(np.ascontiguousarray(band, "<u4").data for band in read_bands(labels))


def compute_archive_mark(archive: zipfile.ZipFile) -> str:
    """The comment of a ROI archive."""
    return _compute_mark(f"{entry.filename}:{entry.CRC}".encode() for entry in archive.infolist())


def compute_geometry_mark(geometries: Iterable[Any]) -> str:
    """The value of `GEOJSON_MARK_KEY`, the last member of a GeoJSON document."""
    return _compute_mark(json.dumps(geometry, sort_keys=True).encode() for geometry in geometries)


def has_prediction_mark(path: Path) -> bool:
    """Whether `path` has a mark that matches its labels. A damaged file is reported when it is read."""
    checks = {".tif": _check_tiff, ".tiff": _check_tiff, ".zip": _check_archive, ".geojson": _check_geojson}
    check = checks.get(path.suffix.lower())
    if check is None:
        return False
    try:
        with translate_read_errors(path):
            return check(path)
    except FedcellError:
        return False


def is_cellpose_archive(path: Path) -> bool:
    """Whether Cellpose wrote a ROI archive. ImageJ compresses its entries, and ours are named `label-N`."""
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
    except (OSError, zipfile.BadZipFile):
        return False
    return all(
        entry.compress_type == zipfile.ZIP_STORED and not entry.filename.startswith("label-")
        for entry in entries
    )


def _compute_mark(chunks: Iterable[bytes | memoryview]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return MARK_PREFIX + digest.hexdigest()


def read_software_tag(path: Path) -> str:
    import tifffile

    with tifffile.TiffFile(path) as file:
        return file.pages.first.software


def _check_tiff(path: Path) -> bool:
    mark = read_software_tag(path)
    return mark.startswith(MARK_PREFIX) and mark == compute_labels_mark(open_scene(path, as_labels=True).data)


def _check_archive(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return archive.comment == compute_archive_mark(archive).encode()


def _check_geojson(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _GEOJSON_TAIL_BYTES))
        if MARK_PREFIX.encode() not in file.read():
            return False
    document = json.loads(path.read_bytes())
    geometries = (feature["geometry"] for feature in document["features"])
    return bool(document[GEOJSON_MARK_KEY] == compute_geometry_mark(geometries))
