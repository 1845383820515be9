"""Scoring arrays, mask files and directories of them, for `fedcell evaluate` and the API."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

import numpy as np

from napari_fedcell.datasets.pairing import find_masks, group_images_by_name, require_single_file
from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import Image, Pixels
from napari_fedcell.io.file_names import OUTLINE_SUFFIXES
from napari_fedcell.io.masks import read_labels
from napari_fedcell.io.readers import open_scene
from napari_fedcell.measurement.metrics import average_scores, compute_metrics
from napari_fedcell.measurement.shape_bias import SpindleIndexSamples, compute_shape_bias
from napari_fedcell.utils.progress import Progress, ProgressCallback, ignore_progress


@dataclass(frozen=True)
class EvaluationResult:
    """Scores by image name, a message for each image that failed, and the predictions without a truth."""

    scores: dict[str, dict[str, float]] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    unmatched_predictions: list[str] = field(default_factory=list)
    spindle_indices: SpindleIndexSamples = field(default_factory=SpindleIndexSamples)

    @property
    def mean_scores(self) -> dict[str, float]:
        """Each metric's mean over images; the shape bias is pooled over cells instead."""
        return average_scores(list(self.scores.values())) | self.spindle_indices.compute_bias()

    def add_image(self, name: str, truth: Image, predicted: Image) -> None:
        """Score one image. A time-lapse is scored frame by frame."""
        if truth.label_shape != predicted.label_shape:
            raise FedcellError(
                f"{truth.display_name} and {predicted.display_name} differ in size: {truth.label_shape} and "
                f"{predicted.label_shape}."
            )
        frame_scores = []
        samples = SpindleIndexSamples()
        for frames in _iter_frame_pairs(truth, predicted):
            frame_scores.append(compute_metrics(*frames))
            samples.add_pair(*frames, truth.pixel_size or predicted.pixel_size)
        metrics = average_scores(frame_scores) if len(frame_scores) > 1 else frame_scores[0]
        self.scores[name] = metrics | samples.compute_bias()
        self.spindle_indices.add_samples(samples)

    def write_scores(self, path: str | Path) -> None:
        """Write a row for each image, as `.csv` or `.xlsx`."""
        import pandas as pd

        from napari_fedcell.io.tables import write_table

        write_table(path, pd.DataFrame([{"image": name, **scores} for name, scores in self.scores.items()]))


def evaluate_pair(
    truth: Pixels | str | PathLike[str], predicted: Pixels | str | PathLike[str]
) -> dict[str, float]:
    """The metrics and the shape bias of two label arrays or mask files. A stack's metrics are a volume's."""
    sources = [
        read_labels(Path(item)) if isinstance(item, str | PathLike) else item for item in (truth, predicted)
    ]
    true_labels, predicted_labels = (
        np.asarray(item.data) if isinstance(item, Image) else item for item in sources
    )
    scores = compute_metrics(true_labels, predicted_labels)
    files = [item for item in sources if isinstance(item, Image)]
    pixel_size = next((file.pixel_size for file in files if file.pixel_size), {})
    frame_pairs: Iterable[tuple[Pixels, Pixels]] = [(true_labels, predicted_labels)]
    if any("T" in file.axes for file in files):
        frame_pairs = zip(true_labels, predicted_labels, strict=True)
    return scores | compute_shape_bias(frame_pairs, pixel_size)


def evaluate_directories(
    truth_directory: str | Path,
    prediction_directory: str | Path,
    progress: ProgressCallback = ignore_progress,
) -> EvaluationResult:
    """Score the masks of two directories, paired by NAME. A bad or missing file does not stop the rest."""
    truths = find_masks(truth_directory)
    predictions = find_masks(prediction_directory)
    for directory, masks in ((truth_directory, truths), (prediction_directory, predictions)):
        if not masks:
            raise FedcellError(f"{directory} has no masks, such as NAME_masks.tif or NAME_seg.npy.")
    if not truths.keys() & predictions.keys():
        raise FedcellError(
            f"No mask in {truth_directory} has a prediction of the same name in {prediction_directory}: the "
            f"first names are '{next(iter(truths))}' and '{next(iter(predictions))}'."
        )
    images = group_images_by_name(prediction_directory) | group_images_by_name(truth_directory)
    result = EvaluationResult(unmatched_predictions=[name for name in predictions if name not in truths])
    for index, name in enumerate(truths):
        progress(Progress(index, len(truths), f"Scoring {name}"))
        try:
            if name not in predictions:
                raise FedcellError(f"{truths[name][0]} has no prediction in {prediction_directory}.")
            paths = [require_single_file(name, masks[name]) for masks in (truths, predictions)]
            result.add_image(name, *_read_mask_pair(paths, images.get(name, [])))
        except FedcellError as error:
            result.failures.append(str(error))
    return result


def _read_mask_pair(paths: list[Path], image_paths: list[Path]) -> list[Image]:
    """Outlines take their shape from the other mask, or else from the image."""
    rasters = {path: read_labels(path) for path in paths if path.suffix.lower() not in OUTLINE_SUFFIXES}
    shape = next((raster.label_shape for raster in rasters.values()), None)
    if shape is None and image_paths:
        shape = open_scene(image_paths[0]).label_shape
    return [rasters.get(path) or read_labels(path, shape) for path in paths]


def _iter_frame_pairs(truth: Image, predicted: Image) -> Iterator[tuple[Pixels, Pixels]]:
    if "T" in truth.axes + predicted.axes:
        yield from ((truth.data[t], predicted.data[t]) for t in range(truth.label_shape[0]))
    else:
        yield truth.data, predicted.data
