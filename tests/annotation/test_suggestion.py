import numpy as np
import pytest
import tifffile
from scipy import ndimage

from napari_fedcell.annotation.project import Project
from napari_fedcell.annotation.records import Annotation, PlaneKey
from napari_fedcell.annotation.suggestion import compute_uncertainty, suggest_next_plane
from napari_fedcell.errors import FedcellError
from napari_fedcell.io.generated import generate_cells
from napari_fedcell.models.store import load_model
from napari_fedcell.segmentation.settings import SegmentSettings


def test_uncertainty_rises_with_small_logits_and_with_dropped_cells():
    labels = np.zeros((20, 20), int)
    labels[:10] = 1
    confident_logits = np.where(labels, 20.0, -20.0)
    assert (
        compute_uncertainty(confident_logits, labels)
        == pytest.approx(0, abs=1e-6)
        == compute_uncertainty(np.full((20, 20), -20.0), 0 * labels)
    )
    assert compute_uncertainty(0 * confident_logits, labels) == pytest.approx(2 / 3)
    assert compute_uncertainty(confident_logits, 0 * labels) == 1


def test_the_most_uncertain_image_is_suggested_until_it_is_finished(tmp_path):
    clear, labels = generate_cells(0, shape=(128, 128), diameter=24)
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(0, 500, clear.shape), 3)
    tifffile.imwrite(tmp_path / "clear.tif", clear)
    tifffile.imwrite(tmp_path / "noisy.tif", (clear + noise).astype(np.float32))
    (tmp_path / "broken.tif").write_bytes(b"?")
    project = Project(tmp_path)
    arguments = (load_model(), SegmentSettings(diameter=24))
    assert suggest_next_plane(project, *arguments).file == "noisy.tif"
    project.save_annotation(PlaneKey(file="noisy.tif"), Annotation(labels, "finished"))
    assert suggest_next_plane(project, *arguments).file == "clear.tif"
    with pytest.raises(FedcellError, match=r"broken\.tif"):
        suggest_next_plane(project, *arguments, skip="clear.tif")
