"""Searching directory trees, and each image's location below the input that it came from."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from napari_fedcell.annotation.store import PROJECT_DIRECTORY_NAME
from napari_fedcell.datasets.pairing import find_images
from napari_fedcell.io.backup import BACKUP_DIRECTORY
from napari_fedcell.io.file_names import get_image_name, is_plain_directory
from napari_fedcell.io.provenance import STATE_DIRECTORY_NAME
from napari_fedcell.measurement.conditions import get_natural_key, get_unique_directory_names
from napari_fedcell.measurement.manifest import ExportManifest
from napari_fedcell.utils.storage import Settings
from napari_fedcell.utils.text import escape_surrogates

_GENERATED_DIRECTORY_NAMES = (BACKUP_DIRECTORY, PROJECT_DIRECTORY_NAME, "__MACOSX")


class ImageLocation(Settings):
    """What the design is read from.

    `root` names the input directory, and `directories` lead from it to the image `name`, which has no
    extension and no channel. `file_path` leads from it to the first file. `scene` is set for one of several.
    """

    root: str
    directories: tuple[str, ...]
    name: str
    file_path: str
    scene: str = ""
    is_recursive: bool = False


class InputRoots:
    """Locates files below the input directories."""

    def __init__(self, inputs: Sequence[Path], *, recursive: bool) -> None:
        self._roots = {path.resolve() for path in inputs if is_plain_directory(path)}
        parents = {path.parent.resolve() for path in inputs if not is_plain_directory(path)}
        self._names = get_unique_directory_names(self._roots | parents)
        self._recursive = recursive

    def locate_image(self, path: Path, file: Path | None = None) -> ImageLocation:
        """`file` is the first file of an image whose `path` omits the channel."""
        file = file or path
        root = next((parent for parent in reversed(file.parents) if parent in self._roots), None)
        is_recursive = self._recursive and root is not None
        root = root or file.parent
        root_name = escape_surrogates(self._names.get(root, root.name))
        directories = path.parent.relative_to(root).parts if path.is_relative_to(root) else ()
        return ImageLocation(
            root=root_name,
            directories=tuple(map(escape_surrogates, directories)),
            name=escape_surrogates(get_image_name(path)),
            file_path=escape_surrogates(file.relative_to(root).with_name(get_image_name(file)).as_posix()),
            is_recursive=is_recursive,
        )


def iter_directories(root: Path) -> Iterator[Path]:
    """`root` and the directories below it in natural order, without hidden ones, backups and projects."""
    visited = set()
    for directory, names, _ in os.walk(root, followlinks=True):
        real_path = Path(directory).resolve()
        if real_path in visited:  # a symbolic link to a directory that was searched already
            names.clear()
            continue
        visited.add(real_path)
        names[:] = sorted(
            (name for name in names if _is_searched(Path(directory, name))), key=get_natural_key
        )
        yield Path(directory)


def find_image_paths(inputs: Sequence[Path], *, recursive: bool) -> list[Path]:
    """The absolute paths of the images among `inputs`. A recursive search omits this package's exports."""
    if not recursive:
        return [path.parent.resolve() / path.name for path in find_images(inputs)]
    files = [path for path in inputs if not is_plain_directory(path)]
    images = set(find_images(files))
    paths = []
    for path in inputs:
        if path in images:
            paths.append(path.parent.resolve() / path.name)
        elif is_plain_directory(path):
            exports: set[Path] = set()
            for directory in iter_directories(path.resolve()):
                exports.update(list_exports(directory))
                paths += [image for image in find_images([directory]) if image not in exports]
    return list(dict.fromkeys(paths))


def list_exports(directory: Path) -> list[Path]:
    """The files that this package exported into `directory` and its subdirectories."""
    if not (directory / STATE_DIRECTORY_NAME).is_dir():
        return []
    return [directory / name for name in ExportManifest(directory).record.files]


def _is_searched(directory: Path) -> bool:
    is_generated = directory.name.startswith(".") or directory.name in _GENERATED_DIRECTORY_NAMES
    return not is_generated and is_plain_directory(directory)
