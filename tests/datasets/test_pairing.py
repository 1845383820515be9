import pytest

from napari_fedcell.datasets.pairing import find_images, find_masks, find_pairs, scan_directory
from napari_fedcell.errors import FedcellError
from napari_fedcell.io.file_names import get_image_name


def create_empty_files(directory, names):
    for name in names.split():
        (directory / name).touch()


@pytest.mark.parametrize(
    "name",
    [
        *("a.1.tif", "a.1_img.PNG", "a.1.ome.tif", "a.1_img.ome.zarr", "a.1_masks.tif", "a.1_MASKS.ome.tiff"),
        *("a.1_img_masks.png", "a.1_cp_masks.png", "a.1_img_seg.npy", "a.1.ome_seg.npy", "a.1_rois.zip"),
        *("a.1_RoiSet.zip", "a.1.roi", "a.1.geojson", "a.1.tif.geojson", "a.1.ome.tif.geojson"),
    ],
)
def test_all_files_of_an_image_have_its_name(name):
    assert get_image_name(name) == "a.1"


def test_images_are_listed_in_natural_order(tmp_path):
    create_empty_files(
        tmp_path,
        "c10.tif c2.TIF c2_masks.tif c2_flows.tif c2_seg.npy c2_overlay.png ._c2.TIF Thumbs.db notes.txt",
    )
    (tmp_path / "plate.zarr").mkdir()
    (tmp_path / "directory.tif").mkdir()
    assert [path.name for path in find_images([tmp_path, tmp_path / "c10.tif"])] == [
        "c2.TIF",
        "c10.tif",
        "plate.zarr",
    ]


def test_masks_matched_by_a_shell_pattern_are_not_images(tmp_path):
    image = tmp_path / "a.tif"
    masks = tmp_path / "a_masks.tif"
    assert find_images([image, masks]) == [image]
    assert find_images([masks]) == [masks]


def test_scan_lists_pairs_and_unpaired_files(tmp_path):
    create_empty_files(
        tmp_path, "a_img.png a_masks.png b.tif b_cp_masks.png b_seg.npy c.jpg c.zip d.czi d.geojson"
    )
    create_empty_files(tmp_path, "e.tif f_masks.tif ._a_masks.png backup.zip")
    result = scan_directory(tmp_path)
    assert [pair.mask_path.name for pair in result.pairs] == [
        "a_masks.png",
        "b_seg.npy",
        "c.zip",
        "d.geojson",
    ]
    assert [path.name for path in result.images_without_masks + result.masks_without_images] == [
        "e.tif",
        "f_masks.tif",
    ]


@pytest.mark.parametrize("duplicate", ["a.png", "a_masks.png"])
def test_two_files_for_one_role_are_ambiguous(tmp_path, duplicate):
    create_empty_files(tmp_path, f"a.tif a_masks.tif {duplicate}")
    with pytest.raises(FedcellError, match=f"{duplicate} and .* both stand for 'a'"):
        find_pairs(tmp_path)


def test_plain_names_are_masks_only_without_named_annotations(tmp_path):
    create_empty_files(tmp_path, "a.png b_img.png")
    assert list(find_masks(tmp_path)) == ["a"]
    create_empty_files(tmp_path, "b_masks.png")
    assert list(find_masks(tmp_path)) == ["b"]


def test_error_names_a_missing_directory(tmp_path):
    with pytest.raises(FedcellError, match="nowhere"):
        find_pairs(tmp_path / "nowhere")


def test_a_by_product_suffix_without_a_source_image_is_an_image(tmp_path):
    create_empty_files(tmp_path, "thymus_DP.tif")
    assert find_images([tmp_path]) == [tmp_path / "thymus_DP.tif"]


def test_masks_find_their_image_in_another_letter_case(tmp_path):
    create_empty_files(tmp_path, "Dish1.TIF dish1_masks.tif")
    assert [(pair.name, pair.mask_path.name) for pair in find_pairs(tmp_path)] == [
        ("Dish1", "dish1_masks.tif")
    ]
