"""Pairing nuclei with cells, their intensities, and the discovery of NAME_nuclei.tif."""

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.ndimage import binary_erosion
from translocation_assay import BACKGROUND, CYTOPLASM, create_assay, write_assay_image

from napari_fedcell import api
from napari_fedcell.datasets.pairing import find_images, scan_directory
from napari_fedcell.errors import FedcellError
from napari_fedcell.image.run_algebra import erode_runs, intersect_runs, invert_runs
from napari_fedcell.image.run_length import encode_runs
from napari_fedcell.io.masks import write_masks
from napari_fedcell.measurement.mask_files import measure_files
from napari_fedcell.measurement.morphology import summarise_cells

SMALL_LABELS = arrays(np.uint8, (2, 4, 5), elements=st.integers(0, 2))


def decode_runs(runs, shape):
    mask = np.zeros(shape, bool)
    for z, y, start, stop in zip(runs.z, runs.y, runs.start, runs.stop, strict=True):
        mask[z, y, start:stop] = True
    return mask


@pytest.fixture
def directory(tmp_path):
    _, cells, nuclei = create_assay(2)
    write_assay_image(tmp_path / "a.tif", 2)
    write_masks(tmp_path / "a_masks.tif", cells)
    write_masks(tmp_path / "a_nuclei.tif", nuclei)
    return tmp_path


@settings(derandomize=True, deadline=None, max_examples=50)
@given(SMALL_LABELS, SMALL_LABELS)
def test_run_operations_equal_those_on_pixels(first, second):
    first, second = (np.kron(labels, np.ones((1, 3, 3), np.uint8)) for labels in (first, second))
    runs = encode_runs(first)
    common, _ = intersect_runs(runs, encode_runs(second))
    assert (decode_runs(common, first.shape) == (first > 0) & (second > 0)).all()
    assert (decode_runs(invert_runs(runs, first.shape), first.shape) == (first == 0)).all()
    disc = np.hypot(*np.mgrid[-2:3, -2:3])[np.newaxis] <= 2.5
    expected = binary_erosion(first == 1, disc) | binary_erosion(first == 2, disc)
    assert (decode_runs(erode_runs(runs, 2), first.shape) == expected).all()


@pytest.mark.parametrize("ratio", [0.25, 0.5, 1, 2, 4])
def test_translocation_is_recovered_in_every_cell(ratio):
    image, cells, nuclei = create_assay(ratio)
    table = api.measure(cells, image=image, nuclei=nuclei)
    np.testing.assert_allclose(table["nuclear_cytoplasmic_ratio_2"].mean(), ratio, rtol=0.01)
    np.testing.assert_allclose(table["nuclear_cytoplasmic_ratio_2"], ratio, rtol=0.03)
    np.testing.assert_allclose(table["cytoplasmic_mean_2"], CYTOPLASM, rtol=0.02)
    np.testing.assert_allclose(table["background_2"], BACKGROUND, atol=1)


def test_unsegmented_cells_do_not_raise_the_background():
    image, cells, nuclei = create_assay(2)
    cells[:64] = nuclei[:64] = 0
    np.testing.assert_allclose(
        api.measure(cells, image=image, nuclei=nuclei)["background_2"], BACKGROUND, atol=1
    )


@pytest.mark.parametrize("axes", ["YX", "TYX", "ZYX"])
def test_pairing(axes):
    cells, nuclei = np.zeros((2, 30, 50), np.uint8)
    cells[5:15, 5:45] = np.repeat([1, 2, 3, 4], 10)
    nuclei[8:10, 12:16] = 7  # three quarters in cell 1, the rest in cell 2
    nuclei[6:8, 27:29] = 1
    nuclei[11:13, 27:29] = 2
    nuclei[14:20, 38:40] = 3  # mostly outside cell 4
    image = np.select([nuclei > 0, cells > 0], [70, 30], 10)
    if axes != "YX":
        cells, nuclei, image = (np.stack([plane, plane]) for plane in (cells, nuclei, image))
    table = api.measure(cells, 0.5, axes=axes, image=image, nuclei=nuclei).tail(4)
    assert list(table["nucleus_count"]) == [1, 0, 2, 0]
    np.testing.assert_allclose(table["nucleus_area"], [1.5, np.nan, 2, np.nan])
    np.testing.assert_allclose(table["nuclear_cytoplasmic_ratio_0"], [3, np.nan, 3, np.nan])
    summary = summarise_cells(table).iloc[0]
    assert (summary["cells_without_nucleus"], summary["multinucleated_cells"]) == (2, 1)
    assert summary["mean_nuclear_cytoplasmic_ratio_0"] == 3


def test_empty_masks_and_wrong_shapes():
    image, cells, nuclei = create_assay(2)
    assert api.measure(cells * 0, image=image, nuclei=nuclei).empty
    assert not api.measure(cells, image=image, nuclei=nuclei * 0)["nucleus_count"].any()
    with pytest.raises(FedcellError, match="nuclei of image have shape"):
        api.measure(cells, nuclei=nuclei[1:])


def test_nuclei_beside_masks_are_neither_images_nor_cells(directory):
    files = sorted(directory.iterdir())
    assert find_images([directory]) == find_images(files) == [directory / "a.tif"]
    assert not scan_directory(directory).images_without_masks
    for inputs in ([directory], files):
        measurements = measure_files(inputs)
        assert list(measurements.frame_counts) == ["a"]
        assert measurements.cells["nuclear_cytoplasmic_ratio_GFP"].mean() == pytest.approx(2, rel=0.01)
        assert "background" in measurements.methods_text


def test_image_of_a_nuclear_stain_stays_an_image(directory):
    tifffile.imwrite(directory / "a_nuclei.tif", create_assay(2)[0][1])
    assert directory / "a_nuclei.tif" in find_images([directory])
    measurements = measure_files([directory])
    assert "nucleus_count" not in measurements.cells
    assert "a_nuclei.tif looks like an image" in measurements.notes[0]


def test_a_cell_that_is_only_its_nucleus_has_no_ratio():
    cells = np.zeros((40, 40), np.uint8)
    cells[9:21, 9:21] = 1
    nuclei = np.zeros_like(cells)
    nuclei[10:20, 10:20] = 1
    row = api.measure(cells, image=100 * cells + 100 * nuclei, nuclei=nuclei).iloc[0]
    assert row["nuclear_mean_0"] == 200
    assert np.isnan(row["cytoplasmic_mean_0"])
    assert np.isnan(row["nuclear_cytoplasmic_ratio_0"])
