"""Segments the one cell that a prompt indicates, among the pixels that no other cell has.

The candidates come from the cached flows, and then from the network on a crop at other scales. The one that
agrees best with the prompt is selected. Nothing here modifies the labels.
"""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

import cv2
import numpy as np
from scipy import ndimage

from napari_fedcell.annotation.editing import MIN_CELL_AREA_PIXELS, LabelEdit, PixelIndices, find_cell_pixels
from napari_fedcell.annotation.prompts import Prompt
from napari_fedcell.errors import FedcellError
from napari_fedcell.segmentation.masks import Flows, compute_masks
from napari_fedcell.segmentation.normalisation import normalise_intensity
from napari_fedcell.segmentation.resampling import SquareGrid, resize_labels
from napari_fedcell.segmentation.segmenter import UNCHANGED_GRID, Segmenter
from napari_fedcell.segmentation.settings import MIN_DIAMETER_PIXELS, SegmentSettings
from napari_fedcell.segmentation.tiles import Window

CLICK_SCALES = (0.65, 0.4, 1.5)  # of the typical diameter; most missed cells are small
DRAG_SCALES = (1.0, 0.6)  # of the diameter that a box or a stroke implies
CROP_RADIUS_DIAMETERS = 4 / 3
DRAG_MARGIN_DIAMETERS = 0.6
MAX_CROP_SIZE_PIXELS = 160  # at the network's scale; it bounds the latency for a long stroke
LOGIT_MARGIN = 0.5
MIN_LOGIT = -6.0  # below it the flows are noise
GOOD_MISMATCH = 0.25  # ends the search
MAX_MISMATCH = 0.6
MIN_CELL_COUNT_FOR_DIAMETER = 3
OCCUPIED_MESSAGE = "There is already a cell there. Delete or split it first."


class ProposalSource(Enum):
    CACHED_FLOWS = auto()
    NETWORK = auto()
    PROMPT_SHAPE = auto()  # no candidate agreed with the prompt


@dataclass(frozen=True, eq=False)
class CellProposal:
    """Edits that add one cell, or that replace a cell of an earlier proposal. The last assigns its label."""

    edits: list[LabelEdit]
    source: ProposalSource


@dataclass(frozen=True, eq=False)
class _Crop:
    """The network's output for `window` of the plane. It may have another resolution than the plane."""

    window: Window
    flows: Flows
    source: ProposalSource


