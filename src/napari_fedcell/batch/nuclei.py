"""A batch's NAME_nuclei.tif: segmented when it is missing or stale, and never replaced after an edit."""

import hashlib
import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path

from napari_fedcell.batch.output_directory import OutputDirectory, create_conflict_error
from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import Image
from napari_fedcell.io.masks import write_masks
from napari_fedcell.io.nuclei import NucleiRecord, get_nuclei_record_path, read_nuclei, read_nuclei_record
from napari_fedcell.io.provenance import STATE_DIRECTORY_NAME, InputFile, compute_file_digest
from napari_fedcell.models.model import Model
from napari_fedcell.segmentation.pipeline import segment_image, select_channels
from napari_fedcell.segmentation.settings import SegmentSettings
from napari_fedcell.utils.progress import ProgressCallback
from napari_fedcell.utils.storage import retry_with_backoff

logger = logging.getLogger(__name__)

MANUAL_NUCLEI_NOTE = "The nuclei were edited or supplied by hand, so they were measured as they are."
_NUCLEAR_STAIN = re.compile(r"dapi|hoechst|draq|h2b|nucle[iua]", re.IGNORECASE)


@dataclass(frozen=True)
class NucleiUpdater:
    """`settings` are the cells'. Without `is_requested`, only nuclei that exist are kept up to date."""

    output_directory: OutputDirectory
    model: Model
    settings: SegmentSettings
    is_requested: bool

    def check_image(self, name: str, image: Image) -> None:
        """Raise FedcellError if nuclei cannot be segmented, before any time is spent on the cells."""
        path = self.output_directory.get_nuclei_path(name)
        if self.is_requested and path.resolve() in image.channel_paths:
            raise create_conflict_error(
                path, "is a channel of the image, and has the name of its nuclear labels"
            )
        if self.is_requested and not path.exists():
            self._select_channel(image, None)

    def update_nuclei(
        self, name: str, image: Image, source: InputFile, progress: ProgressCallback
    ) -> list[str]:
        """Bring the nuclei of one scene up to date, and return notes for the user."""
        path = self.output_directory.get_nuclei_path(name)
        record = read_nuclei_record(path)
        if not path.exists():
            if not self.is_requested:
                return []
        elif record is None:
            if not self.is_requested:
                return []
            self._check_manual_nuclei(path, image)
            return [MANUAL_NUCLEI_NOTE]
        elif not record.matches_file(path):
            if not source.has_digest(record.source_digest):
                raise create_conflict_error(path, f"was corrected for an earlier version of {source.path}")
            return [MANUAL_NUCLEI_NOTE]
        channel = self._select_channel(image, record)
        recipe = self._compute_recipe(image, channel)
        if not (
            record and path.exists() and record.recipe == recipe and source.has_digest(record.source_digest)
        ):
            self._segment_nuclei(path, image, source, channel, progress)
        return []

    def _select_channel(self, image: Image, record: NucleiRecord | None) -> int:
        """The second segmented channel, else the one named for a nuclear stain, else the recorded one."""
        channels = (
            select_channels(image, self.model.info, self.settings.channels)[0] or image.default_channels
        )
        indices = image.get_channel_indices(channels) or [0]
        stains = [index for index, name in enumerate(image.channel_labels) if _NUCLEAR_STAIN.search(name)]
        candidates = [*indices[1:], *(stains if len(stains) == 1 else [])]
        if record:
            candidates.append(record.channel_index)
        if not candidates or candidates[0] == indices[0]:
            raise FedcellError(
                f"The nuclei of {image.display_name} need a channel other than the cells'. Give both, as "
                f"--channels CELL,NUCLEUS. Its channels are: {', '.join(image.channel_labels)}."
            )
        return candidates[0]

    def _compute_recipe(self, image: Image, channel: int) -> str:
        inputs = (
            self.model.digest,
            self.model.info.diameter,
            channel,
            image.axes,
            sorted(image.pixel_size.items()),
            *self.settings.model_dump(include={"volume", "project"}).values(),
        )
        return hashlib.sha256(repr(inputs).encode()).hexdigest()

    def _check_manual_nuclei(self, path: Path, image: Image) -> None:
        try:
            read_nuclei(path, image.label_shape, image.label_axes)
        except FedcellError as error:
            raise create_conflict_error(
                path, f"is not a mask of the nuclei of {image.display_name}"
            ) from error

    def _segment_nuclei(
        self, path: Path, image: Image, source: InputFile, channel: int, progress: ProgressCallback
    ) -> None:
        logger.debug("Segmenting channel %d of %s into %s", channel, source.path, path)
        # The cells' diameter and thresholds do not suit nuclei.
        settings = SegmentSettings(
            channels=(channel,), device=self.settings.device, volume=self.settings.volume
        )
        result = segment_image(image, self.model, settings, progress=progress)
        temporary_path = path.parent / STATE_DIRECTORY_NAME / "draft.tif"
        write_masks(
            temporary_path, result.labels, axes=result.axes, pixel_size=image.pixel_size, is_prediction=True
        )
        record_path = get_nuclei_record_path(path)
        if os.path.lexists(path):
            previous_record = read_nuclei_record(path)
            if previous_record is None or not previous_record.matches_file(path):
                temporary_path.unlink()
                raise create_conflict_error(path, "was saved while the image was segmented")
            self.output_directory.back_up_results()
            self.output_directory.backup.add_file(record_path, keep_original=True)
            self.output_directory.backup.add_file(path)
        # In this order a crash leaves the nuclei missing, and never nuclei that the record does not know.
        NucleiRecord(
            source_digest=source.digest,
            model=self.model.info.name,
            model_digest=self.model.digest,
            channel_index=channel,
            diameter=result.diameter,
            recipe=self._compute_recipe(image, channel),
            nuclei_digest=compute_file_digest(temporary_path),
        ).write_json(record_path)
        retry_with_backoff(lambda: temporary_path.replace(path))
