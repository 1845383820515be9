"""Segmenting planes with one model."""

import itertools
import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from napari_fedcell.models.model import Model
from napari_fedcell.segmentation import tiles
from napari_fedcell.segmentation.backends.base import InferenceFunction
from napari_fedcell.segmentation.backends.selection import select_backend
from napari_fedcell.segmentation.blocks import split_into_blocks
from napari_fedcell.segmentation.diameter import (
    MAX_OVERSIZE,
    PROBE_SIZE_DIAMETERS,
    SIMILARITY_TOLERANCE_OCTAVES,
    score_flows,
    search_diameter,
)
from napari_fedcell.segmentation.masks import Flows, compute_masks
from napari_fedcell.segmentation.normalisation import IntensityRange, normalise_intensity
from napari_fedcell.segmentation.resampling import SquareGrid
from napari_fedcell.segmentation.settings import SegmentSettings
from napari_fedcell.segmentation.size_prediction import correct_predicted_diameter, search_predicted_diameter
from napari_fedcell.utils.progress import Progress, ProgressCallback, ignore_progress

SAMPLE_SIZE_PIXELS = 80
SMALL_IMAGE_PIXELS = 512**2
MIN_TRIAL_REGION_SIZE = 768
UNCHANGED_GRID = SquareGrid()


@dataclass(frozen=True, eq=False)
class PlaneResult:
    labels: np.ndarray
    diameter: float
    flows: Flows


@dataclass(frozen=True, eq=False)
class _Job:
    """A normalised plane, its tiles, and the flows that they are blended into."""

    plane: np.ndarray
    tiles: list[tiles.Tile]
    flows: Flows


