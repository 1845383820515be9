"""Processing the inputs of a batch one scene at a time: reusing masks that are current, or segmenting."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any

from napari_fedcell import __version__
from napari_fedcell.annotation.corrections import CorrectionLoader, ImageCorrections
from napari_fedcell.batch.nuclei import NucleiUpdater
from napari_fedcell.batch.output_directory import OutputDirectory, create_conflict_error
from napari_fedcell.batch.prefetch import FlowPrefetcher
from napari_fedcell.batch.results import BatchResult
from napari_fedcell.batch.run_record import BatchOptions, FailureRecord, RunRecord
from napari_fedcell.batch.tracks import SequenceTracker
from napari_fedcell.errors import Cancelled, FedcellError, get_user_message
from napari_fedcell.image.image import Image, Pixels
from napari_fedcell.image.projection import project_maximum
from napari_fedcell.io.channel_files import read_input
from napari_fedcell.io.masks import read_labels, write_masks
from napari_fedcell.io.provenance import (
    STATE_DIRECTORY_NAME,
    InputFile,
    ProvenanceRecord,
    is_unreviewed,
)
from napari_fedcell.io.readers import scene_names
from napari_fedcell.measurement.corrections import apply_corrections
from napari_fedcell.measurement.design.discovery import ImageLocation
from napari_fedcell.measurement.manifest import ExportManifest
from napari_fedcell.measurement.mask_reading import (
    UNAPPLIED_CORRECTIONS_NOTE,
    MaskReader,
    NoteCallback,
    ignore_note,
    read_matching_nuclei,
)
from napari_fedcell.measurement.results import ImageLabels
from napari_fedcell.models.model import Model
from napari_fedcell.segmentation.pipeline import (
    check_image_size,
    describe_channels,
    segment_image,
)
from napari_fedcell.segmentation.sequence_diameter import apply_sequence_diameter, needs_sequence_diameter
from napari_fedcell.segmentation.settings import SegmentSettings
from napari_fedcell.segmentation.volume_method import compute_voxel_spacing, select_volume_method
from napari_fedcell.utils.checkpoints import FrameCheckpoint
from napari_fedcell.utils.progress import Progress, ProgressCallback, create_subtask_progress, ignore_progress
from napari_fedcell.utils.text import escape_surrogates, normalise_name

logger = logging.getLogger(__name__)

EDITED_MASKS_NOTE = "The masks were changed after segmenting, so they were kept and measured as they are."
OUTDATED_RECIPE_NOTE = "Those masks began with another model or other settings."


class _MaskState(Enum):
    STALE = auto()  # missing, or made from another input, model or settings
    CURRENT = auto()
    EDITED = auto()


def _is_superseded(record: ProvenanceRecord, image: Image) -> bool:
    """Whether release 0.1.0 ignored the image's orientation, or stitched a stack that now gets 3D flows."""
    if not record.ignores_orientation:
        return False
    spacing = compute_voxel_spacing(image.pixel_size)
    method = select_volume_method(image.get_axis_size("Z"), spacing, record.diameter)
    return image.orientation != 1 or method == "orthogonal"