class CellProposer:
    """Proposes cells on one plane. Use it from one thread at a time.

    Parameters
    ----------
    plane : ndarray, shape (C, Y, X)
        The network's input channels, of any value range.
    segmenter : Segmenter
    settings : SegmentSettings
        Those of the prediction. Its diameter applies until the labels have a few cells.
    flows : Flows, optional
        The cached output of the prediction.
    grid : SquareGrid
        For an image with non-square pixels.
    """

    def __init__(
        self,
        plane: np.ndarray,
        segmenter: Segmenter,
        settings: SegmentSettings,
        flows: Flows | None = None,
        grid: SquareGrid = UNCHANGED_GRID,
    ) -> None:
        self._plane = normalise_intensity(plane)
        self._segmenter = segmenter
        self._flows = flows
        self._is_predicted = None if flows is None else compute_masks(flows, settings) > 0
        self._cell_aspect = grid.diameter_factor / np.array([grid.row_factor, grid.column_factor])
        if flows is not None:
            self._initial_diameter = flows.diameter / grid.diameter_factor
        elif settings.diameter == "auto":
            self._initial_diameter = segmenter.estimate_diameter([plane], grid=grid)
        else:
            self._initial_diameter = settings.diameter

    def warm_up(self) -> None:
        """Compile the network and the kernels, so that the first prompt is as fast as the others."""
        shape = self._plane.shape[1:]
        crop = self._predict_crop(Prompt(np.array([shape]) // 2), self._initial_diameter)
        compute_masks(crop.flows, SegmentSettings())

    def propose_cell(self, labels: np.ndarray, prompt: Prompt, proposed_cells: set[int]) -> CellProposal:
        """Segment the cell at `prompt` in the (Y, X) `labels`.

        `proposed_cells` holds the `compute_checksum` of each cell that an earlier proposal added. A prompt
        on such a cell replaces it. No other cell loses a pixel.
        """
        prompt = prompt.clip_points(labels.shape)
        seeds = prompt.find_seed_pixels(labels.shape)
        replaced_label = _find_refined_label(labels, prompt, proposed_cells)
        is_free = (labels == 0) | (labels == replaced_label)
        if not is_free[seeds].any():
            raise FedcellError(OCCUPIED_MESSAGE)
        pixels, source = self._select_pixels(is_free, prompt, self._measure_diameter(labels))
        if len(pixels[0]) < MIN_CELL_AREA_PIXELS:
            raise FedcellError(f"Fewer than {MIN_CELL_AREA_PIXELS} pixels there are outside other cells.")
        if not replaced_label:
            return CellProposal([LabelEdit(pixels, int(labels.max()) + 1)], source)
        removal = LabelEdit(find_cell_pixels(labels, np.array([replaced_label])), 0)
        return CellProposal([removal, LabelEdit(pixels, replaced_label)], source)

    def _measure_diameter(self, labels: np.ndarray) -> float:
        step = 1 + max(labels.shape) // 1024
        areas = np.unique(labels[::step, ::step], return_counts=True)[1][1:]
        if len(areas) < MIN_CELL_COUNT_FOR_DIAMETER:
            return self._initial_diameter
        return step * math.sqrt(4 / math.pi * np.median(areas))

    def _select_pixels(
        self, is_free: np.ndarray, prompt: Prompt, diameter: float
    ) -> tuple[PixelIndices, ProposalSource]:
        window = self._find_window(prompt, prompt.extent / 2 + diameter)
        local_prompt = prompt.translate_points(-_get_origin(window))
        mask = local_prompt.create_default_mask(is_free[window].shape, diameter)
        best_mask = _select_component(mask & is_free[window], local_prompt)
        best_window = window
        source = ProposalSource.PROMPT_SHAPE
        best_mismatch = MAX_MISMATCH
        for crop in self._generate_crops(prompt, diameter):
            local_prompt = prompt.translate_points(-_get_origin(crop.window))
            mask = _extract_mask(crop.flows, is_free[crop.window], local_prompt)
            if mask.sum() < MIN_CELL_AREA_PIXELS or _is_truncated(mask, crop.window, is_free.shape):
                continue
            if (mismatch := local_prompt.compute_mismatch(mask)) < best_mismatch:
                best_mismatch = mismatch
                best_mask = mask
                best_window = crop.window
                source = crop.source
            if best_mismatch < GOOD_MISMATCH:
                break
        return tuple((np.argwhere(best_mask) + _get_origin(best_window)).T), source

    def _generate_crops(self, prompt: Prompt, diameter: float) -> Iterator[_Crop]:
        if self._flows is not None and self._is_predicted is not None:
            # Where the user has deleted a predicted cell, the cached flows would only repeat it.
            was_deleted = self._is_predicted[prompt.find_seed_pixels(self._is_predicted.shape)].any()
            if not (prompt.is_click and was_deleted):
                yield self._slice_flows(
                    self._flows, self._find_window(prompt, prompt.extent / 2 + 2 * diameter)
                )
        if prompt.is_box:
            diameters = np.multiply(DRAG_SCALES, math.sqrt(prompt.extent.prod()))
        elif prompt.is_click:
            diameters = np.multiply(CLICK_SCALES, diameter)
        else:
            diameters = np.multiply(DRAG_SCALES, min(np.hypot(*prompt.extent), 1.5 * diameter))
        for crop_diameter in diameters:
            yield self._predict_crop(prompt, max(crop_diameter, MIN_DIAMETER_PIXELS))

    def _slice_flows(self, flows: Flows, window: Window) -> _Crop:
        factors = np.divide(flows.field.shape[1:], self._plane.shape[1:])
        rows, columns = (
            slice(math.floor(span.start * factor), math.ceil(span.stop * factor))
            for span, factor in zip(window, factors, strict=True)
        )
        return _Crop(
            window, Flows(flows.field[:, rows, columns], flows.diameter), ProposalSource.CACHED_FLOWS
        )

    def _predict_crop(self, prompt: Prompt, diameter: float) -> _Crop:
        extents = diameter * self._cell_aspect
        radii = np.maximum(
            CROP_RADIUS_DIAMETERS * extents, prompt.extent / 2 + DRAG_MARGIN_DIAMETERS * extents
        )
        window = self._find_window(prompt, radii)
        pixels = self._plane[:, *window]
        network_diameter = self._segmenter.info.diameter
        shape = np.array(pixels.shape[1:]) * network_diameter / extents
        shape *= min(1, MAX_CROP_SIZE_PIXELS / shape.max())
        height, width = np.maximum(shape, 1).astype(int).tolist()
        interpolation = cv2.INTER_AREA if height < pixels.shape[1] else cv2.INTER_LINEAR
        resized = np.stack(
            [cv2.resize(channel, (width, height), interpolation=interpolation) for channel in pixels]
        )
        (field,) = self._segmenter.predict_stack([resized], resized, 1)
        return _Crop(window, Flows(field, network_diameter), ProposalSource.NETWORK)

    def _find_window(self, prompt: Prompt, radii: np.ndarray) -> Window:
        rows, columns = (
            slice(max(math.ceil(centre - radius), 0), min(math.floor(centre + radius) + 1, size))
            for centre, radius, size in zip(prompt.centre, radii, self._plane.shape[1:], strict=True)
        )
        return rows, columns


def compute_checksum(pixels: PixelIndices) -> int:
    """Identifies a cell by its pixels in row-major order, since an undo or a prediction reuses labels."""
    return zlib.crc32(np.array(pixels, np.int64).tobytes())


def _get_origin(window: Window) -> np.ndarray:
    return np.array([span.start for span in window])


def _find_refined_label(labels: np.ndarray, prompt: Prompt, proposed_cells: set[int]) -> int:
    """The label of the proposed cell that `prompt` is on, or 0."""
    seed_labels = labels[prompt.find_seed_pixels(labels.shape)]
    if not seed_labels.any():
        return 0
    label = int(np.bincount(seed_labels[seed_labels > 0]).argmax())
    pixels = find_cell_pixels(labels, np.array([label]))
    # A prompt for a neighbour may overlap the cell, but covers neither its centre nor much of it.
    is_centred = np.abs(np.mean(pixels, axis=1) - prompt.centre) <= prompt.extent / 4
    is_on_cell = (seed_labels == label).mean() >= 0.5 or (prompt.is_box and is_centred.all())
    is_on_cell |= not prompt.is_box and seed_labels[0] == label
    return label if is_on_cell and compute_checksum(pixels) in proposed_cells else 0


def _extract_mask(flows: Flows, is_free: np.ndarray, prompt: Prompt) -> np.ndarray:
    """The cell at `prompt`, with the threshold lowered as far as the prompt's pixels need."""
    height, width = is_free.shape
    seeds = prompt.find_seed_pixels(is_free.shape)
    field = flows.field.copy()
    seed_logits = cv2.resize(field[2], (width, height))[seeds]
    threshold = min(0.0, float(np.median(seed_logits)) - LOGIT_MARGIN)
    if threshold < MIN_LOGIT:
        return np.zeros_like(is_free)
    field[2][~resize_labels(is_free, field.shape[1:])] = -np.inf
    settings = SegmentSettings(cell_threshold=threshold, flow_threshold=0, min_size=MIN_CELL_AREA_PIXELS)
    candidates = compute_masks(Flows(field, flows.diameter), settings)
    resized = resize_labels(candidates, is_free.shape) * is_free
    if prompt.is_box:
        in_ellipse = prompt.create_default_mask(is_free.shape, 0)
        areas = np.bincount(resized.ravel())
        selected = np.flatnonzero(2 * np.bincount(resized[in_ellipse], minlength=len(areas)) > areas)
    else:
        selected = resized[seeds]
    is_selected = np.isin(candidates, selected[selected > 0])
    mask = cv2.resize(is_selected.astype(np.float32), (width, height)) >= 0.5
    return _select_component(mask & is_free, prompt)


def _select_component(mask: np.ndarray, prompt: Prompt) -> np.ndarray:
    """The connected component of `mask` with the most pixels of `prompt`; empty if it has none."""
    components, _ = ndimage.label(mask, np.ones((3, 3)))
    seed_components = components[prompt.find_seed_pixels(mask.shape)]
    counts = np.bincount(seed_components[seed_components > 0], minlength=1)
    return mask & (components == counts.argmax())


def _is_truncated(mask: np.ndarray, window: Window, shape: tuple[int, ...]) -> bool:
    """Whether `mask` touches an edge of `window` that is not an edge of the plane."""
    return any(
        (span.start > 0 and view[0].any()) or (span.stop < size and view[-1].any())
        for span, size, view in zip(window, shape, (mask, mask.T), strict=True)
    )
