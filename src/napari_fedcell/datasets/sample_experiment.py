"""A generated translocation experiment: two conditions, three replicates, two fields and two channels."""

import io
from itertools import product
from pathlib import Path

import numpy as np
import tifffile
from scipy import ndimage

from napari_fedcell.errors import FedcellError
from napari_fedcell.io.generated import generate_cells
from napari_fedcell.utils.storage import write_bytes

NUCLEAR_RATIOS = {"control": 1.2, "treated": 2.0}
"""The ratio of nuclear to cytoplasmic GFP, before the variation between replicates and cells."""
REPLICATE_FACTORS = {1: 0.9, 2: 1.0, 3: 1.15}
FIELDS = (1, 2)
BLURRED_IMAGE_NAME = "treated_rep2_1"
PIXEL_SIZE_MICROMETRES = 0.65
_BACKGROUND = 100


def write_sample_experiment(output_directory: str | Path) -> None:
    """Write `CONDITION_repN_FIELD_CHANNEL.tif`. One field is out of focus. No other file is replaced."""
    contents = {}
    for seed, (condition, replicate, field) in enumerate(product(NUCLEAR_RATIOS, REPLICATE_FACTORS, FIELDS)):
        name = f"{condition}_rep{replicate}_{field}"
        ratio = NUCLEAR_RATIOS[condition] * REPLICATE_FACTORS[replicate]
        blur_sigma = 3.5 if name == BLURRED_IMAGE_NAME else 0.7
        for channel, pixels in _generate_channels(seed, ratio, blur_sigma).items():
            contents[Path(output_directory, f"{name}_{channel}.tif")] = _encode_tiff(pixels)
    for path, content in contents.items():
        if path.exists() and path.read_bytes() != content:
            raise FedcellError(f"The sample would replace {path}. Choose another output directory.")
    for path, content in contents.items():
        write_bytes(path, content)


def _generate_channels(seed: int, ratio: float, blur_sigma: float) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(seed)
    labels = generate_cells(seed, shape=(256, 256), diameter=34)[1]
    gfp = np.zeros(labels.shape)
    dapi = np.zeros(labels.shape)
    field_ratio = ratio * rng.lognormal(0, 0.05)
    rows, columns = np.indices(labels.shape)
    for label in range(1, labels.max() + 1):
        is_cell = labels == label
        depth = ndimage.distance_transform_edt(is_cell)
        row, column = np.unravel_index(depth.argmax(), depth.shape)
        is_nucleus = (np.hypot(rows - row, columns - column) < 7) & (depth > 2)
        gfp[is_cell] = rng.uniform(700, 1000)
        gfp[is_nucleus] *= field_ratio * rng.lognormal(0, 0.12)
        dapi[is_nucleus] = rng.uniform(1500, 2000)
    return {
        channel: rng.poisson(_BACKGROUND + ndimage.gaussian_filter(signal, blur_sigma)).astype(np.uint16)
        for channel, signal in (("GFP", gfp), ("DAPI", dapi))
    }


def _encode_tiff(pixels: np.ndarray) -> bytes:
    content = io.BytesIO()
    resolution = 1 / PIXEL_SIZE_MICROMETRES
    tifffile.imwrite(
        content, pixels, imagej=True, resolution=(resolution, resolution), metadata={"unit": "um"}
    )
    return content.getvalue()
