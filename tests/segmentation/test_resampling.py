import numpy as np
import pytest
import tifffile

from napari_fedcell import load_model
from napari_fedcell.image.image import Image
from napari_fedcell.io.generated import generate_cells
from napari_fedcell.measurement.metrics import compute_metrics
from napari_fedcell.segmentation.masks import compute_masks
from napari_fedcell.segmentation.pipeline import segment_image
from napari_fedcell.segmentation.settings import SegmentSettings
from napari_fedcell.tasks.cells.loading import CellDatasetLoader

PIXELS, TRUTH = generate_cells(0, shape=(192, 192))


@pytest.mark.parametrize("axes", ["YX", "ZYX"])
@pytest.mark.parametrize(("row_step", "column_step"), [(3, 1), (1, 3), (6, 1)])
def test_non_square_pixels_are_segmented_undistorted(axes, row_step, column_step):
    pixels = PIXELS[row_step // 2 :: row_step, column_step // 2 :: column_step]
    truth = TRUTH[row_step // 2 :: row_step, column_step // 2 :: column_step]
    array = pixels if axes == "YX" else np.stack([pixels, pixels])
    image = Image.from_array(array, axes, pixel_size={"Y": row_step, "X": column_step})
    result = segment_image(image, load_model("starter"), SegmentSettings())
    assert compute_metrics(truth, result.labels.reshape(-1, *truth.shape)[0])["ap50"] > 0.8
    assert result.diameter == pytest.approx(30 / np.sqrt(row_step * column_step), rel=0.2)


def test_kept_flows_give_labels_of_the_stored_shape():
    image = Image.from_array(PIXELS[::2], pixel_size={"Y": 2, "X": 1})
    result = segment_image(image, load_model("starter"), SegmentSettings(diameter=21))
    np.testing.assert_array_equal(compute_masks(result.flows, SegmentSettings()), result.labels)


def test_training_images_have_square_pixels(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS[::2], imagej=True, resolution=(2, 1), metadata={"unit": "um"})
    tifffile.imwrite(tmp_path / "a_masks.tif", TRUTH[::2])
    (image,) = CellDatasetLoader(tmp_path).load_images()
    assert image.plane.shape == (1, *TRUTH.shape)
    assert compute_metrics(TRUTH, image.labels)["ap50"] > 0.9
