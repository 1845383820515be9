"""AP50 and the shape bias of a model, with the default settings."""

from collections.abc import Sequence
from statistics import fmean

from sites import Sample, convert_rgb_to_grey

from napari_fedcell.measurement.metrics import compute_metrics
from napari_fedcell.measurement.shape_bias import compute_shape_bias
from napari_fedcell.models.model import Model
from napari_fedcell.segmentation.segmenter import get_segmenter
from napari_fedcell.segmentation.settings import SegmentSettings


def score_samples(model: Model, samples: Sequence[Sample]) -> dict[str, float]:
    segmenter = get_segmenter(model)
    label_pairs = [
        (sample.labels, segmenter.segment_plane(convert_rgb_to_grey(sample.planes), SegmentSettings()).labels)
        for sample in samples
    ]
    ap50 = fmean(compute_metrics(*pair)["ap50"] for pair in label_pairs)
    return {
        name: round(value, 3) for name, value in ({"ap50": ap50} | compute_shape_bias(label_pairs)).items()
    }
