"""Finding the masks among the inputs of `measure`, and giving each a unique name."""

from collections import Counter
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path

from napari_fedcell.annotation.project import find_project
from napari_fedcell.datasets.pairing import find_masks, group_images_by_name
from napari_fedcell.errors import FedcellError
from napari_fedcell.io.file_names import get_image_name, is_annotation, is_plain_directory
from napari_fedcell.io.nuclei import exclude_nuclei
from napari_fedcell.io.provenance import InputFile, read_provenance
from napari_fedcell.io.tracks import is_tracks_output
from napari_fedcell.measurement.conditions import get_natural_key, get_unique_directory_names
from napari_fedcell.measurement.design.channels import group_channel_files
from napari_fedcell.measurement.design.discovery import iter_directories, list_exports
from napari_fedcell.measurement.design.pattern import PathPattern
from napari_fedcell.measurement.mask_sources import MaskFile


def find_mask_paths(inputs: list[Path], failures: list[str], *, recursive: bool = False) -> list[Path]:
    """The masks that `inputs` name. A directory without masks is appended to `failures`."""
    # A shell pattern matches the images as well as their masks.
    annotated = {(path.parent, get_image_name(path)) for path in inputs if is_annotation(path)}
    paths = []
    for path in exclude_nuclei(inputs, inputs) or inputs:
        if is_plain_directory(path):
            try:
                paths += _find_tree_masks(path) if recursive else _find_directory_masks(path)
            except FedcellError as error:
                failures.append(str(error))
        elif is_annotation(path) or (path.parent, get_image_name(path)) not in annotated:
            paths.append(path)
    return list(dict.fromkeys(path.parent.resolve() / path.name for path in paths))


def create_mask_files(paths: list[Path], pattern: PathPattern | None = None) -> list[MaskFile]:
    """Name each mask by its NAME, extended by its directory and its suffix where two would collide."""
    names = {path: get_image_name(path) for path in paths}
    total_counts = Counter(names.values())
    directory_counts = Counter((path.parent, name) for path, name in names.items())
    get_images = cache(lambda directory: group_images_by_name(directory) if directory.is_dir() else {})
    get_channel_sources = cache(
        lambda directory: _find_channel_sources(get_images(directory), paths, pattern)
    )
    directory_names = get_unique_directory_names(path.parent for path in paths)
    files = []
    for path, name in names.items():
        unique_name = name if directory_counts[path.parent, name] == 1 else path.name
        if total_counts[name] > directory_counts[path.parent, name]:
            unique_name = f"{directory_names[path.parent]}/{unique_name}"
        image_paths = get_images(path.parent).get(name, []) if is_annotation(path) else []
        provenance = read_provenance(path) or read_provenance(path.with_name(f"{name}_masks.tif"))
        channel_source = get_channel_sources(path.parent).get(name) if is_annotation(path) else None
        files.append(MaskFile(path, unique_name, image_paths, provenance, channel_source))
    return files


def _find_channel_sources(
    images: dict[str, list[Path]], mask_paths: list[Path], pattern: PathPattern | None
) -> dict[str, InputFile]:
    """The joined images of a directory by NAME; with a {channel} pattern, also by each file's NAME."""
    paths = list(dict.fromkeys(chain.from_iterable(images.values())))
    groups = list(group_channel_files(paths, pattern))
    # Recognising nuclear labels may read them, which is needless unless files are joined.
    if any(group.source.channel_files or group.error for group in groups):
        groups = list(group_channel_files(exclude_nuclei(paths, mask_paths), pattern))
    sources = {}
    for group in groups:
        if group.source.channel_files and not group.error:
            if get_image_name(group.path) not in images:
                sources[get_image_name(group.path)] = group.source
            if pattern and "channel" in pattern.fields:
                sources |= dict.fromkeys(map(get_image_name, group.source.paths), group.source)
    return sources


def _find_tree_masks(root: Path) -> list[Path]:
    """The masks in and below `root`. Plain images count as label images only if there is no annotation."""
    sources = {directory: _find_label_sources(directory) for directory in iter_directories(root.resolve())}
    paths = [path for directory_paths in sources.values() for path in directory_paths]
    annotations = [path for path in paths if is_annotation(path)]
    if not annotations:
        exports = set(chain.from_iterable(map(list_exports, sources)))
        return [path for path in paths if path not in exports] or _find_directory_masks(root)
    edited_images = {path for directory in sources for path in _find_edited_images(directory).values()}
    if edited_images:
        edited_images -= _find_renamed_sources(annotations)
    return [path for path in paths if is_annotation(path) or path in edited_images]


def _find_directory_masks(directory: Path) -> list[Path]:
    """The masks in `directory`, or if it has none, those in its subdirectories."""
    paths = _find_label_sources(directory) or [
        path
        for child in sorted(directory.glob("[!.]*"), key=get_natural_key)
        if is_plain_directory(child)
        for path in _find_label_sources(child)
    ]
    if not paths:
        raise FedcellError(f"{directory} has no masks, such as NAME_masks.tif or NAME_seg.npy.")
    return paths


def _find_label_sources(directory: Path) -> list[Path]:
    """The masks, and the images whose only labels are in the directory's project."""
    sources = find_masks(directory)
    edited_images = _find_edited_images(directory)
    if edited_images:
        masks = {name: paths for name, paths in sources.items() if is_annotation(paths[0])}
        renamed_paths = _find_renamed_sources(
            [paths[0] for name, paths in masks.items() if name not in edited_images]
        )
        images = {name: [path] for name, path in edited_images.items() if path.resolve() not in renamed_paths}
        sources = images | masks
    return [path for paths in sources.values() for path in paths if not is_tracks_output(path)]


def _find_edited_images(directory: Path) -> dict[str, Path]:
    project = find_project(directory)
    if project is None or project.image_directory != directory.resolve():
        return {}
    edited_files = {key.file for key in project.list_edited_planes() if key.scene == 0}
    return {get_image_name(file): directory / file for file in project.file_names if file in edited_files}


def _find_renamed_sources(mask_paths: list[Path]) -> set[Path]:
    """The images that a batch segmented under another name. Their cells must not count twice."""
    paths: set[Path] = set()
    for file in create_mask_files(mask_paths):
        with suppress(FedcellError):  # reported when the masks are read
            if (file.provenance or file.channel_source) and file.source:
                paths.update(path.resolve() for path in file.source.paths)
    return paths
