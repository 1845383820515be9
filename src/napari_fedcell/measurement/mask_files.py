"""Measure mask files and directories of them."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pandas as pd

from napari_fedcell.datasets.pairing import find_masks
from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import check_pixel_size, create_isotropic_pixel_size
from napari_fedcell.io.file_names import get_image_name, is_annotation
from napari_fedcell.io.provenance import ProvenanceRecord, read_provenance_records
from napari_fedcell.measurement import ELONGATION_THRESHOLD
from napari_fedcell.measurement.conditions import choose_reference
from napari_fedcell.measurement.exclusions import MatchedExclusions, apply_exclusions, read_exclusions
from napari_fedcell.measurement.filters import apply_filters, parse_filters
from napari_fedcell.measurement.mask_design import resolve_mask_design
from napari_fedcell.measurement.mask_discovery import find_mask_paths
from napari_fedcell.measurement.mask_reading import MaskReader
from napari_fedcell.measurement.mask_sources import MaskFile
from napari_fedcell.measurement.methods import format_methods_paragraph
from napari_fedcell.measurement.morphology import check_elongation_threshold, concatenate_cell_tables
from napari_fedcell.measurement.provenance import describe_segmentation, get_mixed_model_warnings
from napari_fedcell.measurement.results import Measurements
from napari_fedcell.utils.progress import Progress, ProgressCallback, ignore_progress

logger = logging.getLogger(__name__)

# Decoding, hashing and the kernels release the GIL. The rest holds it, so more threads would only add memory.
_THREAD_COUNT = 2


@dataclass(frozen=True)
class _MeasuredFile:
    """What remains of a mask file once its pixels are released."""

    cells: pd.DataFrame
    frame_count: int
    pixel_size: Mapping[str, float]
    source_digests: str
    exclusions: MatchedExclusions
    is_corrected: bool
    notes: list[str]


def measure_files(
    inputs: Iterable[str | Path],
    *,
    pixel_size: float | None = None,
    axes: str | None = None,
    elongation_threshold: float = ELONGATION_THRESHOLD,
    include_border: bool = False,
    recursive: bool = False,
    pattern: str | None = None,
    design: str | Path | None = None,
    reference: str | None = None,
    filters: Iterable[str] = (),
    create_reader: Callable[[float | None, str | None, float], MaskReader] = MaskReader,
    progress: ProgressCallback = ignore_progress,
) -> Measurements:
    """Measure every mask among `inputs`. A bad file is listed in `failures` and does not stop the rest.

    An image of the same NAME beside a mask, or else the one that a batch segmented, gives the intensities,
    and the pixel size if the mask has none. `reference` defaults to the condition of the first of several
    inputs, or for a batch's results to the batch's reference. Each directory is a condition, unless
    `recursive`, `pattern`, `design` or the batch's stored design states otherwise. `create_reader` receives
    `pixel_size`, `axes` and `elongation_threshold`.
    """
    check_elongation_threshold(elongation_threshold)
    cell_filters = parse_filters(filters)
    check_pixel_size({} if pixel_size is None else create_isotropic_pixel_size(pixel_size))
    measurements = Measurements(
        concatenate_cell_tables([]),
        {},
        elongation_threshold=elongation_threshold,
        include_border=include_border,
    )
    input_paths = [Path(path) for path in inputs]
    reader = create_reader(pixel_size, axes, elongation_threshold)
    masks = resolve_mask_design(
        input_paths,
        measurements.failures,
        recursive=recursive,
        pattern=pattern,
        design=design,
        group_files=reader.group_files,
    )
    measurements.notes.extend(masks.assignment.notes)
    logger.info("Measuring %d mask files", len(masks.files))
    tables = []
    records: dict[Path, ProvenanceRecord | None] = {}
    exclusions = {}
    corrected_paths = set()
    pixel_sizes = set()
    for file, result in _measure_concurrently(reader, masks.files, measurements.failures, progress):
        tables.append(result.cells)
        measurements.frame_counts[file.name] = result.frame_count
        measurements.label_loaders[file.name] = partial(reader.read_file, file)
        measurements.source_digests[file.name] = result.source_digests
        measurements.notes.extend(result.notes)
        records |= {part.path: part.provenance for part in file.frames or [file]}
        exclusions[file.name] = result.exclusions
        pixel_sizes.add(tuple(sorted(result.pixel_size.items())))
        if result.is_corrected:
            corrected_paths.add(file.path)
    measurements.notes.extend(get_mixed_model_warnings(records.values()))
    measurements = replace(measurements, cells=concatenate_cell_tables(tables)).add_design(
        masks.assignment.conditions, masks.assignment.get_columns()
    )
    common_pixel_size = dict(pixel_sizes.pop()) if len(pixel_sizes) == 1 else {}
    measurement_text = format_methods_paragraph(
        pixel_size=common_pixel_size,
        elongation_threshold=elongation_threshold,
        include_border=include_border,
        has_nuclei="nucleus_count" in measurements.cells,
    )
    if reference and measurements.conditions:
        reference = choose_reference(measurements.conditions.values(), reference)
    elif measurements.has_conditions and masks.reference in measurements.conditions.values():
        reference = masks.reference
    measurements = replace(
        measurements,
        pixel_size=common_pixel_size,
        methods_text=" ".join([*describe_segmentation(records, corrected_paths), measurement_text]),
        reference=reference,
    )
    return apply_filters(apply_exclusions(measurements, exclusions), cell_filters)


def _measure_concurrently(
    reader: MaskReader, files: Sequence[MaskFile], failures: list[str], progress: ProgressCallback
) -> list[tuple[MaskFile, _MeasuredFile]]:
    """The results in the order of `files`. Each FedcellError is appended to `failures`."""
    results = []
    executor = ThreadPoolExecutor(_THREAD_COUNT, "fedcell-measure")
    try:
        # Tracking reports progress and must be interruptible, so it runs in the calling thread.
        measure = partial(_measure_file, reader)
        outcomes = map(measure, files) if reader.is_tracking else executor.map(measure, files)
        for index, file in enumerate(files):
            progress(Progress(index, len(files), f"Measuring {file.name}"))
            outcome = next(outcomes)
            if isinstance(outcome, str):
                failures.append(outcome)
            else:
                results.append((file, outcome))
    finally:
        executor.shutdown(cancel_futures=True)
    return results


def _measure_file(reader: MaskReader, file: MaskFile) -> _MeasuredFile | str:
    """The result, or the error's message: a stored exception would keep the file's pixels in memory."""
    notes: list[str] = []
    try:
        result = reader.read_file(file, notes.append)
        return _MeasuredFile(
            exclusions=read_exclusions(result, file.provenance),
            cells=result.compute_measurements(),
            frame_count=result.frame_count,
            pixel_size=result.pixel_size,
            source_digests=result.compute_source_digests(file.provenance),
            is_corrected=result.is_corrected,
            notes=notes,
        )
    except FedcellError as error:
        return str(error)


def complete_inputs(inputs: list[Path], output_directory: Path, *, recursive: bool = False) -> list[Path]:
    """Extend `inputs` so that a table in `output_directory` describes every mask there."""
    directory = output_directory.resolve()
    paths = find_mask_paths(inputs, [], recursive=recursive)
    names = {get_image_name(path) for path in paths if path.parent == directory}
    if names:
        masks = (path for group in find_masks(directory).values() for path in group if is_annotation(path))
        return [*inputs, *(path for path in masks if get_image_name(path) not in names)]
    records = read_provenance_records(directory)
    if any((directory / f"{record.name}_masks.tif").exists() for record in records):
        raise FedcellError(
            f"{output_directory} holds a batch's masks, and its tables would describe other masks. "
            "Choose another output directory."
        )
    return inputs
