"""Synthetic brain scans with a bright lesion, and H&E tissue with few or many nuclei."""

import struct
import zlib

import cv2
import nibabel
import numpy as np
import PIL.Image
import safetensors.torch
import tifffile

TINY_ENCODER = "test_resnet.r160_in1k"
HAEMATOXYLIN = (0.65, 0.70, 0.29)
EOSIN = (0.07, 0.99, 0.11)
NUCLEUS_COUNTS = {"few": 12, "many": 160}


def generate_brain_scan(seed, shape=(40, 48, 20)):
    rng = np.random.default_rng(seed)
    coordinates = np.moveaxis(np.indices(shape), 0, -1) / shape - 0.5
    mask = np.linalg.norm(coordinates - rng.uniform(-0.15, 0.15, 3), axis=-1) < rng.uniform(0.12, 0.2)
    head = np.linalg.norm(coordinates, axis=-1) < 0.47
    return (head * rng.normal(100, 8, shape) + 120 * mask).astype(np.int16), mask.astype(np.uint8)


def write_brain_scans(directory, seeds):
    directory.mkdir(parents=True)
    for seed in seeds:
        for suffix, voxels in zip(("img", "masks"), generate_brain_scan(seed), strict=True):
            nibabel.Nifti1Image(voxels, np.diag([-4, 4, 6, 1])).to_filename(
                directory / f"p{seed}_{suffix}.nii.gz"
            )
    return directory


def generate_tissue_tile(seed, grade="many", size=96, stains=(HAEMATOXYLIN, EOSIN), strength=1.0):
    rng = np.random.default_rng(seed)
    nuclei = np.zeros((size, size), np.float32)
    for centre in rng.integers(size, size=(NUCLEUS_COUNTS[grade] * size**2 // 96**2 // 2, 2)).tolist():
        cv2.circle(nuclei, centre, 2, 1.5, -1)
    eosin = cv2.resize(rng.uniform(-0.15, 0.9, (size // 8,) * 2), (size, size)).clip(0) * (nuclei == 0)
    concentrations = np.stack([nuclei, eosin], -1) * rng.uniform(0.7, 1.3, (size, size, 1)) * strength
    return (255 * np.exp(-concentrations @ np.array(stains))).astype(np.uint8)


def write_tissue_tiles(directory, seeds, grades=tuple(NUCLEUS_COUNTS)):
    for offset, grade in enumerate(grades):
        (directory / grade).mkdir(parents=True)
        for seed in seeds:
            number = 2 * seed + offset
            PIL.Image.fromarray(generate_tissue_tile(number, grade)).save(
                directory / grade / f"case{number}_tile1.png"
            )
    return directory


def write_slide(path):
    """Glass, with tissue of few nuclei in the tile at row 1, column 0 and of many at row 0, column 2."""
    pixels = np.full((700, 2900, 3), 250, np.uint8)
    for row, column, grade in [(1, 0, "few"), (0, 2, "many")]:
        enlarged = cv2.resize(generate_tissue_tile(99, grade), (320, 320), interpolation=cv2.INTER_NEAREST)
        pixels[320 * row : 320 * row + 320, 320 * column : 320 * column + 320] = enlarged
    tifffile.imwrite(path, pixels, tile=(256, 256), photometric="rgb")
    return path


def create_tiny_grading_options(directory):
    """The settings of a small network, whose encoder's weights are in a file."""
    import timm
    import torch

    torch.manual_seed(0)
    file = directory / "encoder.safetensors"
    safetensors.torch.save_model(timm.create_model(TINY_ENCODER), file)
    return {"encoder": TINY_ENCODER, "encoder_file": str(file), "sizes": [64, 48]}


def encode_rar_archive(files):
    """A RAR archive of version 4, without compression."""

    def encode_block(body):
        return struct.pack("<H", zlib.crc32(body) & 0xFFFF) + body

    parts = [b"Rar!\x1a\x07\x00", encode_block(struct.pack("<BHH6x", 0x73, 0, 13))]
    for name, content in files.items():
        sizes = 32 + len(name), len(content), len(content)
        header_fields = (
            0x74,
            0x8000,
            *sizes,
            3,
            zlib.crc32(content),
            0x50210000,
            20,
            0x30,
            len(name),
            0o100644,
        )
        parts += [encode_block(struct.pack("<BHHIIBIIBBHI", *header_fields) + name.encode()), content]
    return b"".join([*parts, encode_block(struct.pack("<BHH", 0x7B, 0x4000, 7))])
