"""The two layers that show tracks: labels that keep their colour, and napari's Tracks layer."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from napari_fedcell.widgets.common import layers
from napari_fedcell.widgets.common.call_queue import CallQueue
from napari_fedcell.widgets.common.cell_layer import get_cell_layer
from napari_fedcell.widgets.common.colormaps import create_label_colormap
from napari_fedcell.widgets.common.colours import create_categorical_colormap
from napari_fedcell.widgets.common.layer_data import METADATA_KEY, create_labels_layer_data
from napari_fedcell.widgets.track.controller import TrackOutput

if TYPE_CHECKING:
    import napari
    from napari.layers import Labels, Tracks

SELECTION_COLOUR = (1.0, 1.0, 1.0, 1.0)  # the cycle of the other tracks has every hue


class TrackLayers:
    def __init__(self, viewer: "napari.Viewer") -> None:
        self.labels_layer: Labels | None = None
        self.tracks_layer: Tracks | None = None
        self._viewer = viewer
        self._track_ids = np.zeros(0, int)
        self._call_queue = CallQueue()

    def show_output(self, output: TrackOutput, transform: dict[str, Any]) -> None:
        """Replace the data of the layers, or create them. `transform` aligns them with the masks."""
        sequence = output.sequence
        self._track_ids = output.table["track_id"].to_numpy()
        data, options, _ = create_labels_layer_data(output.tracks.labels)
        if self.labels_layer is None:
            self.labels_layer = self._viewer.add_labels(
                data,
                name=f"{sequence.name} tracked cells",
                metadata={METADATA_KEY: sequence.axes},
                **options | transform,
            )
        else:
            self.labels_layer.data = data
        self.labels_layer.editable = False  # tracking again would discard an edit
        cell_layer = get_cell_layer(self._viewer, self.labels_layer)
        cell_layer.is_locked = True  # keeps the Measure panel from recolouring it
        cell_layer.is_prediction = sequence.is_prediction
        cell_layer.mark_as_predicted()
        self._call_queue.replace_calls(partial(self._show_trajectories, output, transform))
        self._viewer.layers.selection.active = self.labels_layer

    def highlight_track(self, track_id: int) -> None:
        if self.labels_layer is not None:
            self.labels_layer.colormap = self._create_colormap(track_id)

    def remove_layers(self) -> None:
        self._call_queue.clear_calls()
        open_layers = [self.labels_layer, self.tracks_layer]
        self.labels_layer = None
        self.tracks_layer = None
        layers.remove_layers(self._viewer, open_layers)

    def _show_trajectories(self, output: TrackOutput, transform: dict[str, Any]) -> None:
        nodes = output.tracks.nodes.sort_values(["track_id", "frame"])
        data = nodes[["track_id", "frame", *output.sequence.axes[1:].lower()]].to_numpy(float)
        daughters = output.table[output.table["parent_track_id"] > 0]
        graph = {int(row.track_id): [int(row.parent_track_id)] for row in daughters.itertuples()}
        colormaps = {"track_id": self._create_colormap(0)}
        is_open = self.tracks_layer is not None and self.tracks_layer in self._viewer.layers
        if not len(data):  # napari has no empty Tracks layer
            layers.remove_layers(self._viewer, [self.tracks_layer])
        elif self.tracks_layer is not None and is_open:
            self.tracks_layer.colormaps_dict = colormaps
            self.tracks_layer.data = data
            self.tracks_layer.graph = graph
        else:
            with layers.preserve_active_layer(self._viewer):
                self.tracks_layer = self._viewer.add_tracks(
                    data,
                    graph=graph,
                    name=f"{output.sequence.name} tracks",
                    colormaps_dict=colormaps,
                    blending="translucent",
                    **transform,
                )

    def _create_colormap(self, selected_id: int) -> Any:
        cycle = np.array(create_categorical_colormap()[1:])
        colours = cycle[(self._track_ids - 1) % len(cycle)]
        colours[self._track_ids == selected_id] = SELECTION_COLOUR
        return create_label_colormap(self._track_ids, colours)
