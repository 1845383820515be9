"""From a user's clicks on tracks to corrections, which name cells of the original masks."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from napari_fedcell.annotation.track_corrections import CorrectionKind, Point, TrackCorrection
from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import Pixels


@dataclass(frozen=True, eq=False)
class TrackEditor:
    """`masks` are the original labels, and `nodes` are those of `TrackedLabels`."""

    masks: Pixels
    nodes: pd.DataFrame

    def create_cut(self, track_id: int, frame: int) -> TrackCorrection:
        """Start a new track at `frame`. In a daughter's first frame, that detaches it from its mother."""
        detections = self._select_detections(track_id)
        later = detections[detections["frame"] >= frame]
        has_predecessor = len(later) < len(detections) or later["parent_track_id"].any()
        if later.empty or not has_predecessor:
            raise FedcellError(
                f"Track {track_id} does not continue from an earlier frame into frame {frame}. "
                "Go to the first frame in which it follows the wrong cell."
            )
        return TrackCorrection(kind=CorrectionKind.CUT, points=(self._find_node_point(later.iloc[0]),))

    def create_join(self, track_id: int, other_id: int, frame: int) -> TrackCorrection:
        """Join a track to the one that was clicked in `frame`, which is before or after its start."""
        if track_id == other_id:
            raise FedcellError(f"That cell is already part of track {track_id}. Click another one.")
        selected = self._select_detections(track_id)
        other = self._select_detections(other_id)
        if frame > selected["frame"].min():
            sources = selected[selected["frame"] < frame]
            targets = other[other["frame"] > sources["frame"].max()]
        else:
            sources = other[other["frame"] < selected["frame"].min()]
            targets = selected
        if sources.empty or targets.empty:
            raise FedcellError(
                f"Tracks {track_id} and {other_id} cannot be joined in frame {frame}. "
                "Go to a later frame, and click the cell there."
            )
        points = (self._find_node_point(sources.iloc[-1]), self._find_node_point(targets.iloc[0]))
        return TrackCorrection(kind=CorrectionKind.JOIN, points=points)

    def find_daughter(self, track_id: int, point: Point) -> Point:
        """The innermost point of the cell at `point`, which must be later than the start of its mother."""
        label = int(self.masks[point])
        if not label or point[0] <= self._select_detections(track_id)["frame"].min():
            raise FedcellError(
                f"Click a segmented cell in a frame after the first one of its mother, track {track_id}."
            )
        return self._find_innermost_point(point[0], label)

    def create_division(self, track_id: int, first: Point, second: Point) -> TrackCorrection:
        if first == second or first[0] != second[0]:
            raise FedcellError(f"Click another cell of frame {first[0]} as the second daughter.")
        detections = self._select_detections(track_id)
        mother = self._find_node_point(detections[detections["frame"] < first[0]].iloc[-1])
        return TrackCorrection(kind=CorrectionKind.DIVISION, points=(mother, first, second))

    def _select_detections(self, track_id: int) -> pd.DataFrame:
        """The track's nodes that have a label of their own in the masks, by frame."""
        nodes = self.nodes
        is_shared = nodes.duplicated(["frame", "label"], keep=False)
        return nodes[(nodes["track_id"] == track_id) & (nodes["label"] != 0) & ~is_shared]

    def _find_node_point(self, node: pd.Series) -> Point:
        return self._find_innermost_point(int(node["frame"]), int(node["label"]))

    def _find_innermost_point(self, frame: int, label: int) -> Point:
        """The pixel farthest from the outline, which a new segmentation most probably gives the same cell."""
        from scipy import ndimage

        is_cell = np.asarray(self.masks[frame]) == label
        (box,) = ndimage.find_objects(is_cell.view(np.uint8))
        depth = ndimage.distance_transform_edt(np.pad(is_cell[box], 1))
        offsets = np.unravel_index(depth.argmax(), depth.shape)
        return (frame, *(int(span.start + offset - 1) for span, offset in zip(box, offsets, strict=True)))
