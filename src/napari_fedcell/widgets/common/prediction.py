"""The provenance, channel and notes of a cell prediction."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from napari_fedcell.image.image import Channels, Image

if TYPE_CHECKING:
    from napari_fedcell.measurement.results import ImageLabels
    from napari_fedcell.models.model import ModelInfo
    from napari_fedcell.segmentation.settings import SegmentSettings


@dataclass(frozen=True)
class PredictionProvenance:
    """The model and settings that produced a prediction, for the methods paragraph."""

    model_info: "ModelInfo"
    digest: str
    settings: "SegmentSettings"
    diameter: float
    volume_methods: tuple[str, ...] = ()

    def format_methods(self, result: "ImageLabels", is_corrected: bool) -> str:
        from napari_fedcell.measurement.methods import format_methods_paragraph

        text = format_methods_paragraph(
            self.model_info,
            digest=self.digest,
            settings=self.settings.adapt_to_model(self.model_info).model_dump(),
            diameter=self.diameter,
            pixel_size=result.pixel_size,
            elongation_threshold=result.elongation_threshold,
            include_border=result.include_border,
            volume_methods=self.volume_methods,
        )
        return f"{text} The masks were corrected by hand before they were measured." if is_corrected else text


def get_cell_channel(image: Image, channels: Channels) -> int | None:
    """Return the index of the segmented channel, or None for a colour image converted to greyscale."""
    if indices := image.get_channel_indices(channels[:1]):
        return indices[0]
    return None if image.get_axis_size("S") > 1 and image.get_axis_size("C") == 1 else 0


def split_notes(notes: list[str]) -> tuple[list[str], str]:
    """Return the notes that always apply, and the text that applies only while the cell count is 0."""
    from napari_fedcell.segmentation.pipeline import SegmentationNote

    empty_notes = [note for note in notes if isinstance(note, SegmentationNote)]
    return [note for note in notes if not isinstance(note, SegmentationNote)], " ".join(empty_notes)
