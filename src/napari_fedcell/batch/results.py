"""What a batch did: its tables, its run.json, and its summary for the user."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

import pandas as pd

from napari_fedcell.batch.run_record import RUN_FILE_NAME, BatchOptions, FailureRecord, ImageRecord, RunRecord
from napari_fedcell.io.backup import Backup
from napari_fedcell.io.provenance import ProvenanceRecord, read_reference_directory, write_reference_directory
from napari_fedcell.io.tables import write_table
from napari_fedcell.measurement.conditions import (
    choose_reference,
    find_named_reference,
    get_natural_key,
    get_unique_directory_names,
)
from napari_fedcell.measurement.design.assignment import DesignAssignment, assign_design
from napari_fedcell.measurement.design.storage import DesignRecord
from napari_fedcell.measurement.exclusions import MatchedExclusions, apply_exclusions, read_exclusions
from napari_fedcell.measurement.filters import apply_filters, describe_removed_cells, parse_filters
from napari_fedcell.measurement.manifest import ExportManifest
from napari_fedcell.measurement.methods import (
    format_edits_sentence,
    format_methods_paragraph,
    format_volume_sentences,
)
from napari_fedcell.measurement.morphology import concatenate_cell_tables
from napari_fedcell.measurement.provenance import get_mixed_model_warnings
from napari_fedcell.measurement.results import ImageLabels, Measurements
from napari_fedcell.models.model import Model
from napari_fedcell.segmentation.settings import SegmentSettings
from napari_fedcell.utils.text import escape_surrogates, format_count, format_name_list
from napari_fedcell.utils.versions import get_installed_versions

T = TypeVar("T")


@dataclass
class BatchResult:
    output_directory: Path
    model: Model
    settings: SegmentSettings
    options: BatchOptions
    backup: Backup
    images: list[ImageRecord] = field(default_factory=list)
    other_images: list[ImageRecord] = field(default_factory=list)
    """Masks in the output directory that this run did not process. The tables include them."""
    design: DesignRecord = field(default_factory=DesignRecord)
    input_notes: list[str] = field(default_factory=list)
    reference: str | None = None
    has_missing_source: bool = False
    failures: list[FailureRecord] = field(default_factory=list)
    is_complete: bool = False
    _tables: dict[str, pd.DataFrame] = field(default_factory=dict, repr=False)
    _records: dict[str, ProvenanceRecord | None] = field(default_factory=dict, repr=False)
    _edited_names: set[str] = field(default_factory=set, repr=False)
    _exclusions: dict[str, MatchedExclusions] = field(default_factory=dict, repr=False)
    _digests: dict[str, str] = field(default_factory=dict, repr=False)
    _label_loaders: dict[str, Callable[[], ImageLabels]] = field(default_factory=dict, repr=False)

    @property
    def segmented_images(self) -> list[ImageRecord]:
        return [image for image in self.images if not image.skipped]

    @property
    def skipped_images(self) -> list[ImageRecord]:
        return [image for image in self.images if image.skipped]

    @property
    def cells(self) -> pd.DataFrame:
        """The table of cells.csv."""
        return self.collect_measurements().cells

    @property
    def all_images(self) -> list[ImageRecord]:
        """Every mask in the output directory, in the order of the tables."""
        if not self.other_images:
            return self.images
        return sorted(
            [*self.images, *self.other_images], key=lambda image: (get_natural_key(image.source), image.scene)
        )

    def add_image(
        self,
        result: ImageLabels,
        record: ProvenanceRecord | None,
        notes: list[str],
        load_labels: Callable[[], ImageLabels],
        *,
        skipped: bool = True,
        is_input: bool = True,
        is_edited: bool = False,
    ) -> None:
        """Measure `result`. `record` is None for masks that no batch wrote."""
        cells = result.compute_measurements()
        self._exclusions[result.name] = read_exclusions(result, record)
        origin = {"source": escape_surrogates(result.path), "scene": 0, "channels": "", "diameter": 0}
        image = ImageRecord(
            **(record.model_dump(include=set(origin)) if record else origin),
            name=result.name,
            skipped=skipped,
            cells=len(cells),
            frames=result.frame_count,
            axes=result.image.axes if result.image else result.axes,
            axes_guessed=bool(result.image and result.image.axes_guessed),
            pixel_size=dict(result.pixel_size),
            notes=notes,
        )
        self._tables[image.name] = cells
        self._records[image.name] = record
        self._digests[image.name] = result.compute_source_digests(record)
        self._label_loaders[image.name] = load_labels
        if is_edited or result.is_corrected:
            self._edited_names.add(image.name)
        (self.images if is_input else self.other_images).append(image)

    def resolve_reference(self, inputs: list[Path], requested: str | None) -> None:
        """Use `requested`, else the first of several `inputs`, else the stored reference."""
        conditions = self._assign_design().conditions
        if not conditions:
            return
        input_conditions = {
            Path(item.source): conditions[item.name] for item in self.images if item.name in conditions
        }
        reference = (
            find_named_reference(inputs, input_conditions)
            if len(set(input_conditions.values())) > 1
            else None
        )
        if requested:
            reference = choose_reference(conditions.values(), requested)
        directory_names = self._get_condition_names()
        for directory, name in directory_names.items():
            if name == reference:
                write_reference_directory(self.output_directory, directory)
        stored_directory = read_reference_directory(self.output_directory)
        candidates = [reference, self.design.reference, directory_names.get(stored_directory or Path())]
        self.reference = next((name for name in candidates if name in conditions.values()), None)
        self.design.reference = self.reference

    def _assign_design(self) -> DesignAssignment:
        images = self.all_images
        directory_names = self._get_condition_names()
        locations = {image.name: self.design.get_location(image.name, image.source) for image in images}
        return assign_design(
            self.design.model_copy(update={"locations": locations}),
            {image.name: directory_names[Path(image.source).parent] for image in images},
        )

    def _get_condition_names(self) -> dict[Path, str]:
        return get_unique_directory_names(Path(image.source).parent for image in self.all_images)

    def collect_measurements(self) -> Measurements:
        """The cells of every mask in the output directory, with their design."""
        images = self.all_images
        assignment = self._assign_design()
        cells = concatenate_cell_tables([self._tables[image.name] for image in images])
        pixel_size = _get_common_value([image.pixel_size for image in images]) or {}
        measurements = Measurements(
            cells,
            {image.name: image.frames for image in images},
            failures=[failure.message for failure in self.failures],
            notes=[
                *self.input_notes,
                *assignment.notes,
                *self._group_messages(lambda image: image.notes),
                *get_mixed_model_warnings([*self._records.values()]),
            ],
            label_loaders=self._label_loaders,
            pixel_size=pixel_size,
            elongation_threshold=self.options.elongation_threshold,
            methods_text=self._format_methods(pixel_size),
            reference=self.reference,
            source_digests={image.name: self._digests[image.name] for image in images},
        ).add_design(assignment.conditions, assignment.get_columns())
        return apply_filters(
            apply_exclusions(measurements, self._exclusions), parse_filters(self.options.filters)
        )

    def write_outputs(self) -> None:
        """Write cells.csv, summary.csv and run.json."""
        measurements = self.collect_measurements()
        self.design.save_directory(self.output_directory)
        RunRecord(
            model=self.model.info.name,
            hash=self.model.digest,
            settings=self.settings,
            options=self.options,
            versions=get_installed_versions(),
            finished=self.is_complete,
            images=self.all_images,
            failures=self.failures,
            reference=measurements.get_reference(),
        ).write_json(self.output_directory / RUN_FILE_NAME)
        if self.all_images:  # last, since a spreadsheet may hold them open
            self._back_up_intensities(measurements)
            measurements.write_tables(self.output_directory)

    def _back_up_intensities(self, measurements: Measurements) -> None:
        """Keep the previous cells.csv if it has intensities that can no longer be measured."""
        if self.has_missing_source:
            manifest = ExportManifest(self.output_directory, backup=self.backup)
            manifest.write_file(
                self.output_directory / "cells.csv", "csv", partial(write_table, table=measurements.cells)
            )

    def _format_methods(self, pixel_size: dict[str, float]) -> str:
        settings = self.settings.model_dump(mode="json", exclude={"device"})
        is_uniform = all(
            record is not None
            and record.model_digest == self.model.digest
            and record.settings.items() <= settings.items()
            and record.settings.get("project") == self.settings.project
            for record in self._records.values()
        )
        text = format_methods_paragraph(
            self.model.info if is_uniform else None,
            digest=self.model.digest,
            settings=self.settings.model_dump(),
            diameter=_get_common_value([image.diameter for image in self.all_images if image.cells]),
            pixel_size=pixel_size,
            elongation_threshold=self.options.elongation_threshold,
            has_nuclei=any("nucleus_count" in table for table in self._tables.values()),
            volume_methods=[
                method for record in self._records.values() if record for method in record.volume_methods
            ],
        )
        return " ".join([text, *format_edits_sentence(len(self._edited_names))])

    def format_summary(self) -> list[str]:
        """Lines for the user: the totals, then the automatic choices and notes, without the failures."""
        if not self.images:
            return []
        measurements = self.collect_measurements()
        cells = sum(image.cells for image in self.images)
        total = f"{format_count(cells, 'cell')} in {format_count(len(self.images), 'image')}"
        total += measurements.describe_frame_counting()
        skipped_text = f" ({len(self.skipped_images):,} already segmented)" if self.skipped_images else ""
        lines = [
            f"{total}{skipped_text}. The results are in {self.output_directory}",
            *self._describe_diameters(),
            *self._group_messages(_describe_image),
            *self._group_messages(self._describe_volume_methods),
        ]
        if self.other_images:
            names = format_name_list([image.name for image in self.other_images])
            lines.append(f"The tables also include the other masks in that directory: {names}")
        return [
            *lines,
            *self.input_notes,
            *self._assign_design().notes,
            *(note for exclusions in self._exclusions.values() for note in exclusions.notes),
            *get_mixed_model_warnings([*self._records.values()]),
            *measurements.describe_tracks(),
            *describe_removed_cells(measurements),
            *measurements.describe_design(),
            *measurements.describe_reference(),
            *self.backup.describe_location(),
        ]

    def _describe_diameters(self) -> Iterator[str]:
        if sizes := sorted({round(image.diameter, 1) for image in self.images if image.cells}):
            span = f"{sizes[0]:g}" if len(sizes) == 1 else f"{sizes[0]:g} to {sizes[-1]:g}"
            yield f"Diameter: {span} px"

    def _describe_volume_methods(self, image: ImageRecord) -> list[str]:
        record = self._records[image.name]
        return format_volume_sentences(record.volume_methods if record else ())

    def _group_messages(self, get_messages: Callable[[ImageRecord], Iterable[str]]) -> Iterator[str]:
        """Each message once, with the names of its images unless it applies to all."""
        names = defaultdict(list)
        for image in self.all_images:
            for message in get_messages(image):
                names[message].append(image.name)
        for message, image_names in names.items():
            suffix = f" [{format_name_list(image_names)}]"
            yield message + (suffix if len(image_names) < len(self._tables) else "")


def _describe_image(image: ImageRecord) -> Iterator[str]:
    if image.axes != "YX":
        yield f"Axes: {image.axes}" + (" (a guess; the file does not say)" if image.axes_guessed else "")
    if image.channels and {"C", "S"} & set(image.axes):
        yield f"Channels: {image.channels}"
    yield from image.notes


def _get_common_value(values: list[T]) -> T | None:
    """The value that all have, if there is one."""
    return values[0] if values and values.count(values[0]) == len(values) else None
