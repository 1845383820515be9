import datetime
import os
import pickle
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import tifffile
from drawn_cells import create_five_cell_labels, create_labels_strategy, is_same_segmentation
from hypothesis import given
from hypothesis import strategies as st
from skimage.measure import label as label_components

from napari_fedcell.errors import FedcellError
from napari_fedcell.image import lazy_array as lazy
from napari_fedcell.image.labels import convert_to_labels
from napari_fedcell.image.run_length import encode_runs, label_run_components
from napari_fedcell.io import masks
from napari_fedcell.io.masks import read_labels, read_masks, write_masks

CELLS = create_five_cell_labels()
PALETTE = np.uint8([(0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 0, 0), (9, 9, 9)])


@given(st.one_of(create_labels_strategy(), create_labels_strategy(dimensions=3)))
def test_connected_components_match_scikit_image(monkeypatch, labels):
    monkeypatch.setattr(lazy, "PIXELS_PER_BAND", 10)
    runs = encode_runs(labels)
    components = np.zeros_like(labels)
    components[labels != 0] = np.repeat(label_run_components(runs) + 1, runs.length)
    assert is_same_segmentation(components, label_components(labels))


@pytest.mark.parametrize("dtype", ["u1", ">u2", "i4", "f4", "f8", "u8"])
def test_labels_of_any_number_type(tmp_path, dtype):
    tifffile.imwrite(path := tmp_path / "a_masks.tif", CELLS.astype(dtype))
    assert read_masks(path).dtype == np.int32
    np.testing.assert_array_equal(read_masks(path), CELLS)


@pytest.mark.parametrize(
    "pixels",
    [
        CELLS > 0,
        np.uint8(CELLS > 0) * 255,
        np.dstack([np.uint8(CELLS > 0) * 255] * 3),
        PALETTE[CELLS],
        np.where(CELLS[..., None] > 0, PALETTE[CELLS], np.uint8(255)),
        np.dstack([PALETTE[CELLS] * 0, np.uint8(CELLS > 0) * 255]),
        np.dstack([PALETTE[CELLS], np.full(CELLS.shape, 255, np.uint8)]),
    ],
    ids=["1-bit", "binary", "grey RGB", "colours", "colours on white", "black on transparent", "opaque RGBA"],
)
def test_binary_and_colour_masks_become_labels(tmp_path, pixels):
    PIL.Image.fromarray(pixels).save(path := tmp_path / "a_masks.png")
    assert is_same_segmentation(read_masks(path), CELLS)


@pytest.mark.parametrize("order", [[0, 1, 2, 3, 4, 5], [3, 1, 2, 0, 4, 5]])
def test_a_palette_mask_keeps_its_indices_wherever_black_is(tmp_path, order):
    image = PIL.Image.fromarray(np.uint8(order)[CELLS])
    image.putpalette(PALETTE[order].ravel().tolist())
    image.save(path := tmp_path / "a_masks.png")
    np.testing.assert_array_equal(read_masks(path), CELLS)


def test_a_binary_time_lapse_is_split_in_each_frame_and_a_volume_as_a_whole():
    stack = np.stack([CELLS == 1, (CELLS == 1) | (CELLS == 3)])
    stack[0] |= CELLS == 2
    assert convert_to_labels(stack, "TYX").max() == 2
    assert convert_to_labels(stack, "ZYX").max() == 3
    assert convert_to_labels(CELLS) is CELLS


@pytest.mark.parametrize(
    ("name", "pixels", "cause"),
    [
        ("a_masks.tif", CELLS / 2, "fractions"),
        ("a_masks.tif", np.where(CELLS, 1, np.nan), "NaN"),
        ("a_masks.tif", CELLS.astype(int) - 1, "negative"),
        ("a_masks.jpg", np.uint8(CELLS), "JPEG"),
        ("a.png", np.random.default_rng(0).integers(0, 255, (64, 80), np.uint8), "looks like an image"),
    ],
)
def test_invalid_masks_are_rejected(tmp_path, name, pixels, cause):
    path = tmp_path / name
    if path.suffix == ".tif":
        tifffile.imwrite(path, pixels)
    else:
        PIL.Image.fromarray(pixels).save(path)
    with pytest.raises(FedcellError, match=f"{name}.*{cause}"):
        read_masks(path)


