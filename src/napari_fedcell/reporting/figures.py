"""Overlays and plots. Figures are made without pyplot, so that any thread can draw them."""

import io
import math
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import hsv_to_rgb, to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from napari_fedcell.errors import FedcellError
from napari_fedcell.image.lazy_array import iter_row_bands
from napari_fedcell.measurement import ELONGATION_THRESHOLD, GOLDEN_RATIO_CONJUGATE
from napari_fedcell.measurement.morphology import filter_border_cells, format_column_title
from napari_fedcell.measurement.results import ImageLabels
from napari_fedcell.utils.storage import write_bytes
from napari_fedcell.utils.text import sanitise_text

# Okabe and Ito's blue and orange, which are distinguishable with any common colour blindness.
PHENOTYPE_COLOURS = {"circular": "#56b4e9", "elongated": "#e69f00"}
FIGURE_FORMATS = ("png", "svg", "pdf")
# Without dates, the same results give the same files.
_METADATA: dict[str, dict[str, None]] = {"png": {}, "svg": {"Date": None}, "pdf": {"CreationDate": None}}
_FILL_OPACITY = 0.3


def render_overlay(
    plane: np.ndarray | None,
    labels: np.ndarray,
    *,
    cells: pd.DataFrame | None = None,
    colour_by: str | None = None,
) -> np.ndarray:
    """An RGB image of (Y, X) labels, tinted and outlined over a grey (Y, X) or (channel, Y, X) plane.

    Each label has its own colour, or the colour of its value in the column `colour_by` of `cells`.
    """
    labels = np.asarray(labels)
    rgb = np.zeros((*labels.shape, 3), np.uint8)
    if plane is not None:
        rgb[:] = _convert_to_grey(np.asarray(plane).reshape(-1, *labels.shape)[0])[..., np.newaxis]
    is_edge = find_edges(labels)
    is_cell = labels != 0
    values, position = np.unique(labels[is_cell], return_inverse=True)
    colours = (255 * _get_label_colours(values, cells, colour_by)).astype(np.float32)[position]
    fill_opacity = 0.7 if plane is None else _FILL_OPACITY
    opacity = np.where(is_edge[is_cell], 1, fill_opacity).astype(np.float32)[:, np.newaxis]
    rgb[is_cell] = (opacity * colours + (1 - opacity) * rgb[is_cell]).round()
    return rgb


def find_edges(labels: np.ndarray) -> np.ndarray:
    """Whether each pixel of (Y, X) labels has a neighbour with another label."""
    padded = np.pad(labels, 1, mode="edge")
    neighbours = padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]
    return np.asarray(np.any([labels != other for other in neighbours], axis=0))


def render_preview(result: ImageLabels, max_size: int, colour_by: str | None = None) -> np.ndarray:
    """The overlay of `read_preview`."""
    cells = None if result.cells is None else result.cells[result.cells["frame"] == 0]
    return render_overlay(*read_preview(result, max_size), cells=cells, colour_by=colour_by)


def read_preview(result: ImageLabels, max_size: int) -> tuple[np.ndarray | None, np.ndarray]:
    """The image and labels of the first frame and middle plane, subsampled to at most `max_size` a side."""
    shape = result.labels.shape
    z = shape[-3] // 2 if "Z" in result.axes else 0
    index = tuple({"T": 0, "Z": z}[axis] for axis in result.axes[:-2])
    step = math.ceil(max(shape[-2:]) / max_size)
    labels = []
    planes = []
    for _, rows in iter_row_bands(shape[-2:]):
        stride = np.s_[-rows.start % step :: step, ::step]
        labels.append(np.asarray(result.labels[(*index, rows)])[stride].copy())
        if result.image is not None:
            planes.append(
                result.image.plane(result.channels[:1], 0, z, (rows, slice(None)))[0][stride].copy()
            )
    return np.concatenate(planes) if planes else None, np.concatenate(labels)


