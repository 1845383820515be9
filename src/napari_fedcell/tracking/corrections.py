"""A user's corrections, which name cells of the input masks and so do not depend on track numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from napari_fedcell.tracking.detection import Detections


class CellId(NamedTuple):
    """A cell of the input masks."""

    frame: int
    label: int


@dataclass(frozen=True)
class Join:
    """`target`, in any later frame, is the next detection of `source`."""

    source: CellId
    target: CellId


@dataclass(frozen=True)
class Cut:
    """A track without a parent starts at `cell`."""

    cell: CellId


@dataclass(frozen=True)
class Division:
    """`parent` is the last detection of a cell, and `daughters` are the first ones of its daughters."""

    parent: CellId
    daughters: tuple[CellId, CellId]


Correction = Join | Cut | Division


@dataclass(frozen=True)
class Constraints:
    """Corrections as rows of the detections."""

    sources: dict[int, int]
    """The required predecessor of each row, or -1 for none."""
    rejected: list[tuple[Correction, str]]


def resolve_corrections(corrections: Sequence[Correction], detections: Detections) -> Constraints:
    """Find each correction's cells. Of two corrections that contradict each other, the later one applies."""
    sources: dict[int, int] = {}
    rejected = []
    for correction in reversed(corrections):
        source, targets = _get_cells(correction)
        rows = {cell: _find_row(cell, detections) for cell in (source, *targets) if cell is not None}
        source_row = -1 if source is None else rows[source]
        required = {rows[target]: source_row for target in targets}
        existing = {
            row: other for row, other in sources.items() if row in required or other == source_row >= 0
        }
        missing = [cell for cell, row in rows.items() if row < 0]
        if missing:
            rejected.append((correction, f"frame {missing[0][0]} has no cell with label {missing[0][1]}"))
        elif source is not None and any(target[0] <= source[0] for target in targets):
            rejected.append((correction, f"a successor must be in a frame after frame {source[0]}"))
        elif len(required) < len(targets):
            rejected.append((correction, "both daughters are the same cell"))
        elif existing and existing != required:
            rejected.append((correction, "a later correction contradicts it"))
        else:
            sources.update(required)
    return Constraints(sources, rejected[::-1])


def _get_cells(correction: Correction) -> tuple[CellId | None, tuple[CellId, ...]]:
    if isinstance(correction, Join):
        return correction.source, (correction.target,)
    if isinstance(correction, Division):
        return correction.parent, correction.daughters
    return None, (correction.cell,)


def _find_row(cell: CellId, detections: Detections) -> int:
    frame, label = cell
    start, stop = np.searchsorted(detections.cells.frames, [frame, frame + 1])
    matches = np.flatnonzero(detections.labels[start:stop] == label)
    return int(start + matches[0]) if len(matches) else -1
