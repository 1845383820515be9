"""The benchmarks' labelled images. SITES has a directory for each site, with train/ and test/."""

import argparse
import itertools
import math
from pathlib import Path
from statistics import fmean

import numpy as np

from napari_fedcell.datasets.labelled_images import LabelledImage
from napari_fedcell.measurement.metrics import compute_metrics

ORIGINAL_SITES = ["nuclei_fluorescence", "nuclei_histology", "nuclei_brightfield", "cells_phase"]
UNSEEN_SITES = ["cells_phase_nuclear", "cells_tissue_fluorescence", "bacteria_phase"]
ADDITIONAL_SITES = [
    "baby_yeast",
    "bbbc007_actin",
    "cellbin_he",
    "cellbin_tissue",
    "corneal_endothelium",
    "plant_nuclei",
    "tnbc_he",
]
SITE_GROUPS = {
    "Four original sites": ORIGINAL_SITES,
    "Seven additional sites": ADDITIONAL_SITES,
    "Three sites never trained on": UNSEEN_SITES,
}
DIAMETERS = dict(zip(ORIGINAL_SITES + UNSEEN_SITES, (25, 22, 12, 44, 45, 14, 16), strict=True))
"""The median over all of a site's training cells."""


def parse_arguments(description, parts, *, is_checkpoint=True):
    """The arguments, with `parts` as the functions that were asked for."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sites", type=Path)
    parser.add_argument("model", type=Path if is_checkpoint else str)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--site", action="append", help="only this site; may be repeated")
    arguments = parser.parse_args()
    arguments.parts = [parts[name] for name in arguments.parts]
    return arguments


def find_site(sites_directory, name):
    """The additional sites are in `cells_open` beside SITES."""
    return (sites_directory.with_name("cells_open") if name in ADDITIONAL_SITES else sites_directory) / name


def compute_mean_ap50(images, predictions):
    return fmean(
        compute_metrics(image.labels, predicted)["ap50"]
        for image, predicted in zip(images, predictions, strict=True)
    )


def build_mosaic(images, size=1024):
    """The images in rows, over and over, each stretched to 8 bits by itself."""
    height, width = np.min([image.labels.shape for image in images], axis=0)
    rows = math.ceil(size / height)
    columns = math.ceil(size / width)
    pixels = np.zeros((rows * height, columns * width), np.uint8)
    labels = np.zeros(pixels.shape, np.int32)
    for (row, column), image in zip(np.ndindex(rows, columns), itertools.cycle(images)):
        window = np.s_[row * height : (row + 1) * height, column * width : (column + 1) * width]
        part = image.plane[0, :height, :width]
        cells = image.relabel_sequentially()[:height, :width]
        pixels[window] = np.interp(part, np.percentile(part, (0.5, 99.5)), (0, 255))
        labels[window] = np.where(cells > 0, cells + labels.max(), 0)
    return LabelledImage("mosaic", pixels[None, :size, :size], labels[:size, :size])


def print_header(*titles):
    print(f"\n| {' | '.join(titles)} |\n{'|---' * len(titles)}|")


def print_row(*cells):
    print(
        f"| {' | '.join(f'{cell:.3f}' if isinstance(cell, float) else str(cell) for cell in cells)} |",
        flush=True,
    )
