import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import Image, guess_axes, parse_channels
from napari_fedcell.image.lazy_array import LazyArray


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((64, 80), "YX"),
        ((2, 64, 80), "CYX"),
        ((64, 80, 2), "YXC"),
        ((64, 80, 3), "YXS"),
        ((9, 64, 80), "ZYX"),
        ((9, 2, 64, 80), "ZCYX"),
        ((2, 9, 64, 80), "CZYX"),
        ((9, 64, 80, 3), "ZYXS"),
        ((7, 9, 64, 80), "TZYX"),
        ((7, 9, 2, 64, 80), "TZCYX"),
        ((7, 2, 9, 64, 80), "TCZYX"),
    ],
)
def test_axes_are_guessed_from_the_shape_and_marked(shape, axes):
    image = Image.from_array(np.broadcast_to(0, shape))
    assert (image.axes, image.axes_guessed) == (axes, len(shape) > 2)
    assert not Image.from_array(image.data, axes.lower()).axes_guessed


@pytest.mark.parametrize("shape", [(), (5,), (5,) * 6])
def test_unsupported_dimension_counts_are_rejected(shape):
    with pytest.raises(FedcellError, match="not an image"):
        guess_axes(shape)


@pytest.mark.parametrize("axes", ["YX", "QYX", "YYX", "TZC"])
def test_wrong_axes_are_refused(axes):
    with pytest.raises(FedcellError, match="do not fit"):
        Image.from_array(np.zeros((2, 8, 8)), axes)


@given(st.permutations("TZCYX"))
def test_a_plane_is_the_same_in_any_axis_order(order):
    data = np.arange(2 * 3 * 4 * 5 * 6).reshape(2, 3, 4, 5, 6)
    image = Image.from_array(data.transpose(["TZCYX".index(axis) for axis in order]), "".join(order))
    plane = image.plane((3, 1), t=1, z=2, window=np.s_[1:4, 2:])
    assert plane.dtype == np.float32
    np.testing.assert_array_equal(plane, data[1, 2, [3, 1], 1:4, 2:])
    assert (image.label_axes, image.label_shape) == ("TZYX", (2, 3, 5, 6))


def test_rgb_is_converted_to_grey_unless_channels_are_specified():
    image = Image.from_array(np.broadcast_to(np.uint8([30, 60, 240, 255]), (8, 8, 4)))
    assert image.plane()[0, 0, 0] == 110
    assert image.plane(("Green", 2))[:, 0, 0].tolist() == [60, 240]


def test_channels_are_selected_by_name_or_index():
    image = Image.from_array(np.zeros((3, 8, 8)), channel_names=("GFP", "DAPI", "GFP"))
    assert parse_channels(" 0, dapi") == (0, "dapi")
    assert [image.get_channel_index(channel) for channel in ("dapi", "GFP 2", 0)] == [1, 2, 0]
    for channel in ("Cy5", 3, -1, "GFP"):
        with pytest.raises(FedcellError, match=r"Its channels are: 0 \(GFP 0\), 1 \(DAPI\)"):
            image.plane((channel,))
    with pytest.raises(FedcellError, match="CELL,NUCLEUS"):
        parse_channels("0,1,2")


@given(basic_indices((3, 5, 4)))
def test_a_lazy_array_is_indexed_like_numpy(tmp_path, key):
    data = np.arange(60).reshape(3, 5, 4)
    np.testing.assert_array_equal(
        LazyArray(tmp_path, data.shape, data.dtype, data.__getitem__)[key], data[key]
    )
