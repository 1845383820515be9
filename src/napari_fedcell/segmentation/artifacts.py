"""Detecting pixels that are not sample: padding, scale bars and defective camera pixels."""

import math

import cv2
import numpy as np

MIN_FIELD_SIZE = 48
MIN_ROUND_FIELD_AREA = 180**2  # a smaller convex region on a constant background may be a single cell
MIN_STRAIGHT_LENGTH = 32
MIN_STRAIGHT_FRACTION = 0.8
MIN_BAR_LENGTH = 24
MAX_CAPTION_DISTANCE = 48
MAX_STROKE_RADIUS = 3
MIN_BAR_ASPECT_RATIO = 4
MAX_TESTED_REGIONS = 32
STATISTICS_PIXEL_COUNT = 16_000


def mask_artifacts(plane: np.ndarray) -> np.ndarray:
    """Return a float copy of a (C, Y, X) plane with NaN where there is no sample, and no hot pixels."""
    masked = plane.astype(np.promote_types(plane.dtype, np.float32), order="C")
    for channel in masked:
        channel[np.isinf(channel)] = np.nan
        if not is_binary(channel):
            channel[_find_synthetic_regions(channel)] = np.nan
            _repair_defective_pixels(channel)
    return masked


def is_binary(channel: np.ndarray) -> bool:
    """Whether `channel` has at most two values, apart from NaN."""
    return not ((channel > np.fmin.reduce(channel, None)) & (channel < np.fmax.reduce(channel, None))).any()


def dilate_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    return cv2.dilate(mask.astype(np.uint8), np.ones((2 * radius + 1,) * 2, np.uint8)) > 0


def _find_synthetic_regions(channel: np.ndarray) -> np.ndarray:
    """Return the mask of regions that software drew: they have one exact value and a geometric outline.

    A clipped background or a saturated cell also has one value, but its outline follows the cells.
    """
    synthetic = np.zeros(channel.shape, bool)
    for value in _list_fill_values(channel):
        is_equal = channel == value
        if np.count_nonzero(is_equal) < MIN_BAR_LENGTH:
            continue
        _, regions, statistics, _ = cv2.connectedComponentsWithStats(is_equal.view(np.uint8), connectivity=4)
        areas = statistics[1:, cv2.CC_STAT_AREA]
        selected = np.zeros(channel.shape, bool)
        for label in 1 + np.argsort(-areas, kind="stable")[:MAX_TESTED_REGIONS]:
            left, top, width, height, area = statistics[label]
            if max(width, height) < MIN_BAR_LENGTH:
                continue
            window = np.s_[top : top + height, left : left + width]
            region = regions[window] == label
            if area == width * height and _is_bar(width, height):
                selected[window] |= region
                selected |= _find_caption(is_equal, window)
            elif _is_padding(region, (left, top), channel.shape):
                selected[window] |= region
        if _is_outside_round_field(is_equal):
            selected = is_equal
        if selected.any() and _contains_field(channel, ~selected):
            synthetic |= selected
    return _include_interpolated_border(channel, synthetic) if synthetic.any() else synthetic


def _list_fill_values(channel: np.ndarray) -> set[float]:
    """Return the extreme values, and those that fill a corner or a whole edge."""
    edges = (channel[0], channel[-1], channel[:, 0], channel[:, -1])
    runs = [run for edge in edges for run in (edge[:MIN_BAR_LENGTH], edge[-MIN_BAR_LENGTH:])]
    values = {float(run[0]) for run in runs if (run == run[0]).all()}
    return values | {float(np.nanmin(channel)), float(np.nanmax(channel))}


def _is_bar(width: int, height: int) -> bool:
    thickness, length = sorted((width, height))
    return thickness > 1 and length >= MIN_BAR_ASPECT_RATIO * thickness


def _find_caption(is_equal: np.ndarray, bar: tuple[slice, slice]) -> np.ndarray:
    """Return the mask of the thin strokes near a scale bar that have the bar's value."""
    window = tuple(
        slice(max(0, span.start - MAX_CAPTION_DISTANCE), span.stop + MAX_CAPTION_DISTANCE) for span in bar
    )
    is_thick = dilate_mask(~dilate_mask(~is_equal[window], MAX_STROKE_RADIUS), MAX_STROKE_RADIUS)
    caption = np.zeros(is_equal.shape, bool)
    caption[window] = is_equal[window] & ~is_thick
    return caption


