import numpy as np
import pytest
import tifffile
import zarr

from napari_fedcell.io.masks import read_labels, write_masks
from napari_fedcell.io.readers import read_image

FRAMES = np.ones((3, 8, 8), np.uint16)


@pytest.mark.parametrize(
    ("kind", "metadata", "expected"),
    [
        ("imagej", {}, None),
        ("imagej", {"fps": 7}, None),  # the playback rate
        ("imagej", {"finterval": 2.5}, 2.5),
        ("imagej", {"finterval": 10, "tunit": "min"}, 600),
        ("imagej", {"finterval": 1, "tunit": "frame"}, None),
        ("ome", {"TimeIncrement": 30}, 30),
        ("ome", {"TimeIncrement": 250, "TimeIncrementUnit": "ms"}, 0.25),
        ("ome", {"TimeIncrement": 1, "Plane": {"DeltaT": [0, 2.1, 4]}}, 2),
        ("ome", {"TimeIncrement": 1, "Plane": {"DeltaT": [0, 1, 60]}}, None),
    ],
)
def test_tiff_frame_interval_is_read_in_seconds(tmp_path, kind, metadata, expected):
    tifffile.imwrite(tmp_path / "a.tif", FRAMES, metadata={"axes": "TYX", **metadata}, **{kind: True})
    assert read_image(tmp_path / "a.tif").frame_interval == expected


def test_ome_zarr_frame_interval_is_read_in_seconds(tmp_path):
    group = zarr.create_group(tmp_path / "a.zarr")
    group.create_array("0", data=FRAMES)
    axes = [{"name": "t", "type": "time", "unit": "minute"}, {"name": "y"}, {"name": "x"}]
    dataset = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [5, 1, 1]}]}
    group.attrs["ome"] = {"version": "0.5", "multiscales": [{"axes": axes, "datasets": [dataset]}]}
    assert read_image(tmp_path / "a.zarr").frame_interval == 300


def test_czi_frame_interval_is_read_from_its_timestamps(shared):
    pytest.importorskip("pylibCZIrw")
    assert read_image(shared / "data/formats/LLS7_small.czi").frame_interval == 90.038


@pytest.mark.parametrize("max_label", [2, 2**17])
def test_masks_retain_the_frame_interval(tmp_path, max_label):
    labels = np.zeros((3, 8, 8), int)
    labels[:, 2, 2] = 1
    labels[:, 5, 5] = max_label
    write_masks(tmp_path / "a_masks.tif", labels, axes="TYX", frame_interval=90.5)
    assert read_labels(tmp_path / "a_masks.tif").frame_interval == 90.5
