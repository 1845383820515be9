"""A row of measurements for each cell, and a summary row for each image."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import Image, Pixels, check_pixel_size
from napari_fedcell.image.labels import convert_to_labels
from napari_fedcell.image.run_length import RunLengthEncoding, encode_runs
from napari_fedcell.measurement import ELONGATION_THRESHOLD
from napari_fedcell.measurement.nuclei import NUCLEAR_INTENSITY_PREFIXES, Compartments, find_compartments
from napari_fedcell.measurement.shapes import (
    Columns,
    get_spacing,
    is_calibrated,
    measure_footprints,
    measure_volumes,
    select_largest_components,
)

SHAPE_MEASURES = ("area", "major_axis", "minor_axis", "spindle_index")
OUTLINE_MEASURES = ("perimeter", "circularity", "solidity", "feret_max", "feret_min", "length", "width")
_LENGTH_MEASURES = ("major_axis", "minor_axis", "perimeter", "feret_max", "feret_min", "length", "width")
_SPEED_MEASURES = ("speed", "drift_corrected_speed")
_MOTION_MEASURES = ("displacement", "path_length", *_SPEED_MEASURES)
_UNIT_POWERS = dict.fromkeys((*_LENGTH_MEASURES, *_MOTION_MEASURES), "") | {
    "area": "²",
    "nucleus_area": "²",
    "volume": "³",
}


def measure_cells(
    labels: Pixels,
    *,
    name: str = "image",
    pixel_size: Mapping[str, float] | None = None,
    axes: str = "YX",
    image: Image | None = None,
    nuclei: Pixels | None = None,
    elongation_threshold: float = ELONGATION_THRESHOLD,
    has_outlines: bool = True,
    is_converted: bool = False,
) -> pd.DataFrame:
    """Measure every cell of a label array.

    Parameters
    ----------
    labels
        Integer labels or a binary mask, with 0 as the background.
    name
        The value of the `image` column.
    pixel_size
        µm by axis. Without "Y" and "X", lengths are in pixels.
    axes
        The axes of `labels`: YX, TYX, ZYX or TZYX.
    image
        An image of the same shape, which adds each channel's intensity.
    nuclei
        Labels of the nuclei, of the same shape, which add the nuclear and cytoplasmic columns.
    elongation_threshold
        The spindle index above which a cell is elongated.
    has_outlines
        Whether the table includes `OUTLINE_MEASURES`, which need compiled kernels.
    is_converted
        Whether `labels` are known to be instance labels, even if they have a single value.

    Returns
    -------
    pandas.DataFrame
        A row for each label in each frame; docs/reference/measurements.md lists the columns.
    """
    labels = labels if is_converted else convert_to_labels(labels, axes, name)
    pixel_size = pixel_size or {}
    check_pixel_size(pixel_size)
    if image is not None:
        _check_image_shape(image, dict(zip(axes, labels.shape, strict=True)), name)
    spacing = get_spacing(pixel_size)
    if nuclei is not None:
        nuclei = convert_to_labels(nuclei, axes, f"The nuclear mask of {name}")
        if tuple(nuclei.shape) != tuple(labels.shape):
            raise FedcellError(
                f"The nuclei of {name} have shape {nuclei.shape}, and its cells {labels.shape}."
            )
    frames: Iterable[tuple[Pixels, Pixels | None]] = [(labels, nuclei)]
    if axes[0] == "T":
        frames = ((labels[t], None if nuclei is None else nuclei[t]) for t in range(labels.shape[0]))
    frame_columns = [
        _measure_frame(*frame, t, spacing, image, has_outlines) for t, frame in enumerate(frames)
    ]
    columns = {key: np.concatenate([frame[key] for frame in frame_columns]) for key in frame_columns[0]}
    columns["phenotype"] = _get_phenotypes(columns["spindle_index"], elongation_threshold)
    cell_count = len(columns["label"])
    leading_columns = {key: columns[key] for key in ("label", *SHAPE_MEASURES, "phenotype", "touches_border")}
    unit = np.full(cell_count, "um" if is_calibrated(pixel_size) else "px", object)
    return pd.DataFrame(
        {"image": np.full(cell_count, name, object), **leading_columns, "unit": unit, **columns}, copy=False
    )


def classify_phenotypes(cells: pd.DataFrame, elongation_threshold: float) -> pd.DataFrame:
    """The table with its phenotypes at another threshold."""
    return cells.assign(phenotype=_get_phenotypes(cells["spindle_index"].to_numpy(), elongation_threshold))


def concatenate_cell_tables(tables: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """One table of many images' cells. With no cells at all it still has its columns."""
    tables = list(tables)
    if non_empty_tables := [table for table in tables if len(table)]:
        return pd.concat(non_empty_tables, ignore_index=True)
    tracked_tables = [table for table in tables if "track_id" in table]
    return tracked_tables[0] if tracked_tables else measure_cells(np.zeros((1, 1), np.uint8))


