import numpy as np
import pytest
from drawn_volumes import draw_nuclei, write_stack

from napari_fedcell.datasets.labelled_images import split_validation
from napari_fedcell.tasks.cells.folds import create_folds
from napari_fedcell.tasks.cells.loading import load_labelled_images

PIXELS, LABELS = draw_nuclei()


def load_stack(directory, labels, plane_spacing=2.0):
    write_stack(directory / "a.tif", PIXELS, plane_spacing)
    write_stack(directory / "a_masks.tif", labels.astype(np.uint16), plane_spacing)
    return {image.name: image for image in load_labelled_images(directory)}


def test_a_labelled_volume_gives_undistorted_orthogonal_planes(tmp_path):
    images = load_stack(tmp_path, LABELS)
    assert len(images) == 24 + 56 // 2 + 64 // 2
    assert {image.file_name for image in images.values()} == {"a"}
    for name, expected in {"a_xz21": LABELS[:, 21], "a_yz21": LABELS[:, :, 21]}.items():
        image = images[name]
        np.testing.assert_array_equal(image.labels, expected.repeat(2, axis=0))
        assert image.plane[0][image.labels > 0].mean() > 2 * image.plane[0][image.labels == 0].mean()


def test_no_training_plane_crosses_the_validation_cells_of_a_single_volume(tmp_path):
    images = list(load_stack(tmp_path, LABELS).values())
    training, validation = split_validation(images)
    assert len(training) + len(validation) == 24
    folds = create_folds(images)
    assert len(folds) == 2
    assert not any(image.is_orthogonal and image.areas.size for fold in folds for image in fold.training)


@pytest.mark.parametrize("offset", [100 * np.arange(24), 100 * (np.arange(24) // 2)])
def test_planes_that_were_labelled_separately_give_no_orthogonal_planes(tmp_path, offset):
    assert len(load_stack(tmp_path, np.where(LABELS, LABELS + offset[:, None, None], 0))) == 24
