"""Lines drawn with the mouse. A vectors layer shows them: a shapes layer first compiles for many seconds."""

from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from napari_fedcell.widgets.common import layers

if TYPE_CHECKING:
    import napari
    from napari.layers import Layer, Vectors

LINE_WIDTH_SCREEN_PIXELS = 2
LEFT_MOUSE_BUTTON = 1


def record_drag(
    layer: "Layer", event: Any, show_points: Callable[[np.ndarray], None], ndim: int = 2
) -> Generator[None, None, np.ndarray]:
    """For `yield from` in a mouse callback. Returns the dragged points on the last `ndim` axes."""
    points = [layer.world_to_data(event.position)[-ndim:]]
    yield
    while event.type == "mouse_move":
        points.append(layer.world_to_data(event.position)[-ndim:])
        show_points(np.array(points, float))
        yield
    return np.array(points, float)


def _create_placeholder(ndim: int) -> np.ndarray:
    """An invisible vector for a 2D layer: napari 0.10 fails to draw an empty one in its 3D view."""
    return np.zeros((int(ndim == 2), 2, ndim))


def add_line_layer(
    viewer: "napari.Viewer", name: str, reference_layer: "Layer", ndim: int = 2, *, colour: str = "yellow"
) -> "Vectors":
    style = {"edge_color": colour, "vector_style": "line", "opacity": 1}
    return viewer.add_vectors(
        _create_placeholder(ndim),
        ndim=ndim,
        name=name,
        **style,
        **layers.get_transform_options(reference_layer, ndim),
    )


def show_lines(
    viewer: "napari.Viewer", layer: "Vectors", polygons: Sequence[Any], stroke: np.ndarray | None
) -> None:
    """Show closed polygons, and the open stroke that is being drawn."""
    lines = [np.array([*polygon, polygon[0]]) for polygon in polygons] + ([] if stroke is None else [stroke])
    segments = [np.stack([line[:-1], np.diff(line, axis=0)], axis=1) for line in lines]
    if segments or layer.data[:, 1].any():
        layer.edge_width = LINE_WIDTH_SCREEN_PIXELS / (viewer.scene.camera.zoom * abs(layer.scale[-1]))
        layer.data = np.concatenate([_create_placeholder(layer.ndim), *segments])
