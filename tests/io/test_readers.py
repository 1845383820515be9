import csv
import struct
import sys
import tracemalloc
import zlib

import imagecodecs
import numpy as np
import PIL.Image
import pytest
import tifffile
import zarr

from napari_fedcell.errors import FedcellError
from napari_fedcell.image.lazy_array import LazyArray
from napari_fedcell.io import readers
from napari_fedcell.io.file_names import IMAGE_SUFFIXES
from napari_fedcell.io.readers import open_scene, read_image, scene_names

GREY = np.random.default_rng(0).integers(0, 255, (64, 80), np.uint8)
COLOUR = np.random.default_rng(1).integers(0, 2**16, (64, 80, 3), np.uint16)


def test_real_files_match_their_reference_readers(shared, monkeypatch):
    directory = shared / "data" / "formats"
    rows = csv.DictReader(
        (directory / "expected.tsv").read_text(encoding="utf-8").splitlines(), delimiter="\t"
    )
    opened = []
    for row in (row for row in rows if row["file"].endswith(IMAGE_SUFFIXES)):
        path = directory / row["file"]
        scene = opened.count(row["file"])
        opened.append(row["file"])
        image = read_image(path, scene=scene)
        sizes = dict(part.split("=") for part in row["pixel_size_um"].split(";") if part)
        if path.name == "shapes_lzw_palette.tif":  # the reference reader gives the palette's indices
            row = row | {"axes": "YXS", "shape": row["shape"] + ",3"}
        assert image.axes == row["axes"].replace("λ", "C").replace("Λ", "C"), path
        assert (",".join(map(str, image.data.shape)), image.data.dtype) == (row["shape"], row["dtype"]), path
        assert image.pixel_size == pytest.approx({axis: float(um) for axis, um in sizes.items()}, rel=1e-5), (
            path
        )
        assert "|".join(image.channel_names) == row["channel_names"], path
        assert not image.axes_guessed
        with monkeypatch.context() as patch:
            patch.setattr(readers, "LAZY_THRESHOLD_BYTES", 0)
            lazy = read_image(path, scene=scene)
        plane_arguments = (
            (image.get_axis_size("C") - 1,),
            image.get_axis_size("T") - 1,
            image.get_axis_size("Z") - 1,
            np.s_[9:50, 20:61],
        )
        np.testing.assert_array_equal(lazy.plane(*plane_arguments), image.plane(*plane_arguments))
    assert len(opened) == 23
    assert scene_names(directory / "S3_1Pos_2Mosaic_T1_Z1_CH1.czi") == ["TR1", "P1", "TR2"]


def test_microscope_pixels_are_those_of_the_libraries(shared):
    nd2 = pytest.importorskip("nd2")
    liffile = pytest.importorskip("liffile")
    directory = shared / "data" / "formats"
    for name in ("example-cerevisiae.nd2", "example-zstack.nd2"):
        np.testing.assert_array_equal(read_image(directory / name).data, nd2.imread(directory / name))
    path = directory / "LeicaLASX_wavelength-sweep_example.lif"
    np.testing.assert_array_equal(read_image(path, scene=2).data, liffile.imread(path, image=2))


def test_a_colour_czi_is_red_first(tmp_path):
    czi = pytest.importorskip("pylibCZIrw.czi")
    with czi.create_czi(str(tmp_path / "a.czi")) as file:
        file.write(COLOUR[..., ::-1].copy(), location=(-30, 7))
    np.testing.assert_array_equal(read_image(tmp_path / "a.czi").plane(("red",))[0], COLOUR[..., 0])


def test_a_czi_with_several_views_is_refused_and_not_cut_to_the_first(tmp_path, monkeypatch):
    czi = pytest.importorskip("pylibCZIrw.czi")
    with czi.create_czi(str(tmp_path / "a.czi")) as file:
        file.write(COLOUR.copy())
    monkeypatch.setattr(czi.CziReader, "total_bounding_box", {"V": (0, 2)})  # its writer has no views
    with pytest.raises(FedcellError, match=r"a\.czi has several views"):
        read_image(tmp_path / "a.czi")


def test_two_channels_are_the_same_first_or_last(tmp_path):
    channels = np.stack([GREY, GREY[::-1]])
    tifffile.imwrite(tmp_path / "first.tif", channels)
    tifffile.imwrite(tmp_path / "last.tif", np.moveaxis(channels, 0, -1))
    for name, axes in (("first.tif", "CYX"), ("last.tif", "YXC")):
        image = read_image(tmp_path / name)
        assert (image.axes, image.axes_guessed, image.label_shape) == (axes, True, (64, 80))
        np.testing.assert_array_equal(image.plane((0, 1)), channels)
    assert read_image(tmp_path / "first.tif", axes="tyx").label_shape == (2, 64, 80)


