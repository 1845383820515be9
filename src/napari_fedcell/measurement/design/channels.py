"""Recognising the files that are the channels of one image."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from napari_fedcell.io.file_names import RASTER_SUFFIXES, TIFF_SUFFIXES, get_image_name
from napari_fedcell.io.provenance import InputFile
from napari_fedcell.measurement.conditions import get_natural_key
from napari_fedcell.measurement.design.pattern import SEPARATORS, PathPattern
from napari_fedcell.utils.text import escape_surrogates, format_count, format_name_list

_NUCLEAR_STAINS = r"dapi|hoechst\d*|draq5|dna|nuclei|nucleus|nuclear"
_MAX_DETECTED_CHANNELS = 7
_TRAILING_GUID = re.compile(r"(?<=_w\d)[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}$", re.IGNORECASE)  # ImageXpress
_CHANNEL_SUFFIX = re.compile(
    rf"(?P<name>.+)[_\-. ](?P<channel>w\d(?:[a-z][a-z\d]*)?|ch(?:annel)?\d{{1,2}}|(?-i:c)\d|{_NUCLEAR_STAINS}"
    r"|e?[gycrb]fp|fitc|tritc|cy[357]|mcherry|tdtomato|texas ?red|tx ?red|(?:af|alexa)\d{3}|phalloidin|actin"
    r"|tubulin|cyto(?:plasm)?|membrane|bf|brightfield|phase|dic|trans|red|green|blue)"
    r"(?P<position>(?:_[stz]\d+)*)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class ChannelGroup:
    """The files of one image. `path` is the image's path without the channel, and need not exist.

    `error` states why the files are not a complete image.
    """

    path: Path
    source: InputFile
    error: str = ""


def group_channel_files(paths: Iterable[Path], pattern: PathPattern | None = None) -> list[ChannelGroup]:
    """Join files by the pattern's {channel}, or else by a suffix such as "_w1" or "_DAPI"."""
    is_explicit = pattern is not None and "channel" in pattern.fields
    members: dict[tuple[Path, bool], list[tuple[str, Path]]] = defaultdict(list)
    for path in paths:
        image_path, channel = _split_channel(path, pattern)
        members[image_path, bool(channel)].append((channel, path))
    # An explicit pattern requires the same channels in all directories.
    scopes = {path: Path() if is_explicit else path.parent for path, _ in members}
    channel_sets: dict[Path, Counter[frozenset[str]]] = defaultdict(Counter)
    for (image_path, _), files in members.items():
        channel_sets[scopes[image_path]][frozenset(channel for channel, _ in files)] += 1
    groups = []
    for (image_path, has_channel), files in members.items():
        channels = frozenset(channel for channel, _ in files)
        missing = _find_missing_channels(channels, channel_sets[scopes[image_path]])
        is_detected = bool(missing) or 1 < len(channels) <= _MAX_DETECTED_CHANNELS
        if not has_channel or not (is_explicit or is_detected):
            groups += [ChannelGroup(path, InputFile(path)) for _, path in files]
            continue
        # The first channel is segmented by default, so a nuclear stain comes last.
        files.sort(key=lambda file: (_is_nuclear_stain(file[0]), get_natural_key(file[0])))
        error = ""
        if missing:
            error = f"{files[0][1]} has no file for the channel {', '.join(missing)}, as the other images do."
        elif len(channels) < len(files):
            error = f"Two of these files are the same channel: {', '.join(str(path) for _, path in files)}."
        groups.append(ChannelGroup(image_path, InputFile(files[0][1], tuple(files)), error))
    return groups


def describe_joined_channels(groups: Iterable[ChannelGroup]) -> list[str]:
    """A note for each set of channels whose files were joined."""
    counts = Counter(
        ", ".join(channel for channel, _ in group.source.channel_files)
        for group in groups
        if len(group.source.paths) > 1 and not group.error
    )
    return [
        f"The files of the channels {channels} were joined into {format_count(count, 'image')}."
        for channels, count in counts.items()
    ]


def describe_separate_channels(paths: Iterable[Path], pattern: PathPattern | None) -> list[str]:
    """A note if masks were made of several channel files of one image, which then counts repeatedly."""
    groups = group_channel_files(dict.fromkeys(paths), pattern)
    names = [get_image_name(group.path) for group in groups if len(group.source.paths) > 1]
    if not names:
        return []
    return [
        f"Each channel file of {format_name_list(names)} has masks of its own, so these cells count once for "
        "each channel. To join the files, segment them with --pattern '{name}_{channel}'."
    ]


def _split_channel(path: Path, pattern: PathPattern | None) -> tuple[Path, str]:
    """`path` without its channel, and the channel's name; or `path` and "" if it names no channel."""
    text = path.with_name(get_image_name(path)).as_posix() if path.name else ""
    if pattern is not None and "channel" in pattern.fields:
        image_text, channel = _split_by_pattern(text, pattern)
    elif path.suffix.lower() in (*TIFF_SUFFIXES, *RASTER_SUFFIXES):
        image_text, channel = _split_by_suffix(text, pattern)
    else:
        return path, ""
    return (Path(image_text + path.suffix), escape_surrogates(channel)) if channel else (path, "")


def _split_by_pattern(text: str, pattern: PathPattern) -> tuple[str, str]:
    match = pattern.match_path(text)
    if match is None:
        return text, ""
    index = pattern.fields.index("channel")
    start, end = match.span(index + 1)
    # The "w" of "_w{channel}" belongs to the name: a bare number would be read as a channel index.
    start -= len(re.split(r"[\W_]", pattern.literals[index])[-1])
    channel = text[start:end]
    before = text[:start]
    after = text[end:]
    if not before.endswith("/"):
        image_text = before.rstrip(SEPARATORS) + after
    elif after:
        image_text = before + after.lstrip(f"{SEPARATORS}/")
    else:
        image_text = before + Path(before).name
    return image_text, f"ch{channel}" if channel.isdecimal() else channel


def _split_by_suffix(text: str, pattern: PathPattern | None) -> tuple[str, str]:
    match = _CHANNEL_SUFFIX.fullmatch(_TRAILING_GUID.sub("", text))
    if match is None or match["name"].endswith("/"):
        return text, ""
    image_text = match["name"] + match["position"]
    # The suffix is not a channel if the pattern gives it another meaning, as "{name}_w{week}" does.
    values = pattern.parse_path(text) if pattern else None
    if pattern and values is not None:
        is_factor = match["channel"] in (values.get("condition"), values.get("well"))
        if is_factor or pattern.match_path(image_text) is None:
            return text, ""
    return image_text, match["channel"]


def _find_missing_channels(channels: frozenset[str], counts: Counter[frozenset[str]]) -> list[str]:
    """The channels of a superset that at least as many images have."""
    supersets = (
        other for other, count in counts.most_common() if other > channels and count >= counts[channels]
    )
    return sorted(next(supersets, channels) - channels)


def _is_nuclear_stain(channel: str) -> bool:
    return re.search(_NUCLEAR_STAINS, channel, re.IGNORECASE) is not None
