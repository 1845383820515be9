"""Draws a labels layer so that touching cells stay distinct, whatever their colours.

napari's contours take 25 ms per megapixel on the main thread, and its filled cells have no borders. This
module replaces the private method from which napari gets the displayed pixels. The labels are unchanged.
"""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from napari_fedcell.widgets.common.layer_data import FILL_OPACITY, get_full_resolution_data

if TYPE_CHECKING:
    from napari.layers import Labels

MAX_THIN_OUTLINE_PLANE_SIZE = 768  # a larger plane is downsampled on a laptop's screen


def show_outlines(layer: "Labels", is_outlined: bool = True) -> None:
    """Display the cells as outlines, or else filled, with a gap where two of them touch."""
    layer._calculate_contour = partial(_compute_displayed_labels, layer)
    layer.opacity = 1.0 if is_outlined else FILL_OPACITY
    layer.contour = _select_line_width(layer) if is_outlined else 0


def find_border_pixels(labels: np.ndarray, width: int, *, include_background: bool) -> np.ndarray:
    """A (Y, X) mask of the pixels within `width` of another label along a row or a column."""
    is_border = np.zeros(labels.shape, bool)
    for distance in range(1, width + 1):
        for first, second in (
            (np.s_[distance:], np.s_[:-distance]),
            (np.s_[:, distance:], np.s_[:, :-distance]),
        ):
            differs = labels[first] != labels[second]
            if not include_background:
                differs &= np.logical_and(labels[first], labels[second])
            is_border[first] |= differs
            is_border[second] |= differs
    return is_border


def _select_line_width(layer: "Labels") -> int:
    return 1 if max(get_full_resolution_data(layer).shape[-2:]) <= MAX_THIN_OUTLINE_PLANE_SIZE else 2


def _compute_displayed_labels(
    layer: "Labels", labels: np.ndarray, window: tuple[slice, ...]
) -> np.ndarray | None:
    """The displayed pixels of `labels[window]`. None, for a 3D rendering, displays the labels themselves."""
    if labels.ndim > 2:
        return None
    width = layer.contour or 1
    padded = tuple(slice(max(span.start - width, 0), span.stop + width) for span in window)
    crop = np.asarray(labels[padded])
    is_border = find_border_pixels(crop, width, include_background=bool(layer.contour))
    displayed = crop * (is_border if layer.contour else ~is_border)
    rows, columns = (
        slice(span.start - outer.start, span.stop - outer.start)
        for span, outer in zip(window, padded, strict=True)
    )
    return displayed[rows, columns]