def test_stated_axes_override_the_guess(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.stack([GREY] * 2), imagej=True, metadata={"axes": "ZYX"})
    tifffile.imwrite(tmp_path / "b.tif", np.stack([GREY] * 9), metadata={"axes": "CYX"})
    assert [read_image(tmp_path / name).axes for name in ("a.tif", "b.tif")] == ["ZYX", "CYX"]


@pytest.mark.parametrize("metadata", [{}, None])
def test_an_unstated_stack_is_ambiguous(tmp_path, metadata):
    tifffile.imwrite(path := tmp_path / "a.tif", np.stack([GREY] * 9), metadata=metadata)
    with pytest.raises(FedcellError, match=r"a\.tif.*depths, time points or channels.*--axes ZYX"):
        read_image(path)
    assert open_scene(path).axes_guessed
    assert read_image(path, axes="TYX").label_axes == "TYX"
    with pytest.raises(FedcellError, match="do not fit"):
        read_image(path, axes="TZYX")


def test_axes_of_length_one_need_no_name(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", GREY[None, None, :, :, None])
    assert read_image(path).axes == read_image(path, axes="YX").axes == "YX"
    np.testing.assert_array_equal(read_image(path).data, GREY)


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"resolution": (72, 72), "resolutionunit": "inch"}, {}),
        ({"resolution": (118.11, 118.11), "resolutionunit": "centimeter"}, {}),
        ({"resolution": (2400, 2400), "resolutionunit": "inch"}, {}),
        ({"resolution": (300, 300), "imagej": True, "metadata": {"unit": "inch"}}, {}),
        ({"resolution": (2, 2), "imagej": True, "metadata": {"unit": "pixel"}}, {}),
        ({"resolution": (20000, 40000), "resolutionunit": "centimeter"}, {"Y": 0.25, "X": 0.5}),
        ({"resolution": (0.01, 0.01), "imagej": True, "metadata": {"unit": "nm"}}, {"Y": 0.1, "X": 0.1}),
        ({"resolution": (20, 20), "imagej": True, "metadata": {"unit": "mm"}}, {"Y": 50, "X": 50}),
        (
            {"ome": True, "metadata": {"PhysicalSizeX": 90, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.2}},
            {"Y": 0.2, "X": 0.09},
        ),
    ],
)
def test_a_calibration_is_a_pixel_size_and_dpi_is_not(tmp_path, options, size):
    tifffile.imwrite(path := tmp_path / "a.tif", GREY, **options)
    assert read_image(path).pixel_size == pytest.approx(size)
    assert read_image(path, pixel_size=3).pixel_size == {"Y": 3, "X": 3}


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA", "P"])
def test_every_kind_of_png_gives_the_same_grey(tmp_path, mode):
    png = PIL.Image.fromarray(GREY)
    png = png.convert(mode)
    if mode == "P":
        png = png.remap_palette(list(range(255, -1, -1)))  # so that an index is not its grey
    png.save(path := tmp_path / "ü A.PNG", dpi=(9000, 9000))
    image = read_image(path)
    np.testing.assert_array_equal(image.plane()[0], GREY)
    assert (image.name, image.pixel_size) == ("ü A", {})


@pytest.mark.parametrize("pixels", [COLOUR, COLOUR[..., 0], COLOUR[..., :2]])
def test_a_16_bit_png_keeps_its_bits(tmp_path, pixels):
    (path := tmp_path / "a.png").write_bytes(imagecodecs.png_encode(pixels.copy()))
    np.testing.assert_array_equal(read_image(path).plane((0,))[0], COLOUR[..., 0])


def test_a_cmyk_jpeg_is_read_as_colour(tmp_path):
    PIL.Image.new("RGB", (16, 16), (200, 100, 0)).convert("CMYK").save(path := tmp_path / "a.JPG")
    assert read_image(path).data[8, 8] == pytest.approx([200, 100, 0], abs=3)


@pytest.mark.parametrize("suffix", IMAGE_SUFFIXES)
@pytest.mark.parametrize("content", [None, b"", b"not an image" * 50])
def test_a_missing_or_invalid_file_raises_an_error(tmp_path, suffix, content):
    path = tmp_path / f"broken{suffix}"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(FedcellError, match="broken"):
        read_image(path)


@pytest.mark.parametrize(
    "options",
    [{}, {"compression": "zlib"}, {"imagej": True}, {"ome": True}, {"imagej": True, "compression": "zlib"}],
)
@pytest.mark.parametrize("fraction", [0.3, 0.8])
def test_a_truncated_tiff_is_rejected(tmp_path, options, fraction):
    tifffile.imwrite(path := tmp_path / "cut.tif", np.stack([GREY] * 6), metadata={"axes": "TYX"}, **options)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])
    with pytest.raises(FedcellError, match=r"cut\.tif"):
        read_image(path)


