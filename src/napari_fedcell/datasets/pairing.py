"""List a directory's images and annotations, and pair them by NAME."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from napari_fedcell.errors import FedcellError
from napari_fedcell.io.file_names import (
    IMAGE_SUFFIXES,
    OUTLINE_SUFFIXES,
    UNSUPPORTED_SUFFIXES,
    exclude_by_products,
    get_annotation_kind,
    get_image_name,
    get_stem,
    is_annotation,
    is_plain_directory,
)
from napari_fedcell.io.masks import read_masks
from napari_fedcell.io.nuclei import exclude_nuclei
from napari_fedcell.io.prediction_marks import is_cellpose_archive
from napari_fedcell.io.provenance import is_unreviewed
from napari_fedcell.utils.text import normalise_name

# Of one image's annotations, the first kind here is used. `_cp_masks` is Cellpose's uncorrected
# prediction, so only the ROIs that Cellpose traces from it rank lower.
_ANNOTATION_PRIORITY = ("_masks", "_mask", ".npy", ".zip", ".roi", ".geojson", "_cp_masks")


@dataclass(frozen=True)
class ImageMaskPair:
    name: str
    image_path: Path
    mask_path: Path


@dataclass(frozen=True)
class PairingResult:
    """A directory's pairs, and its unpaired files."""

    pairs: list[ImageMaskPair]
    images_without_masks: list[Path]
    masks_without_images: list[Path]


def find_images(paths: Iterable[str | Path]) -> list[Path]:
    """The images among `paths` and in their directories, without masks, flows or hidden files.

    Subdirectories are not searched. A missing file or an unknown format is included, so that reading it
    reports the error.
    """
    input_paths = [Path(path) for path in paths]
    input_files = [path for path in input_paths if not is_plain_directory(path)]
    input_images = set(exclude_nuclei(_exclude_companions(input_files), input_files))
    images = []
    for path in input_paths:
        if is_plain_directory(path):
            images += _select_image_candidates(_list_files(path))
        elif path in input_images:
            images.append(path)
    # A shell pattern matches masks as well as images; a mask that is the only input is intended.
    return _remove_duplicates(images or input_files)


def find_masks(directory: str | Path) -> dict[str, list[Path]]:
    """A directory's annotations by NAME. A NAME with several files is ambiguous.

    If no file is named as an annotation, the directory's images are treated as label images.
    """
    files = _list_files(Path(directory))
    return _group_annotations(files) or _group_by_name(
        file
        for file in exclude_nuclei(_select_images(files), files)
        if not get_stem(file).lower().endswith("_img")
    )


def require_single_file(name: str, files: list[Path]) -> Path:
    """Return the only file of a NAME, or raise an error that lists the candidates."""
    if len(files) > 1:
        file_names = " and ".join(file.name for file in files)
        raise FedcellError(
            f"In {files[0].parent}, {file_names} both stand for '{name}'. Rename or remove one."
        )
    return files[0]


def group_images_by_name(directory: str | Path) -> dict[str, list[Path]]:
    """A directory's images by NAME, also under the spelling of annotations that differ in case."""
    files = _list_files(Path(directory))
    images = _group_by_name(_select_images(files))
    spellings = _match_spellings(images, map(get_image_name, filter(is_annotation, files)))
    return images | {alias: images[name] for alias, name in spellings.items() if name in images}


def scan_directory(directory: str | Path) -> PairingResult:
    """Pair a directory's images with their annotations."""
    files = _list_files(Path(directory))
    images = _group_by_name(exclude_nuclei(_select_images(files), files))
    masks = _group_annotations(files)
    pairs = [
        ImageMaskPair(name, require_single_file(name, images[name]), require_single_file(name, masks[name]))
        for name in images
        if name in masks
    ]
    return PairingResult(
        pairs,
        images_without_masks=[file for name in images if name not in masks for file in images[name]],
        masks_without_images=[file for name in masks if name not in images for file in masks[name]],
    )


def find_pairs(directory: str | Path) -> list[ImageMaskPair]:
    """The labelled images of a directory, sorted by name."""
    return scan_directory(directory).pairs


