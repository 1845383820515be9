"""The images and cells that a person excluded on review, stored beside their masks."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
import pandas as pd
from pydantic import Field

from napari_fedcell.errors import FedcellError
from napari_fedcell.io.file_names import get_image_name
from napari_fedcell.io.provenance import STATE_DIRECTORY_NAME, ProvenanceRecord
from napari_fedcell.measurement.results import ImageLabels, Measurements
from napari_fedcell.utils.storage import Settings, VersionedRecord
from napari_fedcell.utils.text import format_count

T = TypeVar("T")


class Exclusion(Settings):
    reason: str
    is_blind: bool
    """Whether conditions and file names were hidden when it was made."""


class ImageExclusion(Exclusion):
    source_digest: str
    """The digest of the image that a batch segmented; empty for other masks."""


class CellExclusion(Exclusion):
    """Identifies a cell by its pixels, since a new segmentation gives its label to another cell."""

    frame: int = Field(ge=0)
    first_pixel_index: int = Field(ge=0)
    pixels_digest: str

    def find_label(self, result: ImageLabels) -> int | None:
        """The label of the cell that has exactly the recorded pixels, if there is one."""
        labels = _read_frame(result, self.frame)
        if self.first_pixel_index >= labels.size:
            return None
        label = int(labels.flat[self.first_pixel_index])
        return label if label and _compute_pixels_digest(labels, label) == self.pixels_digest else None


@dataclass(frozen=True)
class MatchedExclusions:
    """The exclusions that apply to an image's current masks. `cells` is keyed by frame and label."""

    image: Exclusion | None = None
    cells: dict[tuple[int, int], CellExclusion] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


class ExclusionRecord(VersionedRecord):
    """The exclusions of one image."""

    image: ImageExclusion | None = None
    cells: list[CellExclusion] = Field(default_factory=list)

    @classmethod
    def load_for_masks(cls, masks_path: Path) -> Self:
        path = get_exclusions_path(masks_path)
        return cls.read_json(path) if path.is_file() else cls()

    def save_for_masks(self, masks_path: Path) -> None:
        self.write_json(get_exclusions_path(masks_path))

    def get_image_exclusion(self, provenance: ProvenanceRecord | None) -> ImageExclusion | None:
        """None also if the exclusion is of an image that has since been replaced."""
        if self.image and provenance and self.image.source_digest not in ("", provenance.source_digest):
            return None
        return self.image

    def match_masks(self, result: ImageLabels, provenance: ProvenanceRecord | None) -> MatchedExclusions:
        matched = MatchedExclusions(self.get_image_exclusion(provenance))
        if self.image and matched.image is None:
            matched.notes.append(
                f"{result.name} was excluded ({self.image.reason}), but its image file has changed, "
                "so it counts."
            )
        for cell in self.cells:
            if label := cell.find_label(result):
                matched.cells[cell.frame, label] = cell
            elif matched.image is None:
                matched.notes.append(
                    f"{result.name}: the exclusion of a cell ({cell.reason}) was not applied, because no "
                    "cell has its outline any more. Review the image again."
                )
        return matched


def get_exclusions_path(masks_path: Path) -> Path:
    return masks_path.parent / STATE_DIRECTORY_NAME / f"{get_image_name(masks_path)}.exclusions.json"


def create_cell_exclusion(
    result: ImageLabels, frame: int, label: int, reason: str, *, is_blind: bool = False
) -> CellExclusion:
    labels = _read_frame(result, frame)
    indices = np.flatnonzero(labels == label)
    if not label or not len(indices):
        raise FedcellError(f"Frame {frame} has no cell with label {label}. Select a cell first.")
    return CellExclusion(
        reason=validate_reason(reason),
        is_blind=is_blind,
        frame=frame,
        first_pixel_index=int(indices[0]),
        pixels_digest=_compute_pixels_digest(labels, label),
    )


def validate_reason(reason: str) -> str:
    if not reason.strip():
        raise FedcellError("The reason is empty. An exclusion needs one, which the methods text states.")
    return " ".join(reason.split())


def read_exclusions(result: ImageLabels, provenance: ProvenanceRecord | None) -> MatchedExclusions:
    """The stored exclusions of the masks that `result` was read from."""
    if result.path is None:
        return MatchedExclusions()
    return ExclusionRecord.load_for_masks(result.path).match_masks(result, provenance)


def apply_exclusions(measurements: Measurements, exclusions: Mapping[str, MatchedExclusions]) -> Measurements:
    """Move excluded cells to `removed_cells`. An excluded image also leaves the summary and the design."""
    images = {name: item.image for name, item in exclusions.items() if item.image}
    cells = {(name, *key): cell for name, item in exclusions.items() for key, cell in item.cells.items()}
    notes = [note for item in exclusions.values() for note in item.notes]
    measurements = replace(measurements, notes=[*measurements.notes, *notes])
    if not images and not cells:
        return measurements
    table = measurements.cells
    image_reasons = {name: f"excluded image: {item.reason}" for name, item in images.items()}
    cell_reasons = {key: f"excluded cell: {item.reason}" for key, item in cells.items()}
    keys = zip(table["image"], table["frame"], table["label"], strict=True)
    reasons = [image_reasons.get(key[0]) or cell_reasons.get(key) for key in keys]
    sentences = _describe_excluded_images(measurements, images)
    if all(item.is_blind for item in [*images.values(), *cells.values()]):
        sentences.append("Exclusions were made with conditions and file names hidden.")
    measurements = measurements.remove_cells(pd.Series(reasons, table.index, object))
    conditions = _omit_images(measurements.conditions, images)
    return replace(
        measurements,
        frame_counts=_omit_images(measurements.frame_counts, images),
        label_loaders=_omit_images(measurements.label_loaders, images),
        conditions=conditions,
        design={column: _omit_images(values, images) for column, values in measurements.design.items()},
        reference=measurements.reference if measurements.reference in conditions.values() else None,
        methods_text=" ".join([measurements.methods_text, *sentences]),
    )


def _describe_excluded_images(measurements: Measurements, images: Mapping[str, Exclusion]) -> list[str]:
    if not images:
        return []
    conditions = measurements.conditions if measurements.has_conditions else {}
    counts = Counter((item.reason, conditions.get(name)) for name, item in images.items())
    details = "; ".join(
        f"{reason}: {count:,}" + (f" in '{condition}'" if condition else "")
        for (reason, condition), count in counts.items()
    )
    total = format_count(len(measurements.frame_counts), "image")
    return [f"Visual review excluded {len(images):,} of {total} ({details})."]


def _omit_images(values: Mapping[str, T], names: Mapping[str, Exclusion]) -> dict[str, T]:
    return {name: value for name, value in values.items() if name not in names}


def _read_frame(result: ImageLabels, frame: int) -> np.ndarray:
    """The labels of one frame; empty if there is no such frame."""
    if frame >= result.frame_count:
        return np.zeros(0, int)
    return np.asarray(result.labels[frame] if result.axes[0] == "T" else result.labels)


def _compute_pixels_digest(labels: np.ndarray, label: int) -> str:
    indices = np.flatnonzero(labels == label).astype("<i8")
    return hashlib.sha256(repr(labels.shape).encode() + indices.tobytes()).hexdigest()
