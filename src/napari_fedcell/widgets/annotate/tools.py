"""The annotation tools: what a mouse stroke does to the labels or the regions."""

from enum import StrEnum
from typing import TYPE_CHECKING, Protocol

import numpy as np

from napari_fedcell.annotation import editing
from napari_fedcell.annotation.records import Polygon
from napari_fedcell.errors import FedcellError
from napari_fedcell.widgets.annotate.session import AnnotationSession

if TYPE_CHECKING:
    from napari_fedcell.widgets.common.cell_layer import CellLayer

MIN_REGION_SIZE_PIXELS = 8


class Tool(StrEnum):
    ADD = "Add"
    DRAW = "Draw"
    DELETE = "Delete"
    MERGE = "Merge"
    SPLIT = "Split"
    REGION = "Region"


TOOL_KEYS = {
    Tool.ADD: "C",
    Tool.DRAW: "D",
    Tool.DELETE: "X",
    Tool.MERGE: "J",
    Tool.SPLIT: "S",
    Tool.REGION: "R",
}
TOOL_HINTS = {
    Tool.ADD: "Click a missed cell. To refine it, drag a box around it, or Shift-drag along it.",
    Tool.DRAW: "Hold the mouse button and draw around a cell.",
    Tool.DELETE: "Click a cell, or drag over several.",
    Tool.MERGE: "Click two cells, or drag from one into the other.",
    Tool.SPLIT: "Drag a line right across a cell.",
    Tool.REGION: "Drag a box in which you label every cell. Click in a box to remove it.",
}
_OPERATIONS = {
    Tool.DRAW: editing.draw_cell,
    Tool.DELETE: editing.delete_cells,
    Tool.SPLIT: editing.split_cells,
}


class EditSession(Protocol):
    """The layer that the tools edit, and the regions to draw over it."""

    @property
    def cell_layer(self) -> "CellLayer": ...

    @property
    def regions(self) -> tuple[Polygon, ...]: ...


class ToolController:
    tools: tuple[Tool, ...] = tuple(Tool)
    idle_hint = "Keys: C add, D draw, X delete, J merge, S split, R region, O outlines, A finished, N next."

    def __init__(self) -> None:
        self.active_tool: Tool | None = None
        self._first_merge_click: np.ndarray | None = None

    @property
    def hint(self) -> str:
        if self.active_tool is None:
            return self.idle_hint
        if self._first_merge_click is not None:
            return "Now click the cell to join it with."
        return f"{TOOL_HINTS[self.active_tool]} Hold Space to move the image."

    def select_tool(self, tool: Tool | None) -> None:
        self.active_tool = tool
        self._first_merge_click = None

    def process_stroke(self, session: EditSession, stroke: np.ndarray) -> list[editing.LabelEdit]:
        """Return the label edits for (N, 2) points (y, x), which the caller applies as one undo step."""
        labels = session.cell_layer.labels
        match self.active_tool:
            case None | Tool.ADD:  # `ProposalController` adds a cell, in a job
                return []
            case Tool.REGION if isinstance(session, AnnotationSession):
                session.set_regions(_edit_regions(session.regions, stroke, labels.shape))
                return []
            case Tool.MERGE:
                return self._merge_cells(labels, stroke)
            case tool:
                return _OPERATIONS[tool](labels, stroke)

    def _merge_cells(self, labels: np.ndarray, stroke: np.ndarray) -> list[editing.LabelEdit]:
        cells = editing.find_labels_under_stroke(labels, stroke)
        if self._first_merge_click is not None:
            cells = np.append(cells, editing.find_labels_under_stroke(labels, self._first_merge_click))
            self._first_merge_click = None
        elif len(cells) == 1:
            self._first_merge_click = stroke
            return []
        return editing.merge_cells(labels, cells)


def create_box_outline(corner: np.ndarray, opposite_corner: np.ndarray) -> np.ndarray:
    """The closed (5, 2) outline of an axis-aligned box."""
    top, left = np.minimum(corner, opposite_corner)
    bottom, right = np.maximum(corner, opposite_corner)
    return np.array([(top, left), (top, right), (bottom, right), (bottom, left), (top, left)])


def _edit_regions(
    regions: tuple[Polygon, ...], stroke: np.ndarray, shape: tuple[int, ...]
) -> tuple[Polygon, ...]:
    """A drag adds a box, and a click removes the boxes that contain it."""
    endpoints = np.clip(stroke[[0, -1]], 0, np.subtract(shape, 1)).round()
    start, end = endpoints
    if np.abs(start - end).min() >= MIN_REGION_SIZE_PIXELS:
        box = create_box_outline(endpoints.min(axis=0) - 0.5, endpoints.max(axis=0) + 0.5)  # pixel edges
        return (*regions, tuple((y, x) for y, x in box[:4].tolist()))
    remaining = tuple(
        region
        for region in regions
        if not ((np.min(region, axis=0) <= start) & (start <= np.max(region, axis=0))).all()
    )
    if remaining == regions:
        raise FedcellError(TOOL_HINTS[Tool.REGION])
    return remaining
