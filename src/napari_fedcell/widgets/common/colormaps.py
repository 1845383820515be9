"""Colormaps that encode a measurement of each cell."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from napari.utils.colormaps import CyclicLabelColormap, DirectLabelColormap, ensure_colormap

from napari_fedcell.widgets.common.colours import (
    CIRCULAR_COLOUR,
    COLOUR_LEVEL_COUNT,
    ELONGATED_COLOUR,
    PHENOTYPE_COLUMN,
    SPINDLE_INDEX_COLUMN,
    UNMEASURED_COLOUR,
)

if TYPE_CHECKING:
    import pandas as pd

RESERVED_LABEL_COUNT = 1024  # for cells that are drawn before the next measurement
HISTOGRAM_BIN_COUNT = 30


@dataclass(frozen=True)
class ColourScale:
    """Maps the values of one column onto colours."""

    column: str
    low: float
    high: float
    threshold: float
    by_phenotype: bool

    @classmethod
    def from_table(cls, table: "pd.DataFrame", colour_by: str, threshold: float) -> "ColourScale":
        """The spindle index has one scale for every image, so that their colours can be compared."""
        if colour_by in (PHENOTYPE_COLUMN, SPINDLE_INDEX_COLUMN):
            return cls(
                SPINDLE_INDEX_COLUMN, 1.0, max(6.0, 1.5 * threshold), threshold, colour_by == PHENOTYPE_COLUMN
            )
        values = table[colour_by].to_numpy(float)
        values = values[np.isfinite(values)]
        low, high = np.percentile(values, (0, 99)) if values.size else (0, 1)
        return cls(colour_by, float(low), float(high if high > low else low + 1), threshold, False)

    def map_colours(self, values: np.ndarray) -> np.ndarray:
        """Map (N,) values to (N, 4) RGBA colours."""
        if self.by_phenotype:
            colours = np.where((values > self.threshold)[:, np.newaxis], ELONGATED_COLOUR, CIRCULAR_COLOUR)
        else:
            # An outline is visible on both dark and grey images only at full brightness.
            palette = ensure_colormap("plasma").map(np.linspace(0.35, 1, COLOUR_LEVEL_COUNT))
            palette[:, :3] /= palette[:, :3].max(axis=1, keepdims=True)
            colours = palette[
                np.round(np.nan_to_num(self.normalise_values(values)) * (COLOUR_LEVEL_COUNT - 1)).astype(int)
            ]
        colours[~np.isfinite(values)] = UNMEASURED_COLOUR
        return colours

    def normalise_values(self, values: np.ndarray | float) -> np.ndarray:
        return np.clip((values - self.low) / (self.high - self.low), 0, 1)

    def compute_histogram(self, table: "pd.DataFrame") -> tuple[np.ndarray, np.ndarray]:
        """Return bin counts and bin colours. The last bin includes values above `high`."""
        fractions = self.normalise_values(table[self.column].to_numpy(float))
        counts, edges = np.histogram(fractions[np.isfinite(fractions)], HISTOGRAM_BIN_COUNT, (0, 1))
        return counts, self.map_colours(self.low + (self.high - self.low) * (edges[:-1] + edges[1:]) / 2)


def create_label_colormap(labels: np.ndarray, colours: np.ndarray) -> Any:
    """Map `labels` to `colours`. A lookup table is much faster to build than a direct colormap."""
    max_label = int(labels.max(initial=0))
    if max_label >= 2**16:
        colours_by_label = dict(zip(labels.tolist(), colours, strict=True))
        return DirectLabelColormap(
            color_dict={None: np.array(UNMEASURED_COLOUR), 0: np.zeros(4), **colours_by_label}
        )
    lookup_table = np.full((min(max_label + RESERVED_LABEL_COUNT, 2**16), 4), UNMEASURED_COLOUR, np.float32)
    lookup_table[labels] = colours
    lookup_table[0] = 0
    return CyclicLabelColormap(colors=lookup_table)
