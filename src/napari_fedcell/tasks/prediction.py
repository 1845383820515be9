"""Applying a task's model to new files, for `fedcell predict` and its panel."""

import filecmp
import logging
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from napari_fedcell.errors import FedcellError
from napari_fedcell.io.backup import Backup
from napari_fedcell.io.provenance import compute_file_digest
from napari_fedcell.io.tables import write_table
from napari_fedcell.models.model import Model
from napari_fedcell.tasks.base import Task
from napari_fedcell.tasks.registry import get_task_name, load_task
from napari_fedcell.utils.progress import Progress, ProgressCallback, ignore_progress
from napari_fedcell.utils.storage import Settings, VersionedRecord, get_size_and_mtime
from napari_fedcell.utils.text import normalise_name
from napari_fedcell.utils.versions import get_installed_versions

RUN_FILE_NAME = "predictions.json"
PREDICTIONS_FILE_NAME = "predictions.csv"
SAVE_INTERVAL_SECONDS = 1.0
RESEARCH_DISCLAIMER = "For research, not diagnosis."
LayerDataTuple = tuple[np.ndarray, dict[str, Any], str]
"""napari's (data, options, layer type)."""
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prediction:
    """The result for one input file."""

    table_row: dict[str, Any]
    """Its columns in predictions.csv."""
    summary: str
    create_layers: Callable[[], list[LayerDataTuple]]
    writers: dict[str, Callable[[Path], None]]
    """A function that writes each output file, by file name."""
    legend: dict[str, str] = field(default_factory=dict)
    """The colour of each class in the layers."""

    def write_files(self, directory: Path) -> None:
        """No file is replaced, since a user may have drawn or corrected it."""
        if conflicts := [name for name in self.writers if self._has_different_content(directory / name)]:
            raise FedcellError(f"{directory / conflicts[0]} exists. Delete it, or choose another directory.")
        for name, write in self.writers.items():
            write(directory / name)

    def _has_different_content(self, path: Path) -> bool:
        """A killed run may have written an identical file without recording it."""
        if not path.exists():
            return False
        with tempfile.TemporaryDirectory() as temporary_directory:
            expected_path = Path(temporary_directory, path.name)
            self.writers[path.name](expected_path)
            return not filecmp.cmp(expected_path, path, shallow=False)


PredictFunction = Callable[[Path, ProgressCallback], Prediction]


class _ResultRecord(Settings):
    stamp: tuple[int, int] | None
    """The input's size and mtime."""
    files: list[str]
    row: dict[str, Any]
    source_digest: str = ""
    """Empty in format version 1, which has only `stamp`."""
    file_digests: dict[str, str] = {}  # noqa: RUF012 (pydantic copies defaults)

    def list_edited_files(self, directory: Path) -> list[Path]:
        return [
            directory / name
            for name, digest in self.file_digests.items()
            if (directory / name).is_file() and compute_file_digest(directory / name) != digest
        ]


class _RunRecord(VersionedRecord):
    format_version: int = 2
    model: str
    digest: str
    versions: dict[str, str]
    done: dict[str, _ResultRecord]


def load_prediction_task(model: Model) -> Task:
    """The task of `model`. Raises `FedcellError` unless `fedcell predict` can apply it."""
    if model.info.is_for_cells:
        raise FedcellError(f"'{model.info.name}' segments cells. Use 'fedcell segment' or the Segment panel.")
    task_name = get_task_name(model.info)
    task = load_task(task_name)
    if not task.input_suffixes:
        raise FedcellError(
            f"'{model.info.name}' is for the task '{task_name}', which trains but cannot predict."
        )
    return task


def predict_files(
    inputs: Sequence[Path],
    output_directory: Path,
    model: Model,
    device: str = "auto",
    progress: ProgressCallback = ignore_progress,
    log_message: Callable[[str], object] = lambda line: None,
) -> list[str]:
    """Write the missing or stale results in `output_directory`, and predictions.csv. Returns the failures."""
    task = load_prediction_task(model)
    files = _find_inputs(inputs, task)
    run = _load_run_record(output_directory, model)
    predict = task.create_predict_function(model, device)
    failures = []
    last_save_time = 0.0
    backup = Backup(output_directory)
    had_results = bool(run.done)
    try:
        for index, (name, path) in enumerate(files.items()):
            try:
                digest = compute_file_digest(path)
                if name in run.done and _validate_result(run, name, path, digest, backup):
                    log_message(f"{name}: done before")
                    continue
                logger.debug("Predicting %s", path)
                prediction = predict(path, partial(_report_file, progress, Progress(index, len(files), name)))
                prediction.write_files(output_directory)
            except (FedcellError, OSError) as error:
                failures.append(str(error))
                continue
            run.done[name] = _ResultRecord(
                stamp=get_size_and_mtime(path),
                files=list(prediction.writers),
                row={"image": name} | prediction.table_row,
                source_digest=digest,
                file_digests={
                    file: compute_file_digest(output_directory / file) for file in prediction.writers
                },
            )
            log_message(f"{name}: {prediction.summary}")
            if time.monotonic() > last_save_time + SAVE_INTERVAL_SECONDS:  # a killed run resumes from here
                run.write_json(output_directory / RUN_FILE_NAME)
                last_save_time = time.monotonic()
    finally:
        if run.done or had_results:
            run.write_json(output_directory / RUN_FILE_NAME)
            write_table(
                output_directory / PREDICTIONS_FILE_NAME, _build_table(run, output_directory, task, failures)
            )
    for line in backup.describe_location():
        log_message(line)
    return failures


