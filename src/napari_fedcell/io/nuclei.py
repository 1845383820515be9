"""NAME_nuclei.tif, the nuclear labels beside NAME_masks.tif, and its provenance record."""

from dataclasses import replace
from pathlib import Path

from napari_fedcell.errors import FedcellError, UnsupportedVersionError
from napari_fedcell.image.image import Image
from napari_fedcell.io.file_names import get_image_name, get_stem, is_annotation
from napari_fedcell.io.masks import read_labels
from napari_fedcell.io.provenance import STATE_DIRECTORY_NAME, compute_file_digest, read_provenance
from napari_fedcell.utils.storage import VersionedRecord

NUCLEI_SUFFIX = "_nuclei.tif"


class NucleiRecord(VersionedRecord):
    """How a batch produced NAME_nuclei.tif. `recipe` is a digest of the model and the settings."""

    source_digest: str
    model: str
    model_digest: str
    channel_index: int
    diameter: float
    recipe: str
    nuclei_digest: str

    def matches_file(self, path: Path) -> bool:
        """Whether `path` exists and is unchanged since the batch wrote it."""
        return path.is_file() and self.nuclei_digest == compute_file_digest(path)


def get_nuclei_path(masks: Path) -> Path:
    name = masks.name.removesuffix("_masks.tif")
    if name == masks.name or not (masks.parent / f"{name}{NUCLEI_SUFFIX}").exists():
        name = get_image_name(masks)
    return masks.parent / f"{name}{NUCLEI_SUFFIX}"


def get_nuclei_record_path(nuclei: Path) -> Path:
    return nuclei.parent / STATE_DIRECTORY_NAME / f"{nuclei.name.removesuffix(NUCLEI_SUFFIX)}.nuclei.json"


def read_nuclei_record(nuclei: Path) -> NucleiRecord | None:
    """None without a valid record: such nuclei count as manual, and are never replaced."""
    try:
        return NucleiRecord.read_json(get_nuclei_record_path(nuclei))
    except UnsupportedVersionError:
        raise
    except FedcellError:
        return None


def is_channel_file(nuclei: Path) -> bool:
    """Whether NAME_nuclei.tif is no label image, but a channel of the image that was segmented beside it."""
    record = read_provenance(nuclei.with_name(f"{nuclei.name.removesuffix(NUCLEI_SUFFIX)}_masks.tif"))
    if record is None or nuclei.name not in record.channel_files.values():
        return False
    return all((nuclei.parent / name).exists() for name in record.channel_files.values())


def read_nuclei(path: Path, shape: tuple[int, ...], axes: str) -> Image:
    """Read the nuclei of cell labels that have `shape` and `axes`."""
    nuclei = read_labels(path)
    if nuclei.label_shape != tuple(shape):
        raise FedcellError(f"{path} has shape {nuclei.label_shape}, and its cells' mask {tuple(shape)}.")
    return replace(nuclei, axes=axes)


def exclude_nuclei(paths: list[Path], siblings: list[Path]) -> list[Path]:
    """Drop the nuclear labels from `paths`. An image of a nuclear stain with such a name stays."""
    if not any(path.name.endswith(NUCLEI_SUFFIX) for path in paths):
        return paths
    annotated = {(path.parent, get_image_name(path)) for path in siblings if is_annotation(path)}

    def is_nuclei(path: Path) -> bool:
        if not path.name.endswith(NUCLEI_SUFFIX) or is_channel_file(path):
            return False
        if get_nuclei_record_path(path).exists():
            return True
        has_cell_masks = (path.parent, path.name.removesuffix(NUCLEI_SUFFIX)) in annotated
        return has_cell_masks and (path.parent, get_stem(path)) not in annotated and _contains_labels(path)

    return [path for path in paths if not is_nuclei(path)]


def _contains_labels(path: Path) -> bool:
    try:
        read_labels(path)
    except FedcellError:
        return False
    return True