@dataclass
class BatchProcessor:
    output_directory: OutputDirectory
    model: Model
    settings: SegmentSettings
    options: BatchOptions
    prefetcher: FlowPrefetcher
    model_path: Path | None
    corrections: CorrectionLoader = field(default_factory=CorrectionLoader)

    def __post_init__(self) -> None:
        self.result = BatchResult(
            self.output_directory.path, self.model, self.settings, self.options, self.output_directory.backup
        )
        self._nuclei = NucleiUpdater(self.output_directory, self.model, self.settings, self.options.nuclei)
        self._tracker = SequenceTracker(
            self.options.frame_interval, self.output_directory.backup, skips_single_frames=True
        )
        recipe_inputs = (
            self.model.digest,
            self.model.info.model_dump(include={"diameter", "trained_diameter", "channels"}),
            self.settings.model_dump(exclude={"device"}),
            self.options.model_dump(include={"axes", "pixel_size"}),
        )
        self.recipe = hashlib.sha256(repr(recipe_inputs).encode()).hexdigest()

    def add_file(
        self, source: InputFile, name: str, location: ImageLocation, progress: ProgressCallback
    ) -> None:
        progress(Progress(0, 0, ""))
        scenes: list[str] = []
        with self._record_failure(source):
            scenes = scene_names(source.path)
        for scene, scene_name in enumerate(scenes):
            has_several_scenes = len(scenes) > 1
            with self._record_failure(source, f"Scene '{scene_name}': " if has_several_scenes else ""):
                requested_name = f"{name}_{scene_name}" if has_several_scenes else name
                scene_location = location.model_copy(
                    update={"scene": scene_name if has_several_scenes else ""}
                )
                scene_progress = create_subtask_progress(progress, scene, len(scenes), "")
                self._add_scene(source, scene, requested_name, scene_location, scene_progress)

    def write_tables(self, inputs: list[Path], reference: str | None) -> None:
        """Write the tables for every mask in the directory, unless the run changed nothing there."""
        result = self.result
        has_output = bool(result.images) and (result.is_complete or bool(result.segmented_images))
        if not has_output and RunRecord.read_if_valid(result.output_directory):
            return
        self._add_other_masks()
        with suppress(FedcellError):  # every image of the requested reference failed, which is reported
            result.resolve_reference(inputs, reference)
        result.write_outputs()
        if not result.is_complete:
            ExportManifest(result.output_directory, backup=self.output_directory.backup).back_up_stale_files()

    def _add_other_masks(self) -> None:
        reader = MaskReader(elongation_threshold=self.options.elongation_threshold)
        processed = {normalise_name(image.name) for image in self.result.images}
        for name, path in self.output_directory.list_masks().items():
            if normalise_name(name) in processed:
                continue
            notes: list[str] = []
            read = partial(self._read_other_masks, reader, path.parent.resolve() / path.name, name)
            with self._record_failure(InputFile(path)):
                result = read(notes.append)
                if result.image is None and self.output_directory.get_provenance(name):
                    self.result.has_missing_source = True
                self.result.add_image(
                    result, self.output_directory.get_provenance(name), notes, read, is_input=False
                )

    def _read_other_masks(
        self, reader: MaskReader, path: Path, name: str, add_note: NoteCallback = ignore_note
    ) -> ImageLabels:
        record = self.output_directory.get_provenance(name)
        return self._add_tracks(
            reader.read_path(path, name, add_note), record.scene if record else 0, add_note
        )

    def _add_tracks(
        self,
        result: ImageLabels,
        scene: int,
        add_note: NoteCallback = ignore_note,
        progress: ProgressCallback = ignore_progress,
    ) -> ImageLabels:
        return self._tracker.add_tracks(result, scene, add_note, progress) if self.options.track else result

    def _shares_diameter(self, image: Image) -> bool:
        return self.options.track and needs_sequence_diameter(image, self.settings)

    @contextmanager
    def _record_failure(self, source: InputFile, prefix: str = "") -> Iterator[None]:
        try:
            yield
        except Cancelled:
            raise
        except Exception as error:  # one file's failure must not stop the others
            logger.info("Processing %s failed", source.path, exc_info=True)
            cause = get_user_message(error) or f"{source.path} could not be segmented ({error!r})."
            self.result.failures.append(
                FailureRecord(
                    source=escape_surrogates(source.path), message=escape_surrogates(prefix + cause)
                )
            )

    def _add_scene(
        self,
        source: InputFile,
        scene: int,
        requested_name: str,
        location: ImageLocation,
        progress: ProgressCallback,
    ) -> None:
        progress(Progress(0, 0, ""))
        name, record = self.output_directory.reserve_name(requested_name, source, scene)
        self.result.design.set_location(name, location)
        read = partial(self._read_image, source, scene)
        image = read()
        check_image_size(image)
        self._nuclei.check_image(name, image)
        corrections = self.corrections.load_frames(image, scene)
        recipe = self.recipe + corrections.recipe + (" one diameter" if self._shares_diameter(image) else "")
        state = self._get_mask_state(name, record, source, recipe)
        if state is _MaskState.CURRENT and record and _is_superseded(record, image):
            state = _MaskState.STALE
        logger.debug("Masks of %s, scene %d: %s", source.path, scene, state.name)
        if record is None or state is _MaskState.STALE:
            identity = {"name": name, "scene": scene, "recipe": recipe}
            record, labels = self._segment_scene(image, identity, record, source, corrections, progress)
            result = self._load_image_labels(record, image, labels)
        else:
            self.output_directory.update_source_path(record, source)
            result = self._load_image_labels(record, image)
        if state is _MaskState.EDITED:
            notes = [EDITED_MASKS_NOTE]
            if record.recipe != recipe:
                notes.append(OUTDATED_RECIPE_NOTE)
                if corrections:
                    notes.append(UNAPPLIED_CORRECTIONS_NOTE)
        else:
            notes = list(dict.fromkeys([*record.notes, *corrections.notes]))
        notes += self._nuclei.update_nuclei(name, image, source, progress)
        masks_path = self.output_directory.get_masks_path(name)
        nuclei = read_matching_nuclei(masks_path, record, image.label_shape, image.label_axes, notes.append)
        result = self._add_tracks(result, scene, notes.append, lambda _: progress(Progress(1, 1, "")))
        self.result.add_image(
            replace(result, nuclei=nuclei),
            record,
            notes,
            lambda: self._add_tracks(self._load_image_labels(record, read()), scene),
            skipped=state is not _MaskState.STALE,
            is_edited=state is _MaskState.EDITED or bool(corrections),
        )

    def _read_image(self, source: InputFile, scene: int) -> Image:
        image = read_input(source, axes=self.options.axes, pixel_size=self.options.pixel_size, scene=scene)
        return project_maximum(image) if self.settings.project else image

    def _load_image_labels(
        self, record: ProvenanceRecord, image: Image, labels: Pixels | None = None
    ) -> ImageLabels:
        """The image with its labels, which are read from the output directory unless they are given."""
        path = self.output_directory.get_manual_annotation(
            record.name
        ) or self.output_directory.get_masks_path(record.name)
        if labels is None:
            labels = read_labels(path, image.label_shape, axes=image.label_axes, fit=True).data
        return ImageLabels(
            record.name,
            labels,
            image.label_axes,
            image.pixel_size,
            image,
            elongation_threshold=self.options.elongation_threshold,
            channels=record.get_channels(image),
            path=path,
            is_prediction=is_unreviewed(path)
            and not self.corrections.load_frames(image, record.scene).is_complete,
            frame_interval=image.frame_interval,
        )

    def _get_mask_state(
        self, name: str, record: ProvenanceRecord | None, source: InputFile, recipe: str
    ) -> _MaskState:
        annotation = self.output_directory.get_manual_annotation(name)
        masks_path = annotation or self.output_directory.get_masks_path(name)
        if record and annotation is None and self.output_directory.is_unmodified(record):
            is_current = record.recipe == recipe and source.has_digest(record.source_digest)
            return _MaskState.CURRENT if is_current else _MaskState.STALE
        if record and masks_path.exists():
            if not source.has_digest(record.source_digest):
                raise create_conflict_error(
                    masks_path, f"was corrected for an earlier version of {source.path}"
                )
            return _MaskState.EDITED
        external_path = self.output_directory.find_external_annotation(name)
        if external_path:
            raise create_conflict_error(external_path, "is an annotation that no batch wrote")
        return _MaskState.STALE

    def _segment_scene(
        self,
        image: Image,
        identity: dict[str, Any],
        previous_record: ProvenanceRecord | None,
        source: InputFile,
        corrections: ImageCorrections,
        progress: ProgressCallback,
    ) -> tuple[ProvenanceRecord, Pixels]:
        source_digest = source.digest  # read first, so that a file that changes meanwhile is stale
        self.prefetcher.prefetch_from(source.path)
        settings = self.settings
        if self._shares_diameter(image):
            settings = apply_sequence_diameter(image, self.model, settings, progress)
        checkpoint = FrameCheckpoint(
            self.output_directory.path / STATE_DIRECTORY_NAME / f"{identity['name']}.masks.checkpoint",
            f"{source_digest} {identity}",
        )
        segmentation = segment_image(image, self.model, settings, progress=progress, checkpoint=checkpoint)
        channel_indices = image.get_channel_indices(segmentation.channels)
        apply_corrections(segmentation.labels, segmentation.axes, corrections, channel_indices)
        record = ProvenanceRecord(
            **identity,
            source=escape_surrogates(source.path),
            axes=image.axes,
            source_digest=source_digest,
            channel_files=source.get_relative_channel_files(),
            version=__version__,
            model=self.model.info.name,
            model_digest=self.model.digest,
            model_path=escape_surrogates(self.model_path.resolve()) if self.model_path else "",
            channel_indices=channel_indices,
            settings=self.settings.model_dump(mode="json", exclude={"device"}),
            diameter=segmentation.diameter,
            found_cells=bool(segmentation.labels.any()),
            channels=describe_channels(image, segmentation.channels),
            notes=segmentation.notes,
            volume_methods=segmentation.volume_methods,
        )
        write = partial(
            write_masks,
            labels=segmentation.labels,
            axes=segmentation.axes,
            pixel_size=image.pixel_size,
            frame_interval=image.frame_interval,
            is_prediction=not corrections.is_complete,
        )
        if not self.output_directory.commit_masks(record, previous_record, write):
            raise create_conflict_error(
                self.output_directory.get_masks_path(record.name), "was saved while the image was segmented"
            )
        checkpoint.clear()
        return record, segmentation.labels
