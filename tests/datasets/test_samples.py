import hashlib

import imageio.v3 as imageio
import numpy as np
import pytest
from file_host import serve_files

from napari_fedcell.datasets import samples
from napari_fedcell.datasets.pairing import find_pairs
from napari_fedcell.errors import FedcellError
from napari_fedcell.io.generated import STYLE_RENDERERS, generate_cells, write_site
from napari_fedcell.io.masks import read_masks
from napari_fedcell.measurement.morphology import measure_cells
from napari_fedcell.models.store import load_model
from napari_fedcell.segmentation.pipeline import segment_image
from napari_fedcell.segmentation.settings import SegmentSettings


def test_generated_cells_are_round_and_elongated_and_of_the_requested_diameter():
    cells = measure_cells(generate_cells(0, shape=(400, 400), diameter=20)[1])
    assert 0.15 < (cells["phenotype"] == "elongated").mean() < 0.5
    assert 2 * np.sqrt(cells["area"].median() / np.pi) == pytest.approx(20, rel=0.1)


def test_a_seed_gives_the_same_cells_in_every_style():
    pairs = [
        generate_cells(3, shape=(96, 128), style=style, count=4) for style in [*STYLE_RENDERERS, "phase"]
    ]
    assert all(np.array_equal(labels, pairs[0][1]) for _, labels in pairs)
    assert pairs[0][1].max() == 4
    assert len({image.tobytes() for image, _ in pairs}) == len(STYLE_RENDERERS)


def test_a_site_follows_cellposes_convention(tmp_path):
    write_site(tmp_path, "dic", 3, seed=0)
    assert len({read_masks(pair.mask_path).tobytes() for pair in find_pairs(tmp_path)}) == 3


def test_the_bundled_image_gives_its_one_cell_with_no_settings():
    image = samples.load_bundled_image()
    labels = segment_image(image, load_model("starter"), SegmentSettings()).labels
    (width,) = measure_cells(labels, pixel_size=image.pixel_size)["major_axis"]
    assert width == pytest.approx(13.7, rel=0.1)


def test_labelled_cells_are_checked_and_downloaded_once(monkeypatch):
    pixels, labels = generate_cells(0)
    files = {
        "raw.tif": imageio.imwrite("<bytes>", pixels, extension=".tif"),
        "instances_ids.png": imageio.imwrite("<bytes>", labels.astype(np.uint8), extension=".png"),
    }
    with serve_files(files) as host:
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(samples, "LABELLED_CELLS_URL", host.url)
        with pytest.raises(FedcellError, match="not the requested one"):
            samples.download_labelled_cells()
        hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        monkeypatch.setattr(samples, "LABELLED_CELLS_SHA256", hashes)
        for _ in range(2):
            image, downloaded_labels = samples.download_labelled_cells()
            assert np.array_equal(image.data, pixels)
            assert np.array_equal(downloaded_labels, labels)
        assert len(host.requests) == 3
