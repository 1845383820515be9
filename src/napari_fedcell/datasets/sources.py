"""Which cell images are parts of one source image: the unit that differential privacy protects."""

import re
from collections.abc import Sequence

from scipy.cluster.hierarchy import DisjointSet

from napari_fedcell.datasets.dataset import Sample
from napari_fedcell.datasets.splits import group_samples
from napari_fedcell.utils.text import normalise_name

CROP_SUFFIX_PATTERN = re.compile(r"(_\d+)+$")


def group_source_images(samples: Sequence[Sample], *, independent_files: bool = False) -> list[list[Sample]]:
    """Join the planes of a file, files with equal pixels, and names that differ only in a final _NUMBER.

    Unlike `assign_sources`, whether two samples are joined never depends on the other sources.
    `independent_files` omits the last rule.
    """

    def get_source_name(sample: Sample) -> str:
        name = sample.file_name if independent_files else CROP_SUFFIX_PATTERN.sub("", sample.file_name)
        return normalise_name(name)

    sources = DisjointSet(samples)
    for key in (get_source_name, lambda sample: sample.digest):
        for first, *others in group_samples(samples, key).values():
            for other in others:
                sources.merge(first, other)
    return list(group_samples(samples, lambda sample: str(id(sources[sample]))).values())
