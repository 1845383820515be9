"""Segment and measure a sample, federate between labs on this computer, and score the outcome."""

import math
import tempfile
from dataclasses import dataclass
from pathlib import Path

from napari_fedcell.datasets.labelled_images import LabelledImage, compute_median_diameter
from napari_fedcell.demo.page import ModelEvaluation, SiteResult, write_demo_report
from napari_fedcell.demo.sites import find_sites, generate_sites
from napari_fedcell.federation.loopback import run_loopback_federation
from napari_fedcell.image.image import Image
from napari_fedcell.io.generated import generate_cells
from napari_fedcell.measurement.results import ImageLabels
from napari_fedcell.models.built_in import STARTER_MODEL_PATH
from napari_fedcell.models.checkpoint import read_model
from napari_fedcell.models.model import Model
from napari_fedcell.segmentation.pipeline import segment_image
from napari_fedcell.segmentation.settings import MIN_DIAMETER_PIXELS, SegmentSettings
from napari_fedcell.tasks.cells.loading import load_labelled_images
from napari_fedcell.tasks.cells.scoring import evaluate_cell_model
from napari_fedcell.utils.progress import ProgressCallback, ignore_progress

IMAGES_PER_ROUND = 100  # over all labs


@dataclass(frozen=True)
class DemoResult:
    report_path: Path
    sites: list[SiteResult]


def run_demo(
    output_directory: Path,
    data_directory: Path | None = None,
    site_names: list[str] | None = None,
    *,
    rounds: int,
    progress: ProgressCallback = ignore_progress,
) -> DemoResult:
    """Write `index.html` and the federated model to `output_directory`. No stored model or key is used."""
    starter = read_model(STARTER_MODEL_PATH)
    with tempfile.TemporaryDirectory(
        prefix="fedcell-demo-", ignore_cleanup_errors=True
    ) as temporary_directory:
        sites = (
            find_sites(data_directory, site_names or [])
            if data_directory
            else generate_sites(Path(temporary_directory, "data"))
        )
        training_counts = [
            len(load_labelled_images(site.directory / "train", progress=progress)) for site in sites
        ]
        test_sets = [load_labelled_images(site.directory / "test", progress=progress) for site in sites]
        output_directory.mkdir(parents=True, exist_ok=True)  # fail before training
        initial_evaluations = [_evaluate_model(starter, images, progress) for images in test_sets]
        federated = run_loopback_federation(
            starter,
            {site.name: site.directory / "train" for site in sites},
            Path(temporary_directory, "federation"),
            rounds=rounds,
            local_epochs=math.ceil(IMAGES_PER_ROUND / sum(training_counts)),
            progress=progress,
        )
    site_results = [
        SiteResult(site.name, count, len(images), evaluation, _evaluate_model(federated, images, progress))
        for site, count, images, evaluation in zip(
            sites, training_counts, test_sets, initial_evaluations, strict=True
        )
    ]
    sample = _select_real_sample(site_results) if data_directory else _generate_sample()
    labels = segment_image(sample, starter, SegmentSettings(), progress=progress).labels
    federated.write_file(output_directory / "demo_model.safetensors")
    report_path = output_directory / "index.html"
    write_demo_report(
        report_path,
        ImageLabels(sample.name, labels, image=sample),
        site_results,
        rounds,
        is_generated=data_directory is None,
    )
    return DemoResult(report_path, site_results)


def _evaluate_model(model: Model, images: list[LabelledImage], progress: ProgressCallback) -> ModelEvaluation:
    example = max(images, key=lambda image: image.areas.size)
    settings = SegmentSettings(diameter=max(compute_median_diameter([example]), MIN_DIAMETER_PIXELS))
    result = segment_image(Image.from_array(example.plane[0]), model, settings, progress=progress)
    return ModelEvaluation(evaluate_cell_model(model, images, progress=progress), example, result.labels)


def _generate_sample() -> Image:
    return Image.from_array(generate_cells(0, shape=(450, 640), style="phase")[0], name="Generated cells")


def _select_real_sample(site_results: list[SiteResult]) -> Image:
    site = max(site_results, key=lambda result: result.before.scores["ap50"])
    return Image.from_array(site.before.image.plane[0], name=f"{site.name}: {site.before.image.name}")
