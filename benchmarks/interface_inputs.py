"""Generated inputs for interfaces.py. Import `widgets` first, which puts the tests' helpers on the path."""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import tifffile
from drawn_tissue import generate_tissue_tile
from drawn_volumes import draw_nuclei, write_stack
from moving_cells import write_time_lapse
from widgets import SCRATCH

from napari_fedcell.datasets.simulated_sequence import (
    Dynamics,
    corrupt_masks,
    extract_outlines,
    simulate_sequence,
)
from napari_fedcell.io.generated import generate_cells
from napari_fedcell.io.masks import write_masks

FIELD_SHAPE = (520, 696)
SMALL_FIELD_SHAPE = (256, 256)
FIRST_SEED = 8200  # no model or setting was chosen on these seeds
VOLUME_SHAPE = (24, 64, 64)
CONDITIONS = ("control", "treated")


def create_path(name="output"):
    """A path that does not exist, in a new directory."""
    return Path(tempfile.mkdtemp(dir=SCRATCH.name), name)


@cache
def generate_field(index, shape=FIELD_SHAPE):
    pixels, labels = generate_cells(FIRST_SEED + index, shape=shape, diameter=34, style="dic")
    return pixels.astype(np.uint16) * 16, labels


def write_fields(count, shape=FIELD_SHAPE, *, has_masks=True, directory=None, first_index=0):
    directory = directory or create_path("fields")
    directory.mkdir(parents=True)
    for index in range(first_index, first_index + count):
        pixels, labels = (np.roll(part, index // 10, 1) for part in generate_field(index % 10, shape))
        tifffile.imwrite(directory / f"field{index}.tif", pixels)
        if has_masks:
            write_masks(directory / f"field{index}_masks.tif", labels)
    return directory


def write_conditions(count):
    """A directory of `count` labelled fields for each of `CONDITIONS`."""
    root = create_path("experiment")
    return [
        write_fields(count, directory=root / name, first_index=index * count)
        for index, name in enumerate(CONDITIONS)
    ]


def write_mosaic(field_count):
    """One field, or an even number of them in two rows."""
    fields = [generate_field(index)[0] for index in range(field_count)]
    path = create_path("image.tif")
    tifffile.imwrite(path, np.block([fields[::2], fields[1::2]]) if field_count > 1 else fields[0])
    return path


def write_volume(tile_count):
    tiles = [draw_nuclei(FIRST_SEED + index, VOLUME_SHAPE, 24)[0] for index in range(tile_count)]
    path = create_path("volume.tif")
    write_stack(path, np.concatenate(tiles, 2))
    return path


def write_sequence(frame_count):
    """The masks of about 50 moving cells, of which 5% are wrong."""
    outlines = extract_outlines([generate_field(0)[1]])
    sequence = simulate_sequence(outlines, Dynamics(cycle_length=1000), 50, frame_count, FIRST_SEED)
    masks = corrupt_masks(sequence.masks, 0.05, FIRST_SEED)
    return write_time_lapse(create_path("sequence_masks.tif"), masks)


def write_scan(slice_count):
    import nibabel

    voxels = np.random.default_rng(FIRST_SEED).integers(1000, size=(256, 256, slice_count), dtype=np.int16)
    path = create_path("scan.nii.gz")
    nibabel.save(nibabel.Nifti1Image(voxels, np.diag([0.9, 0.9, 144 / slice_count, 1])), path)
    return path


def write_slide(tile_count):
    """A tiled TIFF with rows of ten tiles."""
    row = np.hstack([generate_tissue_tile(FIRST_SEED + index, size=320) for index in range(10)])
    path = create_path("slide.tif")
    tifffile.imwrite(path, np.tile(row, (tile_count // 10, 1, 1)), tile=(256, 256), compression="jpeg")
    return path
