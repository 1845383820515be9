"""Counts of cells inside regions that the user has drawn."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from napari_fedcell.image.outlines import rasterise_region
from napari_fedcell.measurement.morphology import filter_border_cells

_COLUMNS = (
    *("region", "cells", "shape_cells", "elongated_cells", "elongated_fraction"),
    *("mean_spindle_index", "mean_area", "region_area", "cells_per_mm2", "unit"),
)


def count_cells_in_regions(
    cells: pd.DataFrame,
    regions: Mapping[str, np.ndarray],
    shape: tuple[int, ...],
    pixel_size: Mapping[str, float] | None = None,
    *,
    include_border: bool = False,
) -> pd.DataFrame:
    """A row for each region, and for each frame when the cells are in several.

    A region is a polygon of (y, x) vertices in pixels, as napari gives them, clipped to the image's
    `shape`. A cell is inside when its centre is, so regions that share an edge never share a cell.
    """
    frames = sorted(set(cells["frame"])) or [0]
    pixel_area = pixel_size["Y"] * pixel_size["X"] if pixel_size else 1.0
    rows = []
    for name, vertices in regions.items():
        region_cells, pixel_count = _select_cells_inside(cells, vertices, (shape[-2], shape[-1]))
        area = pixel_count * pixel_area
        for frame in frames:
            frame_cells = region_cells[region_cells["frame"] == frame]
            shape_cells = filter_border_cells(frame_cells, include_border)
            elongated = shape_cells["phenotype"] == "elongated"
            density = len(frame_cells) / area * 1e6 if pixel_size and area else np.nan
            counts = len(frame_cells), len(shape_cells), elongated.sum(), elongated.mean()
            means = shape_cells["spindle_index"].mean(), shape_cells["area"].mean()
            rows.append((frame, name, *counts, *means, area, density, "um" if pixel_size else "px"))
    table = pd.DataFrame(rows, columns=["frame", *_COLUMNS])
    return table if len(frames) > 1 else table.drop(columns="frame")


def _select_cells_inside(
    cells: pd.DataFrame, vertices: np.ndarray, shape: tuple[int, int]
) -> tuple[pd.DataFrame, int]:
    runs = rasterise_region(vertices, shape)
    y, x = np.floor(cells[["centroid_y", "centroid_x"]].to_numpy(float) + 0.5).T
    edges = np.stack([runs.start, runs.stop], axis=1) + runs.y[:, np.newaxis] * shape[1]
    edges_passed = np.searchsorted(edges.ravel(), y * shape[1] + x, side="right")
    return cells[edges_passed % 2 == 1], int(runs.length.sum())
