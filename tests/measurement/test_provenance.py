import pytest
import tifffile

from napari_fedcell.batch.runner import segment_files
from napari_fedcell.io.generated import generate_cells
from napari_fedcell.io.masks import read_masks, write_masks
from napari_fedcell.measurement.mask_files import measure_files
from napari_fedcell.models.store import load_model
from napari_fedcell.segmentation.settings import SegmentSettings


@pytest.fixture
def run_batch(tmp_path):
    tifffile.imwrite(tmp_path / "dish.tif", generate_cells(3, shape=(96, 96), diameter=24)[0])

    def segment_into(output_directory, diameter=24):
        settings = SegmentSettings(diameter=diameter)
        return segment_files(
            [tmp_path / "dish.tif"], tmp_path / output_directory, load_model("starter"), settings
        )

    return segment_into


def test_the_methods_name_the_model_that_made_the_masks_and_any_edit(run_batch):
    output_directory = run_batch("out").output_directory
    methods = measure_files([output_directory]).methods_text
    assert "'starter'" in methods
    assert load_model("starter").digest[:12] in methods
    assert "set to 24 pixels" in methods
    assert "edited" not in methods
    labels = read_masks(output_directory / "dish_masks.tif")
    write_masks(output_directory / "dish_masks.tif", labels * (labels > 1))
    assert "1 image were edited" in measure_files([output_directory]).methods_text


def test_no_model_is_named_unless_one_recipe_made_all_the_masks(run_batch):
    first = run_batch("first").output_directory
    second = run_batch("second", diameter=20).output_directory
    assert "segmented" not in measure_files([first, second]).methods_text
    write_masks(first / "other_masks.tif", read_masks(first / "dish_masks.tif"))
    assert "segmented" not in measure_files([first]).methods_text
    (second / ".fedcell" / "dish.receipt.json").write_text("[]")
    assert "segmented" not in measure_files([second]).methods_text


def test_the_intensities_come_from_the_image_that_was_segmented(run_batch, tmp_path):
    result = run_batch("out")
    assert len(result.cells)
    assert measure_files([result.output_directory]).cells.equals(result.cells)
    (tmp_path / "dish.tif").unlink()
    measurements = measure_files([result.output_directory])
    assert len(measurements.cells) == len(result.cells)
    assert measurements.cells.filter(like="intensity").empty
