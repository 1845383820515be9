"""Reviewing a batch's results: reading its images, correcting masks, and rewriting tables and figures."""

import hashlib
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from napari_fedcell.batch.run_record import RUN_FILE_NAME, RunRecord
from napari_fedcell.batch.tracks import SequenceTracker
from napari_fedcell.errors import FedcellError
from napari_fedcell.io.backup import Backup
from napari_fedcell.io.masks import write_masks
from napari_fedcell.io.provenance import STATE_DIRECTORY_NAME, compute_file_digest
from napari_fedcell.measurement.doubt import ImageQuality, measure_quality
from napari_fedcell.measurement.exclusions import ExclusionRecord, ImageExclusion, validate_reason
from napari_fedcell.measurement.export import COMPARISON_FORMATS, export
from napari_fedcell.measurement.mask_design import resolve_mask_design
from napari_fedcell.measurement.mask_files import measure_files
from napari_fedcell.measurement.mask_reading import MaskReader
from napari_fedcell.measurement.mask_sources import MaskFile
from napari_fedcell.measurement.results import ImageLabels, Measurements
from napari_fedcell.utils.progress import ProgressCallback, ignore_progress
from napari_fedcell.utils.storage import acquire_file_lock

logger = logging.getLogger(__name__)

QUALITY_SIZE_PIXELS = 1024
THUMBNAIL_SIZE_PIXELS = 150
OUTLINE_COLOUR = (255, 200, 0)
_results_lock = threading.Lock()


@dataclass(eq=False)
class ReviewImage:
    """One image of a batch. `blind_name` reveals neither its name nor its position among the files."""

    file: MaskFile
    condition: str
    blind_name: str
    exclusions: ExclusionRecord

    def read_labels(self) -> ImageLabels:
        return MaskReader().read_file(self.file)

    def get_exclusion(self) -> ImageExclusion | None:
        return self.exclusions.get_image_exclusion(self.file.provenance)

    def set_exclusion(self, reason: str | None, *, is_blind: bool = False) -> None:
        """Exclude the image, or include it again if `reason` is None."""
        exclusion = None
        if reason is not None:
            digest = self.file.provenance.source_digest if self.file.provenance else ""
            exclusion = ImageExclusion(
                reason=validate_reason(reason), is_blind=is_blind, source_digest=digest
            )
        with self.edit_exclusions() as record:
            record.image = exclusion

    @contextmanager
    def edit_exclusions(self) -> Iterator[ExclusionRecord]:
        """Yield the record as it is stored now, and save it if the block succeeds."""
        record = ExclusionRecord.load_for_masks(self.file.path)
        yield record
        record.save_for_masks(self.file.path)
        self.exclusions = record

    def measure_quality(self) -> ImageQuality:
        from napari_fedcell.reporting.figures import read_preview

        result = self.read_labels()
        plane, labels = read_preview(result, QUALITY_SIZE_PIXELS)
        planes = [plane]
        if result.image and result.image.get_axis_size("C") > 1:
            planes += [
                read_preview(replace(result, channels=(channel,)), QUALITY_SIZE_PIXELS)[0]
                for channel in range(result.image.get_axis_size("C"))
            ]
        return measure_quality([item for item in planes if item is not None], labels)

    def render_thumbnail(self) -> np.ndarray:
        """An RGB image of the segmented channel with the cells' outlines."""
        from napari_fedcell.reporting.figures import find_edges, read_preview, render_overlay

        plane, labels = read_preview(self.read_labels(), 2 * THUMBNAIL_SIZE_PIXELS)
        rgb = render_overlay(plane, np.zeros_like(labels))
        rgb[find_edges(labels) & (labels != 0)] = OUTLINE_COLOUR
        return rgb


def list_review_images(output_directory: Path) -> list[ReviewImage]:
    """The masks in `output_directory`, in a pseudorandom order. No pixels are read."""
    design = resolve_mask_design([output_directory], [])
    files = sorted(design.files, key=lambda file: hashlib.sha256(ascii(file.name).encode()).digest())
    conditions = design.assignment.conditions
    return [
        ReviewImage(
            file, conditions.get(file.name, ""), f"Image {number}", ExclusionRecord.load_for_masks(file.path)
        )
        for number, file in enumerate(files, 1)
    ]


def save_corrected_masks(corrected: ImageLabels, path: Path, opened_digest: str, backup: Backup) -> str:
    """Replace the masks at `path`, and return their new digest. `opened_digest` is the previous one."""
    if not path.name.endswith("_masks.tif"):
        raise FedcellError(f"Cannot correct {path} in place: only NAME_masks.tif is rewritten.")
    if path.is_file() and compute_file_digest(path) != opened_digest:
        raise FedcellError(
            f"{path} changed after it was opened, so the corrections were not saved. They are still in "
            "their layer: save it from the File menu, or delete it."
        )
    logger.info("Saving corrected masks to %s", path)
    if not (backup.directory / path.name).exists():
        backup.add_file(path, keep_original=True)
    write_masks(
        path,
        corrected.labels,
        axes=corrected.axes,
        pixel_size=corrected.pixel_size,
        frame_interval=corrected.frame_interval,
    )
    return compute_file_digest(path)


def update_results(
    output_directory: Path,
    progress: ProgressCallback = ignore_progress,
    *,
    compare_by: str | None = None,
    replicate: str | None = None,
) -> Measurements:
    """Measure a batch's masks with its options, and rewrite its tables and exports. Nothing is segmented."""
    # A cancelled update may still hold the file lock, so the next one waits for it first.
    with (
        _results_lock,
        acquire_file_lock(
            output_directory / STATE_DIRECTORY_NAME / "lock",
            f"A batch is writing to {output_directory}. Wait until it has finished.",
        ),
    ):
        measurements = measure_results(output_directory, progress)
        formats = {"csv", *(COMPARISON_FORMATS if measurements.has_conditions else ["methods"])}
        export(measurements, output_directory, formats, progress, compare_by=compare_by, replicate=replicate)
    return measurements


def has_outdated_tables(output_directory: Path) -> bool:
    """Whether a mask or an exclusion was saved after cells.csv, as when napari closed during an update."""
    table_path = output_directory / "cells.csv"
    paths = [
        *output_directory.glob("*_masks.tif"),
        *output_directory.glob(f"{STATE_DIRECTORY_NAME}/*.exclusions.json"),
    ]
    return table_path.is_file() and any(
        path.stat().st_mtime_ns > table_path.stat().st_mtime_ns for path in paths
    )


def measure_results(output_directory: Path, progress: ProgressCallback = ignore_progress) -> Measurements:
    """Measure a batch's masks with the filters and options in its run.json."""
    options = RunRecord.read_json(output_directory / RUN_FILE_NAME).options
    tracker = SequenceTracker(options.frame_interval, Backup(output_directory), skips_single_frames=True)
    return measure_files(
        [output_directory],
        pixel_size=options.pixel_size,
        elongation_threshold=options.elongation_threshold,
        filters=options.filters,
        create_reader=partial(tracker.create_reader, progress=progress) if options.track else MaskReader,
        progress=progress,
    )
