"""A person's corrections of tracks, stored in the project of the time-lapse."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import NonNegativeInt, model_validator

from napari_fedcell.annotation import store
from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import Image, Pixels
from napari_fedcell.image.lazy_array import compute_array_digest
from napari_fedcell.io.provenance import InputFile
from napari_fedcell.utils.storage import Settings, VersionedRecord
from napari_fedcell.utils.text import escape_surrogates, format_count

Point = tuple[NonNegativeInt, ...]
"""The index of a pixel: (T, Y, X) or (T, Z, Y, X)."""


def get_label(labels: Pixels, point: Point) -> int:
    """The label at `point`; 0 if it is outside the array."""
    is_inside = len(point) == len(labels.shape) and min(point) >= 0 and np.less(point, labels.shape).all()
    return int(labels[point]) if is_inside else 0


class CorrectionKind(StrEnum):
    CUT = "cut"
    JOIN = "join"
    DIVISION = "division"


POINT_COUNTS = {CorrectionKind.CUT: 1, CorrectionKind.JOIN: 2, CorrectionKind.DIVISION: 3}


class TrackCorrection(Settings):
    """Identifies each cell by a point inside it, since labels change with each segmentation.

    `points` are the first cell after a cut, the earlier and the later cell of a join, or a mother and her
    two daughters.
    """

    kind: CorrectionKind
    points: tuple[Point, ...]

    @model_validator(mode="after")
    def _check_points(self) -> Self:
        if len(self.points) != POINT_COUNTS[self.kind] or any(len(point) < 3 for point in self.points):
            raise ValueError(f"a {self.kind} needs {POINT_COUNTS[self.kind]} points with a frame, y and x")
        return self

    def format_location(self) -> str:
        frame, *_, y, x = self.points[0]
        return f"{self.kind} in frame {frame} at x={x}, y={y}"


class _CorrectionsRecord(VersionedRecord):
    file: str
    scene: int
    corrections: list[TrackCorrection]


@dataclass(frozen=True)
class TrackCorrectionStore:
    """The corrections of one time-lapse, whose file is `path`.

    Those of an image follow its content when it is renamed. Those of masks without an image follow the
    masks' name, so that they survive an edit of the masks. `linked_stores` are those of the same time-lapse's
    other files. Their corrections apply first.
    """

    path: Path
    scene: int = 0
    is_image: bool = True
    linked_stores: tuple["TrackCorrectionStore", ...] = ()

    @classmethod
    def locate_store(cls, image: Image | None, scene: int, masks_path: Path | None, labels: Pixels) -> Self:
        stores = []
        if image and image.path:
            stores = [cls(path, scene) for path in image.channel_paths or [image.path]]
        if masks_path:  # also with an image, which may have been absent when the masks were corrected
            stores.append(cls(masks_path, is_image=False))
        if stores:
            first, *others = [item for item in stores if item.read_corrections()] or stores[:1]
            return replace(first, linked_stores=tuple(others)) if others else first
        name = compute_array_digest(image.data if image else labels)
        return cls(store.get_in_memory_image_directory() / name, is_image=False)

    def read_corrections(self) -> list[TrackCorrection]:
        return [correction for item in (*self.linked_stores, self) for correction in item._read_record()]

    def write_corrections(self, corrections: Sequence[TrackCorrection]) -> None:
        """Store a list from `read_corrections` that has been extended or truncated."""
        for linked_store in self.linked_stores:
            linked_count = len(linked_store.read_corrections())
            if len(corrections) < linked_count:
                linked_store.write_corrections(corrections)
            corrections = corrections[linked_count:]
        store.ensure_project(self.path.parent)
        record = _CorrectionsRecord(
            file=escape_surrogates(self.path.name), scene=self.scene, corrections=list(corrections)
        )
        record.write_json(self._get_record_path())

    def list_warnings(self) -> list[str]:
        """Messages that name the corrections of a previous file of this name."""
        paths = self._list_record_paths()
        current_path = self._get_record_path() if paths else None
        records = {}
        for path in paths:
            with suppress(FedcellError):  # reported when its own time-lapse is tracked
                records[path] = _CorrectionsRecord.read_json(path)
        return [
            f"{format_count(len(record.corrections), 'track correction')} in {path} did not apply, because "
            f"{record.file} was replaced."
            for path, record in records.items()
            if path != current_path
            and record.corrections
            and (record.file, record.scene) == (self.path.name, self.scene)
        ]

    def _read_record(self) -> list[TrackCorrection]:
        if not self._list_record_paths():  # hashing a large image is slow
            return []
        path = self._get_record_path()
        return _CorrectionsRecord.read_json(path).corrections if path.is_file() else []

    def _list_record_paths(self) -> list[Path]:
        if not store.is_project(self.path.parent):
            return []
        return sorted((store.locate_project(self.path.parent) / "tracks").glob("[!.]*.json"))

    def _get_record_path(self) -> Path:
        stem = f"{self._source.digest[:16]}-{self.scene}" if self.is_image else self.path.name
        return store.locate_project(self.path.parent) / "tracks" / f"{stem}.json"

    @cached_property
    def _source(self) -> InputFile:
        return InputFile(self.path)
