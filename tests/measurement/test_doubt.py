import numpy as np
import pytest
from scipy import ndimage

from napari_fedcell.io.generated import generate_cells
from napari_fedcell.measurement.doubt import ImageQuality, measure_quality, score_doubt


@pytest.mark.parametrize("style", ["fluorescence", "phase"])
def test_each_defect_is_named_and_sound_images_are_not(style):
    qualities = {}
    for seed in range(6):
        pixels, labels = generate_cells(seed, shape=(160, 160), diameter=18, style=style)
        qualities[f"sound {seed}"] = measure_quality([pixels * (1.0 + seed)], labels)
    noise = np.random.default_rng(0).normal(0, 2, pixels.shape)
    qualities["blurred"] = measure_quality([ndimage.gaussian_filter(pixels * 1.0, 3) + noise], labels)
    clipped = np.minimum(pixels, np.percentile(pixels[labels > 0], 90))
    qualities["saturated"] = measure_quality([pixels, clipped], labels)
    qualities["few cells"] = measure_quality([pixels], np.where(labels < 4, labels, 0))
    causes = {name: doubt.causes for name, doubt in score_doubt(qualities, {}).items() if doubt.causes}
    assert causes == {name: (name,) for name in ("blurred", "saturated", "few cells")}


def test_a_treatment_that_lowers_the_count_is_not_doubtful():
    counts = {f"control {index}": 200 for index in range(9)} | {f"drug {index}": 40 for index in range(5)}
    qualities = {name: ImageQuality(3, 0, count) for name, count in counts.items()}
    doubts = score_doubt(qualities, {name: name.split()[0] for name in counts})
    assert not any(doubt.causes for doubt in doubts.values())


def test_blank_images_and_masks_without_an_image_have_finite_scores():
    labels = np.zeros((20, 20), int)
    qualities = {"blank": measure_quality([labels], labels), "masks": measure_quality([], labels)}
    assert [doubt.score for doubt in score_doubt(qualities, {}).values()] == [0, 0]
