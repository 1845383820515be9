"""Keeping a GPU busy in a batch of small images, by sending the next few through the network together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from napari_fedcell.io.channel_files import read_input
from napari_fedcell.io.provenance import InputFile
from napari_fedcell.models.model import Model
from napari_fedcell.segmentation.pipeline import select_channels
from napari_fedcell.segmentation.segmenter import get_segmenter
from napari_fedcell.segmentation.settings import SegmentSettings

MAX_PREFETCH_IMAGES = 64


@dataclass
class FlowPrefetcher:
    sources: Sequence[InputFile]
    model: Model
    settings: SegmentSettings
    axes: str | None

    def __post_init__(self) -> None:
        self._segmenter = get_segmenter(self.model, self.settings.device)
        self._indices = {source.path: index for index, source in enumerate(self.sources)}
        self._covered_until = 0

    def prefetch_from(self, path: Path) -> None:
        """Predict the image at `path` and those after it, unless that is done or `diameter` is "auto"."""
        diameter = self.settings.diameter
        start = self._indices.get(path, len(self.sources))  # absent for a channel file that is read alone
        if diameter != "auto" and self._segmenter.backend.pixels_per_batch and start >= self._covered_until:
            planes = list(self._iter_small_planes(self.sources[start : start + MAX_PREFETCH_IMAGES]))
            self._segmenter.prefetch_flows(planes, diameter)
            self._covered_until = start + max(len(planes), 1)

    def _iter_small_planes(self, sources: Sequence[InputFile]) -> Iterator[np.ndarray]:
        remaining_pixels = self._segmenter.backend.pixels_per_batch
        for source in sources:
            try:
                image = read_input(source, axes=self.axes)
                remaining_pixels -= image.get_axis_size("Y") * image.get_axis_size("X")
                if remaining_pixels < 0 or image.label_axes != "YX":
                    return
                yield image.plane(select_channels(image, self.model.info, self.settings.channels)[0])
            except Exception:  # the batch reports a bad file when it processes it
                return