def write_ome_set(directory, images):
    """Files p0, p1, ... of one plane each, all with the same OME-XML; `images` lists each image's files."""

    def format_image_xml(files):
        planes = "".join(
            f'<TiffData FirstT="{t}" IFD="0" PlaneCount="1">'
            f'<UUID FileName="p{number}.ome.tif">urn:uuid:{number}</UUID></TiffData>'
            for t, number in enumerate(files)
        )
        return (
            f'<Image><Pixels DimensionOrder="XYCZT" Type="uint8" SizeX="80" SizeY="64" SizeC="1" SizeZ="1" '
            f'SizeT="{len(files)}" PhysicalSizeX="{files[0] + 1}" PhysicalSizeY="1">{planes}</Pixels></Image>'
        )

    for number in (number for files in images for number in files):
        images_xml = "".join(map(format_image_xml, images))
        xml = f'<?xml version="1.0"?><OME UUID="urn:uuid:{number}">{images_xml}</OME>'
        tifffile.imwrite(
            directory / f"p{number}.ome.tif", np.full_like(GREY, number + 1), description=xml, metadata=None
        )


@pytest.mark.parametrize("is_sibling_missing", [False, True])
def test_each_file_of_a_set_of_positions_gives_its_own(tmp_path, is_sibling_missing):
    write_ome_set(tmp_path, [[0], [1]])
    if is_sibling_missing:
        (tmp_path / "p0.ome.tif").unlink()
    image = read_image(tmp_path / "p1.ome.tif")
    assert (image.data.max(), image.pixel_size["X"], len(scene_names(image.path))) == (2, 2, 1)


def test_a_missing_file_of_a_time_lapse_is_not_filled_with_zeros(tmp_path):
    write_ome_set(tmp_path, [[0, 1]])
    assert read_image(tmp_path / "p0.ome.tif").data[:, 0, 0].tolist() == [1, 2]
    (tmp_path / "p1.ome.tif").unlink()
    with pytest.raises(FedcellError, match="lacks 1 of the planes"):
        read_image(tmp_path / "p0.ome.tif")


def test_the_wells_of_a_zarr_plate_are_scenes(tmp_path):
    plate = zarr.open_group(tmp_path / "plate.ome.zarr", mode="w", zarr_format=2)
    for value, well in enumerate(("A/2/0", "A/10/0")):
        field = plate.require_group(well)
        field["0"] = GREY * 0 + value
        axes = [{"name": name, "type": "space", "unit": "nanometer"} for name in "yx"]
        dataset = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [500, 250]}]}
        field.attrs["multiscales"] = [{"axes": axes, "datasets": [dataset]}]
    image = read_image(tmp_path / "plate.ome.zarr", scene=1)
    assert scene_names(image.path) == ["A/2/0", "A/10/0"]
    assert (image.name, image.data.min(), image.pixel_size) == ("plate", 1, {"Y": 0.5, "X": 0.25})
    with pytest.raises(FedcellError, match="holds 2 images, so it has no scene 2"):
        read_image(image.path, scene=2)


def write_huge_image(path, size=20_000):
    """Zeros, with GREY at row 10,240 and column 5,120."""
    if path.name == "tiled.tif":
        tile = np.zeros((1024, 1024), np.uint8)
        blank = zlib.compress(tile)
        tile[:64, :80] = GREY
        tiles = (zlib.compress(tile) if index == 205 else blank for index in range(400))
        tifffile.imwrite(path, tiles, shape=(size, size), dtype="u1", tile=tile.shape, compression="zlib")
        return
    if path.suffix == ".zarr":
        array = zarr.create_array(path, shape=(size, size), dtype="u1", chunks=(1024, 1024))
    else:
        array = tifffile.memmap(path, shape=(size, size), dtype="u1")
    array[10240:10304, 5120:5200] = GREY


@pytest.mark.parametrize("name", ["plain.tif", "tiled.tif", "chunks.zarr"])
def test_a_window_of_a_huge_image_reads_only_that_window(tmp_path, name):
    write_huge_image(tmp_path / name)
    tracemalloc.start()
    image = read_image(tmp_path / name)
    window = image.plane(window=np.s_[10240:10304, 5120:5200])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert isinstance(image.data, LazyArray)
    np.testing.assert_array_equal(window[0], GREY)
    assert peak < image.data.nbytes / 20


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize("size", [25_000, 90_000])
def test_sizes_above_the_limits_are_refused_from_the_header(tmp_path, size):
    header = b"IHDR" + struct.pack(">IIBBBBB", size, size, 8, 0, 0, 0, 0)
    png = bytes(imagecodecs.png_encode(GREY))
    (tmp_path / "a.png").write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    with pytest.raises(FedcellError, match="500 megapixels"):
        read_image(tmp_path / "a.png")
    zarr.create_array(tmp_path / "a.zarr", shape=(size * 10, size * 10), dtype="u1", chunks=(1024, 1024))
    with pytest.raises(FedcellError, match="40 gigapixels"):
        read_image(tmp_path / "a.zarr")


def test_a_missing_extra_names_the_command_that_installs_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "nd2", None)
    (tmp_path / "a.nd2").write_bytes(b"x")
    with pytest.raises(FedcellError, match=r"pip install.*formats"):
        read_image(tmp_path / "a.nd2")
