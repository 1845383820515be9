"""Clicks on the canvas."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import napari

CLICK_TOLERANCE_PIXELS = 4  # on screen: a longer mouse movement is a drag


def wait_for_click(viewer: "napari.Viewer", event: Any) -> Generator[None, None, bool]:
    """For `yield from` in a drag callback. The result is False for a drag, and while a layer is edited."""
    press_position = np.array(event.pos)
    yield
    while event.type == "mouse_move":
        yield
    active_layer = viewer.layers.selection.active
    is_editing = active_layer is not None and not active_layer.mouse_pan
    return bool(np.abs(event.pos - press_position).max() <= CLICK_TOLERANCE_PIXELS) and not is_editing
