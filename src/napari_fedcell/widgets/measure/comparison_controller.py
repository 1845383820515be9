"""Measures directories of masks, each a condition, and plots their comparison."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from napari_fedcell.errors import FedcellError
from napari_fedcell.measurement.conditions import (
    DEFAULT_MEASURE,
    get_unique_directory_names,
)
from napari_fedcell.measurement.mask_files import measure_files
from napari_fedcell.measurement.results import Measurements
from napari_fedcell.utils.progress import ProgressCallback, ignore_progress
from napari_fedcell.widgets.common.comparison_plot import (
    MAX_DISPLAYED_FAILURES,
    ComparisonResult,
    plot_measurements,
)
from napari_fedcell.widgets.common.job_runner import JobRunner
from napari_fedcell.widgets.measure.controller import MeasureOptions
from napari_fedcell.widgets.segment.batch_controller import RESULTS_DIRECTORY_NAME

SINGLE_CONDITION_HINT = "Add another folder to compare with it."


class ComparisonController:
    """`on_changed` receives each new result, or None when the previous one is outdated."""

    def __init__(self, jobs: JobRunner, on_changed: Callable[[ComparisonResult | None], None]) -> None:
        self._jobs = jobs
        self._on_changed = on_changed
        self._options = MeasureOptions()
        self._measure = DEFAULT_MEASURE
        self.directories: list[Path] = []
        self.result: ComparisonResult | None = None

    def compare_directories(self, directories: list[Path]) -> None:
        """One directory gives a histogram, and several a comparison with the first."""
        self.directories = directories
        self.result = None
        self._on_changed(None)
        if directories:
            self._start_plotting()
        else:
            self._jobs.cancel_job()
            self._jobs.show_message("")

    def add_directory(self, directory: Path) -> None:
        if directory not in self.directories:
            self.compare_directories([*self.directories, directory])

    def set_options(self, options: MeasureOptions) -> None:
        self._options = options
        self.compare_directories(self.directories)

    def select_measure(self, measure: str) -> None:
        self._measure = measure
        self._start_plotting()

    def create_export_source(self) -> Callable[[], Measurements]:
        """The source measures again, since the files may have changed after they were plotted."""
        if self.result is None:
            raise FedcellError("Add a folder first.")
        return partial(_measure_directories, self.directories, self._options, ignore_progress)

    def _start_plotting(self) -> None:
        cached = self.result.measurements if self.result else None
        run_measurement = partial(_measure_directories, self.directories, self._options)
        measure = self._measure
        self._jobs.start_job(
            lambda progress: plot_measurements(
                cached or run_measurement(progress), measure, hint=SINGLE_CONDITION_HINT
            ),
            self._on_result,
            message="Measuring…",
        )

    def _on_result(self, result: ComparisonResult) -> None:
        self.result = result
        self._on_changed(result)
        if failures := result.measurements.failures:
            self._jobs.show_error(
                "\n".join([f"Left out: {len(failures):,}.", *failures[:MAX_DISPLAYED_FAILURES]])
            )


def _measure_directories(
    directories: list[Path], options: MeasureOptions, progress: ProgressCallback
) -> Measurements:
    """For a directory with batch results, measure those, and name the condition after the directory."""
    directories = [directory.resolve() for directory in directories]
    mask_directories = [
        directory / RESULTS_DIRECTORY_NAME if (directory / RESULTS_DIRECTORY_NAME).is_dir() else directory
        for directory in directories
    ]
    measurements = measure_files(mask_directories, progress=progress, **asdict(options))
    if not measurements.has_conditions:
        return measurements
    mask_names = get_unique_directory_names(mask_directories).values()
    short_names = dict(zip(mask_names, get_unique_directory_names(directories).values(), strict=False))
    conditions = {image: short_names.get(name, name) for image, name in measurements.conditions.items()}
    reference = measurements.reference
    return replace(
        measurements,
        reference=reference and short_names.get(reference, reference),
        conditions=conditions,
        cells=measurements.cells.assign(condition=measurements.cells["image"].map(conditions)),
    )
