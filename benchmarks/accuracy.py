"""A model's accuracy on each site's test/ images, and on blank fields.

    python benchmarks/accuracy.py SITES MODEL PART... [--site NAME]

sites     `fedcell segment` with no options: AP50 and the bias of the spindle index.
diameter  AP50 with each site's true diameter.
precision AP50 in floating point, and with int8 even on images that are too small to use it.
blank     The cells found in fields of camera noise, low counts, empty glass and JPEG blocks.
rescaled  AP50 with no options on the four original sites, rescaled to other cell sizes.
"""

import math
import tempfile
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import cv2
import numpy as np
from sites import (
    ORIGINAL_SITES,
    SITE_GROUPS,
    compute_mean_ap50,
    find_site,
    parse_arguments,
    print_header,
    print_row,
)

from napari_fedcell import evaluate, load_model, measure, segment
from napari_fedcell.batch.runner import segment_files
from napari_fedcell.datasets.labelled_images import LabelledImage, compute_median_diameter
from napari_fedcell.segmentation.settings import SegmentSettings
from napari_fedcell.tasks.cells.loading import load_labelled_images

BLANK_FIELD_COUNT = 10


def get_test_directory(site):
    return find_site(ARGUMENTS.sites, site) / "test"


def score_images(images, diameter):
    predictions = [
        segment(
            image.plane,
            MODEL,
            diameter,
            axes="CYX",
            channels=range(len(image.plane)),
            device=ARGUMENTS.device,
        )
        for image in images
    ]
    return compute_mean_ap50(images, predictions)


def score_site_as_batch(site):
    truth_directory = get_test_directory(site)
    with tempfile.TemporaryDirectory() as directory:
        settings = SegmentSettings(device=ARGUMENTS.device)
        segment_files(sorted(truth_directory.glob("*_img.png")), Path(directory), MODEL, settings)
        scores = evaluate(truth_directory, directory)
    elongated_fraction = (measure(truth_directory).query("not touches_border")["spindle_index"] > 3).mean()
    return (
        scores["ap50"],
        f"{elongated_fraction:.2f}",
        f"{scores['elongated_fraction_bias']:+.3f}",
        f"{scores['spindle_index_bias']:+.1%}",
    )


def print_site_rows(score_site):
    for title, sites in SITE_GROUPS.items():
        scores = []
        for site in sites:
            if site in (ARGUMENTS.site or sites):
                row = score_site(site)
                print_row(f"`{site}`", *row)
                scores.append(row[0])
        if len(scores) == len(sites):
            print_row(f"**{title}**", fmean(scores))


def report_sites():
    print_header("Site", "AP50", "True elongated fraction", "Its bias", "Bias of the spindle index")
    print_site_rows(score_site_as_batch)


def report_true_diameter():
    def score_site(site):
        images = load_labelled_images(get_test_directory(site))
        return (score_images(images, compute_median_diameter(images)),)

    print_header("Site", "AP50 at the true diameter")
    print_site_rows(score_site)


def report_precision():
    architecture = MODEL.info.get_architecture()
    for name, pixel_count in (("Floating point", math.inf), ("int8", 0)):
        print(f"\n{name}")
        with patch.object(architecture, "get_min_int8_pixel_count", return_value=pixel_count):
            report_true_diameter()


def draw_blank_field(kind, rng):
    shape = (384, 384)
    if kind == "low counts":
        return rng.poisson(10 ** rng.uniform(-1.5, 0.5), shape).astype(np.uint8)
    noise = rng.standard_normal(shape)
    if kind == "camera noise":
        return (500 + 20 * cv2.GaussianBlur(noise, (0, 0), rng.uniform(0.3, 3))).astype(np.uint16)
    rows, columns = np.indices(shape) / shape[0] - rng.random((2, 1, 1))
    glass = (200 - rng.uniform(0, 30) * (rows**2 + columns**2) + rng.uniform(0.5, 3) * noise).astype(np.uint8)
    if kind == "JPEG":
        encoded = cv2.imencode(".jpg", glass, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(40, 95))])[1]
        return cv2.imdecode(encoded, cv2.IMREAD_GRAYSCALE)
    return glass


def report_blank_fields():
    print_header("Field", f"Cells in {BLANK_FIELD_COUNT} fields", "Most in one field")
    rng = np.random.default_rng(0)
    for kind in ("camera noise", "low counts", "empty glass", "JPEG"):
        fields = (draw_blank_field(kind, rng) for _ in range(BLANK_FIELD_COUNT))
        counts = [segment(field, MODEL, device=ARGUMENTS.device).max() for field in fields]
        print_row(kind, sum(counts), max(counts))


def rescale_images(images, diameter):
    factor = diameter / compute_median_diameter(images)
    interpolation = cv2.INTER_AREA if factor < 1 else cv2.INTER_CUBIC
    for image in images:
        size = [math.ceil(length * factor) for length in image.labels.shape[::-1]]
        labels = cv2.resize(image.relabel_sequentially(), size, interpolation=cv2.INTER_NEAREST_EXACT)
        pixels = cv2.resize(image.plane[0].astype(np.float32), size, interpolation=interpolation)
        yield LabelledImage(image.name, pixels[None], labels)


def report_rescaled():
    sites = ARGUMENTS.site or ORIGINAL_SITES
    print_header("Cell diameter, px", *sites, "Mean")
    site_images = [load_labelled_images(get_test_directory(site)) for site in sites]
    for diameter in (10, 20, 50, 100):
        scores = [score_images(list(rescale_images(images, diameter)), "auto") for images in site_images]
        print_row(diameter, *scores, fmean(scores))


if __name__ == "__main__":
    PARTS = {
        "sites": report_sites,
        "diameter": report_true_diameter,
        "precision": report_precision,
        "blank": report_blank_fields,
        "rescaled": report_rescaled,
    }
    ARGUMENTS = parse_arguments(__doc__, PARTS, is_checkpoint=False)
    MODEL = load_model(ARGUMENTS.model)
    for run_part in ARGUMENTS.parts:
        run_part()
