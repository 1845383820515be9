"""Alternative explanations of the detections, which compete for each cell's predecessor and successor."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

MAX_GAP = 4
"""The largest difference of frames that a link spans."""
COLUMN_COUNT = 2 * MAX_GAP - 1
MIN_GAIN = -2
"""Hypotheses with a lower gain are too improbable to list."""


class Event(IntEnum):
    """What a hypothesis claims, with the cells in its `sources` and `targets`."""

    LINK = 0
    """(cell) -> (cell), in the next frame or after a gap."""
    DIVISION = 1
    """(parent) -> (daughter, daughter)."""
    SPLIT = 2
    """(cell, *fragments) -> (cell, *fragments), with two fragments for each frame between."""
    MERGE = 3
    """(first, second, *hosts) -> (first, second, *hosts), with one host for each frame between."""
    ARTEFACT = 4
    """(detection) -> (the same detection), which exists in one frame only."""


@dataclass(frozen=True)
class Hypotheses:
    """Arrays with a row for each hypothesis. `sources` and `targets` are padded with -1."""

    events: np.ndarray
    sources: np.ndarray
    targets: np.ndarray
    gains: np.ndarray
    """The log likelihood, less that of tracks ending at all `sources` and starting at all `targets`."""

    @property
    def slots(self) -> np.ndarray:
        """Slot 2i is the successor of cell i, and slot 2i + 1 is its predecessor."""
        return np.maximum(np.hstack([2 * self.sources, 2 * self.targets + 1]), -1)

    def select_rows(self, rows: np.ndarray) -> "Hypotheses":
        return Hypotheses(self.events[rows], self.sources[rows], self.targets[rows], self.gains[rows])


def concatenate_hypotheses(tables: list[Hypotheses]) -> Hypotheses:
    return Hypotheses(*map(np.concatenate, zip(*(vars(table).values() for table in tables), strict=True)))
