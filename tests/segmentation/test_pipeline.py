from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from napari_fedcell.errors import Cancelled, FedcellError
from napari_fedcell.image.image import Image
from napari_fedcell.image.lazy_array import LazyArray
from napari_fedcell.io.generated import generate_cells
from napari_fedcell.measurement.metrics import compute_metrics
from napari_fedcell.models.model import Model
from napari_fedcell.models.store import load_model
from napari_fedcell.segmentation import blocks
from napari_fedcell.segmentation import pipeline as whole_image
from napari_fedcell.segmentation.pipeline import segment_image
from napari_fedcell.segmentation.segmenter import Segmenter, get_segmenter
from napari_fedcell.segmentation.settings import SegmentSettings
from napari_fedcell.segmentation.volume_statistics import compute_volume_statistics

STARTER = load_model("starter")
PIXELS, TRUTH = generate_cells(0, shape=(160, 192))


def segment_pixels(array, axes=None, *, model=STARTER, progress=lambda event: None, **settings):
    selected = SegmentSettings(**{"diameter": 30, "device": "cpu"} | settings)
    return segment_image(Image.from_array(array, axes), model, selected, progress=progress)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "MAX_BLOCK_SIZE_PIXELS", 256)
    monkeypatch.setattr(whole_image, "MAX_BLOCK_SIZE_PIXELS", 256)


@pytest.fixture
def estimates(monkeypatch):
    """The diameters that were estimated."""
    predicted = []
    estimate = Segmenter.estimate_diameter

    def record_call(*arguments, **options):
        predicted.append(estimate(*arguments, **options))
        return predicted[-1]

    monkeypatch.setattr(Segmenter, "estimate_diameter", record_call)
    return predicted


def test_a_plane_gives_its_cells_and_keeps_its_flows():
    result = segment_pixels(PIXELS)
    assert compute_metrics(TRUTH, result.labels)["ap50"] > 0.8
    assert (result.axes, result.flows.field.shape, result.notes) == ("YX", (3, 160, 192), [])


@pytest.mark.parametrize("diameter", [30, "auto"])
def test_the_bit_depth_does_not_matter(diameter):
    depths = [PIXELS, PIXELS.astype(np.uint16) * 257, (PIXELS * (0.0001 / 255)).astype(np.float32)]
    first, *others = (segment_pixels(pixels, diameter=diameter).labels for pixels in depths)
    assert first.max() > 5
    assert all(
        labels.max() == first.max() and compute_metrics(first, labels)["ap90"] == 1 for labels in others
    )


@pytest.mark.parametrize("value", [0, 7, np.nan])
@pytest.mark.parametrize("axes", ["YX", "TYX", "ZYX"])
def test_a_constant_image_has_no_cells_and_one_message(value, axes, recwarn):
    result = segment_pixels(np.full((2, 128, 128)[-len(axes) :], value), axes, diameter="auto")
    assert not result.labels.any()
    assert result.notes[-1] is whole_image.SegmentationNote.CONSTANT_IMAGE
    assert len(result.notes) == 1 + np.isnan(value)
    assert not [warning for warning in recwarn if warning.category is RuntimeWarning]


def test_a_nan_pixel_is_repaired_and_that_is_said():
    pixels = PIXELS.astype(np.float32)
    pixels[tuple(np.argwhere(TRUTH == 3).mean(axis=0).astype(int))] = np.nan
    result = segment_pixels(pixels)
    assert compute_metrics(segment_pixels(PIXELS).labels, result.labels)["ap90"] == 1
    assert result.notes == ["Pixels that were NaN or infinite (1) were repaired before segmenting."]


def test_the_models_own_channels_apply_where_the_image_has_them():
    model = replace(STARTER, info=STARTER.info.model_copy(update={"channels": (1,)}))
    two = np.stack([np.zeros_like(PIXELS), PIXELS])
    assert np.array_equal(segment_pixels(two, "CYX", model=model).labels, segment_pixels(PIXELS).labels)
    assert segment_pixels(two, "CYX", model=model, channels=(0,)).channels == (0,)
    grey = segment_pixels(PIXELS, model=model)
    assert grey.labels.any()
    assert "lacks" in grey.notes[0]
    with pytest.raises(FedcellError, match="no channel 2"):
        segment_pixels(two, "CYX", channels=(2,))


