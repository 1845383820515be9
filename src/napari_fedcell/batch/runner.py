"""Segment many files into one directory. Running it again does only what is missing or out of date."""

import logging
from collections.abc import Iterable
from pathlib import Path

from napari_fedcell.batch.inputs import BatchInputs, find_batch_inputs
from napari_fedcell.batch.output_directory import OutputDirectory, assign_unique_names, lock_output_directory
from napari_fedcell.batch.prefetch import FlowPrefetcher
from napari_fedcell.batch.processor import BatchProcessor
from napari_fedcell.batch.results import BatchResult
from napari_fedcell.batch.run_record import BatchOptions, FailureRecord
from napari_fedcell.image.image import check_frame_interval, check_pixel_size
from napari_fedcell.measurement import ELONGATION_THRESHOLD
from napari_fedcell.measurement.export import COMPARISON_FORMATS, export, validate_formats
from napari_fedcell.measurement.filters import parse_filters
from napari_fedcell.models.model import Model
from napari_fedcell.segmentation.settings import SegmentSettings
from napari_fedcell.utils.progress import ProgressCallback, create_subtask_progress, ignore_progress
from napari_fedcell.utils.text import escape_surrogates

logger = logging.getLogger(__name__)


def segment_files(
    inputs: Iterable[str | Path],
    output_directory: Path,
    model: Model,
    settings: SegmentSettings,
    *,
    axes: str | None = None,
    pixel_size: float | None = None,
    elongation_threshold: float = ELONGATION_THRESHOLD,
    formats: Iterable[str] = (),
    recursive: bool = False,
    pattern: str | None = None,
    design: str | Path | None = None,
    reference: str | None = None,
    compare_by: str | None = None,
    replicate: str | None = None,
    group_by: str | None = None,
    nuclei: bool = False,
    track: bool = False,
    frame_interval: float | None = None,
    filters: Iterable[str] = (),
    model_path: Path | None = None,
    progress: ProgressCallback = ignore_progress,
) -> BatchResult:
    """Write NAME_masks.tif for every scene of every image, then cells.csv, summary.csv and run.json.

    A file that fails is listed in the result, and does not stop the rest. The tables describe every mask in
    `output_directory`, also after a cancel. `formats` are further exports, from `EXPORT_FORMATS`; previous
    exports are rebuilt if they are stale. `model_path` is recorded so that a resumed batch can find `model`.
    `nuclei` also writes NAME_nuclei.tif. `filters`, as for `parse_filters`, change only the tables.
    `track` also writes NAME_tracks.tif, tracks.csv and the figures; `frame_interval` is in seconds.
    `pattern` and `design` are stored with the masks, and apply to later runs that do not give them.
    Several conditions add `COMPARISON_FORMATS`; `export` describes `compare_by`, `replicate` and `group_by`.
    """
    check_pixel_size({} if pixel_size is None else {"X": pixel_size})
    check_frame_interval(frame_interval)
    options = BatchOptions(
        axes=axes,
        pixel_size=pixel_size,
        elongation_threshold=elongation_threshold,
        nuclei=nuclei,
        track=track,
        frame_interval=frame_interval,
        filters=tuple(filters),
    )
    parse_filters(options.filters)
    settings = settings.adapt_to_model(model.info)
    extra_formats = validate_formats([*formats, "figures" if track else ""], has_tracks=track) - {
        "labels",
        "csv",
    }
    input_paths = [Path(path) for path in inputs]
    batch_inputs = find_batch_inputs(
        input_paths,
        output_directory,
        recursive=recursive,
        pattern=pattern,
        design=design,
        reference=reference,
    )
    # Created here, so that a missing device raises once and not for each file.
    prefetcher = FlowPrefetcher([group.source for group in batch_inputs.groups], model, settings, axes)
    paths = batch_inputs.paths
    logger.info("Segmenting %d files into %s with %s", len(paths), output_directory, model.info.name)
    with lock_output_directory(output_directory):
        batch = BatchProcessor(
            OutputDirectory(output_directory, paths), model, settings, options, prefetcher, model_path
        )
        batch.output_directory.save_manifest()
        batch_inputs.restore_separate_channels(batch.output_directory)
        batch.result.design = batch_inputs.design
        batch.result.input_notes = batch_inputs.notes
        batch.result.failures += batch_inputs.failures
        try:
            _process_inputs(batch, batch_inputs, progress)
            batch.result.is_complete = True
        finally:
            batch.write_tables(input_paths, reference)
        if batch.result.images:
            measurements = batch.result.collect_measurements()
            export(
                measurements,
                output_directory,
                extra_formats | COMPARISON_FORMATS if measurements.has_conditions else extra_formats,
                progress,
                compare_by=compare_by,
                replicate=replicate,
                group_by=group_by,
                backup=batch.output_directory.backup,
            )
    return batch.result


def _process_inputs(batch: BatchProcessor, inputs: BatchInputs, progress: ProgressCallback) -> None:
    groups = inputs.groups
    names = assign_unique_names([group.path for group in groups])
    for index, (group, name) in enumerate(zip(groups, names, strict=True)):
        if group.error:
            failure = FailureRecord(
                source=escape_surrogates(group.source.path), message=escape_surrogates(group.error)
            )
            batch.result.failures.append(failure)
            continue
        title = f"{escape_surrogates(group.path.name)} ({index + 1} of {len(groups)})"
        location = inputs.roots.locate_image(group.path, group.source.path)
        batch.add_file(
            group.source, name, location, create_subtask_progress(progress, index, len(groups), title)
        )