def _group_annotations(files: list[Path]) -> dict[str, list[Path]]:
    images = _group_by_name(_select_images(files))
    names = {file: get_image_name(file) for file in exclude_by_products(files) if is_annotation(file)}
    spellings = _match_spellings(images, names.values())
    groups = defaultdict(list)
    for file, name in names.items():
        if file.suffix.lower() != ".zip" or "roi" in file.stem.lower() or spellings[name] in images:
            groups[spellings[name]].append(file)
    return {name: _select_best_ranked(_prefer_reviewed(group)) for name, group in groups.items()}


def _select_best_ranked(files: list[Path]) -> list[Path]:
    ranks = {file: _rank_annotation(file) for file in files}
    return [file for file in files if ranks[file] == min(ranks.values())]


def _rank_annotation(file: Path) -> int:
    if file.name.lower().endswith("_rois.zip") and is_cellpose_archive(file):
        return len(_ANNOTATION_PRIORITY)
    return _ANNOTATION_PRIORITY.index(str(get_annotation_kind(file)))


def _prefer_reviewed(files: list[Path]) -> list[Path]:
    """Of one image's annotations, the manual ones if there are any, and otherwise the predictions."""
    if len(files) == 1:
        return files
    predictions = [file for file in files if is_unreviewed(file)]
    reviewed = [
        file
        for file in files
        if file not in predictions and not any(_is_traced_from(file, masks) for masks in predictions)
    ]
    return reviewed or predictions


def _is_traced_from(outlines: Path, masks: Path) -> bool:
    """Whether `outlines` is an export of `masks` without a prediction mark, by Cellpose or release 0.1.0."""
    if outlines.suffix.lower() not in OUTLINE_SUFFIXES or masks.suffix.lower() in OUTLINE_SUFFIXES:
        return False
    is_from_cellpose = "_cp_masks." in masks.name or masks.suffix.lower() == ".npy"
    if is_from_cellpose and outlines.name.lower().endswith("_rois.zip"):
        return is_cellpose_archive(outlines)
    try:
        labels = read_masks(masks)
        return bool((read_masks(outlines, labels.shape) == labels).all())
    except FedcellError:
        return False


def _match_spellings(image_names: Collection[str], names: Iterable[str]) -> dict[str, str]:
    """Map each of `names` to the image name that equals it after normalisation, or else to itself."""
    spellings = {normalise_name(name): name for name in image_names}
    return {
        name: name if name in image_names else spellings.get(normalise_name(name), name) for name in names
    }


def _group_by_name(files: Iterable[Path]) -> dict[str, list[Path]]:
    groups = defaultdict(list)
    for file in files:
        groups[get_image_name(file)].append(file)
    return dict(groups)


def _exclude_companions(files: list[Path]) -> list[Path]:
    """Drop hidden files, annotations and by-products."""
    return [
        file for file in exclude_by_products(files) if not (file.name.startswith(".") or is_annotation(file))
    ]


def _select_image_candidates(files: list[Path]) -> list[Path]:
    """The images, and the files of `UNSUPPORTED_SUFFIXES` that have no readable export of the same NAME."""
    images = set(exclude_nuclei(_select_images(files), files))
    names = set(map(get_image_name, images))
    return [
        file
        for file in files
        if file in images or (file.suffix.lower() in UNSUPPORTED_SUFFIXES and get_stem(file) not in names)
    ]


def _select_images(files: list[Path]) -> list[Path]:
    return [file for file in _exclude_companions(files) if file.suffix.lower() in IMAGE_SUFFIXES]


def _list_files(directory: Path) -> list[Path]:
    """The visible files of a directory in natural order, with "cell2" before "cell10"."""
    try:
        files = [
            file
            for file in directory.iterdir()
            if not file.name.startswith(".") and not is_plain_directory(file)
        ]
    except OSError as error:
        raise FedcellError(f"Cannot open the directory {directory}: {error.strerror}.") from error
    return sorted(files, key=lambda file: (_pad_numbers(file.name), file.name))


def _pad_numbers(text: str) -> str:
    return re.sub(r"\d+", lambda match: match[0].zfill(20), text)


def _remove_duplicates(files: list[Path]) -> list[Path]:
    unique_files: dict[Path, Path] = {}
    for file in files:
        unique_files.setdefault(file.parent.resolve() / file.name, file)
    return list(unique_files.values())