def _is_padding(region: np.ndarray, offset: tuple[int, int], shape: tuple[int, ...]) -> bool:
    """Whether `region`, at (x, y) `offset`, is a missing tile, or a polygon along the edge of the image."""
    if region.all() and min(region.shape) >= MIN_FIELD_SIZE:
        return True
    start = np.array(offset)
    if (start > 0).all() and (start + region.shape[::-1] < shape[::-1]).all():
        return False
    # One pixel wider, so that a border of one pixel has an inner outline apart from its outer one.
    widened = dilate_mask(np.pad(region, 1), 1).view(np.uint8)
    origin = (int(offset[0]) - 1, int(offset[1]) - 1)
    contours, _ = cv2.findContours(widened, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=origin)
    if len(contours) > MAX_TESTED_REGIONS:
        return False
    polygons = [cv2.approxPolyDP(contour, 1.5, closed=True)[:, 0] for contour in contours]
    starts = np.concatenate(polygons)
    ends = np.concatenate([np.roll(polygon, 1, axis=0) for polygon in polygons])
    is_on_edge = (np.maximum(starts, ends) < 0) | (np.minimum(starts, ends) >= shape[::-1])
    lengths = np.linalg.norm(ends - starts, axis=1)
    if lengths[is_on_edge.any(axis=1)].sum() < MIN_STRAIGHT_LENGTH:
        return False
    lengths = lengths[~is_on_edge.any(axis=1)]
    return bool(lengths[lengths >= MIN_STRAIGHT_LENGTH].sum() > MIN_STRAIGHT_FRACTION * lengths.sum())


def _is_outside_round_field(is_fill: np.ndarray) -> bool:
    """Whether the other pixels form one large convex region, such as a well or a field stop."""
    field_area = is_fill.size - np.count_nonzero(is_fill)
    corner_count = np.count_nonzero(is_fill[np.ix_((0, -1), (0, -1))])
    if corner_count < 4 or not MIN_ROUND_FIELD_AREA < field_area < 0.95 * is_fill.size:
        return False
    contours, _ = cv2.findContours((~is_fill).view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return bool(field_area > 0.98 * cv2.contourArea(cv2.convexHull(np.concatenate(contours))))


def _contains_field(channel: np.ndarray, remainder: np.ndarray) -> bool:
    """Whether `remainder` is a field of view, as opposed to cells cut out along their masks."""
    kernel = np.ones((MIN_FIELD_SIZE, MIN_FIELD_SIZE), np.uint8)
    if not cv2.erode(remainder.view(np.uint8), kernel).any():
        return False
    values = channel[remainder]
    return bool(np.fmax.reduce(values) > np.fmin.reduce(values))


def _include_interpolated_border(channel: np.ndarray, synthetic: np.ndarray) -> np.ndarray:
    """Add the adjacent pixels that a rotation or a subpixel shift has blended with the fill value."""
    near = dilate_mask(synthetic, 2)
    values = channel[~near & np.isfinite(channel)]
    if not values.size:
        return synthetic
    low, high = np.percentile(values[:: math.ceil(values.size / STATISTICS_PIXEL_COUNT)], (0.1, 99.9))
    return synthetic | (near & ((channel < low) | (channel > high)))


def _repair_defective_pixels(channel: np.ndarray) -> None:
    """Replace single pixels and pairs that differ from their neighbours by about the image's contrast."""
    is_missing = np.isnan(channel)
    if is_missing.all():
        return
    step = math.ceil(math.sqrt(channel.size / STATISTICS_PIXEL_COUNT))
    offset = np.nanmin(channel)
    shifted = (channel - offset).astype(np.float32)
    shifted[is_missing] = 0
    medians = cv2.medianBlur(shifted, 3)
    residuals = np.abs(shifted - medians)
    is_sampled = ~is_missing[::step, ::step]
    if not is_sampled.any():
        return
    contrast = np.ptp(np.percentile(medians[::step, ::step][is_sampled], (1, 99)))
    noise = np.percentile(residuals[::step, ::step][is_sampled], 90)
    threshold = max(0.75 * contrast, 4 * noise)
    rows, columns = np.nonzero((residuals > threshold) & ~is_missing)
    if not rows.size:
        return
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(shifted, 1, mode="reflect"), (3, 3))
    ranked = np.sort(windows[rows, columns].reshape(-1, 9), axis=1)
    values = shifted[rows, columns]
    is_defective = (values - ranked[:, -3] > threshold) | (ranked[:, 2] - values > threshold)
    channel[rows[is_defective], columns[is_defective]] = offset + ranked[is_defective, 4]
