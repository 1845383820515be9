"""Real sample images: a bundled one, and labelled cells that are downloaded on request."""

from dataclasses import replace
from functools import partial
from importlib import resources
from pathlib import Path

import numpy as np

from napari_fedcell.errors import InvalidContentError
from napari_fedcell.image.image import Image, create_isotropic_pixel_size
from napari_fedcell.io.masks import read_masks
from napari_fedcell.io.provenance import compute_file_digest
from napari_fedcell.io.readers import read_image
from napari_fedcell.utils.progress import ProgressCallback, ignore_progress
from napari_fedcell.utils.storage import get_data_directory

BUNDLED_IMAGE_CREDIT = (
    "A cell in saline, in quantitative phase, by Müller, Schürmann, Girardo, Cojoc and Guck (Optics Express "
    "26, 10729; 2018). CC0, shipped with scikit-image, and binned 2 × 2 here."
)
BUNDLED_PIXEL_SIZE_UM = 0.107
LABELLED_CELLS_CREDIT = (
    "Cells in phase contrast from Usiigaci (github.com/oist/Usiigaci), labelled by Tsai, Gajda, Sloan, Rares "
    "and Shen. Copyright 2018 Okinawa Institute of Science and Technology, MIT licence."
)
# The starter was not trained on this image.
LABELLED_CELLS_URL = (
    "https://raw.githubusercontent.com/oist/Usiigaci/9501d80c747cf82870dd596818fcf5c28c94d733/"
    "Mask%20R-CNN/train/set21"
)
LABELLED_CELLS_SHA256 = {
    "raw.tif": "6c164ed069caf92c621bcc3f2870853a7cc14e88de713fdab6c53bb2370b3ae4",
    "instances_ids.png": "c5eb101cb7149208ab310a76e11975b7c338ee769cad3d48db7d6e673bd5c55c",
}


def load_bundled_image() -> Image:
    """A real cell from inside scikit-image's own package. See BUNDLED_IMAGE_CREDIT."""
    pixels = read_image(Path(str(resources.files("skimage") / "data" / "cell.png"))).plane()[0]
    # Binning brings the cell, of 128 px, into the range of the automatic diameter estimate.
    binned = pixels.reshape(len(pixels) // 2, 2, -1, 2).mean(axis=(1, 3))
    return Image.from_array(
        binned, name="Cell in saline", pixel_size=create_isotropic_pixel_size(2 * BUNDLED_PIXEL_SIZE_UM)
    )


def download_labelled_cells(progress: ProgressCallback = ignore_progress) -> tuple[Image, np.ndarray]:
    """Cells in phase contrast and their labels: 2 MB, downloaded once. See LABELLED_CELLS_CREDIT."""
    from napari_fedcell.io.download import download_file

    directory = get_data_directory() / "samples" / "usiigaci"
    for name, sha256 in LABELLED_CELLS_SHA256.items():
        download_file(
            f"{LABELLED_CELLS_URL}/{name}", directory / name, partial(_check_hash, sha256), progress
        )
    image = replace(read_image(directory / "raw.tif"), name="Usiigaci cells", path=None)
    return image, read_masks(directory / "instances_ids.png")


def _check_hash(sha256: str, path: Path) -> None:
    if compute_file_digest(path) != sha256:
        raise InvalidContentError(f"{path} does not have the expected SHA-256.")
