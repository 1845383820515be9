"""The Export button: every format, for one layer or for the measurements of many files."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from qtpy.QtWidgets import QWidget

from napari_fedcell.errors import FedcellError
from napari_fedcell.io.backup import Backup
from napari_fedcell.measurement.export import export, list_formats
from napari_fedcell.measurement.results import ImageLabels, Measurements
from napari_fedcell.utils.progress import ProgressCallback
from napari_fedcell.utils.text import format_count
from napari_fedcell.widgets.common import controls
from napari_fedcell.widgets.common.job_runner import JobRunner

ExportSource = Callable[[], ImageLabels | Measurements]


class ExportButton(QWidget):
    """`prepare_source` runs on the main thread; the function that it returns runs in a worker."""

    def __init__(
        self, prepare_source: Callable[[], ExportSource], job_runner: JobRunner, *, has_tracks: bool = False
    ) -> None:
        super().__init__()
        self._prepare_source = prepare_source
        self._job_runner = job_runner
        self.output_directory: Path | None = None
        self.options: dict[str, Any] = {}
        actions: dict[str, Callable[[], object]] = {"Everything": partial(self._prompt_for_directory, "all")}
        actions |= {
            entry.title: partial(self._prompt_for_directory, entry.name)
            for entry in list_formats(has_tracks=has_tracks)
        }
        self.button = controls.create_menu_button("Export…", "Tables, figures, outlines or a report", actions)
        controls.create_column(self, self.button)

    def start_export(self, output_directory: Path, format_name: str) -> None:
        try:
            load_source = self._prepare_source()
            options = self.options
        except FedcellError as error:
            return self._job_runner.show_error(error)
        self.output_directory = output_directory
        backup = Backup(output_directory)

        def write_exports(progress: ProgressCallback) -> list[Path]:
            return export(load_source(), output_directory, [format_name], progress, backup=backup, **options)

        def report_files(files: list[Path]) -> None:
            description = files[0].name if len(files) == 1 else format_count(len(files), "file")
            self._job_runner.show_message(
                " ".join([f"Wrote {description} into {output_directory}.", *backup.describe_location()])
            )

        self._job_runner.start_job(write_exports, report_files, message="Exporting…")

    def _prompt_for_directory(self, format_name: str) -> None:
        if output_directory := controls.prompt_for_directory(
            self, "Choose the output directory", self.output_directory
        ):
            self.start_export(output_directory, format_name)