@pytest.mark.parametrize("axes", ["YX", "TYX", "ZYX", "TZYX"])
@pytest.mark.parametrize("factor", [1, 100_000])
@pytest.mark.parametrize("tiled", [False, True])
def test_label_round_trip_preserves_axes_and_calibration(tmp_path, monkeypatch, axes, factor, tiled):
    if tiled:
        monkeypatch.setattr(masks, "_TILING_THRESHOLD_PIXELS", 0)
        monkeypatch.setattr(masks, "_TILE_SIZE", 48)
    labels = np.broadcast_to(CELLS.astype(int) * factor, (3,) * (len(axes) - 2) + CELLS.shape)
    sizes = {"Y": 0.108333, "X": 31.5} | ({"Z": 2.5} if "Z" in axes else {})
    write_masks(path := tmp_path / "a_masks.tif", labels, axes=axes, pixel_size=sizes)
    restored = read_labels(path)
    np.testing.assert_array_equal(restored.data, labels)
    assert (restored.axes, restored.axes_guessed, restored.pixel_size) == (axes, False, pytest.approx(sizes))
    write_masks(path, labels, axes=axes)
    assert read_labels(path).pixel_size == {}


def test_three_plain_planes_of_labels_are_not_colours(tmp_path):
    tifffile.imwrite(
        path := tmp_path / "a_masks.tif", np.stack([CELLS] * 3), photometric="rgb", planarconfig=2
    )
    assert read_masks(path).shape == (3, 64, 80)


def write_seg(path, content, numpy_major):
    """What `np.save` writes for a dictionary: protocol 3 and `numpy.core` before NumPy 2."""
    pickled = pickle.dumps(np.array(content), protocol=3 if numpy_major == 1 else 4)
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "|O", "fortran_order": False, "shape": ()})
        file.write(pickled.replace(b"numpy._core", b"numpy.core") if numpy_major == 1 else pickled)


@pytest.mark.parametrize("numpy_major", [1, 2])
@pytest.mark.parametrize("stored", [CELLS, CELLS[np.newaxis], np.asfortranarray(CELLS, ">u4")])
def test_a_seg_file_with_all_that_the_cellpose_gui_saves(tmp_path, numpy_major, stored):
    content = {
        "outlines": CELLS,
        "masks": stored,
        "chan_choose": [0, np.int64(2)],
        "filename": Path("a.tif"),
        "flows": [np.zeros((1, 4, 4, 3), np.float32), [], np.array([None, [1]], object)],
        "ismanual": np.zeros(5, bool),
        "manual_changes": [[datetime.datetime(2025, 1, 1), "added mask", [np.arange(3)]]],
        "normalize_params": {"lowhigh": None, "percentile": (1.0, 99.0)},
        "diameter": np.float64(30),
    }
    write_seg(path := tmp_path / "a_seg.npy", content, numpy_major)
    np.testing.assert_array_equal(read_masks(path), CELLS)


def test_a_seg_file_that_cellpose_itself_writes(tmp_path):
    cellpose_io = pytest.importorskip("cellpose.io")
    flows = [np.zeros((64, 80, 3), np.uint8), np.zeros((2, 64, 80), np.float32), np.float32(CELLS)]
    cellpose_io.masks_flows_to_seg(CELLS, CELLS, flows, str(tmp_path / "a.tif"))
    np.testing.assert_array_equal(read_masks(tmp_path / "a_seg.npy"), CELLS)


def test_a_real_seg_file(shared):
    labels = read_masks(shared / "data/formats/060721_EGM2_18dyn_02_small_seg.npy")
    assert (labels.shape, len(np.unique(labels)) - 1) == ((256, 256), 14)


def test_nothing_that_a_seg_file_names_is_run(tmp_path):
    class Calls:
        def __init__(self, *call):
            self.call = call

        def __reduce__(self):
            return self.call

    path = tmp_path / "a_seg.npy"
    marker = tmp_path / "ran.npy"
    np.save(path, {"masks": CELLS, "extra": Calls(os.mkdir, (str(marker),))})
    with pytest.raises(FedcellError, match="mkdir, which Cellpose never saves"):
        read_masks(path)
    np.save(path, {"masks": CELLS, "extra": Calls(np.save, (str(marker), 1))})
    np.testing.assert_array_equal(read_masks(path), CELLS)
    assert not marker.exists()


def test_a_seg_file_without_masks_or_truncated(tmp_path):
    np.save(path := tmp_path / "a_seg.npy", {"flows": []})
    with pytest.raises(FedcellError, match="no 'masks'"):
        read_masks(path)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(FedcellError, match="truncated"):
        read_masks(path)