def plot_histogram(
    cells: pd.DataFrame,
    column: str = "spindle_index",
    *,
    elongation_threshold: float = ELONGATION_THRESHOLD,
    include_border: bool = False,
) -> Figure:
    """The distribution of one measure, stacked by phenotype."""
    figure, axes = _create_figure()
    shape_cells = filter_border_cells(cells, include_border)
    shape_cells = shape_cells[shape_cells[column].notna()]
    values = shape_cells[column].to_numpy(float)
    is_spindle = column == "spindle_index"
    if len(values):
        bins = _compute_bin_edges(values, elongation_threshold if is_spindle else None)
        groups = {name: values[shape_cells["phenotype"] == name] for name in PHENOTYPE_COLOURS}
        labels = [f"{name} ({len(group):,})" for name, group in groups.items()]
        axes.hist(
            [*groups.values()], bins.tolist(), stacked=True, color=[*PHENOTYPE_COLOURS.values()], label=labels
        )
        figure.legend(loc="outside upper center", ncols=2, frameon=False, columnspacing=1, handlelength=1)
    else:
        axes.text(0.5, 0.5, "No cells to show", ha="center", color="0.5", transform=axes.transAxes)
    if is_spindle and len(values):
        axes.axvline(elongation_threshold, color="0.5", linestyle="--", linewidth=1)
    axes.set_xlabel(sanitise_text(format_column_title(cells, column)), parse_math=False)
    axes.set_ylabel("Cells")
    axes.yaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    return figure


def encode_figure(figure: Figure, file_format: str) -> bytes:
    """A figure as "png" (300 dpi), or as "svg" or "pdf", whose text stays editable."""
    content = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fedcell", "pdf.fonttype": 42}):
        figure.savefig(content, format=file_format, dpi=300, metadata=_METADATA[file_format])
    return content.getvalue()


def save_figure(figure: Figure, path: str | Path) -> None:
    file_format = Path(path).suffix.lower().removeprefix(".")
    if file_format not in FIGURE_FORMATS:
        raise FedcellError(f"Cannot write {path}: a figure is saved as .png, .svg or .pdf.")
    write_bytes(Path(path), encode_figure(figure, file_format))


def encode_png(rgb: np.ndarray) -> bytes:
    import imagecodecs

    return bytes(imagecodecs.png_encode(rgb, level=3))


def _create_figure() -> tuple[Figure, Axes]:
    figure = Figure((4.8, 3.4), layout="constrained")
    axes = figure.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _compute_bin_edges(values: np.ndarray, boundary: float | None) -> np.ndarray:
    """Even bins, with an edge at `boundary` so that no bar mixes the phenotypes."""
    count = int(np.clip(2 * math.sqrt(len(values)), 8, 60))
    low = values.min()
    high = values.max()
    width = (max(high, boundary or high) - min(low, boundary or low)) / count
    width = width if width > 1e-9 * abs(high) else max(abs(high), 1) / count
    origin = boundary or low
    return origin + width * np.arange(
        math.floor((low - origin) / width), math.floor((high - origin) / width) + 2
    )


def _convert_to_grey(plane: np.ndarray) -> np.ndarray:
    finite = plane[np.isfinite(plane)].astype(np.float32)
    low, high = np.percentile(finite, (0.5, 99.8)) if finite.size else (0, 0)
    high = high if high > low else finite.max(initial=low)
    scaled = (plane - low) / (high - low or 1)
    return (255 * np.nan_to_num(scaled).clip(0, 1)).astype(np.uint8)


def _get_label_colours(labels: np.ndarray, cells: pd.DataFrame | None, column: str | None) -> np.ndarray:
    if cells is None or column is None:
        hue = labels * GOLDEN_RATIO_CONJUGATE % 1
        return hsv_to_rgb(np.stack([hue, np.full_like(hue, 0.75), np.ones_like(hue)], axis=-1))
    values = cells.drop_duplicates("label").set_index("label")[column].reindex(labels)
    if column == "phenotype":
        return np.reshape([to_rgb(PHENOTYPE_COLOURS.get(name, "0.6")) for name in values], (-1, 3))
    values = values.astype(float)
    scaled = (values - values.min()) / (values.max() - values.min() or 1)
    return matplotlib.colormaps["viridis"].with_extremes(bad="0.6")(scaled.to_numpy())[:, :3]
