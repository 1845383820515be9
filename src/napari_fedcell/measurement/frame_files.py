"""Reading time-lapse masks, which are one stack or a numbered file for each frame."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

import numpy as np

from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import Pixels
from napari_fedcell.image.lazy_array import LazyArray, create_plane_reader
from napari_fedcell.io.file_names import get_image_name
from napari_fedcell.io.masks import read_labels
from napari_fedcell.io.readers import LAZY_THRESHOLD_BYTES
from napari_fedcell.measurement.exclusions import get_exclusions_path
from napari_fedcell.measurement.mask_discovery import create_mask_files, find_mask_paths
from napari_fedcell.measurement.mask_reading import MaskReader, NoteCallback, ignore_note
from napari_fedcell.measurement.mask_sources import MaskFile
from napari_fedcell.measurement.results import ImageLabels
from napari_fedcell.utils.naming import find_unused_name

# A number without a marker, as in field_1, more often counts fields than frames.
_FRAME_NAME = re.compile(
    r"(?P<prefix>.*)(?<![a-z])(t|time|frame|mask|(?<=man_)seg|(?<=man_)track|^)[_-]?(?P<number>[0-9]+)"
    r"(?P<suffix>(?![0-9]).*)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class TimeLapseReader(MaskReader):
    is_tracking: bool = True

    def group_files(self, files: list[MaskFile]) -> list[MaskFile]:
        """Replace the frames of each sequence, such as mask000.tif onwards, by one file with `frames`."""
        groups = defaultdict(list)
        for file in files:
            groups[_get_sequence_key(file)].append(file)
        grouped_files = []
        used_names = {file.name for file in files}
        for group in groups.values():
            frames = sorted(group, key=_parse_frame_number) if len(group) > 1 else []
            if self._find_frame_axes(frames):
                name = find_unused_name(_get_sequence_name(frames[0]), used_names.__contains__)
                used_names.add(name)
                grouped_files.append(replace(frames[0], name=name, frames=tuple(frames)))
            else:
                grouped_files += group
        return grouped_files

    def find_file(self, path: Path) -> MaskFile:
        """The sequence that has `path` as a frame, or else that file alone."""
        path = path.parent.resolve() / path.name
        if _FRAME_NAME.fullmatch(get_image_name(path)):
            for file in self.group_files(create_mask_files(find_mask_paths([path.parent], []))):
                if any(frame.path == path for frame in file.frames):
                    return file
        return create_mask_files([path])[0]

    def read_file(self, file: MaskFile, add_note: NoteCallback = ignore_note) -> ImageLabels:
        if not file.frames:
            return super().read_file(file, add_note)
        _check_frame_numbers(file.frames)
        add_note(
            f"{file.name}: {file.path.name} to {file.frames[-1].path.name} were read as one time-lapse, "
            "without intensities."
        )
        axes = "ZYX" if self._find_frame_axes(file.frames) == "ZYX" else None
        reader = MaskReader(self.pixel_size, axes, self.elongation_threshold, self.correction_loader)
        first = reader.read_file(file.frames[0], add_note)
        result = replace(first, name=file.name, axes=f"T{first.axes}", image=None, channels=(), nuclei=None)
        dtype = first.labels.dtype
        for frame in file.frames[1:]:
            other = reader.read_file(frame, add_note)
            if (other.axes, other.labels.shape) != (first.axes, first.labels.shape):
                raise FedcellError(
                    f"{frame.path} has shape {other.labels.shape}, and {file.path.name} has "
                    f"{first.labels.shape}. All frames of a time-lapse must have one shape."
                )
            if get_exclusions_path(frame.path).is_file():
                add_note(f"{frame.name}: exclusions of a single frame's file do not apply to the time-lapse.")
            dtype = np.promote_types(dtype, other.labels.dtype)
            result = replace(
                result,
                is_prediction=result.is_prediction or other.is_prediction,
                is_corrected=result.is_corrected or other.is_corrected,
            )
        return replace(result, labels=_stack_frames(reader, file.frames, first.labels.shape, dtype))

    def _find_frame_axes(self, frames: Sequence[MaskFile]) -> str | None:
        """The axes of the first readable file, "YX" or "ZYX"; None if each file is itself a time-lapse."""
        for frame in frames:
            with suppress(FedcellError):  # reported when the masks are read
                labels = read_labels(frame.path, fit=True)
                if labels.axes != "ZYX":
                    return "YX" if labels.axes == "YX" else None
                if self.axes:
                    return "ZYX" if "Z" in self.axes.upper() else None
                # The Cell Tracking Challenge's volumes state no axes, and are numbered from 000.
                is_challenge_layout = get_image_name(frames[0].path).endswith("000")
                return "ZYX" if is_challenge_layout or not labels.axes_guessed else None
        return None


def _get_source_path(file: MaskFile) -> Path:
    """A batch renames some of the images that share a name, so their sources identify the frames."""
    return Path(file.provenance.source) if file.provenance else file.path


def _get_sequence_key(file: MaskFile) -> object:
    source = _get_source_path(file)
    match = _FRAME_NAME.fullmatch(get_image_name(source))
    if match is None:
        return file
    scene = file.provenance.scene if file.provenance else 0
    return file.path.parent, source.parent, scene, match.string[: match.start("number")], match["suffix"]


def _parse_frame_number(file: MaskFile) -> int:
    return int(_FRAME_NAME.sub(r"\g<number>", get_image_name(_get_source_path(file))))


def _get_sequence_name(first: MaskFile) -> str:
    """The name of the first frame without its number, or else the name of its directory."""
    directory, _, name = first.name.rpartition("/")
    if match := _FRAME_NAME.fullmatch(name):
        name = (match["prefix"].removesuffix("man_").rstrip("_-. ") + match["suffix"]).strip("_-. ")
    return f"{directory}/{name}".strip("/") or first.path.parent.name


def _check_frame_numbers(frames: Sequence[MaskFile]) -> None:
    for previous, frame in pairwise(frames):
        expected_number = _parse_frame_number(previous) + 1
        if _parse_frame_number(frame) != expected_number:
            raise FedcellError(
                f"{frame.path} follows {previous.path.name}, where frame {expected_number} was expected. "
                "The files of a time-lapse must have consecutive numbers."
            )


def _stack_frames(
    reader: MaskReader, frames: Sequence[MaskFile], frame_shape: tuple[int, ...], dtype: np.dtype
) -> Pixels:
    read_frame = lru_cache(maxsize=1)(lambda index: reader.read_file(frames[index]).labels)
    read_box = create_plane_reader(1, lambda index, box: read_frame(index[0])[box])
    labels = LazyArray(frames[0].path, (len(frames), *frame_shape), dtype, read_box)
    return labels if labels.nbytes > LAZY_THRESHOLD_BYTES else np.asarray(labels)