def filter_border_cells(cells: pd.DataFrame, include_border: bool = False) -> pd.DataFrame:
    """The cells for shape statistics: by default not those at the border, and never a repaired mask."""
    if "repaired" in cells:
        cells = cells[~cells["repaired"].eq(True)]
    return cells if include_border else cells[~cells["touches_border"].astype(bool)]


def format_column_title(table: pd.DataFrame, column: str) -> str:
    """A column's display title, with its unit: "Mean area (µm²)"."""
    if column == "shape_cells":
        return "Cells in shape statistics"
    words = column.replace("_3d", " (3D)").replace("_", " ")
    title = words[:1].upper() + words[1:]
    unit = format_column_unit(table, column)
    return f"{title} ({unit})" if unit else title


def format_column_unit(table: pd.DataFrame, column: str) -> str:
    """Such as "µm²"; empty for a column without a unit."""
    if column == "orientation":
        return "°"
    time_unit = " or ".join(sorted(table["time_unit"].dropna().unique())) if "time_unit" in table else ""
    if column == "lifetime":
        return time_unit
    power = _UNIT_POWERS.get(column.removeprefix("mean_").removeprefix("median_"))
    if power is None or "unit" not in table:
        return ""
    unit = " or ".join(sorted(table["unit"].dropna().unique())).replace("um", "µm")
    if has_time_unit(column):
        return f"{unit}/{time_unit}" if unit and time_unit else ""
    return unit + power if unit else ""


def has_time_unit(column: str) -> bool:
    return column.removeprefix("mean_") in ("lifetime", *_SPEED_MEASURES)


def has_length_unit(column: str) -> bool:
    return column.removeprefix("mean_").removeprefix("median_") in _UNIT_POWERS


def summarise_cells(
    cells: pd.DataFrame, images: Iterable[str] | Mapping[str, int] = (), *, include_border: bool = False
) -> pd.DataFrame:
    """A row for each image and frame: cell counts and shape statistics.

    `images` names the images that get a row even without cells; a mapping gives their numbers of frames.
    """
    frames = images if isinstance(images, Mapping) else dict.fromkeys(images, 1)
    keys = ["image", "frame"]
    all_cells = cells.groupby(keys, sort=False)
    shape_cells = filter_border_cells(cells, include_border)
    shapes = shape_cells.assign(elongated=shape_cells["phenotype"] == "elongated").groupby(keys, sort=False)
    counts = {
        "cells": all_cells.size(),
        "border_cells": all_cells["touches_border"].sum(),
        "fragmented_cells": all_cells["fragmented"].sum(),
        "shape_cells": shapes.size(),
        "elongated_cells": shapes["elongated"].sum(),
    }
    if "nucleus_count" in cells:
        flags = {
            "cells_without_nucleus": cells["nucleus_count"] == 0,
            "multinucleated_cells": cells["nucleus_count"] > 1,
        }
        counts |= {key: flag.groupby([cells["image"], cells["frame"]]).sum() for key, flag in flags.items()}
    averaged_columns = [
        key
        for key in cells.select_dtypes("number")
        if key in (*SHAPE_MEASURES, *OUTLINE_MEASURES, "volume", "nucleus_area")
        or key.startswith(("mean_intensity", *NUCLEAR_INTENSITY_PREFIXES))
    ]
    averages = {"elongated_fraction": shapes["elongated"].mean()}
    averages |= {f"mean_{key.removeprefix('mean_')}": shapes[key].mean() for key in averaged_columns}
    averages |= {f"median_{key}": shapes[key].median() for key in ("area", "spindle_index")}
    expected = [(name, frame) for name, frame_count in frames.items() for frame in range(frame_count)]
    rows = pd.MultiIndex.from_tuples(list(dict.fromkeys([*expected, *counts["cells"].index])), names=keys)
    columns = {key: column.reindex(rows, fill_value=0) for key, column in counts.items()}
    columns |= {key: column.reindex(rows) for key, column in averages.items()}
    return pd.DataFrame(columns | {"unit": all_cells["unit"].first().reindex(rows)}).reset_index()


