"""One diameter for all frames of a time-lapse, so that the outlines of tracked cells do not jump in size."""

import statistics
from dataclasses import replace

from napari_fedcell.image.image import Image
from napari_fedcell.models.model import Model
from napari_fedcell.segmentation.pipeline import segment_image
from napari_fedcell.segmentation.settings import SegmentSettings
from napari_fedcell.utils.progress import Progress, ProgressCallback

SAMPLE_FRAME_COUNT = 3


def needs_sequence_diameter(image: Image, settings: SegmentSettings) -> bool:
    return settings.diameter == "auto" and image.get_axis_size("T") > 1


def apply_sequence_diameter(
    image: Image, model: Model, settings: SegmentSettings, progress: ProgressCallback
) -> SegmentSettings:
    """`settings` with the median automatic diameter of evenly spaced frames that have cells."""
    if not needs_sequence_diameter(image, settings):
        return settings
    frame_count = image.get_axis_size("T")
    samples = [
        (2 * index + 1) * frame_count // (2 * SAMPLE_FRAME_COUNT) for index in range(SAMPLE_FRAME_COUNT)
    ]
    diameters = []
    for frame in dict.fromkeys([*samples, *range(frame_count)]):
        selection = tuple(slice(frame, frame + 1) if axis == "T" else slice(None) for axis in image.axes)
        result = segment_image(
            replace(image, data=image.data[selection]),
            model,
            settings,
            progress=lambda _: progress(Progress(0, 0, "Estimating the cell diameter")),
        )
        if result.labels.any():
            diameters.append(result.diameter)
        if len(diameters) == SAMPLE_FRAME_COUNT:
            break
    return (
        settings.model_copy(update={"diameter": statistics.median_low(diameters)}) if diameters else settings
    )
