"""The design of an experiment before anything runs: its preview, and edits of single values."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from napari_fedcell.batch.run_record import RUN_FILE_NAME
from napari_fedcell.errors import FedcellError
from napari_fedcell.io.provenance import STATE_DIRECTORY_NAME
from napari_fedcell.io.tables import write_table
from napari_fedcell.measurement.design.table import DesignRow, read_design_table
from napari_fedcell.widgets.common.job_runner import JobRunner
from napari_fedcell.widgets.segment.batch_controller import RESULTS_DIRECTORY_NAME

if TYPE_CHECKING:
    from napari_fedcell.measurement.design_preview import DesignPreview

EDITED_DESIGN_NAME = "edited_design.csv"


@dataclass(frozen=True)
class DesignOptions:
    """The values of the design form."""

    input_directory: Path | None = None
    results_directory: Path | None = None
    recursive: bool = False
    pattern: str = ""
    design_path: Path | None = None

    def get_input_directory(self) -> Path:
        if self.input_directory is None:
            raise FedcellError("The Images field is empty. Choose the input directory first.")
        return self.input_directory

    def get_output_directory(self) -> Path:
        return self.results_directory or self.get_input_directory() / RESULTS_DIRECTORY_NAME


class DesignController:
    def __init__(self, jobs: JobRunner, on_changed: Callable[[], None]) -> None:
        self._jobs = jobs
        self._on_changed = on_changed
        self.options = DesignOptions()
        self.preview: DesignPreview | None = None

    def open_directories(self, input_directory: Path | None, results_directory: Path | None) -> None:
        """Preview a directory, with the design options that its results were made with."""
        from napari_fedcell.measurement.design.storage import DesignRecord

        options = DesignOptions(input_directory, results_directory)
        self.set_options(DesignOptions())
        if input_directory is None:
            return
        output_directory = options.get_output_directory()
        try:
            record = DesignRecord.load_directory(output_directory)
            design_path = _restore_design_file(output_directory, record.rows)
        except FedcellError as error:
            return self._jobs.show_error(error)
        self.set_options(
            replace(
                options,
                recursive=any(location.is_recursive for location in record.locations.values()),
                pattern=record.pattern,
                design_path=design_path,
            )
        )

    def set_options(self, options: DesignOptions) -> None:
        self.options = options
        self.preview = None
        self._on_changed()
        if options.input_directory is not None:
            self._jobs.start_job(
                lambda _: _create_preview(options), self._show_preview, message="Reading the file names…"
            )

    def apply_suggestion(self) -> None:
        if self.preview and self.preview.suggested_pattern:
            self.set_options(replace(self.options, pattern=self.preview.suggested_pattern))

    def edit_value(self, row: int, column: str, text: str) -> None:
        """Change one value. The table is saved with the results at once, and becomes the design file."""
        from napari_fedcell.measurement.design_preview import write_design_table

        if self.preview is None or self.preview.table.at[row, column] == text.strip():
            return
        table = self.preview.table.copy()
        table.at[row, column] = text.strip()
        path = self.options.get_output_directory() / EDITED_DESIGN_NAME
        try:
            write_design_table(path, table)
        except FedcellError as error:
            return self._jobs.show_error(error)
        options = replace(self.options, design_path=path)
        self.options = options
        self.preview = replace(self.preview, table=table)
        self._jobs.start_job(lambda _: _create_preview(options), self._show_preview, message="")

    def _show_preview(self, preview: "DesignPreview") -> None:
        self.preview = preview
        self._on_changed()


def _restore_design_file(output_directory: Path, stored_rows: list[DesignRow]) -> Path | None:
    """The edited table if it is in use or newer than the last batch, or else a copy of the batch's table."""
    edited_path = output_directory / EDITED_DESIGN_NAME
    run_path = output_directory / RUN_FILE_NAME
    if edited_path.is_file():
        is_newer = not run_path.is_file() or edited_path.stat().st_mtime_ns > run_path.stat().st_mtime_ns
        if is_newer or read_design_table(edited_path) == stored_rows:
            return edited_path
    if not stored_rows:
        return None
    path = output_directory / STATE_DIRECTORY_NAME / "stored_design.csv"
    write_table(path, pd.DataFrame(stored_rows).fillna(""))
    return path


def _create_preview(options: DesignOptions) -> "DesignPreview":
    from napari_fedcell.measurement.design_preview import preview_design

    directory = options.get_input_directory()
    preview = preview_design(
        [directory], recursive=options.recursive, pattern=options.pattern or None, design=options.design_path
    )
    if preview.table.empty:
        advice = "" if options.recursive else " Tick 'Search subfolders' if they are in subdirectories."
        raise FedcellError(f"There are no images in {directory}.{advice}")
    return preview
