"""Filters that remove debris from the tables, by the range of a column."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import pandas as pd

from napari_fedcell.errors import FedcellError
from napari_fedcell.measurement.morphology import format_column_unit, has_length_unit
from napari_fedcell.measurement.results import Measurements
from napari_fedcell.utils.text import format_count


@dataclass(frozen=True)
class CellFilter:
    """Retains the cells whose `column` is from `minimum` to `maximum`, both included."""

    column: str
    minimum: float
    maximum: float

    def format_range(self, unit_suffix: str = "") -> str:
        if self.minimum == self.maximum:
            return f"{self.column} = {self.minimum:.10g}{unit_suffix}"
        bounds = {"≥": self.minimum, "≤": self.maximum}
        phrases = [
            f"{sign} {bound:.10g}{unit_suffix}" for sign, bound in bounds.items() if math.isfinite(bound)
        ]
        return f"{self.column} {' and '.join(phrases)}"

    def get_reasons(self, cells: pd.DataFrame) -> pd.Series:
        """Why each cell is removed; null for those that are retained."""
        values = cells[self.column]
        reasons = pd.Series(None, cells.index, object)
        reasons[values < self.minimum] = f"{self.column} < {self.minimum:.10g}"
        reasons[values > self.maximum] = f"{self.column} > {self.maximum:.10g}"
        reasons[values.isna()] = f"{self.column} is empty"
        return reasons


def parse_filters(texts: Iterable[str]) -> list[CellFilter]:
    """Read "COLUMN=MIN:MAX", in which one bound may be blank, or "COLUMN=VALUE". Skip empty texts."""
    return [_parse_filter(text) for text in texts if text]


def apply_filters(measurements: Measurements, filters: Sequence[CellFilter]) -> Measurements:
    """Move the cells that fail a filter to `removed_cells`, and state the filters in the methods text."""
    if not filters or measurements.cells.empty:
        return measurements
    cells = measurements.cells
    for cell_filter in filters:
        _check_column(cells, cell_filter.column)
        measurements = measurements.remove_cells(cell_filter.get_reasons(measurements.cells))
    ranges = "; ".join(item.format_range(_format_unit(cells, item.column)) for item in filters)
    return replace(measurements, methods_text=f"{measurements.methods_text} Cells were retained if {ranges}.")


def describe_removed_cells(measurements: Measurements) -> list[str]:
    """A line for each reason, with the number of cells in each condition."""
    lines = []
    for reason, rows in measurements.count_removed_cells().groupby("reason", sort=False):
        line = f"Removed {format_count(int(rows['cells'].sum()), 'cell')} ({reason})"
        if measurements.has_conditions:
            counts = dict.fromkeys(measurements.conditions.values(), 0)
            counts.update(zip(rows["condition"], rows["cells"], strict=True))
            line += ": " + ", ".join(f"{count:,} in {condition}" for condition, count in counts.items())
        lines.append(line)
    return lines


def _parse_filter(text: str) -> CellFilter:
    column, _, bounds = text.rpartition("=")
    lower, separator, upper = (part.strip() for part in bounds.partition(":"))
    error = FedcellError(
        f"The filter '{text}' is not COLUMN=MIN:MAX with MIN at most MAX. "
        "Examples: area=50:2000, mean_intensity_GFP=100: and nucleus_count=1."
    )
    try:
        minimum = float(lower or "-inf")
        maximum = float(upper or "inf") if separator else minimum
    except ValueError:
        raise error from None
    is_bounded = math.isfinite(minimum) or math.isfinite(maximum)
    if not column.strip() or column.endswith(("<", ">")) or not is_bounded or not minimum <= maximum:
        raise error
    return CellFilter(column.strip(), minimum, maximum)


def _check_column(cells: pd.DataFrame, column: str) -> None:
    choices = list(cells.select_dtypes("number"))
    if column not in choices:
        hint = (
            " The nuclear columns need NAME_nuclei.tif, from --nuclei." if column.startswith("nucle") else ""
        )
        raise FedcellError(f"Cannot filter by '{column}'.{hint} Choose from: {', '.join(choices)}.")
    if has_length_unit(column) and cells["unit"].nunique() > 1:
        uncalibrated = cells.loc[cells["unit"] == "px", "image"].iloc[0]
        raise FedcellError(
            f"Cannot filter by {column}: some images are measured in µm and others, such as {uncalibrated}, "
            "in pixels. Give the pixel size."
        )


def _format_unit(cells: pd.DataFrame, column: str) -> str:
    unit = format_column_unit(cells, column)
    return f" {unit}" if unit else ""
