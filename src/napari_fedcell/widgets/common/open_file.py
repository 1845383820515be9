"""Open any microscope file, TIFF included, with its axes, scenes, channel names and pixel size."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from qtpy.QtWidgets import QWidget

from napari_fedcell.io.file_names import IMAGE_SUFFIXES, OUTLINE_SUFFIXES, is_annotation
from napari_fedcell.io.readers import scene_names
from napari_fedcell.utils.progress import ProgressCallback
from napari_fedcell.widgets.common import controls, layers
from napari_fedcell.widgets.common.file_layers import read_layer_data
from napari_fedcell.widgets.common.jobs import JobBar
from napari_fedcell.widgets.common.layer_data import LayerData, get_full_resolution_data

if TYPE_CHECKING:
    import napari
    from napari.layers import Layer

FILE_PATTERNS = [f"*{suffix}" for suffix in (*IMAGE_SUFFIXES, *OUTLINE_SUFFIXES)] + ["*_seg.npy"]
# A file dialog cannot select a Zarr directory, so it lists the metadata files.
ZARR_METADATA_FILES = ("zarr.json", ".zattrs", ".zgroup")


class FileOpener(QWidget):
    """Opens a file off the main thread. For a file of several scenes it shows a list of them."""

    def __init__(
        self, viewer: "napari.Viewer", read_layers: Callable[..., list[LayerData]] = read_layer_data
    ) -> None:
        super().__init__()
        self._viewer = viewer
        self._read_layers = read_layers
        self._path = Path()
        self._layers: list[Layer] = []
        self.scene_box = controls.create_combo_box("This file holds several images. Choose the one to show.")
        self.scene_box.activated.connect(self._change_scene)
        self.scene_box.hide()
        self.job_bar = JobBar()
        controls.create_column(self, self.scene_box, self.job_bar)

    def prompt_for_file(self) -> None:
        name_filter = (
            f"Images and annotations ({' '.join([*FILE_PATTERNS, *ZARR_METADATA_FILES])});;All files (*)"
        )
        if path := controls.prompt_for_file(self, "Open a microscope file", name_filter):
            self.open_file(path.parent if path.name in ZARR_METADATA_FILES else path)

    def open_file(self, path: Path, scene: int = 0) -> None:
        top_image = next(reversed(layers.get_image_layers(self._viewer)), None)
        shape = get_full_resolution_data(top_image).shape[: top_image.ndim] if top_image is not None else None

        def read_file(progress: ProgressCallback) -> tuple[list[str], list[LayerData]]:
            names = [] if is_annotation(path) else scene_names(path)
            return names, self._read_layers(path, scene=scene, shape=shape)

        def show_layers(result: tuple[list[str], list[LayerData]]) -> None:
            names, layer_data = result
            for labels, options, layer_type in layer_data:
                is_uncalibrated = layer_type == "labels" and set(options["scale"]) == {1}
                if (
                    is_uncalibrated
                    and top_image is not None
                    and top_image in self._viewer.layers
                    and labels.shape == shape
                ):
                    options |= layers.get_transform_options(top_image, labels.ndim)
            self._path = path
            self._layers = layers.add_layers(self._viewer, layer_data)
            titles = {f"Scene {index + 1} of {len(names)}: {name}": index for index, name in enumerate(names)}
            controls.set_combo_items(self.scene_box, titles, scene)
            self.scene_box.setVisible(len(names) > 1)

        self.job_bar.start_job(read_file, show_layers, message=f"Opening {path.name}…")

    def _change_scene(self, scene: int) -> None:
        layers.remove_layers(self._viewer, self._layers)
        self.open_file(self._path, scene)
