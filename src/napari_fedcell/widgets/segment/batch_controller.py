"""The state and decisions of batch segmentation in the Segment panel. It imports neither Qt nor napari."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from napari_fedcell.errors import FedcellError
from napari_fedcell.measurement import ELONGATION_THRESHOLD
from napari_fedcell.models.store import load_model
from napari_fedcell.segmentation.settings import SegmentSettings
from napari_fedcell.utils.progress import ProgressCallback
from napari_fedcell.utils.text import format_count
from napari_fedcell.widgets.common.job_runner import JobRunner

if TYPE_CHECKING:
    from napari_fedcell.batch.results import BatchResult
    from napari_fedcell.measurement.results import Measurements

MAX_DISPLAYED_FAILURES = 5
RESULTS_DIRECTORY_NAME = "fedcell-results"
REPLACE_MODEL_LABEL = "Change the model of earlier results"


@dataclass(frozen=True)
class BatchOptions:
    """The values of the batch form. `pixel_size` is in µm. `segment_files` describes the others."""

    input_directory: Path | None
    output_directory: Path | None = None
    axes: str | None = None
    pixel_size: float | None = None
    replace_model: bool = False
    recursive: bool = False
    pattern: str | None = None
    design: str | Path | None = None
    nuclei: bool = False
    track: bool = False
    frame_interval: float | None = None
    filters: tuple[str, ...] = ()
    elongation_threshold: float = ELONGATION_THRESHOLD


class BatchController:
    def __init__(
        self,
        job_runner: JobRunner,
        get_model_name: Callable[[], str],
        get_settings: Callable[[], SegmentSettings],
        on_result: Callable[["BatchResult"], None],
    ) -> None:
        self.result: BatchResult | None = None
        self.is_incomplete = False  # a batch has started and has not returned a result
        self._job_runner = job_runner
        self._get_model_name = get_model_name
        self._get_settings = get_settings
        self._on_result = on_result
        self._suggested_directory: Path | None = None

    def choose_input_directory(self, current: Path | None, suggested: Path) -> Path | None:
        """Return `suggested`, or `current` if the user entered it or a batch is running."""
        if self._job_runner.is_busy or current not in (None, self._suggested_directory):
            return current
        self._suggested_directory = suggested
        return suggested

    def start_batch(self, options: BatchOptions) -> None:
        try:
            if (input_directory := options.input_directory) is None:
                raise FedcellError("The Images field is empty. Choose the input directory first.")
            model_name = self._get_model_name()
            settings = self._get_settings()
        except FedcellError as error:
            return self._job_runner.show_error(error)
        output_directory = options.output_directory or input_directory / RESULTS_DIRECTORY_NAME

        def run_batch(progress: ProgressCallback) -> tuple["BatchResult", bool]:
            from napari_fedcell.batch.model_selection import load_batch_model
            from napari_fedcell.batch.runner import segment_files

            batch_model = (
                None if options.replace_model else load_batch_model([input_directory], output_directory)
            )
            model = batch_model or load_model(model_name, progress)
            result = segment_files(
                [input_directory],
                output_directory,
                model,
                settings,
                axes=options.axes,
                pixel_size=options.pixel_size,
                elongation_threshold=options.elongation_threshold,
                recursive=options.recursive,
                pattern=options.pattern,
                design=options.design,
                nuclei=options.nuclei,
                track=options.track,
                frame_interval=options.frame_interval,
                filters=options.filters,
                progress=progress,
            )
            return result, batch_model is not None and model.info.name != model_name

        self.is_incomplete = True
        self._job_runner.start_job(run_batch, lambda returned: self._report_result(*returned))

    def measure_results(self) -> "Measurements":
        """Measure the output directory again, because masks or images may have changed after the batch."""
        from napari_fedcell.measurement.mask_files import measure_files

        if (result := self.result) is None:
            raise FedcellError("There are no batch results to export. Run a batch first.")
        measurements = measure_files([result.output_directory])
        return replace(measurements, failures=[*map(str, result.failures), *measurements.failures])

    def _report_result(self, result: "BatchResult", has_other_model: bool) -> None:
        self.result = result
        self.is_incomplete = False
        self._on_result(result)
        lines = result.format_summary()
        if has_other_model:
            lines.append(
                f"The batch kept its model, {result.model.info.name}. To use the model above, "
                f"tick '{REPLACE_MODEL_LABEL}'."
            )
        if not result.failures:
            return self._job_runner.show_message("\n".join(lines))
        hint = " run.json lists them all." if result.images else ""
        lines.append(f"{format_count(len(result.failures), 'file')} failed.{hint}")
        lines += map(str, result.failures[:MAX_DISPLAYED_FAILURES])
        self._job_runner.show_error("\n".join(lines))
