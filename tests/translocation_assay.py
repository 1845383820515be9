"""A synthetic translocation assay with known ratios of nucleus to cytoplasm."""

import numpy as np
import tifffile
from scipy.ndimage import gaussian_filter

BACKGROUND = 200
CYTOPLASM = 400


def create_assay(ratio, seed=0):
    """A blurred, noisy image of the channels (actin, DAPI, GFP), with its 9 cells and their nuclei."""
    rng = np.random.default_rng(seed)
    cells, nuclei = np.zeros((2, 192, 192), np.uint16)
    y, x = np.indices(cells.shape)
    for label, (row, column) in enumerate(np.ndindex(3, 3), start=1):
        centre = complex(32 + 64 * column, 32 + 64 * row) + complex(*rng.uniform(-3, 3, 2))
        points = (x + 1j * y - centre) * np.exp(1j * rng.uniform(0, np.pi))
        cells[np.hypot(points.real / 26, points.imag / 19) < 1] = label
        nuclei[np.hypot(points.real / 11, points.imag / 9) < 1] = 10 - label
    reporter = CYTOPLASM * np.where(nuclei > 0, ratio, cells > 0)
    signal = np.stack([800.0 * (cells > 0), 1000.0 * (nuclei > 0), reporter])
    return rng.poisson(BACKGROUND + gaussian_filter(signal, (0, 1, 1))).astype(np.uint16), cells, nuclei


def write_assay_image(path, ratio, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = {"axes": "CYX", "Labels": ["actin", "DAPI", "GFP"]}
    tifffile.imwrite(path, create_assay(ratio, seed)[0], imagej=True, metadata=metadata)
    return path
