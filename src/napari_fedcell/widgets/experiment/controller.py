"""The results of an experiment: its tables and figures, which follow every edit of the review."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from napari_fedcell.errors import FedcellError
from napari_fedcell.measurement import REPLICATE_COLUMN
from napari_fedcell.measurement.conditions import DEFAULT_MEASURE
from napari_fedcell.measurement.manifest import ExportManifest
from napari_fedcell.measurement.results import Measurements
from napari_fedcell.measurement.tracks import TRACK_MEASURES
from napari_fedcell.utils.progress import ProgressCallback, ignore_progress
from napari_fedcell.widgets.common.comparison_plot import ComparisonResult, plot_measurements
from napari_fedcell.widgets.common.job_runner import JobRunner

if TYPE_CHECKING:
    from napari_fedcell.batch.results import BatchResult

SINGLE_CONDITION_HINT = "The design has one condition, so nothing is compared."


@dataclass(frozen=True)
class PlotPoint:
    """`cell` is the frame and label; None where a point is a whole image."""

    image_name: str
    cell: tuple[int, int] | None


class ResultsController:
    """`on_changed` receives each new result, or None when the previous one is outdated."""

    def __init__(self, jobs: JobRunner, on_changed: Callable[[ComparisonResult | None], None]) -> None:
        self._jobs = jobs
        self._on_changed = on_changed
        self.output_directory: Path | None = None
        self.measure = DEFAULT_MEASURE
        self.replicate = REPLICATE_COLUMN
        self.result: ComparisonResult | None = None

    def load_results(self, output_directory: Path | None, batch: "BatchResult | None" = None) -> None:
        """Plot a batch's results as they were last compared."""
        self.output_directory = output_directory
        self._show_result(None)
        if output_directory is None:
            return
        from napari_fedcell.batch.review import has_outdated_tables

        record = ExportManifest(output_directory).record
        self.measure = record.compare_by
        self.replicate = record.replicate
        if batch is not None:
            self._start_plotting(lambda _: batch.collect_measurements())
        elif has_outdated_tables(output_directory):
            self.update_results()
        else:
            self._start_plotting(self.create_export_source())

    def update_results(self) -> None:
        """Measure again, rewrite the tables and figures, and plot."""
        from napari_fedcell.batch.review import update_results

        if self.output_directory is not None:
            self._show_result(None)
            self._start_plotting(
                partial(
                    update_results, self.output_directory, compare_by=self.measure, replicate=self.replicate
                )
            )

    def select_comparison(self, measure: str, replicate: str) -> None:
        self.measure = measure
        self.replicate = replicate
        self.update_results()

    def create_export_source(self) -> Callable[..., Measurements]:
        """The source measures again, since the files may have changed after they were plotted."""
        if (output_directory := self.output_directory) is None:
            raise FedcellError("There are no results yet. Run the batch first.")
        return partial(_measure_results, output_directory)

    def find_point(self, x: float, y: float) -> PlotPoint | None:
        """The cell or image at (`x`, `y`), which are fractions of the figure from its top left corner."""
        superplot = self.result.superplot if self.result else None
        row = superplot.find_point(x, y) if superplot else None
        if self.result is None or row is None:
            return None
        if self.result.measure in TRACK_MEASURES:  # the point is a track, which leads to its first cell
            cells = self.result.measurements.cells
            row = cells[(cells["image"] == row["image"]) & (cells["track_id"] == row["label"])].iloc[0]
        cell = None if pd.isna(row["label"]) else (int(row["frame"]), int(row["label"]))
        return PlotPoint(row["image"], cell)

    def _start_plotting(self, get_measurements: Callable[[ProgressCallback], Measurements]) -> None:
        plot = partial(
            plot_measurements, measure=self.measure, replicate=self.replicate, hint=SINGLE_CONDITION_HINT
        )
        self._jobs.start_job(
            lambda progress: plot(get_measurements(progress)), self._show_result, message="Measuring…"
        )

    def _show_result(self, result: ComparisonResult | None) -> None:
        if result is None:
            self._jobs.cancel_job()
        else:
            self.measure = result.measure
        self.result = result
        self._on_changed(result)


def _measure_results(output_directory: Path, progress: ProgressCallback = ignore_progress) -> Measurements:
    from napari_fedcell.batch.review import measure_results

    return measure_results(output_directory, progress)
