"""Draw a frame's repaired masks, with the track as each cell's label."""

from functools import lru_cache
from typing import Any

import numpy as np

from napari_fedcell.image.image import Pixels
from napari_fedcell.image.run_length import expand_ranges
from napari_fedcell.tracking.detection import encode_cell_runs
from napari_fedcell.tracking.tracks import Tracks

_CACHED_FRAME_COUNT = 4


def render_frame(masks: Pixels, tracks: Tracks, frame: int) -> np.ndarray:
    """The int32 labels of one frame. Every node gets pixels, and earlier frames are read for the repairs."""
    mask = np.asarray(masks[frame])
    start, stop = tracks.nodes["frame"].searchsorted([frame, frame + 1])
    nodes = tracks.nodes.iloc[start:stop]
    labels = np.append(nodes["label"], nodes["fragment_label"]).astype(mask.dtype)
    labels, first_rows = np.unique(labels, return_index=True)
    track_ids = np.tile(nodes["track_id"], 2)[first_rows]
    output = np.zeros(mask.shape, np.int32)
    is_cell = mask != 0
    output[is_cell] = track_ids[np.searchsorted(labels, mask[is_cell])]
    outlines = _OutlineReader(masks, tracks)
    for label, parts in nodes[nodes["repair"] == "merged"].groupby("label"):
        pixels = np.argwhere(mask == label)
        templates = [outlines.predict_pixels(part) for part in parts.itertuples()]
        part_indices = _partition_pixels(pixels, templates, tracks.spacing)
        output[tuple(pixels.T)] = parts["track_id"].to_numpy()[part_indices]
    for node in nodes[nodes["repair"] == "missed"].itertuples():
        _fill_cell(output, outlines.predict_pixels(node), node.track_id)
    return output


class _OutlineReader:
    def __init__(self, masks: Pixels, tracks: Tracks) -> None:
        self._tracks = tracks
        self._read_runs = lru_cache(_CACHED_FRAME_COUNT)(
            lambda frame: encode_cell_runs(np.asarray(masks[frame]), tracks.spacing)
        )

    def predict_pixels(self, node: Any) -> np.ndarray:
        """The pixels of the track's last detection, or else its next one, moved to the node's centroid."""
        nodes = self._tracks.nodes
        track_nodes = nodes.iloc[np.flatnonzero(nodes["track_id"].to_numpy() == node.track_id)]
        detected = track_nodes[track_nodes["repair"].isin(["", "split"])]
        template = detected.iloc[max(detected["frame"].searchsorted(node.frame) - 1, 0)]
        runs = self._read_runs(int(template["frame"]))
        runs = runs.select_runs(
            (runs.value == template["label"]) | (runs.value == template["fragment_label"])
        )
        run_indices, x = expand_ranges(runs.start, runs.stop)
        pixels = np.column_stack([runs.z[run_indices], runs.y[run_indices], x][-len(self._tracks.spacing) :])
        centroid = [getattr(node, axis) for axis in "zyx"[-pixels.shape[1] :]]
        return pixels + np.round(centroid - pixels.mean(axis=0)).astype(int)


def _partition_pixels(pixels: np.ndarray, templates: list[np.ndarray], spacing: np.ndarray) -> np.ndarray:
    """Assign each pixel to one of two templates, in proportion to their sizes."""
    offset = pixels.mean(axis=0) - np.vstack(templates).mean(axis=0)
    distances = []
    for template in templates:
        covariance = np.cov((template * spacing).T, bias=True) + np.diag(spacing**2) / 12
        residuals = (pixels - offset - template.mean(axis=0)) * spacing
        distances.append(np.sqrt((residuals @ np.linalg.inv(covariance) * residuals).sum(axis=1)))
    first_count = round(len(pixels) * len(templates[0]) / sum(map(len, templates)))
    part_indices = np.ones(len(pixels), int)
    part_indices[np.argsort(distances[0] - distances[1])[: np.clip(first_count, 1, len(pixels) - 1)]] = 0
    return part_indices


def _fill_cell(output: np.ndarray, pixels: np.ndarray, track_id: int) -> None:
    """Draw on the background only. A cell that others hide gets one pixel, so that its track has no gap."""
    is_inside = ((pixels >= 0) & (pixels < output.shape)).all(axis=1)
    visible = pixels[is_inside]
    visible = visible[output[tuple(visible.T)] == 0]
    if not len(visible):
        available = np.argwhere((output == 0) | (np.bincount(output.ravel()) > 1)[output])
        visible = available[[np.argmin(((available - pixels.mean(axis=0)) ** 2).sum(axis=1))]]
    output[tuple(visible.T)] = track_id
