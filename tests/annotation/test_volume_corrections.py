import numpy as np
from drawn_volumes import write_stack

from napari_fedcell.annotation.corrections import CorrectionLoader
from napari_fedcell.annotation.volume_corrections import VolumeCorrectionStore
from napari_fedcell.image.projection import project_maximum
from napari_fedcell.io.readers import read_image


def test_corrections_apply_to_a_stack_and_not_to_its_projection(tmp_path):
    write_stack(tmp_path / "stack.tif", np.ones((6, 8, 8), np.uint16))
    image = read_image(tmp_path / "stack.tif")
    corrections = np.zeros(image.label_shape, np.uint32)
    corrections[1:3, 2:5, 2:5] = 2
    VolumeCorrectionStore(image, 0, 0).write_corrections(corrections)
    np.testing.assert_array_equal(CorrectionLoader().load_frames(image).volumes[0], corrections)
    assert not CorrectionLoader().load_frames(project_maximum(image))
