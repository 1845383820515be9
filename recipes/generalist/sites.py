"""The labelled images that the recipe trains and validates on."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from napari_fedcell.segmentation.normalisation import normalise_intensity

# The open-licence sites, and each one's relative weight in the real crops.
SITE_WEIGHTS = {
    "cells_phase": 22,
    "nuclei_fluorescence": 15,
    "nuclei_histology": 10,
    "nuclei_brightfield": 8,
    "bbbc007_actin": 11,
    "tnbc_he": 8,
    "corneal_endothelium": 5,
    "cellbin_he": 4,
    "cellbin_tissue": 4,
    "baby_yeast": 4,
    "plant_nuclei": 4,
    "ecoli_colony": 2,
    "ovule_cells": 1,
    "empty_agar": 10,
}
VALIDATION_ONLY_SITES = ("bacteria_phase", "cells_phase_nuclear", "cells_tissue_fluorescence")
AGAR_WIDTH_PIXELS = 220
VOLUMES = {"ovule_cells": "ovule_cells", "plant_nuclei": "ovule_nuclei_1135"}


@dataclass(frozen=True)
class Sample:
    planes: np.ndarray
    """Normalised (C, Y, X): one grey channel, a cell and a nuclear channel, or RGB."""
    labels: np.ndarray
    source: str = ""
    """Samples with the same source are crops of one image."""


def read_sample(path: Path) -> Sample:
    pixels = np.atleast_3d(np.array(Image.open(path))).astype(np.float32).transpose(2, 0, 1)[:3]
    labels = np.array(Image.open(path.with_name(path.name.replace("_img", "_masks")))).astype(np.int32)
    if len(pixels) == 3 and pixels[2].any():
        low, high = np.percentile(pixels.mean(0), (1, 99))
        planes = ((pixels - low) / (high - low)).astype(np.float32)
    else:
        planes = normalise_intensity(pixels[:2])
    return Sample(planes, labels, re.sub(r"(_tp\d+)?(_z\d+)?_\d+_img", "", path.stem))


def read_split(data_directory: Path, site: str, split: str) -> list[Sample]:
    paths = sorted(data_directory.glob(f"cells*/{site}/{split}/*_img.png"))
    if split == "train":
        paths += sorted(data_directory.glob(f"cells_extra/{site}/*_img.png"))
    samples = [read_sample(path) for path in paths]
    if split == "train" and site in VOLUMES:
        samples += read_volume_planes(data_directory / "volumes", VOLUMES[site])
    if split == "train" and site == "empty_agar":
        samples += read_empty_agar(data_directory / "timelapse")
    return samples


def read_empty_agar(directory: Path) -> list[Sample]:
    """The left end of each frame of the E. coli time-lapse that has no cells there."""
    frames = tifffile.imread(directory / "ecoli_colony_img.tif").astype(np.float32)
    labels = tifffile.imread(directory / "ecoli_colony_masks.tif").astype(np.int32)[..., :AGAR_WIDTH_PIXELS]
    return [
        Sample(normalise_intensity(frame[None])[..., :AGAR_WIDTH_PIXELS], frame_labels, "ecoli_colony")
        for frame, frame_labels in zip(frames, labels, strict=True)
        if not frame_labels.any()
    ]


def read_volume_planes(directory: Path, name: str) -> list[Sample]:
    volume = tifffile.imread(directory / f"{name}_img.tif").astype(np.float32)
    labels = tifffile.imread(directory / f"{name}_masks.tif").astype(np.int32)
    return [Sample(normalise_intensity(volume[z, None]), labels[z], name) for z in range(0, len(volume), 3)]


def split_by_source(samples: list[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Training and validation samples. A site with fewer than 6 sources has no validation samples."""
    sources = sorted({sample.source for sample in samples})[5::7]
    training = [sample for sample in samples if sample.source not in sources]
    return training, [sample for sample in samples if sample.source in sources]


def convert_rgb_to_grey(planes: np.ndarray) -> np.ndarray:
    return planes.mean(0, keepdims=True) if len(planes) == 3 else planes
