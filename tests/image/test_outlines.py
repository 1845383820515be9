import json
import zipfile

import numpy as np
import pytest
from drawn_cells import create_five_cell_labels, create_labels_strategy
from hypothesis import given
from roifile import ROI_OPTIONS, ROI_TYPE, ImagejRoi, roiwrite

from napari_fedcell.errors import FedcellError
from napari_fedcell.image.outlines import fill_polygons
from napari_fedcell.io.geojson import write_geojson
from napari_fedcell.io.masks import read_masks
from napari_fedcell.io.rois import write_rois

WRITERS = pytest.mark.parametrize(
    ("name", "write"), [("a_rois.zip", write_rois), ("a.geojson", write_geojson)]
)


def create_box_feature(left, top, right, bottom, **properties):
    ring = [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]
    return {
        "type": "Feature",
        "geometry": {"type": "Polygon", "coordinates": [ring]},
        "properties": properties,
    }


def list_areas(labels):
    return sorted(np.unique(labels[labels > 0], return_counts=True)[1])


@WRITERS
@given(labels=create_labels_strategy())
def test_label_round_trip_is_lossless(tmp_path, name, write, labels):
    write(tmp_path / name, labels)
    np.testing.assert_array_equal(read_masks(tmp_path / name, labels.shape), labels)


@WRITERS
@pytest.mark.parametrize("axes", ["TYX", "ZYX", "TZYX"])
def test_stack_round_trip_is_lossless(tmp_path, name, write, axes):
    labels = np.random.default_rng(0).integers(0, 3, (2, 3, 5, 6)[-len(axes) :])
    write(tmp_path / name, labels, axes=axes)
    np.testing.assert_array_equal(read_masks(tmp_path / name, labels.shape), labels)
    np.testing.assert_array_equal(read_masks(tmp_path / name, fit=True), labels)
    with pytest.raises(FedcellError, match="planes of a stack"):
        read_masks(tmp_path / name, (5, 6))


@given(create_labels_strategy())
def test_geojson_polygons_are_valid_for_gis_programs(tmp_path, labels):
    geometry = pytest.importorskip("shapely.geometry")
    write_geojson(tmp_path / "a.geojson", labels)
    shapes = [
        geometry.shape(feature["geometry"])
        for feature in json.loads((tmp_path / "a.geojson").read_text())["features"]
    ]
    assert all(shape.is_valid for shape in shapes)
    assert sorted(shape.area for shape in shapes) == list_areas(labels)


def test_imagej_shapes_have_imagejs_areas(tmp_path):
    rois = [
        ImagejRoi(roitype=ROI_TYPE.RECT, left=2, top=2, right=12, bottom=7, name="rectangle"),
        ImagejRoi(roitype=ROI_TYPE.OVAL, left=20, top=20, right=30, bottom=30, name="oval"),
        ImagejRoi(roitype=ROI_TYPE.LINE, x1=0, y1=0, x2=30, y2=30, name="line"),
        ImagejRoi.frompoints(
            [(35.0, 0.0), (45.0, 0.0), (45.0, 3.0), (35.0, 3.0)], name="over the edge", position=1
        ),
    ]
    roiwrite(path := tmp_path / "RoiSet.zip", rois)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("__MACOSX/._oval.roi", b"resource fork")
    assert list_areas(read_masks(path, (40, 40))) == [15, 50, 80]


def test_curved_rois_have_the_areas_that_imagej_1_53_measures(tmp_path):
    rounded = ImagejRoi(roitype=ROI_TYPE.RECT, left=2, top=63, right=32, bottom=83, rounded_rect_arc_size=12)
    spline = ImagejRoi.frompoints([(10, 10), (40, 10), (40, 40), (10, 40)])
    spline.options |= ROI_OPTIONS.SPLINE_FIT
    roiwrite(path := tmp_path / "RoiSet.zip", [rounded, spline])
    assert list_areas(read_masks(path, (90, 90))) == pytest.approx([568, 1364], rel=0.01)


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        (
            [
                create_box_feature(0, 0, 30, 30, objectType="annotation"),
                create_box_feature(2, 2, 6, 6, objectType="cell"),
            ],
            [16],
        ),
        (
            [
                create_box_feature(
                    0, 0, 30, 30, childObjects=[create_box_feature(2, 2, 6, 6, objectType="detection")]
                )
            ],
            [16],
        ),
        (
            [
                create_box_feature(0, 0, 30, 30, classification={"name": "Region*"}),
                create_box_feature(2, 2, 6, 6),
            ],
            [16],
        ),
        (
            [*(create_box_feature(x, 2, x + 2, 4) for x in (2, 6, 10)), create_box_feature(0, 0, 30, 30)],
            [4, 4, 4],
        ),
        ([create_box_feature(2, 2, 4, 4, label=1), create_box_feature(0, 0, 10, 10, label=1)], [4, 96]),
        ([], []),
    ],
    ids=["cells first", "nested", "ignored class", "box around cells", "smaller wins", "empty"],
)
def test_which_qupath_objects_are_cells(tmp_path, features, expected):
    (path := tmp_path / "a.geojson").write_text(json.dumps(features), encoding="utf-8-sig")
    assert list_areas(read_masks(path, (40, 40))) == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (json.dumps(create_box_feature(50, 50, 60, 60)), "outside the image"),
        (json.dumps(create_box_feature(0, 0, float("nan"), 9)), "not numbers"),
        ('{"type": "Point", "coordinates": [1, 2]}', "only points"),
        ('{"features": [', "damaged"),
        ("[" * 100_000, "damaged"),
        ("[1, 2]", "damaged"),
    ],
    ids=range(6),
)
def test_invalid_geojson_raises_an_error(tmp_path, content, cause):
    (path := tmp_path / "a.geojson").write_text(content)
    with pytest.raises(FedcellError, match=cause):
        read_masks(path, (40, 40))


def test_outlines_require_a_shape(tmp_path):
    write_rois(path := tmp_path / "a_rois.zip", create_five_cell_labels())
    with pytest.raises(FedcellError, match="take their size from the image"):
        read_masks(path)


@pytest.mark.parametrize(
    ("name", "count"), [("RoiSet.zip", 42), ("freehand.roi", 1), ("Single_cells.geojson", 121)]
)
def test_real_outlines(shared, name, count):
    assert len(list_areas(read_masks(shared / "data" / "formats" / name, fit=True))) == count


def test_a_self_overlapping_polygon_has_no_hole():
    square = [(1.5, 1.5), (1.5, 7.5), (7.5, 7.5), (7.5, 1.5)]
    assert np.count_nonzero(fill_polygons([square + square[:3]], (10, 10))) == 36
