"""The tools that delete, merge and split whole 3D cells."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from napari_fedcell.annotation import editing
from napari_fedcell.annotation.records import Polygon
from napari_fedcell.errors import FedcellError
from napari_fedcell.widgets.annotate.tools import EditSession, Tool, ToolController

if TYPE_CHECKING:
    from napari_fedcell.widgets.common.cell_layer import CellLayer


@dataclass(frozen=True)
class VolumeSession:
    cell_layer: "CellLayer"
    regions: tuple[Polygon, ...] = ()


class VolumeToolController(ToolController):
    tools = (Tool.DELETE, Tool.MERGE, Tool.SPLIT)
    idle_hint = "These tools change a cell in all its planes. Each edit is saved in the project."
    _frame_index: tuple[int, ...] = ()

    def process_stroke(self, session: EditSession, stroke: np.ndarray) -> list[editing.LabelEdit]:
        """Return the edits for points ([t,] z, y, x) in the displayed XY, XZ or YZ plane."""
        cells = session.cell_layer
        dims = cells.viewer.dims
        hidden_axes = [axis for axis in range(3) if dims.ndim - 3 + axis not in dims.displayed]
        if len(hidden_axes) != 1:
            raise FedcellError("These tools need a 2D view of an XY, XZ or YZ plane.")
        frame_index = tuple(round(position) for position in stroke[0, :-3])
        if frame_index and not 0 <= frame_index[0] < len(cells.labels):
            raise FedcellError("There is no cell there.")
        if frame_index != self._frame_index:
            self._first_merge_click = None
            self._frame_index = frame_index
        edits = self._edit_volume(cells.labels[frame_index], stroke[:, -3:], hidden_axes[0])
        return [
            editing.LabelEdit(
                (*(np.full_like(edit.indices[0], t) for t in frame_index), *edit.indices), edit.label
            )
            for edit in edits
        ]

    def _edit_volume(
        self, labels: np.ndarray, stroke: np.ndarray, normal_axis: int
    ) -> list[editing.LabelEdit]:
        match self.active_tool:
            case Tool.DELETE:
                return editing.delete_cells(labels, stroke)
            case Tool.MERGE:
                return self._merge_cells(labels, stroke)
            case _:
                return editing.split_volume_cells(labels, stroke, normal_axis)
