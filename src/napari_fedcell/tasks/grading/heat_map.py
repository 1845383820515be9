"""The grades of a slide's tiles, as a table, a figure and napari's layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from napari_fedcell.io.tables import write_table
from napari_fedcell.reporting.figures import save_figure
from napari_fedcell.tasks.grading.slides import SlideTiling
from napari_fedcell.tasks.prediction import RESEARCH_DISCLAIMER, LayerDataTuple

HEAT_MAP_SUFFIX = "_grades"
OVERLAY_OPACITY = 0.55


@dataclass(frozen=True, eq=False)
class HeatMap:
    name: str
    classes: Sequence[str]
    tiling: SlideTiling
    probabilities: np.ndarray
    """(tiles, classes); NaN for a tile that was excluded."""
    defects: Sequence[str]

    @property
    def is_graded(self) -> np.ndarray:
        return ~np.isnan(self.probabilities[:, 0])

    def compute_summary(self) -> dict[str, object]:
        """The grade of the whole is the class with the highest mean probability."""
        means = self.probabilities[self.is_graded].mean(0)
        counts = {"tiles": int(self.is_graded.sum()), "tiles_left_out": int((~self.is_graded).sum())}
        probability_columns = {
            f"p({name})": float(mean) for name, mean in zip(self.classes, means, strict=True)
        }
        return {"grade": self.classes[means.argmax()]} | counts | probability_columns

    def build_tile_table(self) -> pd.DataFrame:
        corners = self.tiling.tile_positions * self.tiling.tile_shape
        height, width = self.tiling.tile_shape
        grades = np.where(self.is_graded, np.array(self.classes)[self.probabilities.argmax(1)], "")
        bounds = {"x": corners[:, 1], "y": corners[:, 0], "width": width, "height": height}
        probability_columns = {
            f"p({name})": column for name, column in zip(self.classes, self.probabilities.T, strict=True)
        }
        return pd.DataFrame(bounds | {"grade": grades} | probability_columns | {"left_out": self.defects})

    def create_writers(self) -> dict[str, Callable[[Path], None]]:
        """A single tile needs no map."""
        table = {f"{self.name}_tiles.csv": lambda path: write_table(path, self.build_tile_table())}
        figure = {f"{self.name}{HEAT_MAP_SUFFIX}.png": lambda path: save_figure(self._plot_figure(), path)}
        return table | figure if len(self.probabilities) > 1 else table

    def create_layers(self) -> list[LayerDataTuple]:
        tiling = self.tiling
        unit = self.tiling.pixel_size or 1.0

        def get_placement(size: np.ndarray) -> dict[str, object]:
            units = ("µm" if tiling.pixel_size else "px",) * 2
            return {"scale": size * unit, "translate": (size - 1) / 2 * unit, "units": units}

        tile_options = get_placement(np.array(tiling.tile_shape)) | {"opacity": OVERLAY_OPACITY}
        overview_options = get_placement(np.divide(tiling.shape, tiling.overview.shape[:2]))
        probability_options = {
            "colormap": "inferno",
            "contrast_limits": (0, 1),
            "visible": False,
        } | tile_options
        colours = {None: np.zeros(4)} | dict(enumerate(self._get_colours(), 1))
        features = pd.DataFrame({"index": range(1, len(self.classes) + 1), "grade": self.classes})
        grades = {"name": f"{self.name} grades", "colormap": colours, "features": features} | tile_options
        return [
            (tiling.overview, {"name": self.name, "rgb": True} | overview_options, "image"),
            *(
                (
                    self._scatter_to_grid(column, np.nan),
                    {"name": f"{self.name} p({name})"} | probability_options,
                    "image",
                )
                for name, column in zip(self.classes, self.probabilities.T, strict=True)
            ),
            (self._build_grade_labels(), grades, "labels"),
        ]

    def create_legend(self) -> dict[str, str]:
        return dict(zip(self.classes, map(to_hex, self._get_colours()), strict=True))

    def _build_grade_labels(self) -> np.ndarray:
        """Classes count from 1."""
        return self._scatter_to_grid((self.probabilities.argmax(1) + 1) * self.is_graded, 0)

    def _scatter_to_grid(self, values: np.ndarray, fill_value: float) -> np.ndarray:
        grid = np.full(self.tiling.grid_shape, fill_value, values.dtype)
        grid[*self.tiling.tile_positions.T] = values
        return grid

    def _get_colours(self) -> np.ndarray:
        return matplotlib.colormaps["turbo"](np.linspace(0.15, 0.9, len(self.classes)))

    def _plot_figure(self) -> Figure:
        height, width = self.tiling.shape
        bottom, right = np.multiply(self.tiling.grid_shape, self.tiling.tile_shape)
        figure = Figure((7, 5), layout="constrained")
        axes = figure.add_subplot(xlabel=RESEARCH_DISCLAIMER, xticks=(), yticks=())
        colours = np.vstack([(0, 0, 0, 0), self._get_colours() * (1, 1, 1, OVERLAY_OPACITY)])
        axes.imshow(self.tiling.overview, extent=(0, width, height, 0))
        axes.imshow(
            colours[self._build_grade_labels()], extent=(0, right, bottom, 0), interpolation="nearest"
        )
        axes.set(xlim=(0, width), ylim=(height, 0))
        names = [name.replace("$", r"\$") for name in self.classes]
        figure.legend(
            [Patch(color=colour) for colour in self._get_colours()], names, loc="outside right upper"
        )
        return figure