def test_frames_are_segmented_independently():
    frames = np.stack([np.zeros_like(PIXELS), PIXELS, PIXELS[::-1], PIXELS[:, ::-1] // 2])
    events = []
    result = segment_pixels(np.moveaxis(frames, 0, -1), "YXT", diameter="auto", progress=events.append)
    assert result.axes == "TYX"
    for labels, frame in zip(result.labels, frames, strict=True):
        assert np.array_equal(labels, segment_pixels(frame, diameter="auto").labels)
    done = [event.done for event in events]
    assert done == sorted(done)
    assert events[-1].message == "Frame 4 of 4"


@pytest.mark.slow
def test_a_stack_gives_3d_cells_and_its_blank_planes_stay_blank():
    noise = np.random.default_rng(0).normal(15, 2, PIXELS.shape)
    stack = np.stack([noise, *(np.roll(PIXELS, z, 0) for z in range(3)), noise])
    result = segment_pixels(np.stack([stack, stack]), "TZYX", diameter="auto")
    assert result.axes == "TZYX"
    assert not result.labels[:, [0, -1]].any()
    solid = np.stack([np.roll(TRUTH, z, 0) for z in range(3)])
    assert all(compute_metrics(solid, frame[1:4])["ap50"] > 0.7 for frame in result.labels)


@pytest.mark.slow
def test_a_cell_across_a_seam_is_counted_once(request):
    pixels, truth = generate_cells(1, shape=(1024, 1024), count=250)
    unsplit = segment_pixels(pixels).labels
    request.getfixturevalue("small_blocks")
    pieced = segment_pixels(pixels).labels
    seams = [256, 512, 768]
    crossing = set(truth[seams].flat) | set(truth[:, seams].flat)
    on_seams = np.isin(truth, list(crossing - {0}))

    def count_cells(labels):
        return np.count_nonzero(np.bincount(labels[on_seams])[1:] > 30)

    assert len(crossing) > 40
    assert abs(count_cells(pieced) - count_cells(unsplit)) <= 2
    assert compute_metrics(truth, pieced)["ap50"] > compute_metrics(truth, unsplit)["ap50"] - 0.02


@pytest.mark.slow
def test_blocks_share_one_normalisation_and_one_diameter(small_blocks, estimates):
    pixels = np.random.default_rng(0).normal(15, 2, (256, 1800)).astype(np.float32)
    pixels[:, -256:], truth = generate_cells(2)
    lazy = LazyArray(Path("slide"), pixels.shape, pixels.dtype, pixels.__getitem__)
    result = segment_pixels(lazy, diameter="auto")
    assert estimates == [result.diameter]
    assert 24 < result.diameter < 38
    assert not result.labels[:, :-256].any()
    assert compute_metrics(truth, result.labels[:, -256:])["ap50"] > 0.8


def test_labels_on_disk_are_the_same(monkeypatch):
    frames = np.stack([PIXELS, PIXELS[::-1]])
    expected = segment_pixels(frames, "TYX").labels
    monkeypatch.setattr(whole_image, "MAX_LABEL_BYTES_IN_MEMORY", 0)
    assert np.array_equal(segment_pixels(frames, "TYX").labels, expected)


@pytest.mark.parametrize(("shape", "axes"), [((40_000, 40_000), "YX"), ((3000, 2048, 2048), "TYX")])
def test_an_image_above_the_limit_is_refused_unread(shape, axes):
    with pytest.raises(FedcellError, match=r"too large.*1,000,000,000"):
        segment_pixels(LazyArray(Path("slide"), shape, np.uint8, pytest.fail), axes)


def test_a_whole_slide_is_read_in_pieces_and_can_be_cancelled():
    sizes = []

    def read_pixels(box):
        sizes.append([span.stop - span.start for span in box])
        return np.zeros(sizes[-1], np.uint8)

    def cancel_job(event):
        if len(sizes) == 2:
            raise Cancelled

    with pytest.raises(Cancelled):
        segment_pixels(LazyArray(Path("slide"), (36_000, 25_000), np.uint8, read_pixels), progress=cancel_job)
    assert len(sizes) == 2
    assert np.max(sizes) <= 4096


def test_cancel_stops_at_the_next_tile(monkeypatch):
    backend = get_segmenter(STARTER, "cpu").backend
    tiles = []

    def run_network(batch):
        tiles.append(batch)
        return np.zeros((len(batch), 3, *batch.shape[2:]), np.float32)

    def cancel_job(event):
        if len(tiles) == 2:
            raise Cancelled

    monkeypatch.setattr(backend, "select_network", lambda *arguments: run_network)
    with pytest.raises(Cancelled):
        segment_pixels(np.tile(PIXELS, (18, 14)), progress=cancel_job)
    assert len(tiles) == 2


@pytest.mark.slow
def test_a_few_cells_on_a_large_plane_set_its_levels():
    pixels = np.random.default_rng(0).integers(12, 18, (9000, 9000), np.uint8)
    rows, columns = np.ogrid[-8:8, -8:8]
    for top, left in np.random.default_rng(1).integers(8900, size=(300, 2)):
        pixels[top : top + 16, left : left + 16][rows**2 + columns**2 < 64] = 200
    survey = compute_volume_statistics(Image.from_array(pixels), (), 0, lambda event: None)
    assert survey.intensity_range.tolist() == [[12, 200]]
    assert all(patch.max() == 200 for patch in survey.patches)


def test_a_model_does_not_guess_among_other_channels():
    starter = load_model("starter")
    model = Model(starter.info.model_copy(update={"channels": ("GFP",)}), starter.weights)
    with pytest.raises(FedcellError, match="trained on channels GFP"):
        segment_image(Image.from_array(np.stack([PIXELS] * 2), "CYX"), model, SegmentSettings(diameter=24))
