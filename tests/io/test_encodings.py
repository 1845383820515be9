"""An image gives the same pixels and labels in every encoding."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import roifile
import tifffile
import zarr
from scipy import ndimage

from napari_fedcell import segment
from napari_fedcell.datasets.pairing import find_images, find_masks
from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import Image
from napari_fedcell.image.labels import convert_to_labels
from napari_fedcell.io import readers
from napari_fedcell.io.generated import generate_cells
from napari_fedcell.io.masks import read_labels, read_masks, write_masks
from napari_fedcell.io.readers import read_image, require_known_channels
from napari_fedcell.io.rois import write_rois

GREY = np.random.default_rng(0).integers(0, 256, (40, 60), np.uint8)
RGB = np.random.default_rng(1).integers(0, 256, (40, 60, 3), np.uint8)


def draw_discs(radius):
    rows, columns = np.indices((40, 60))
    return ndimage.label(np.hypot(rows % 20 - 9, columns % 20 - 10) <= radius)[0].astype(np.uint8)


@pytest.mark.parametrize("suffix", ["tif", "png", "gif", "bmp"])
def test_palette_images_give_their_displayed_values(tmp_path, suffix):
    permutation = np.random.default_rng(2).permutation(256).astype(np.uint8)
    image = PIL.Image.fromarray(np.argsort(permutation).astype(np.uint8)[GREY])
    image.putpalette(np.repeat(permutation, 3).tobytes())
    image.save(path := tmp_path / f"a.{suffix}")
    assert np.array_equal(read_image(path).plane()[0], GREY)


@pytest.mark.parametrize("suffix", ["jp2", "webp", "ppm", "tga"])
def test_lossless_formats_are_found_and_read(tmp_path, suffix):
    PIL.Image.fromarray(RGB).save(tmp_path / f"a.{suffix}", lossless=True)
    (path,) = find_images([tmp_path])
    assert np.array_equal(read_image(path).data, RGB)


def test_unsupported_formats_are_reported_by_name(tmp_path):
    (tmp_path / "a.oib").write_bytes(b"data")
    with pytest.raises(FedcellError, match=r"a\.oib is not in a supported"):
        read_image(*find_images([tmp_path]))


def test_tiff_photometric_interpretations_are_converted(tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, 255 - GREY, photometric="miniswhite")
    assert np.array_equal(read_image(path).data, GREY)
    PIL.Image.fromarray(RGB).convert("CMYK").save(path)
    assert np.array_equal(read_image(path).data, RGB)
    PIL.Image.fromarray(RGB).convert("YCbCr").save(path)
    assert np.allclose(read_image(path).data, RGB, atol=3)
    green = np.stack([0 * GREY, GREY, 0 * GREY])
    tifffile.imwrite(path, green, photometric="rgb", planarconfig="separate")
    assert np.allclose(read_image(path).plane()[0], GREY / 3)


@pytest.mark.parametrize("suffix", ["tif", "png"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_agrees_with_pillow_and_labels_line_up(tmp_path, monkeypatch, suffix, orientation):
    monkeypatch.setattr(readers, "LAZY_THRESHOLD_BYTES", 0)
    labels = draw_discs(6)
    image = PIL.Image.fromarray(labels)
    image.getexif()[274] = orientation
    image.save(path := tmp_path / f"a.{suffix}", exif=image.getexif())
    expected = np.array(PIL.ImageOps.exif_transpose(image))
    assert np.array_equal(read_image(path).data[3:30, 5:38], expected[3:30, 5:38])
    tifffile.imwrite(tmp_path / "a_masks.tif", expected)
    tifffile.imwrite(tmp_path / "a_cp_masks.tif", labels)
    write_rois(tmp_path / "a_rois.zip", expected)
    for name in ("a_masks.tif", "a_cp_masks.tif", "a_rois.zip"):
        assert np.array_equal(read_masks(tmp_path / name, expected.shape), expected), name


@pytest.mark.parametrize("indices", [(0, 1), (1, 0), (1, 2), (0, 2)])
def test_two_stains_are_the_cell_and_nucleus_channels(indices):
    stains = np.stack([draw_discs(8) > 0, draw_discs(3) > 0]) * 200
    rgb = np.zeros((3, 40, 60), np.uint8)
    rgb[list(indices)] = stains
    rgb[:, -2:, :20] = 255  # a scale bar
    image = Image(rgb, "SYX")
    assert image.default_channels == indices
    assert np.array_equal(image.plane(), rgb[list(indices)])


@pytest.mark.parametrize("weights", [(1, 1, 1), (0, 1, 0), (0, 1, 1), (0.9, 0.6, 0.8)])
def test_one_stain_stays_grey(weights):
    assert Image(GREY[..., None] * np.array(weights), "YXS").plane().shape == (1, 40, 60)


@pytest.mark.parametrize("plane_count", [3, 4])
def test_short_stack_without_metadata_is_ambiguous(tmp_path, plane_count):
    stack = np.stack([GREY] * plane_count)
    tifffile.imwrite(path := tmp_path / "a.tif", stack, photometric="minisblack", metadata=None)
    with pytest.raises(FedcellError, match=r"ambiguous.*--axes CYX or --axes ZYX"):
        require_known_channels(read_image(path))
    assert not read_image(path, axes="CYX").has_ambiguous_planes


@pytest.mark.parametrize("metadata", [{}, None])
@pytest.mark.parametrize("has_alpha", [False, True])
def test_planar_rgb_gives_the_masks_of_interleaved_rgb(tmp_path, metadata, has_alpha):
    stain, _ = generate_cells(0, shape=(96, 128), diameter=24)
    pixels = (255 - stain[..., None] * np.array([0.6, 0.9, 0.4])).astype(np.uint8)  # haematoxylin on white
    if has_alpha:
        pixels = np.dstack([pixels, np.full_like(stain, 255)])
    tifffile.imwrite(tmp_path / "interleaved.tif", pixels, photometric="rgb")
    planes = np.moveaxis(pixels, -1, 0)
    tifffile.imwrite(
        tmp_path / "planar.tif", planes, photometric="rgb", planarconfig="separate", metadata=metadata
    )
    expected = segment(tmp_path / "interleaved.tif")
    assert expected.max() > 0
    np.testing.assert_array_equal(segment(tmp_path / "planar.tif"), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("plane_count", "dtype"), [(4, "u1"), (3, "u2"), (4, "u2"), (3, "f4")])
def test_stack_that_tifffile_tags_as_rgb_by_default_is_ambiguous(tmp_path, plane_count, dtype):
    stack = np.stack([np.roll(GREY, shift) for shift in range(plane_count)]).astype(dtype)
    tifffile.imwrite(tmp_path / "a.tif", stack)
    with pytest.raises(FedcellError, match=r"ambiguous.*--axes SYX"):
        require_known_channels(read_image(tmp_path / "a.tif"))


@pytest.mark.parametrize(("background", "foreground"), [(1, 2), (2, 1), (255, 0)])
def test_nonzero_background_is_not_a_cell(background, foreground):
    expected = draw_discs(6)
    assert np.array_equal(convert_to_labels(np.where(expected, foreground, background)), expected)


def test_confluent_labels_keep_every_cell():
    labels = np.kron(np.arange(1, 7).reshape(2, 3), np.ones((20, 20), int))
    assert np.array_equal(convert_to_labels(labels), labels)


def test_cellpose_by_products_are_neither_images_nor_masks(tmp_path):
    endings = ["", "_cp_masks", "_flows_cp_masks", "_dP_cp_masks", "_outlines_cp_masks", "_cp_flows_0"]
    for ending in [*endings, "_cp_output_cp_masks", "_cp_cellprob", "_cp_flows"]:
        (tmp_path / f"a{ending}.tif").touch()
    top = [(x, 5) for x in range(5, 9)]
    bottom = [(x, 7) for x in range(8, 4, -1)]
    roifile.roiwrite(tmp_path / "a_rois.zip", [roifile.ImagejRoi.frompoints([*top, (8, 6), *bottom, (5, 6)])])
    assert find_images([tmp_path]) == [tmp_path / "a.tif"]
    assert find_masks(tmp_path) == {"a": [tmp_path / "a_cp_masks.tif"]}
    expected = np.zeros((20, 20), int)
    expected[5:8, 5:9] = 1
    assert np.array_equal(read_masks(tmp_path / "a_rois.zip", (20, 20)), expected)


@pytest.mark.parametrize(("ratio", "shape"), [(2.0, None), (np.float32(2), None), (1.0, (40, 60))])
def test_upsampled_seg_masks_have_the_size_of_their_image(tmp_path, ratio, shape):
    labels = draw_discs(6)
    content = {"masks": labels.repeat(2, 0).repeat(2, 1), "restore": "upsample_cyto3", "ratio": ratio}
    np.save(tmp_path / "a_seg.npy", content)
    assert np.array_equal(read_masks(tmp_path / "a_seg.npy", shape), labels)


def test_ome_series_after_an_overview_has_its_own_pixel_size(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.ome.tif") as file:
        for name, size in {"first": 0.25, "overview": 8, "second": 0.5}.items():
            file.write(GREY, metadata={"Name": name, "PhysicalSizeX": size, "PhysicalSizeY": size})
    assert read_image(path, scene=1).pixel_size == {"Y": 0.5, "X": 0.5}


def test_imagej_omits_a_z_step_of_one(tmp_path):
    stack = np.stack([draw_discs(6)] * 5)
    path = tmp_path / "a_masks.tif"
    tifffile.imwrite(path, stack, imagej=True, resolution=(2, 2), metadata={"axes": "ZYX", "unit": "micron"})
    assert read_image(path).pixel_size == {"Z": 1, "Y": 0.5, "X": 0.5}
    write_masks(path, stack, axes="ZYX", pixel_size={"Y": 0.5, "X": 0.5})
    assert "Z" not in read_labels(path).pixel_size


def test_newer_ome_zarr_names_its_version(tmp_path):
    zarr.create_group(tmp_path / "a.zarr", attributes={"ome": {"version": "0.6.dev2", "multiscales": [{}]}})
    with pytest.raises(FedcellError, match=r"version 0\.6\.dev2"):
        read_image(tmp_path / "a.zarr")


def test_colour_nd2_is_reordered_from_bgr(tmp_path, monkeypatch):
    # No library writes ND2, so a stub supplies the stored frame.
    file = SimpleNamespace(sizes=dict(zip("YXS", RGB.shape, strict=True)), shape=RGB.shape, dtype=RGB.dtype)
    file.metadata = SimpleNamespace(channels=[])
    file.read_frame = lambda _: RGB[..., ::-1]
    monkeypatch.setitem(sys.modules, "nd2", SimpleNamespace(ND2File=lambda _: nullcontext(file)))
    (tmp_path / "a.nd2").write_bytes(b"data")
    assert np.array_equal(read_image(tmp_path / "a.nd2").data, RGB)