def check_elongation_threshold(threshold: float) -> None:
    if not 1 <= threshold < math.inf:
        raise FedcellError(f"The elongation threshold is a ratio of 1 or more, not {threshold}.")


def _get_phenotypes(spindle_index: np.ndarray, threshold: float) -> np.ndarray:
    check_elongation_threshold(threshold)
    return np.array(["circular", "elongated"], object)[(spindle_index > threshold).astype(int)]


def _check_image_shape(image: Image, sizes: dict[str, int], name: str) -> None:
    if any(image.get_axis_size(axis) != sizes.get(axis, 1) for axis in "TZYX"):
        raise FedcellError(
            f"The labels of {name} have shape {tuple(sizes.values())} ({''.join(sizes)}), but the image "
            f"{image.display_name} has {image.label_shape} ({image.label_axes})."
        )


def _measure_frame(
    labels: Pixels,
    nuclei: Pixels | None,
    t: int,
    spacing: np.ndarray,
    image: Image | None,
    has_outlines: bool,
) -> Columns:
    labelled_runs = encode_runs(labels)
    runs, components = select_largest_components(labelled_runs)
    cell_labels = components["label"]
    cell_count = len(cell_labels)
    columns = {
        "label": cell_labels.astype(np.uint64 if cell_labels.max(initial=0) >= 2**63 else np.int64),
        "frame": np.full(cell_count, t),
        **measure_footprints(runs, labels.shape, spacing),
        "fragmented": components["pieces"] > 1,
        "pieces": components["pieces"],
        "stray_fraction": components["stray_fraction"],
    }
    if len(labels.shape) > 2:
        columns |= measure_volumes(runs, labels.shape[0], spacing)
    compartments = None if nuclei is None else find_compartments(runs, cell_count, labelled_runs, nuclei)
    if image is not None:
        columns |= _measure_intensities(runs, cell_count, compartments, image, t)
    if has_outlines:
        columns |= _measure_outlines(runs, columns["orientation"], spacing)
    return columns | (compartments.measure_nuclei(spacing) if compartments else {})


def _measure_outlines(runs: RunLengthEncoding, orientation: np.ndarray, spacing: np.ndarray) -> Columns:
    if not len(orientation):  # an empty table does not load Numba
        return {name: np.empty(0) for name in OUTLINE_MEASURES}
    from napari_fedcell.measurement.outline_shapes import measure_outlines

    return measure_outlines(runs, orientation, spacing)


def _measure_intensities(
    runs: RunLengthEncoding, cell_count: int, compartments: Compartments | None, image: Image, t: int
) -> Columns:
    from napari_fedcell.measurement.intensity import sum_intensities

    compartment_regions = compartments.list_regions() if compartments else []
    cells, *compartment_sums = sum_intensities(image, t, [(runs, cell_count), *compartment_regions])
    statistics = {"mean": cells.means, "total": np.where(cells.pixel_counts > 0, cells.totals, np.nan)}
    columns = {
        f"{statistic}_intensity_{name}": values[channel]
        for channel, name in enumerate(image.channel_labels)
        for statistic, values in statistics.items()
    }
    if compartments:
        columns |= compartments.measure_intensities(
            [sums.means for sums in compartment_sums], image.channel_labels
        )
    return columns
