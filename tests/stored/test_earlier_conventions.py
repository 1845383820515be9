"""Release 0.1.0 read RGB as grey, ignored orientations and did not resample. Its files keep their meaning."""

import json
import zlib

import numpy as np
import PIL.Image
import pytest
import safetensors.numpy
import tifffile
from federation_harness import create_tiny_model

from napari_fedcell.batch.runner import segment_files
from napari_fedcell.image.image import Image
from napari_fedcell.io.generated import generate_cells
from napari_fedcell.io.masks import read_masks, write_masks
from napari_fedcell.io.provenance import compute_file_digest, get_provenance_path, read_provenance
from napari_fedcell.io.readers import read_image
from napari_fedcell.measurement.mask_reading import MaskReader
from napari_fedcell.models.model import METADATA_KEY, LineageStep, Model
from napari_fedcell.models.store import load_model
from napari_fedcell.segmentation.pipeline import select_channels
from napari_fedcell.segmentation.settings import SegmentSettings
from napari_fedcell.tasks.cells.loading import CellDatasetLoader

PIXELS, LABELS = generate_cells(1, shape=(96, 96), diameter=24)
TWO_STAINS = np.dstack([PIXELS * (LABELS > 0), 0 * PIXELS, 200 * (LABELS % 3 == 1)]).astype(np.uint8)
GREY = TWO_STAINS.astype(np.float32).mean(axis=-1)[None]
TRAINING_STEP = LineageStep(kind="trained", description="test")


def run_batch(directory, model="starter"):
    settings = SegmentSettings(diameter=24)
    return segment_files([directory], directory / "results", load_model(model), settings)


def write_release_010_model(path, model, channels=()):
    info = model.derive_model(model.weights, TRAINING_STEP, channels=channels).info
    fields = info.model_dump(mode="json") | {"learned": [1]}
    safetensors.numpy.save_file(model.weights, path, {METADATA_KEY: json.dumps(fields)})
    return path


def test_a_model_that_learned_from_grey_gets_grey_also_after_export_and_training(tmp_path):
    model = load_model(write_release_010_model(tmp_path / "m.safetensors", create_tiny_model()))
    exported = Model.from_bytes(model.to_bytes(), "export")
    image = Image(TWO_STAINS, "YXS")
    for info in (model.info, exported.info, exported.derive_model(model.weights, TRAINING_STEP).info):
        np.testing.assert_allclose(image.plane(select_channels(image, info, ())[0]), GREY)
        assert select_channels(image, info, (0, 2))[0] == (0, 2)

    tifffile.imwrite(tmp_path / "a.tif", PIXELS)
    tifffile.imwrite(tmp_path / "b.tif", TWO_STAINS)
    for name in "ab":
        write_masks(tmp_path / f"{name}_masks.tif", LABELS)
    np.testing.assert_allclose(CellDatasetLoader(tmp_path, model=model.info).load_images()[1].plane, GREY)


def test_grey_is_kept_if_a_federation_replaces_the_last_lineage_step(tmp_path):
    trained = create_tiny_model().derive_model(create_tiny_model().weights, TRAINING_STEP)
    info = load_model(write_release_010_model(tmp_path / "m.safetensors", trained)).info
    assert info.model_copy(update={"lineage": info.lineage[:-1]}).reads_colour_as_grey


def test_other_models_get_both_stains(tmp_path):
    model = create_tiny_model()
    with_channels = load_model(write_release_010_model(tmp_path / "m.safetensors", model, (0, 2)))
    current = Model.from_bytes(model.derive_model(model.weights, TRAINING_STEP, learned=(1,)).to_bytes(), "")
    image = Image(TWO_STAINS, "YXS")
    for info in (with_channels.info, current.info, load_model("starter").info):
        assert len(image.plane(select_channels(image, info, ())[0])) == 2


def test_a_batch_records_and_displays_the_grey_that_it_segmented(tmp_path):
    model_path = write_release_010_model(tmp_path / "m.safetensors", load_model("starter"))
    tifffile.imwrite(tmp_path / "a.tif", TWO_STAINS)
    assert not run_batch(tmp_path, model_path).failures
    result = MaskReader().read_path(tmp_path / "results" / "a_masks.tif", "a")
    assert read_provenance(result.path).channels == "colour as grey"
    np.testing.assert_allclose(result.image.plane(result.channels), GREY)


@pytest.fixture(params=[(3, 2), (6, -1)], ids=["rotated 180", "rotated 90"])
def unoriented_batch(request, tmp_path):
    """The masks of a 0.1.0 batch for an image with an EXIF orientation, and the labels as displayed."""
    orientation, quarter_turns = request.param
    image = PIL.Image.fromarray(PIXELS)
    image.getexif()[274] = orientation
    image.save(tmp_path / "a.png", exif=image.getexif())
    run_batch(tmp_path)
    masks_path = tmp_path / "results" / "a_masks.tif"
    tifffile.imwrite(masks_path, LABELS.astype(np.uint16))
    fields = read_provenance(masks_path).model_dump(
        exclude={"model_path", "channel_indices", "channel_files"}
    )
    fields |= {"format_version": 1, "masks_digest": compute_file_digest(masks_path)}
    get_provenance_path(masks_path).write_text(json.dumps(fields))
    return masks_path, np.rot90(LABELS, quarter_turns)


def test_unoriented_masks_are_read_as_displayed_and_are_stale_in_a_batch(unoriented_batch, tmp_path):
    masks_path, expected = unoriented_batch
    np.testing.assert_array_equal(read_masks(masks_path), expected)
    np.testing.assert_array_equal(MaskReader().read_path(masks_path, "a").labels, expected)
    assert [image.skipped for _ in range(2) for image in run_batch(tmp_path).images] == [False, True]


def test_corrected_unoriented_masks_are_kept_and_rotated_once(unoriented_batch, tmp_path):
    masks_path, expected = unoriented_batch
    tifffile.imwrite(masks_path, (LABELS * (LABELS > 1)).astype(np.uint16))
    (tmp_path / "a.png").rename(tmp_path / "b.png")
    assert [image.skipped for image in run_batch(tmp_path).images] == [True]
    masks_path = masks_path.with_name("b_masks.tif")
    assert read_provenance(masks_path).format_version == 2
    np.testing.assert_array_equal(read_masks(masks_path), expected * (expected > 1))
    write_masks(masks_path, expected)
    np.testing.assert_array_equal(read_masks(masks_path), expected)


def test_resampling_does_not_change_the_training_fingerprint(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, imagej=True, resolution=(4, 2), metadata={"unit": "um"})
    write_masks(tmp_path / "a_masks.tif", LABELS)
    (image,) = CellDatasetLoader(tmp_path).load_images()
    assert image.labels.shape == (192, 96)
    assert image.checksum == zlib.crc32(read_image(tmp_path / "a.tif").plane().tobytes())