def _validate_result(run: _RunRecord, name: str, path: Path, digest: str, backup: Backup) -> bool:
    """Whether the result `name` is complete and came from `digest`. A stale one is moved to `backup`."""
    directory = backup.output_directory
    result = run.done[name]
    if not result.source_digest and result.stamp == get_size_and_mtime(path):
        result = result.model_copy(update={"source_digest": digest})
        run.done[name] = result
    if result.source_digest == digest:
        return all((directory / file).exists() for file in result.files)
    if edited_paths := result.list_edited_files(directory):
        raise FedcellError(
            f"{edited_paths[0]} was edited for an earlier version of {path}. It is unchanged: move it, or "
            "choose another output directory."
        )
    if not backup.file_count:
        backup.add_file(directory / PREDICTIONS_FILE_NAME)
    for file in result.files:
        backup.add_file(directory / Path(file).name)
    del run.done[name]
    return False


def _build_table(run: _RunRecord, directory: Path, task: Task, failures: list[str]) -> pd.DataFrame:
    """A row for each result whose files are in `directory`, with the values of any that a user edited."""
    rows = []
    for result in run.done.values():
        if not any((directory / file).exists() for file in result.files):
            continue
        row = dict(result.row)
        # Without digests, any file may have been edited.
        paths = (
            result.list_edited_files(directory)
            if result.file_digests
            else [directory / file for file in result.files]
        )
        try:
            for path in paths:
                row |= task.measure_edited_output(path)
        except FedcellError as error:
            failures.append(str(error))
        else:
            rows.append(row)
    return pd.DataFrame(rows, columns=None if rows else ["image"])


def _report_file(progress: ProgressCallback, file_event: Progress, within_file: Progress) -> None:
    progress(file_event)


def _find_inputs(inputs: Sequence[Path], task: Task) -> dict[str, Path]:
    files: dict[Path, str] = {}
    for input_path in inputs:
        if not input_path.exists():
            raise FedcellError(f"There is no file or directory {input_path}.")
        paths = sorted(input_path.glob("[!.]*")) if input_path.is_dir() else [input_path]
        readable_paths = [path for path in paths if path.name.lower().endswith(task.input_suffixes)]
        input_names = {path: name for path in readable_paths if (name := task.get_input_name(path))}
        if not input_names:
            raise FedcellError(
                f"{input_path} is or holds no image for this model: {', '.join(task.input_suffixes)}."
            )
        files |= input_names
    name, count = Counter(map(normalise_name, files.values())).most_common(1)[0]
    if count > 1:
        conflict = " and ".join(str(path) for path in files if normalise_name(files[path]) == name)
        raise FedcellError(
            f"{conflict} would write to the same files. Rename one, or give each its own --out."
        )
    return {name: path for path, name in files.items()}


def _load_run_record(directory: Path, model: Model) -> _RunRecord:
    """The stored record, or a new one. One model's results are never mixed with another's."""
    if directory.is_file():
        raise FedcellError(f"{directory} is a file. Name a directory for the results.")
    if not (directory / RUN_FILE_NAME).exists():
        if (directory / PREDICTIONS_FILE_NAME).exists():
            raise FedcellError(
                f"{directory / PREDICTIONS_FILE_NAME} would be replaced. Move it, or use another directory."
            )
        return _RunRecord(
            model=model.info.name, digest=model.digest, versions=get_installed_versions(), done={}
        )
    run = _RunRecord.read_json(directory / RUN_FILE_NAME)
    if run.digest != model.digest:
        raise FedcellError(
            f"{directory} holds the results of another model, '{run.model}'. Use a new directory."
        )
    return run
