"""What the writer of an export format receives."""

import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from napari_fedcell.measurement.manifest import ExportManifest
from napari_fedcell.measurement.results import ImageLabels, Measurements
from napari_fedcell.utils.naming import find_unused_name
from napari_fedcell.utils.progress import Progress, ProgressCallback

logger = logging.getLogger(__name__)

_MAX_FILE_NAME_BYTES = 220


@dataclass(frozen=True, eq=False)
class ExportContext:
    """One format's part of an export.

    Attributes
    ----------
    format_name
        The key of the format in `EXPORT_FORMATS`.
    measurements
        The cells of all images.
    manifest
        The record of the output directory's exports.
    is_requested
        False if the format is only rebuilt because it is stale.
    """

    format_name: str
    measurements: Measurements
    manifest: ExportManifest
    is_requested: bool

    @property
    def prefix(self) -> str:
        """The file name prefix: "NAME_" in the export of a single image, otherwise empty."""
        return self.manifest.prefix

    def write_file(self, file_name: str, write: Callable[[Path], object]) -> Path:
        """Call `write` to create `file_name` in the output directory, and return its path.

        The file is entered in the manifest, and a different file of that name is backed up.
        """
        path = self.manifest.directory / file_name
        logger.debug("Exporting %s as %s", path, self.format_name)
        return self.manifest.write_file(path, self.format_name, write)

    def iter_images(self, progress: ProgressCallback) -> Iterator[tuple[ImageLabels, str]]:
        """Yield each image's labels, with their cells, and a file stem that no other image has."""
        cells = self.measurements.cells
        loaders = self.measurements.label_loaders
        row_indices = cells.groupby("image", sort=False).indices
        used_stems: set[str] = set()
        for index, (name, load_labels) in enumerate(loaders.items()):
            progress(Progress(index, len(loaders), f"Exporting {name}"))
            stem = find_unused_name(sanitise_file_name(name), lambda stem: stem.casefold() in used_stems)
            used_stems.add(stem.casefold())
            yield replace(load_labels(), cells=cells.iloc[row_indices.get(name, [])]), stem


def sanitise_file_name(name: str) -> str:
    """A name that is one valid file name on every platform."""
    valid_name = re.sub(r'[<>:"/\\|?*\x00-\x1f]', "_", name).strip(". ")
    return valid_name.encode(errors="replace")[:_MAX_FILE_NAME_BYTES].decode(errors="ignore") or "image"
