import cv2
import numpy as np
import pytest
from scipy import ndimage

from napari_fedcell import segment
from napari_fedcell.io.generated import generate_cells
from napari_fedcell.measurement.metrics import compute_metrics
from napari_fedcell.segmentation import blocks
from napari_fedcell.segmentation import pipeline as whole_image
from napari_fedcell.segmentation.artifacts import mask_artifacts
from napari_fedcell.segmentation.normalisation import normalise_intensity

GREY, TRUTH = generate_cells(0, shape=(192, 192), count=12)
PIXELS = GREY.astype(np.uint16) + 500


def add_border(width, value):
    return np.pad(PIXELS.astype(np.float32), width, constant_values=value), np.pad(TRUTH, width)


def add_hot_pixels():
    is_hot = np.random.default_rng(0).random(PIXELS.shape) < 0.02
    return np.where(is_hot, 65535, PIXELS), TRUTH


def add_scale_bar():
    background = np.random.default_rng(0).normal(np.median(PIXELS), 2, (40, PIXELS.shape[1]))
    pixels = np.vstack([PIXELS, background.astype(np.uint16)])
    overlay = np.zeros(pixels.shape, np.uint8)
    overlay[-12:-4, -90:-10] = 1
    cv2.putText(overlay, "20 um", (110, 214), cv2.FONT_HERSHEY_SIMPLEX, 0.5, 1, 2)
    return np.where(overlay, 65535, pixels), np.pad(TRUTH, ((0, 40), (0, 0)))


def add_debris(blur):
    distances = ndimage.distance_transform_edt(np.pad(TRUTH, 1, constant_values=1) == 0)[1:-1, 1:-1]
    row, column = np.unravel_index(distances.argmax(), distances.shape)
    debris = cv2.circle(np.zeros(PIXELS.shape), (int(column), int(row)), 13, 2 * 65535, -1)
    return np.minimum(PIXELS + ndimage.gaussian_filter(debris, blur), 65535), TRUTH


CASES = {
    "thin_zero_border": add_border(1, 0),
    "wide_zero_border": add_border(((70, 0), (8, 0)), 0),
    "white_border": add_border(20, 4095),
    "nan_border": add_border(20, np.nan),
    "rotated": (ndimage.rotate(PIXELS, 20, order=1), ndimage.rotate(TRUTH, 20, order=0)),
    "hot_pixels": add_hot_pixels(),
    "scale_bar": add_scale_bar(),
    "debris": add_debris(0),
    "blurred_debris": add_debris(2),
    "bright_silhouettes": (TRUTH > 0, TRUTH),
    "dark_silhouettes": (np.where(TRUTH, 0, 255).astype(np.uint8), TRUTH),
    "uint32_offset": (PIXELS.astype(np.uint32) + 4_000_000_000, TRUTH),
}


@pytest.mark.parametrize("layout", ["plane", "blocks", "stack"])
@pytest.mark.parametrize("case", CASES)
def test_cells_are_found_despite_artifacts(case, layout, monkeypatch, recwarn):
    pixels, truth = CASES[case]
    if layout == "blocks":
        monkeypatch.setattr(blocks, "MAX_BLOCK_SIZE_PIXELS", 160)
        monkeypatch.setattr(whole_image, "MAX_BLOCK_SIZE_PIXELS", 160)
    if layout == "stack":
        labels = segment(np.stack([pixels, pixels]), "starter", 30, axes="ZYX")[0]
    else:
        labels = segment(pixels, "starter", 30)
    assert compute_metrics(truth, labels)["ap50"] > 0.8
    assert not [warning for warning in recwarn if warning.category is RuntimeWarning]


@pytest.mark.parametrize(
    "pixels",
    [
        PIXELS,
        PIXELS.clip(np.median(PIXELS) + 3),
        PIXELS.clip(0, np.percentile(PIXELS, 90)),
        PIXELS * (TRUTH > 0),
    ],
    ids=["unchanged", "clipped_background", "saturated_cells", "masked_cells"],
)
def test_constant_parts_of_the_sample_are_not_masked(pixels):
    assert not np.isnan(mask_artifacts(pixels[None])).any()


def test_a_border_does_not_change_the_normalised_sample():
    padded = normalise_intensity(np.pad(PIXELS, 30)[None])
    np.testing.assert_allclose(
        padded[:, 33:-33, 33:-33], normalise_intensity(PIXELS[None])[:, 3:-3, 3:-3], atol=0.02
    )
