"""Select the next image to label by uncertainty sampling."""

import random

import numpy as np
from scipy.special import expit

from napari_fedcell.annotation.project import Project
from napari_fedcell.annotation.records import TRAINABLE_STATUSES, PlaneKey
from napari_fedcell.errors import FedcellError
from napari_fedcell.models.model import Model
from napari_fedcell.segmentation.pipeline import select_channels
from napari_fedcell.segmentation.segmenter import get_segmenter
from napari_fedcell.segmentation.settings import SegmentSettings
from napari_fedcell.utils.progress import Progress, ProgressCallback, ignore_progress

MAX_CANDIDATES = 24
PATCH_SIZE_PIXELS = 384


def compute_uncertainty(cell_logits: np.ndarray, labels: np.ndarray) -> float:
    """One minus the soft IoU of the cell probability and the predicted foreground, from 0 to 1.

    It rises with probabilities near 0.5, and with cells that were dropped for an implausible shape.
    """
    probability = expit(cell_logits)
    is_foreground = labels > 0
    union = is_foreground.sum() + probability[~is_foreground].sum()
    return float(1 - probability[is_foreground].sum() / union) if union >= 1 else 0.0


def suggest_next_plane(
    project: Project,
    model: Model,
    settings: SegmentSettings,
    *,
    skip: str | None = None,
    progress: ProgressCallback = ignore_progress,
) -> PlaneKey:
    """The unfinished image, other than the file `skip`, with the highest uncertainty.

    For speed, only the centres of `MAX_CANDIDATES` images are scored, resampled as images are finished.
    """
    finished_files = {
        key.file for key, status in project.get_statuses().items() if status in TRAINABLE_STATUSES
    }
    files = [file for file in project.file_names if file not in finished_files and file != skip]
    files = random.Random(len(finished_files)).sample(files, min(len(files), MAX_CANDIDATES))
    segmenter = get_segmenter(model, settings.device)
    settings = settings.adapt_to_model(model.info)
    uncertainties: dict[PlaneKey, float] = {}
    error_message = "Every other image is finished."
    for index, file in enumerate(files):
        progress(Progress(index, len(files), "Looking for the image that the model is least sure of"))
        try:
            image = project.open_image(PlaneKey(file=file))
            key = PlaneKey(file=file, t=image.get_axis_size("T") // 2, z=image.get_axis_size("Z") // 2)
            channels, _ = select_channels(image, model.info, settings.channels)
            rows, columns = (_get_central_slice(image.get_axis_size(axis)) for axis in "YX")
            patch = image.plane(channels, key.t, key.z, (rows, columns))
        except FedcellError as error:
            error_message = str(error)
            continue
        result = segmenter.segment_plane(patch, settings)
        uncertainties[key] = compute_uncertainty(result.flows.field[2], result.labels)
    if not uncertainties:
        raise FedcellError(error_message)
    return max(uncertainties, key=uncertainties.__getitem__)


def _get_central_slice(length: int) -> slice:
    start = max(0, (length - PATCH_SIZE_PIXELS) // 2)
    return slice(start, min(length, start + PATCH_SIZE_PIXELS))
