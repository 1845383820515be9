import numpy as np
import pytest
from drawn_volumes import draw_nuclei, write_stack

from napari_fedcell import measure
from napari_fedcell.batch.runner import segment_files
from napari_fedcell.io.masks import read_masks
from napari_fedcell.io.provenance import get_provenance_path, read_provenance
from napari_fedcell.measurement.methods import format_volume_sentences
from napari_fedcell.models.store import load_model
from napari_fedcell.segmentation.settings import SegmentSettings

PIXELS, TRUTH = draw_nuclei(shape=(16, 40, 56))


@pytest.fixture
def stack_path(tmp_path):
    write_stack(tmp_path / "a.tif", PIXELS)
    return tmp_path / "a.tif"


def test_a_batch_states_its_method_and_another_method_makes_it_stale(stack_path, tmp_path):
    for volume, expected in (("auto", "orthogonal"), ("stitch", "stitch")):
        settings = SegmentSettings(diameter=20, volume=volume)
        result = segment_files([stack_path], tmp_path / "out", load_model("starter"), settings)
        assert len(result.segmented_images) == 1
        assert format_volume_sentences([expected])[0] in result.format_summary()


def test_a_stack_that_the_first_release_stitched_is_segmented_again(stack_path, tmp_path):
    arguments = ([stack_path], tmp_path / "out", load_model("starter"), SegmentSettings(diameter=20))
    segment_files(*arguments)
    assert not segment_files(*arguments).segmented_images
    masks_path = tmp_path / "out" / "a_masks.tif"
    record = read_provenance(masks_path).model_copy(update={"channel_indices": None, "volume_methods": ()})
    record.write_json(get_provenance_path(masks_path))
    assert segment_files(*arguments).segmented_images


def test_a_projection_is_measured_with_its_projected_intensities(stack_path, tmp_path, fedcell):
    options = ["--model", "starter", "--diameter", 20, "--project", "max"]
    assert fedcell("segment", stack_path, "--out", tmp_path / "out", *options).returncode == 0
    labels = read_masks(tmp_path / "out" / "a_masks.tif")
    assert labels.shape == PIXELS.shape[1:]
    expected = measure(labels, 1.0, image=PIXELS.max(axis=0)).filter(like="intensity")
    assert expected.size
    np.testing.assert_allclose(measure(tmp_path / "out").filter(like="intensity"), expected)
