"""Segment any image: a plane, a time-lapse, a Z-stack, or one too large for memory."""

import io
import json
import math
import shutil
import statistics
import tempfile
from collections.abc import MutableMapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial

import numpy as np

from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import GREY_CHANNELS, Channels, Image
from napari_fedcell.image.lazy_array import BoundingSlices, get_box_shape
from napari_fedcell.image.projection import project_maximum
from napari_fedcell.io.readers import require_known_channels
from napari_fedcell.models.model import Model, ModelInfo
from napari_fedcell.segmentation.blocks import MAX_BLOCK_SIZE_PIXELS, BlockStitcher, plan_blocks
from napari_fedcell.segmentation.masks import Flows, compute_masks
from napari_fedcell.segmentation.normalisation import IntensityRange, normalise_intensity
from napari_fedcell.segmentation.resampling import SquareGrid
from napari_fedcell.segmentation.segmenter import Segmenter, get_segmenter
from napari_fedcell.segmentation.settings import SegmentSettings, VolumeMethod
from napari_fedcell.segmentation.stitching import stitch_planes
from napari_fedcell.segmentation.volume_method import compute_voxel_spacing, select_volume_method
from napari_fedcell.segmentation.volume_statistics import (
    VolumeStatistics,
    compute_volume_statistics,
    count_non_finite_pixels,
    is_constant,
)
from napari_fedcell.utils.progress import Progress, ProgressCallback, create_subtask_progress, ignore_progress
from napari_fedcell.utils.storage import get_data_directory

MAX_PLANE_PIXELS = 10**9
MAX_TOTAL_PIXELS = 10**10
MAX_LABEL_BYTES_IN_MEMORY = 2 * 10**9


class SegmentationNote(StrEnum):
    """The notes that explain a result without cells. Test for them with `isinstance`."""

    NO_CELLS = "No cells were found."
    CONSTANT_IMAGE = "No cells were found: the image is empty (all of its pixels have one value)."


@dataclass(frozen=True)
class SegmentationResult:
    """`labels` has the `axes` of the image that are not channels. Each time point counts its cells from 1.

    `flows` is kept for one ordinary plane only. `notes` are sentences that the user should read.
    `volume_methods` are those that segmented the time points of a Z-stack.
    """

    labels: np.ndarray
    axes: str
    diameter: float
    channels: Channels
    flows: Flows | None = None
    notes: list[str] = field(default_factory=list)
    volume_methods: tuple[VolumeMethod, ...] = ()


def segment_image(
    image: Image,
    model: Model,
    settings: SegmentSettings,
    *,
    progress: ProgressCallback = ignore_progress,
    checkpoint: MutableMapping[int, bytes] | None = None,
) -> SegmentationResult:
    """Label an image's cells. `checkpoint` keeps the finished frames of an interrupted call."""
    image = project_maximum(image) if settings.project else image
    check_image_size(image)
    settings = settings.adapt_to_model(model.info)
    channels, notes = select_channels(image, model.info, settings.channels)
    labels = _allocate_labels(tuple(image.get_axis_size(axis) for axis in "TZYX"))
    frame_segmenter = _FrameSegmenter(image, model, settings, channels)
    for t, volume in enumerate(labels):
        if checkpoint is not None and t in checkpoint:
            frame_segmenter.restore_frame(checkpoint[t], volume)
            continue
        title = f"Frame {t + 1} of {len(labels)}" if len(labels) > 1 else ""
        frame_segmenter.segment_frame(
            t, volume, create_subtask_progress(progress, t, len(labels), title) if title else progress
        )
        if checkpoint is not None and t < len(labels) - 1:
            checkpoint[t] = frame_segmenter.encode_frame(volume)
    if "orthogonal" in frame_segmenter.volume_methods and compute_voxel_spacing(image.pixel_size) is None:
        notes.append("The voxel size is unknown, so the plane spacing was taken to equal the pixel size.")
    if frame_segmenter.missing_pixels:
        notes.append(
            f"Pixels that were NaN or infinite ({frame_segmenter.missing_pixels:,}) "
            "were repaired before segmenting."
        )
    if not frame_segmenter.diameters:
        notes.append(
            SegmentationNote.NO_CELLS if frame_segmenter.has_contrast else SegmentationNote.CONSTANT_IMAGE
        )
    return SegmentationResult(
        labels=labels.reshape(image.label_shape),
        axes=image.label_axes,
        diameter=statistics.median_low(frame_segmenter.diameters or [frame_segmenter.last_diameter]),
        channels=channels,
        flows=frame_segmenter.flows if len(labels) == 1 else None,
        notes=notes,
        volume_methods=tuple(sorted(frame_segmenter.volume_methods)),
    )


