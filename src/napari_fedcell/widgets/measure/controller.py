"""The state and the decisions of the Measure panel: which cells are measured, with which options."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import Image
from napari_fedcell.measurement import ELONGATION_THRESHOLD
from napari_fedcell.measurement.morphology import format_column_title
from napari_fedcell.measurement.results import ImageLabels
from napari_fedcell.widgets.common.colours import PHENOTYPE_COLUMN, SPINDLE_INDEX_COLUMN
from napari_fedcell.widgets.common.job_runner import JobRunner
from napari_fedcell.widgets.common.layer_data import METADATA_KEY
from napari_fedcell.widgets.common.layer_image import ImageLayerSnapshot

if TYPE_CHECKING:
    import pandas as pd
    from napari.layers import Layer

    from napari_fedcell.widgets.common.cell_layer import CellLayer

LEADING_COLUMNS = ["label", SPINDLE_INDEX_COLUMN, PHENOTYPE_COLUMN]


@dataclass(frozen=True)
class MeasureOptions:
    """The keyword arguments of `measure_files`. `pixel_size` is in µm, and overrides the image's."""

    pixel_size: float | None = None
    elongation_threshold: float = ELONGATION_THRESHOLD
    include_border: bool = False


@dataclass(frozen=True)
class CellLocation:
    """`position` has one coordinate for each axis of the labels. It and `length` are in pixels."""

    label: int
    position: list[float]
    length: float


class MeasureController:
    def __init__(self, jobs: JobRunner) -> None:
        self._jobs = jobs
        self.cell_layer: CellLayer | None = None
        self.options = MeasureOptions()

    def set_cell_layer(self, cell_layer: "CellLayer | None") -> None:
        self.cell_layer = cell_layer
        if cell_layer is not None and cell_layer.table is None and not cell_layer.is_locked:
            cell_layer.colour_by = SPINDLE_INDEX_COLUMN
        self.set_options(self.options)

    def set_options(self, options: MeasureOptions) -> None:
        self.options = options
        if (cell_layer := self.cell_layer) is not None:
            cell_layer.pixel_size_override = options.pixel_size
            cell_layer.include_border = options.include_border
            cell_layer.set_threshold(options.elongation_threshold)
            cell_layer.start_measuring()

    def set_label_axes(self, axes: str) -> None:
        if self.cell_layer is not None:
            self.cell_layer.layer.metadata[METADATA_KEY] = axes
            self.cell_layer.start_measuring()

    def set_colour_column(self, column: str | None) -> None:
        if self.cell_layer is not None:
            self.cell_layer.set_colour_by(column)

    def attach_matching_image(self, candidates: Sequence[tuple["Layer", ImageLayerSnapshot]]) -> None:
        """Measure intensities in the first of `candidates` that has the shape of the labels."""
        if (cell_layer := self.cell_layer) is None:
            return
        shape = tuple(cell_layer.labels.shape)

        def find_image(_: object) -> "tuple[Image, Layer] | None":
            for layer, snapshot in candidates:
                if set(shape) <= set(snapshot.pixels.shape):
                    image = snapshot.read_image()
                    if image.label_shape == shape:
                        return image, layer
            return None

        def attach_image(match: "tuple[Image, Layer] | None") -> None:
            if match is not None:
                image, layer = match
                cell_layer.layer.metadata.setdefault(METADATA_KEY, image.label_axes)
                cell_layer.set_image(image, layer)
                cell_layer.start_measuring()

        self._jobs.start_job(find_image, attach_image, message="")

    def locate_cell(self, row_index: int) -> CellLocation | None:
        cell_layer = self.cell_layer
        if cell_layer is None or cell_layer.table is None:
            return None
        row = cell_layer.table.iloc[row_index]
        position = [row["frame" if axis == "T" else f"centroid_{axis.lower()}"] for axis in cell_layer.axes]
        return CellLocation(
            int(row["label"]), position, row["major_axis"] / cell_layer.pixel_size.get("X", 1)
        )

    def create_export_source(self) -> Callable[[], ImageLabels]:
        if self.cell_layer is None:
            raise FedcellError("There are no cells to export.")
        return self.cell_layer.create_snapshot()


def list_table_columns(table: "pd.DataFrame", axes: str) -> list[str]:
    """The displayed columns, in order."""
    leading = ["frame", *LEADING_COLUMNS] if axes[0] == "T" else LEADING_COLUMNS
    return leading + [column for column in table if column not in (*leading, "frame", "image", "unit")]


def get_colour_choices(table: "pd.DataFrame", axes: str) -> dict[str, str | None]:
    """The columns that cells can be coloured by, keyed by title."""
    float_columns = [column for column in list_table_columns(table, axes) if table[column].dtype.kind == "f"]
    choices: dict[str, str | None] = {"A colour for each cell": None}
    for column in (SPINDLE_INDEX_COLUMN, PHENOTYPE_COLUMN, *float_columns):
        choices[format_column_title(table.head(1), column)] = column
    return choices
