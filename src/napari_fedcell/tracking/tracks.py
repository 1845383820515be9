"""The result of tracking, and its assembly from the selected links."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from napari_fedcell.image.run_length import expand_ranges, find_connected_components
from napari_fedcell.tracking.corrections import Correction
from napari_fedcell.tracking.detection import Detections
from napari_fedcell.tracking.drift import estimate_drift


@dataclass(frozen=True)
class Tracks:
    """Tracks numbered from 1 in order of appearance. Each has one node in every frame from start to end."""

    nodes: pd.DataFrame
    """Sorted by `frame` and `track_id`, with the centroid (`z`,) `y`, `x` in pixels. `repair` is one of:

    - "": the node is the input's cell `label`.
    - "missed": the cell was not detected. `label` is 0, and the outline is copied from an earlier frame.
    - "split": the node unites the input's cells `label` and `fragment_label`, which is otherwise 0.
    - "merged": the node is a part of the input's cell `label`.
    """
    parent_track_ids: dict[int, int]
    """The parent of every track, or 0. A parent's two daughters start in the frame after its last."""
    drift: np.ndarray
    """For each frame, the translation of the field since frame 0, in pixels along ([Z,] Y, X)."""
    spacing: np.ndarray
    rejected_corrections: list[tuple[Correction, str]]
    """The corrections that were not applied, each with the cause."""


@dataclass(frozen=True)
class Lineage:
    """For each row of the detections, other rows or -1."""

    sources: np.ndarray
    """The predecessor, in any earlier frame."""
    fragments: np.ndarray
    """The other fragment of a split cell. That row is no node of its own."""
    hosts: np.ndarray
    """For each frame of the gap before a cell, the detection that merges it with another. It is no node."""


def assemble_tracks(
    detections: Detections, lineage: Lineage, rejected: list[tuple[Correction, str]]
) -> Tracks:
    cells = detections.cells
    sources = lineage.sources
    is_node = ~np.isin(np.arange(len(cells)), np.append(lineage.fragments, lineage.hosts))
    targets = np.flatnonzero(sources >= 0)
    is_daughter = np.bincount(sources[targets], minlength=len(cells))[sources[targets]] > 1
    daughters = targets[is_daughter]
    continuations = targets[~is_daughter]
    components = find_connected_components(len(cells), sources[continuations], continuations)
    track_ids = np.zeros(len(cells), int)
    track_ids[is_node] = np.unique(components[is_node], return_inverse=True)[1] + 1
    parent_track_ids = dict.fromkeys(range(1, track_ids.max(initial=0) + 1), 0)
    parent_track_ids.update(
        zip(track_ids[daughters].tolist(), track_ids[sources[daughters]].tolist(), strict=True)
    )

    is_split = lineage.fragments >= 0
    fragment_weights = np.where(is_split, cells.sizes[lineage.fragments], 0)
    fragment_weights = (fragment_weights / (fragment_weights + cells.sizes))[:, None]
    centroids = cells.centroids + fragment_weights * (cells.centroids[lineage.fragments] - cells.centroids)
    centroids /= detections.spacing
    direct = continuations[cells.frames[continuations] - cells.frames[sources[continuations]] == 1]
    direct = direct[~(cells.is_truncated[direct] | cells.is_truncated[sources[direct]])]
    steps = centroids[direct] - centroids[sources[direct]]
    drift = estimate_drift(steps, cells.frames[direct], detections.frame_count)

    link_indices, gap_frames = expand_ranges(cells.frames[sources[targets]] + 1, cells.frames[targets])
    after = targets[link_indices]
    before = sources[after]
    fractions = ((gap_frames - cells.frames[before]) / (cells.frames[after] - cells.frames[before]))[:, None]
    stabilised = centroids - drift[cells.frames]
    gap_centroids = (1 - fractions) * stabilised[before] + fractions * stabilised[after] + drift[gap_frames]
    hosts = lineage.hosts[after, np.minimum(gap_frames - cells.frames[before], lineage.hosts.shape[1]) - 1]
    is_merged = hosts >= 0
    no_label = detections.labels.dtype.type(0)
    detected_nodes = {
        "frame": cells.frames,
        "track_id": track_ids,
        "label": detections.labels,
        "fragment_label": np.where(is_split, detections.labels[lineage.fragments], no_label),
        "repair": is_split.astype(int),
    }
    gap_nodes = {
        "frame": gap_frames,
        "track_id": track_ids[after],
        "label": np.where(is_merged, detections.labels[hosts], no_label),
        "fragment_label": np.full(len(after), no_label),
        "repair": 2 + is_merged,
    }
    nodes = pd.DataFrame(
        {name: np.append(detected_nodes[name][is_node], gap_nodes[name]) for name in gap_nodes}
    )
    nodes[list("zyx"[-cells.ndim :])] = np.vstack([centroids[is_node], gap_centroids])
    nodes = nodes.sort_values(["frame", "track_id"], ignore_index=True)
    nodes["repair"] = np.array(["", "split", "missed", "merged"], object)[nodes["repair"]]
    return Tracks(nodes, parent_track_ids, drift, detections.spacing, rejected)