class Segmenter:
    """A model, prefetched on a device. Planes are (C, Y, X) with one or two channels, of any value range."""

    def __init__(self, model: Model, device: str = "auto") -> None:
        self.info = model.info
        self.backend = select_backend(model, device)
        self._architecture = model.info.get_architecture()
        self._is_cellpose_3 = self._architecture.is_cellpose3_checkpoint(model.info)
        self._prefetched_jobs: list[_Job] = []

    def segment_plane(
        self,
        plane: np.ndarray,
        settings: SegmentSettings,
        *,
        grid: SquareGrid = UNCHANGED_GRID,
        progress: ProgressCallback = ignore_progress,
    ) -> PlaneResult:
        """Label a plane. The result depends on no plane that was segmented before."""
        normalised = grid.resample_plane(normalise_intensity(plane))
        if settings.diameter == "auto":
            flows = self._predict_with_auto_diameter(normalised, progress)
            diameter = round(flows.diameter / grid.diameter_factor, 1)
        else:
            diameter = settings.diameter
            flows = self._predict_normalised(normalised, diameter * grid.diameter_factor, progress)
        flows = replace(flows, label_shape=plane.shape[1:])
        return PlaneResult(compute_masks(flows, settings), diameter, flows)

    def _predict_with_auto_diameter(self, normalised: np.ndarray, progress: ProgressCallback) -> Flows:
        """Predict at the diameter that crops suggest, and once more if the whole image contradicts it."""
        region_size = max(MIN_TRIAL_REGION_SIZE, math.ceil(max(normalised.shape) / 2))
        regions = [
            normalised[:, *block.core] for block in split_into_blocks(normalised.shape[1:], region_size)
        ]
        diameter = self._search_diameter(regions, progress, MAX_OVERSIZE)
        flows = self._predict_normalised(normalised, diameter, progress)
        if self._architecture.predicts_boundary_and_size:
            corrected_diameter = correct_predicted_diameter(flows)
        else:
            candidate = score_flows([flows])
            corrected_diameter = candidate.measured_diameter if candidate.needs_second_pass else None
        return (
            self._predict_normalised(normalised, corrected_diameter, progress)
            if corrected_diameter
            else flows
        )

    def estimate_diameter(
        self,
        planes: Sequence[np.ndarray],
        progress: ProgressCallback = ignore_progress,
        grid: SquareGrid = UNCHANGED_GRID,
    ) -> float:
        """The typical cell's diameter in pixels, from small trial segmentations."""
        normalised = [grid.resample_plane(normalise_intensity(plane)) for plane in planes]
        return round(
            self._search_diameter(normalised, progress, SIMILARITY_TOLERANCE_OCTAVES) / grid.diameter_factor,
            1,
        )

    def _search_diameter(
        self, normalised: Sequence[np.ndarray], progress: ProgressCallback, max_oversize: float
    ) -> float:
        crop_size = round(PROBE_SIZE_DIAMETERS * self.info.diameter)

        def predict_crops(diameter: float) -> list[Flows]:
            progress(Progress(0, 0, "Estimating the cell diameter"))
            jobs = [self._plan_crop_job(plane, diameter, crop_size) for plane in normalised]
            self._run_jobs(jobs, self.backend.select_network(), ignore_progress)
            return [job.flows for job in jobs]

        prior = self.info.trained_diameter
        if self._architecture.predicts_boundary_and_size:
            return search_predicted_diameter(predict_crops, prior)
        return search_diameter(lambda diameter: score_flows(predict_crops(diameter)), prior, max_oversize)

    def predict_flows(
        self,
        plane: np.ndarray,
        diameter: float,
        *,
        levels: IntensityRange | None = None,
        grid: SquareGrid = UNCHANGED_GRID,
        progress: ProgressCallback = ignore_progress,
    ) -> Flows:
        """The network's output. `levels` are those of a larger image, if `plane` is part of one."""
        normalised = grid.resample_plane(normalise_intensity(plane, levels))
        flows = self._predict_normalised(normalised, diameter * grid.diameter_factor, progress)
        return replace(flows, label_shape=plane.shape[1:])

    def _predict_normalised(self, plane: np.ndarray, diameter: float, progress: ProgressCallback) -> Flows:
        for prefetched in self._prefetched_jobs:
            if prefetched.flows.diameter == diameter and np.array_equal(prefetched.plane, plane):
                return prefetched.flows
        job = self._plan_job(plane, diameter)
        plane_count = 0 if self._should_reproduce_cellpose(plane) else 1
        self._run_jobs([job], self._select_network(job, plane_count), progress)
        return job.flows

    def _select_network(self, job: _Job, plane_count: int) -> InferenceFunction:
        """The fastest accurate network for `plane_count` planes like that of `job`."""

        def get_sample_tile() -> np.ndarray:
            crop_job = self._plan_crop_job(job.plane, job.flows.diameter, SAMPLE_SIZE_PIXELS)
            sample_job = crop_job if crop_job.tiles else job
            return sample_job.tiles[0].extract_input(sample_job.plane)[None]

        pixel_count = plane_count * sum(math.prod(tile.shape) for tile in job.tiles)
        return self.backend.select_network(get_sample_tile, pixel_count)

    def predict_stack(
        self, planes: Iterable[np.ndarray], sample_plane: np.ndarray, plane_count: int
    ) -> Iterator[np.ndarray]:
        """The field of each normalised plane whose cells have the network's own diameter.

        The precision is selected once, on `sample_plane`, for `plane_count` planes.
        """
        plan_job = partial(self._plan_job, diameter=self.info.diameter, is_trial=True)
        network = self._select_network(plan_job(sample_plane), plane_count)
        batch_size = max(1, self.backend.pixels_per_batch // sample_plane[0].size)
        remaining_jobs = map(plan_job, planes)
        while jobs := list(itertools.islice(remaining_jobs, batch_size)):
            self._run_jobs(jobs, network, ignore_progress)
            yield from (job.flows.field for job in jobs)

    def prefetch_flows(self, planes: Sequence[np.ndarray], diameter: float) -> None:
        """Predict several planes as one batch, which saturates a GPU, for `predict_flows` to reuse."""
        jobs = [self._plan_job(normalise_intensity(plane), diameter) for plane in planes]
        self._run_jobs(jobs, self.backend.select_network(), ignore_progress)
        self._prefetched_jobs = jobs

    def _should_reproduce_cellpose(self, plane: np.ndarray) -> bool:
        """Whether to use Cellpose 3's own tiles, and no int8, so as to find the same cells.

        Other tiles or rounding flip a few doubtful cells either way. Among the thousands of a large image
        that evens out; on a small one it shows, and the time at stake is small.
        """
        return self._is_cellpose_3 and plane[0].size <= SMALL_IMAGE_PIXELS

    def _plan_job(self, plane: np.ndarray, diameter: float, *, is_trial: bool = False) -> _Job:
        field = np.zeros((self._architecture.output_channel_count, *plane.shape[1:]), np.float32)
        tiling: tiles.TilingFunction
        if self._architecture.has_fixed_tile_size:
            tiling = tiles.compute_fixed_tiling
        elif self._should_reproduce_cellpose(plane) and not is_trial:
            tiling = tiles.compute_cellpose_tiling
        else:
            tiling = partial(tiles.compute_fitted_tiling, size_multiple=self._architecture.size_multiple)
        planned = tiles.plan_tiles(plane.shape[1:], self.info.diameter / diameter, tiling)
        if not plane.any():  # a flat image has no cells, whatever the network predicts
            field[2] = np.finfo(np.float32).min
            planned = []
        return _Job(plane, planned, Flows(field, diameter, self.backend.flow_integrator))

    def _plan_crop_job(self, plane: np.ndarray, diameter: float, size: int) -> _Job:
        """A trial on the highest-contrast square of `size` network pixels."""
        window = tiles.find_highest_contrast_window(plane, math.floor(size * diameter / self.info.diameter))
        return self._plan_job(plane[:, *window], diameter, is_trial=True)

    def _run_jobs(self, jobs: Sequence[_Job], network: InferenceFunction, progress: ProgressCallback) -> None:
        by_shape: dict[tuple[int, int], list[tuple[_Job, tiles.Tile]]] = {}
        for job in jobs:
            for tile in job.tiles:
                by_shape.setdefault(tile.shape, []).append((job, tile))
        for shape, queue in by_shape.items():
            size = max(1, self.backend.pixels_per_batch // math.prod(shape))
            for done in range(0, len(queue), size):
                progress(Progress(done, len(queue), "Segmenting"))
                batch = queue[done : done + size]
                outputs = network(np.stack([tile.extract_input(job.plane) for job, tile in batch]))
                for (job, tile), output in zip(batch, outputs, strict=True):
                    tile.accumulate_output(output, job.flows.field)


_recent: dict[tuple[object, ...], Segmenter] = {}
_recent_lock = threading.Lock()


def get_segmenter(model: Model, device: str = "auto") -> Segmenter:
    """A segmenter from the two last used, which avoids compiling the network again."""
    kinds = tuple(step.kind for step in model.info.lineage)
    key = (model.digest, model.info.diameter, model.info.trained_diameter, kinds, device)
    with _recent_lock:
        _recent[key] = _recent.pop(key) if key in _recent else Segmenter(model, device)
        if len(_recent) > 2:
            del _recent[next(iter(_recent))]
        return _recent[key]
