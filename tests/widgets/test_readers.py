import numpy as np
import pytest
import tifffile
import zarr

from napari_fedcell.io.masks import read_labels
from napari_fedcell.io.rois import write_rois
from napari_fedcell.widgets.common import controls
from napari_fedcell.widgets.readers import get_reader


@pytest.mark.parametrize("name", ["dish_masks.tif", "dish_rois.zip", "dish.geojson"])
def test_labels_are_written_and_read_back(driver, block_labels, tmp_path, name):
    tifffile.imwrite(
        tmp_path / "dish.tif", block_labels, imagej=True, resolution=(4, 2), metadata={"unit": "um"}
    )
    layer = driver.viewer.add_labels(block_labels, scale=(500, 250), units="nm")
    layer.save(str(tmp_path / name), plugin="napari-fedcell")
    driver.viewer.layers.clear()
    if name.endswith(".tif"):
        assert read_labels(tmp_path / name).pixel_size == {"Y": 0.5, "X": 0.25}
        driver.open_panel("Segment").file_opener.open_file(tmp_path / name)
        driver.wait_until_idle()
    else:
        driver.viewer.open(tmp_path / name, plugin="napari-fedcell")
    np.testing.assert_array_equal(driver.viewer.layers[0].data, block_labels)
    assert tuple(driver.viewer.layers[0].scale) == (0.5, 0.25)


def test_other_archives_and_directories_are_declined(tmp_path):
    (tmp_path / "other.zip").write_bytes(b"PK\x05\x06" + bytes(18))
    zarr.create_array(tmp_path / "plain.zarr", shape=(4, 4), dtype="uint8")
    assert [get_reader(str(path)) for path in (tmp_path, *tmp_path.iterdir())] == [None] * 3


def test_the_file_menu_opens_a_tiff_with_scenes_channels_and_pixel_size(
    driver, generated_cells, tmp_path, monkeypatch
):
    metadata_fields = {
        "axes": "CYX",
        "PhysicalSizeX": 0.3,
        "PhysicalSizeY": 0.3,
        "Channel": {"Name": ["GFP", "DAPI"]},
    }
    with tifffile.TiffWriter(path := tmp_path / "wells.ome.tif") as file:
        for pixels in (generated_cells[0], generated_cells[0][:64]):
            file.write(np.stack([pixels] * 2), metadata=metadata_fields)
    monkeypatch.setattr(controls, "prompt_for_file", lambda *_: path)
    menu = driver.viewer.window.file_menu
    for title in ("IO Utilities", "Open a microscope file"):
        menu.aboutToShow.emit()
        (action,) = [item for item in menu.actions() if item.text().startswith(title)]
        menu = action.menu()
    action.trigger()
    driver.wait_until_idle()
    panel = driver.open_panel("Segment")
    driver.select_item(panel.file_opener.scene_box, "Scene 2")
    assert [(item.name, item.data.shape, tuple(item.scale)) for item in driver.viewer.layers] == [
        (f"wells: {channel}", (64, 160), (0.3, 0.3)) for channel in ("GFP", "DAPI")
    ]
    driver.select_item(panel.image_options.nucleus_box, "DAPI")
    assert panel.get_settings().channels == ("GFP", "DAPI")


def test_real_microscope_files_open_through_napari(driver, shared):
    files = [
        path
        for suffix in ("nd2", "czi", "lif", "zarr")
        for path in (shared / "data" / "formats").rglob(f"*.{suffix}")
    ]
    assert files
    for path in files:
        if path.is_dir():
            driver.open_panel("Segment").file_opener.open_file(path)
            driver.wait_until_idle()
        else:
            driver.viewer.open(path, plugin="napari-fedcell")
        added = driver.viewer.layers
        image = added[0].metadata["napari-fedcell"].image
        assert added[0].scale[-1] == image.pixel_size.get("X", 1)
        assert added[0].ndim == len(image.label_axes)
        driver.viewer.layers.clear()


def test_external_outlines_overlay_a_calibrated_image(driver, block_labels, tmp_path):
    write_rois(tmp_path / "RoiSet.zip", block_labels)
    driver.viewer.add_image(block_labels > 0, scale=(0.5, 0.5), translate=(7, 9))
    driver.open_panel("Segment").file_opener.open_file(tmp_path / "RoiSet.zip")
    driver.wait_until_idle()
    assert driver.viewer.layers[-1].get_value((7 + 55 / 2, 9 + 85 / 2), world=True) == 2


def test_reader_opens_every_scene(shared):
    path = str(shared / "data" / "formats" / "S3_1Pos_2Mosaic_T1_Z1_CH1.czi")
    assert [options["visible"] for _, options, _ in get_reader(path)(path)] == [True, False, False]


def test_reader_declines_a_format_whose_library_is_missing(monkeypatch):
    monkeypatch.setattr("napari_fedcell.widgets.readers.find_spec", lambda _: None)
    with pytest.warns(UserWarning, match="'formats' extra"):
        assert get_reader("a.nd2") is None
