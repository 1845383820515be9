"""Tracks in the Cell Tracking Challenge's layout, and in the Graph Exchange File Format (GEFF)."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from napari_fedcell.io.masks import write_masks
from napari_fedcell.measurement.export_context import ExportContext
from napari_fedcell.measurement.results import ImageLabels
from napari_fedcell.utils.storage import write_bytes

GEFF_VERSION = "1.3"
_GEFF_MEASURES = ("frame", "track_id", "label", "repaired", "area", "spindle_index")


def export_ctc(context: ExportContext, result: ImageLabels, stem: str) -> Iterator[Path]:
    if result.tracks is None:
        return
    digit_count = max(3, len(str(result.frame_count - 1)))
    for frame in range(result.frame_count):
        write = partial(
            write_masks,
            labels=result.tracks.labels[frame],
            axes=result.axes[1:],
            pixel_size=result.pixel_size,
        )
        yield context.write_file(f"ctc/{stem}_RES/mask{frame:0{digit_count}}.tif", write)
    tracks = result.tracks.nodes.groupby("track_id").agg(
        start=("frame", "min"), end=("frame", "max"), parent=("parent_track_id", "first")
    )
    content = tracks.to_csv(sep=" ", header=False, lineterminator="\n").encode()
    yield context.write_file(f"ctc/{stem}_RES/res_track.txt", partial(write_bytes, content=content))


def export_geff(context: ExportContext, result: ImageLabels, stem: str) -> Iterator[Path]:
    """Written with Zarr alone, since the `geff` package would hold numcodecs at an old version."""
    if result.tracks is None:
        return
    import zarr

    cells = replace(
        result, image=None, nuclei=None
    ).compute_measurements()  # also those that a filter removed
    cells = cells.sort_values(["track_id", "frame"], ignore_index=True)
    properties = {"t": cells["time"].to_numpy()}
    axes = [{"name": "t", "type": "time", "unit": "second" if result.frame_interval else "frame"}]
    for axis in result.axes[1:].lower():
        is_calibrated = axis.upper() in result.pixel_size
        properties[axis] = cells[f"{'position' if is_calibrated else 'centroid'}_{axis}"].to_numpy()
        axes.append({"name": axis, "type": "space", "unit": "micrometer" if is_calibrated else "pixel"})
    properties |= {name: cells[name].to_numpy() for name in _GEFF_MEASURES}
    files: dict[str, Any] = {}
    root = zarr.create_group(files, zarr_format=2, attributes={"geff": _describe_graph(axes, properties)})
    root.create_array("nodes/ids", data=np.arange(len(cells), dtype=np.uint64))
    root.create_array("edges/ids", data=_list_edges(cells))
    root.create_group("edges/props")
    for name, values in properties.items():
        root.create_array(f"nodes/props/{name}/values", data=values)
    for key, buffer in sorted(files.items()):
        yield context.write_file(f"{stem}.geff/{key}", partial(write_bytes, content=buffer.to_bytes()))


def _describe_graph(axes: list[dict[str, str]], properties: dict[str, np.ndarray]) -> dict[str, Any]:
    return {
        "geff_version": GEFF_VERSION,
        "directed": True,
        "axes": axes,
        "node_props_metadata": {
            name: {"identifier": name, "dtype": str(values.dtype)} for name, values in properties.items()
        },
        "edge_props_metadata": {},
        "track_node_props": {"tracklet": "track_id"},
    }


def _list_edges(cells: pd.DataFrame) -> np.ndarray:
    """(N, 2) row indices, from each cell to its successors. `cells` are sorted by track and frame."""
    indices = cells.index.to_series()
    groups = indices.groupby(cells["track_id"])
    predecessors = groups.shift().fillna(cells["parent_track_id"].map(groups.last())).dropna()
    return np.column_stack([predecessors, predecessors.index]).astype(np.uint64)