def check_image_size(image: Image) -> None:
    """Reject an image above the limits, without reading a pixel."""
    height = image.get_axis_size("Y")
    width = image.get_axis_size("X")
    planes = image.get_axis_size("T") * image.get_axis_size("Z")
    if height * width > MAX_PLANE_PIXELS or planes * height * width > MAX_TOTAL_PIXELS:
        raise FedcellError(
            f"{image.display_name} is too large: {planes:,} × {height:,} × {width:,} pixels. The limits are "
            f"{MAX_PLANE_PIXELS:,} pixels in a plane and {MAX_TOTAL_PIXELS:,} in all. Crop it or split it."
        )


def select_channels(image: Image, model: ModelInfo, requested: Channels) -> tuple[Channels, list[str]]:
    """The requested channels, or else the model's, with a note if the image lacks those."""
    trained = model.channels
    try:
        for channel in requested or trained:
            image.get_channel_index(channel)
    except FedcellError:
        if requested:
            raise
        channel_list = ",".join(map(str, trained))
        if image.get_axis_size("C") > 1:
            raise FedcellError(
                f"The model was trained on channels {channel_list}, and {image.display_name} has "
                f"{', '.join(image.channel_labels)}. Choose its channels."
            ) from None
        return (), [
            f"The model was trained on channels {channel_list}, which this image lacks; the default was used."
        ]
    if not (requested or trained):
        require_known_channels(image)
    return requested or trained or select_default_channels(image, model), []


def select_default_channels(image: Image, model: ModelInfo) -> Channels:
    """The channels to read if neither the user nor `model` names any. Empty means the image's default."""
    return GREY_CHANNELS if model.reads_colour_as_grey and image.default_channels else ()


def describe_channels(image: Image, channels: Channels) -> str:
    """The network's input channels, such as "cells: GFP, nuclei: DAPI"."""
    channels = channels or image.default_channels
    if channels == GREY_CHANNELS or (not channels and image.get_axis_size("S") > 1):
        return str(GREY_CHANNELS[0])
    names = (image.channel_labels[image.get_channel_index(channel)] for channel in channels or (0,))
    return ", ".join(f"{role}: {name}" for role, name in zip(("cells", "nuclei"), names, strict=False))


def _allocate_labels(shape: tuple[int, ...]) -> np.ndarray:
    """Zeroed labels; very large ones are mapped to a temporary file."""
    size = 4 * math.prod(shape)
    if size <= MAX_LABEL_BYTES_IN_MEMORY:
        return np.zeros(shape, np.int32)
    # Not the system's temporary directory, which is often in memory itself.
    get_data_directory().mkdir(parents=True, exist_ok=True)
    if shutil.disk_usage(get_data_directory()).free < size:
        raise FedcellError(
            f"The labels of this image need {size / 1e9:.1f} GB of free disk space in {get_data_directory()}."
        )
    with tempfile.TemporaryFile(dir=get_data_directory()) as file:
        return np.asarray(np.memmap(file, np.int32, "w+", shape=shape))


