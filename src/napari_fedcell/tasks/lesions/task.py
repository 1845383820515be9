"""Lesions as a task: its samples, networks, scores and predictions."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from torch import nn

from napari_fedcell.datasets.dataset import Sample, compute_pixel_digest, create_excluded_sample
from napari_fedcell.errors import FedcellError
from napari_fedcell.models.model import Model, ModelInfo
from napari_fedcell.models.network import prepare_for_inference
from napari_fedcell.tasks.base import ModelPair, NetworkOptions, SampleEvaluation, Task
from napari_fedcell.tasks.built_in_specs import SLICE_SPEC, VOLUME_SPEC
from napari_fedcell.tasks.lesions import scans
from napari_fedcell.tasks.lesions.dataset import PREDICTION_SUFFIX, ExcludedScan, find_scans, get_scan_name
from napari_fedcell.tasks.lesions.networks import LesionSettings, SliceSettings, VolumeSettings
from napari_fedcell.tasks.lesions.objective import (
    PATCHES_PER_SCAN,
    LabelledScan,
    LesionObjective,
    segment_lesions,
)
from napari_fedcell.tasks.prediction import LayerDataTuple, PredictFunction, Prediction
from napari_fedcell.utils.progress import Progress, ProgressCallback
from napari_fedcell.utils.storage import validate_model
from napari_fedcell.utils.text import format_count

if TYPE_CHECKING:
    from napari_fedcell.reporting.report import ReportSection

MAX_TRAINING_VOXELS = 4_000_000_000
LARGE_LESION_ML = 10
ScanSample = Sample[LabelledScan]


class LesionTask(Task[LabelledScan]):
    metric_names: tuple[str, ...] = ("dice", "precision", "recall", "millilitres", "true_millilitres")
    primary_metrics: tuple[str, ...] = ("dice",)
    sample_noun = "scan"
    input_suffixes: tuple[str, ...] = scans.NIFTI_SUFFIXES

    def __init__(self, architecture: str, settings_type: type[LesionSettings]) -> None:
        self._architecture = architecture
        self._settings_type = settings_type

    def parse_settings(self, options: NetworkOptions) -> LesionSettings:
        return validate_model(self._settings_type, options, "In the network's settings, ")

    def load_samples(
        self, directory: Path, options: NetworkOptions, progress: ProgressCallback
    ) -> list[ScanSample]:
        entries = find_scans(directory)
        samples = []
        voxel_count = 0
        for index, entry in enumerate(entries):
            progress(Progress(index, len(entries), "Reading the scans"))
            if isinstance(entry, ExcludedScan):
                samples.append(create_excluded_sample(entry.name, entry.exclusion))
                continue
            scan = scans.read_scan(entry.scan_path)
            mask = scans.read_mask(entry.mask_path, scan)
            voxel_count += mask.size
            if voxel_count > MAX_TRAINING_VOXELS:
                raise FedcellError(
                    f"{directory} holds over {MAX_TRAINING_VOXELS:,} voxels. Train on a subset."
                )
            digest = compute_pixel_digest(scan.voxels)
            label_digest = compute_pixel_digest(np.packbits(mask))
            samples.append(
                Sample(entry.name, LabelledScan(scan, mask), digest, label_digest, source=entry.patient_id)
            )
        return samples

    def describe_samples(self, samples: Sequence[ScanSample]) -> list[str]:
        patients = format_count(len({sample.source for sample in samples}), "patient")
        spacing = np.median([sample.data.scan.spacing[::-1] for sample in samples], 0)
        voxel = " x ".join(f"{length:.2g}" for length in spacing)
        return [f"{format_count(len(samples), 'scan')} of {patients}, with voxels of about {voxel} mm."]

    def get_class_label(self, sample: ScanSample) -> str:
        return "large" if sample.data.scan.compute_volume_ml(sample.data.mask) > LARGE_LESION_ML else "small"

    def create_model_info(self, options: NetworkOptions, samples: Sequence[ScanSample]) -> ModelInfo:
        if samples and not any(sample.data.mask.any() for sample in samples):
            raise FedcellError("All masks are empty, so there is nothing to learn from.")
        settings = self.parse_settings(options).model_dump(mode="json")
        return ModelInfo(name="untrained", architecture=self._architecture, settings=settings)

    def build_network(self, info: ModelInfo) -> nn.Module:
        return self.parse_settings(info.settings).build_network()

    def estimate_activation_size(self, info: ModelInfo, crop_size: int) -> int:
        settings = self.parse_settings(info.settings)
        return settings.width * math.prod(settings.patch)

    def create_objective(
        self, samples: Sequence[ScanSample], model: Model, progress: ProgressCallback
    ) -> LesionObjective:
        return LesionObjective(
            [sample.data for sample in samples], self.parse_settings(model.info.settings), progress
        )

    def compute_steps_per_epoch(
        self, samples: Sequence[ScanSample], crop_size: int, batch_size: int
    ) -> float:
        return len(samples) * PATCHES_PER_SCAN[len(self.parse_settings({}).patch)] / batch_size

    def evaluate_samples(
        self, model: Model, samples: Sequence[ScanSample], device: str, progress: ProgressCallback
    ) -> Iterator[SampleEvaluation]:
        segment_scan = self._create_segment_function(model, device)
        for index, sample in enumerate(samples):
            scan = sample.data.scan
            truth = sample.data.mask
            predicted = segment_scan(
                scan, partial(progress, Progress(index, len(samples), "Scoring the model"))
            )
            overlap_count = np.count_nonzero(predicted & truth)
            predicted_count = np.count_nonzero(predicted)
            true_count = np.count_nonzero(truth)
            total_count = predicted_count + true_count
            scores = {
                "dice": 2 * overlap_count / total_count if total_count else 1.0,
                "precision": overlap_count / predicted_count if predicted_count else float(not true_count),
                "recall": overlap_count / true_count if true_count else 1.0,
                "millilitres": scan.compute_volume_ml(predicted),
                "true_millilitres": scan.compute_volume_ml(truth),
            }
            yield SampleEvaluation(scores, partial(_render_slice, sample.data, predicted))

    def render_ground_truth(self, sample: ScanSample) -> np.ndarray:
        return _render_slice(sample.data, sample.data.mask)

    def build_report_sections(
        self, scores: pd.DataFrame, pairs: Sequence[ModelPair]
    ) -> dict[str, "ReportSection"]:
        from napari_fedcell.tasks.lesions.statistics import build_lesion_sections  # imports scipy.stats

        return build_lesion_sections(scores, pairs)

    def get_input_name(self, path: Path) -> str | None:
        return get_scan_name(path)

    def create_predict_function(self, model: Model, device: str) -> PredictFunction:
        segment_scan = self._create_segment_function(model, device)

        def predict_scan(path: Path, progress: ProgressCallback) -> Prediction:
            scan = scans.read_scan(path)
            name = get_scan_name(path) or path.name
            mask = segment_scan(scan, partial(progress, Progress(0, 0, "Looking for lesions"))).view(np.uint8)
            volume = scan.compute_volume_ml(mask)
            return Prediction(
                _measure_lesions(scan, mask),
                f"{volume:.2f} ml of lesion",
                partial(_create_layers, name, scan, mask),
                {name + PREDICTION_SUFFIX: partial(scan.write_mask, mask)},
            )

        return predict_scan

    def measure_edited_output(self, path: Path) -> dict[str, Any]:
        scan = scans.read_scan(path)
        return _measure_lesions(scan, scan.voxels != 0)

    def _create_segment_function(
        self, model: Model, device: str
    ) -> Callable[[scans.Scan, Callable[[], None]], np.ndarray]:
        network = prepare_for_inference(self.build_network(model.info), model.weights, device)
        return partial(segment_lesions, network, self.parse_settings(model.info.settings))


def _measure_lesions(scan: scans.Scan, mask: np.ndarray) -> dict[str, Any]:
    return {"lesion_voxels": int(np.count_nonzero(mask)), "millilitres": float(scan.compute_volume_ml(mask))}


def _render_slice(labelled: LabelledScan, mask: np.ndarray) -> np.ndarray:
    """The slice with the most true lesion."""
    from napari_fedcell.reporting.figures import render_overlay  # imports Matplotlib

    index = labelled.mask.sum((1, 2)).argmax()
    return render_overlay(labelled.scan.voxels[index, ::-1], mask[index, ::-1].view(np.uint8))


def _create_layers(name: str, scan: scans.Scan, mask: np.ndarray) -> list[LayerDataTuple]:
    """The face is at the top, and the patient's right on the right. Painting changes `mask` itself."""
    calibration = {"scale": tuple(scan.spacing), "units": ("mm",) * 3}
    return [
        (scan.voxels[:, ::-1], {"name": name} | calibration, "image"),
        (mask[:, ::-1], {"name": f"{name} lesions"} | calibration, "labels"),
    ]


VOLUME_TASK = LesionTask(VOLUME_SPEC.architecture, VolumeSettings)
SLICE_TASK = LesionTask(SLICE_SPEC.architecture, SliceSettings)
