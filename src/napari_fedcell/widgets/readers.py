"""napari's readers for the formats that it lacks."""

import warnings
import zipfile
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from napari_fedcell.errors import FedcellError
from napari_fedcell.io.file_names import is_annotation
from napari_fedcell.io.formats.microscopes import READER_MODULES
from napari_fedcell.io.readers import open_scene, scene_names
from napari_fedcell.utils.extras import format_install_command
from napari_fedcell.widgets.common.file_layers import read_layer_data
from napari_fedcell.widgets.common.layer_data import (
    LayerData,
    create_image_layer_data,
)

Paths = str | Sequence[str]

MAX_SCENE_COUNT = 100
MAX_LOADED_BYTES = 2**30


def get_reader(path: Paths) -> Callable[[Paths], list[LayerData]] | None:
    """napari's hook. It declines other archives, and formats whose library is not installed."""
    return _read_paths if all(map(_is_supported, _list_paths(path))) else None


def _read_paths(path: Paths) -> list[LayerData]:
    return [layer for file in _list_paths(path) for layer in _read_scenes(file)]


def _read_scenes(path: Path) -> list[LayerData]:
    """The layers of every scene. Only the first scene is visible, since they would cover each other."""
    names = [] if is_annotation(path) else scene_names(path)
    if len(names) < 2:
        return read_layer_data(path)
    layer_data: list[LayerData] = []
    loaded_bytes = 0
    for index, name in enumerate(names):
        if index == MAX_SCENE_COUNT or loaded_bytes > MAX_LOADED_BYTES:
            warnings.warn(
                f"Opened {index} of the {len(names)} scenes of {path.name}. To choose any scene, use "
                "File > IO Utilities > Open a microscope file.",
                stacklevel=1,
            )
            break
        try:
            image = open_scene(path, scene=index)
        except FedcellError as error:
            if index == 0:
                raise
            warnings.warn(f"Scene {index} ({name}) was not opened. {error}", stacklevel=1)
            continue
        loaded_bytes += image.data.nbytes if isinstance(image.data, np.ndarray) else 0
        layer_data += [
            (data, options | {"name": f"{options['name']} ({name})", "visible": index == 0}, layer_type)
            for data, options, layer_type in create_image_layer_data(image, index)
        ]
    return layer_data


def _list_paths(path: Paths) -> list[Path]:
    return [Path(file) for file in ([path] if isinstance(path, str | Path) else path)]


def _is_supported(path: Path) -> bool:
    module = READER_MODULES.get(path.suffix.lower())
    if module and find_spec(module) is None:
        warnings.warn(
            f"Reading {path.name} needs the 'formats' extra. {format_install_command('formats')}",
            stacklevel=1,
        )
        return False
    if path.suffix.lower() == ".zip":
        if not zipfile.is_zipfile(path):
            return False
        with zipfile.ZipFile(path) as archive:
            return any(name.lower().endswith(".roi") for name in archive.namelist())
    if path.is_dir():
        metadata_files = [file for file in (path / ".zattrs", path / "zarr.json") if file.is_file()]
        markers = (b"multiscales", b"plate", b"bioformats2raw")
        return any(marker in file.read_bytes() for file in metadata_files for marker in markers)
    return True