@dataclass
class _FrameSegmenter:
    """Segments the time points of one image, each independently of the others."""

    image: Image
    model: Model
    settings: SegmentSettings
    channels: Channels
    diameters: list[float] = field(default_factory=list)  # of the time points that have cells
    flows: Flows | None = None
    missing_pixels: int = 0
    has_contrast: bool = False
    volume_methods: set[VolumeMethod] = field(default_factory=set)

    def __post_init__(self) -> None:
        diameter = self.settings.diameter
        self.last_diameter = self.model.info.diameter if diameter == "auto" else diameter
        self.grid = SquareGrid.from_pixel_size(self.image.pixel_size)

    @property
    def segmenter(self) -> Segmenter:
        return get_segmenter(self.model, self.settings.device)

    def segment_frame(self, t: int, volume: np.ndarray, progress: ProgressCallback) -> None:
        """Fill `volume`, the (Z, Y, X) labels of time point `t`."""
        progress(Progress(0, 0, "Reading the image"))
        if len(volume) == 1 and volume.size <= MAX_BLOCK_SIZE_PIXELS**2:
            self._segment_plane(t, volume[0], progress)
        else:
            self._segment_volume(t, volume, progress)
        if volume.any():
            self.diameters.append(self.last_diameter)

    def encode_frame(self, volume: np.ndarray) -> bytes:
        """The labels of the latest time point, and the state that has accumulated up to it."""
        buffer = io.BytesIO()
        state = [self.last_diameter, self.missing_pixels, self.has_contrast, sorted(self.volume_methods)]
        np.savez_compressed(buffer, labels=volume, state=json.dumps(state))
        return buffer.getvalue()

    def restore_frame(self, content: bytes, volume: np.ndarray) -> None:
        with np.load(io.BytesIO(content)) as arrays:
            volume[:] = arrays["labels"]
            state = json.loads(str(arrays["state"]))
        self.last_diameter, self.missing_pixels, self.has_contrast, volume_methods = state
        self.volume_methods.update(volume_methods)
        if volume.any():
            self.diameters.append(self.last_diameter)

    def _segment_plane(self, t: int, labels: np.ndarray, progress: ProgressCallback) -> None:
        plane = self.image.plane(self.channels, t)
        self.missing_pixels += count_non_finite_pixels(plane)
        if is_constant(plane):
            return
        self.has_contrast = True
        result = self.segmenter.segment_plane(plane, self.settings, grid=self.grid, progress=progress)
        labels[:] = result.labels
        self.last_diameter = result.diameter
        self.flows = result.flows

    def _segment_volume(self, t: int, volume: np.ndarray, progress: ProgressCallback) -> None:
        """One normalisation and one diameter for all, or the noise of a blank part would become cells."""
        setup_progress = _create_message_only_progress(progress)
        volume_statistics = compute_volume_statistics(self.image, self.channels, t, setup_progress)
        self.missing_pixels += volume_statistics.non_finite_pixel_count
        if not volume_statistics.patches:
            return
        self.has_contrast = True
        diameter = self.last_diameter = self._select_volume_diameter(volume_statistics, setup_progress)
        levels = volume_statistics.intensity_range
        spacing = compute_voxel_spacing(self.image.pixel_size)
        method = self.settings.volume
        if method == "auto":
            method = select_volume_method(len(volume), spacing, diameter)
        if len(volume) > 1:
            self.volume_methods.add(method)
        if method == "orthogonal" and len(volume) > 1:
            from napari_fedcell.segmentation.orthogonal import OrthogonalSegmenter  # imports SciPy

            cell_extents = diameter / (np.ones(3) if spacing is None else spacing)
            segmenter = OrthogonalSegmenter(self.segmenter, self.settings, cell_extents)
            segmenter.segment_volume(partial(self._read_block, t, levels), volume, progress)
        else:
            self._segment_planes(t, volume, levels, progress)
            stitch_planes(volume, 0.0 if spacing is None else spacing[0])

    def _read_block(self, t: int, levels: IntensityRange, window: BoundingSlices) -> np.ndarray:
        """The normalised (C, Z, Y, X) voxels of a (Z, Y, X) `window`."""
        planes, rows, columns = window
        block = np.zeros((len(levels), *get_box_shape(window)), np.float32)
        for index, z in enumerate(range(planes.start, planes.stop)):
            block[:, index] = normalise_intensity(
                self.image.plane(self.channels, t, z, (rows, columns)), levels
            )
        return block

    def _segment_planes(
        self, t: int, volume: np.ndarray, levels: IntensityRange, progress: ProgressCallback
    ) -> None:
        """Label each plane of `volume` separately, in blocks if it is large."""
        blocks = plan_blocks(volume.shape[1:], self.last_diameter)
        for z, labels in enumerate(volume):
            stitcher = BlockStitcher(labels)
            for index, block in enumerate(blocks):
                title = (
                    f"Plane {z + 1} of {len(volume)}"
                    if len(volume) > 1
                    else f"Block {index + 1} of {len(blocks)}"
                )
                block_progress = create_subtask_progress(
                    progress, z * len(blocks) + index, len(volume) * len(blocks), title
                )
                block_progress(Progress(0, 0, title))
                pixels = self.image.plane(self.channels, t, z, block.window)
                if not is_constant(pixels):
                    flows = self.segmenter.predict_flows(
                        pixels,
                        self.last_diameter,
                        levels=levels,
                        grid=self.grid,
                        progress=block_progress,
                    )
                    stitcher.add_block(block, compute_masks(flows, self.settings))
            stitcher.merge_split_labels()

    def _select_volume_diameter(
        self, volume_statistics: VolumeStatistics, progress: ProgressCallback
    ) -> float:
        if self.settings.diameter != "auto":
            return self.settings.diameter
        return self.segmenter.estimate_diameter(volume_statistics.patches, progress, self.grid)


def _create_message_only_progress(progress: ProgressCallback) -> ProgressCallback:
    """A callback for preparations, which passes on their messages but does not move the bar."""
    return lambda event: progress(Progress(0, 0, event.message))
