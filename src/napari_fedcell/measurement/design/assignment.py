"""Giving each image its condition, replicate and other columns from directories, a pattern and a table."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from napari_fedcell.errors import FedcellError
from napari_fedcell.io.file_names import IMAGE_SUFFIXES, get_image_name, is_annotation
from napari_fedcell.io.spreadsheets import normalise_cell_text
from napari_fedcell.measurement.design.discovery import ImageLocation
from napari_fedcell.measurement.design.pattern import PathPattern
from napari_fedcell.measurement.design.storage import DesignRecord
from napari_fedcell.measurement.design.table import DesignRow
from napari_fedcell.measurement.design.wells import find_wells, normalise_well
from napari_fedcell.utils.text import format_count, format_name_list, normalise_name

_REPLICATE_NAME = re.compile(
    r"((bio(logical)?)?[ _-]?rep(licate|eat)?|exp(eriment)?|run)[ _-]?\d+", re.IGNORECASE
)


class DesignNote(str):
    """A note about a mismatch between the design and the files. Test for it with `isinstance`."""


@dataclass
class DesignAssignment:
    """`values` are keyed by image name. `notes` name the images and rows that have no counterpart."""

    values: dict[str, DesignRow] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def conditions(self) -> dict[str, str]:
        return {name: row["condition"] for name, row in self.values.items() if "condition" in row}

    def get_columns(self) -> dict[str, dict[str, str]]:
        """Each column other than the condition, as text by image name."""
        columns: dict[str, dict[str, str]] = {"replicate": {}}
        for name, row in self.values.items():
            for column, value in row.items():
                columns.setdefault(column, {})[name] = value
        return {column: values for column, values in columns.items() if values and column != "condition"}


def assign_design(record: DesignRecord, directory_conditions: Mapping[str, str]) -> DesignAssignment:
    """Resolve the design of the images that are the keys of `directory_conditions`.

    The table overrides the pattern. Directories give the condition only if neither does.
    """
    if not record.is_active:
        return DesignAssignment({name: {"condition": value} for name, value in directory_conditions.items()})
    locations = {
        name: record.locations.get(name) or ImageLocation(root="", directories=(), name=name, file_path=name)
        for name in directory_conditions
    }
    assignment = DesignAssignment({name: {} for name in locations})
    pattern = record.get_pattern()
    uncovered = _apply_pattern(pattern, locations, assignment) if pattern else set()
    if record.rows:
        uncovered = _apply_table(record.rows, locations, assignment)
    columns = {*(pattern.fields if pattern else ()), *(column for row in record.rows for column in row)}
    if "condition" not in columns:
        for name, row in _read_directories(locations, directory_conditions).items():
            assignment.values[name] = row | assignment.values[name]
    _merge_spellings(assignment)
    _describe_gaps(assignment, uncovered)
    return assignment


def check_coverage(record: DesignRecord, assignment: DesignAssignment) -> None:
    """Raise FedcellError if the design gives no image a condition."""
    if assignment.values and not assignment.conditions:
        sources = [f"the pattern '{record.pattern}'"] if record.pattern else []
        if record.rows:
            keys = [row.get("image") or row["well"] for row in record.rows]
            sources.append(f"the design's rows ({format_name_list(keys)})")
        raise FedcellError(
            f"No image gets a condition from {' and '.join(sources)}. "
            f"The images are {format_name_list(list(assignment.values))}."
        )


def _apply_pattern(
    pattern: PathPattern, locations: Mapping[str, ImageLocation], assignment: DesignAssignment
) -> set[str]:
    """Add the pattern's fields, and return the names of the images that it does not match."""
    unmatched = set()
    for name, location in locations.items():
        paths = [location.file_path]
        if "channel" not in pattern.fields:
            paths = ["/".join([*location.directories, location.name])]
        if location.scene:
            paths.append(f"{paths[0]}_{location.scene}")
        if 0 < pattern.directory_count < paths[0].count("/"):
            paths = []
        candidates = (
            pattern.parse_path(path) for path in [*(f"{location.root}/{path}" for path in paths), name]
        )
        row = next((row for row in candidates if row is not None), None)
        if row is None:
            unmatched.add(name)
            continue
        if "well" in row:
            row["well"] = normalise_well(row["well"]) or row["well"]
        assignment.values[name] = {
            key: value for key, value in row.items() if key not in ("channel", "image")
        }
    return unmatched


def _apply_table(
    rows: list[DesignRow], locations: Mapping[str, ImageLocation], assignment: DesignAssignment
) -> set[str]:
    """Add each image's row, and return the names of the images that have none."""
    indices_by_key = defaultdict(list)
    for index, row in enumerate(rows):
        indices_by_key[_get_image_key(row["image"]) if "image" in row else ("well", row["well"])].append(
            index
        )
    wells = find_wells(
        {name: "/".join([*item.directories, item.name, item.scene]) for name, item in locations.items()}
    )
    used_indices: set[int] = set()
    unmatched = set()
    for name, location in locations.items():
        values = assignment.values[name]
        keys = [*map(_get_image_key, _list_spellings(name, location))]
        keys.append(("well", values.get("well") or wells.get(name, "")))
        indices = next((indices_by_key[key] for key in keys if key in indices_by_key), [])
        indices = _select_rows(rows, indices, values, location)
        if not indices:
            unmatched.add(name)
            continue
        used_indices.update(indices)
        if any(rows[index] != rows[indices[0]] for index in indices):
            raise FedcellError(
                f"The design has different rows for {name}: "
                f"{'; '.join(', '.join(rows[index].values()) for index in indices[:3])}. Remove one, or for "
                "several plates add a column 'plate' and a pattern such as '{plate}_{well}_{field}'."
            )
        values.update({key: value for key, value in rows[indices[0]].items() if key != "image"})
    unused = [row.get("image") or row["well"] for index, row in enumerate(rows) if index not in used_indices]
    if unused:
        assignment.notes.append(
            f"No image was found for {format_count(len(unused), 'row')} of the design: {', '.join(unused)}."
        )
    return unmatched


def _select_rows(
    rows: list[DesignRow], indices: list[int], values: DesignRow, location: ImageLocation
) -> list[int]:
    """Of the rows for one name or well, those that agree with the pattern's fields or the directories."""
    indices = [index for index in indices if _has_same_values(rows[index], values, {"plate"})]
    if len(indices) < 2:
        return indices
    if shared_columns := (values.keys() & rows[indices[0]].keys()) - {"well", "plate"}:
        indices = [
            index for index in indices if _has_same_values(rows[index], values, shared_columns)
        ] or indices
    directories = {normalise_name(name) for name in (location.root, *location.directories)}
    scores = {index: len(directories & set(map(normalise_name, rows[index].values()))) for index in indices}
    return [index for index in indices if scores[index] == max(scores.values())]


def _has_same_values(row: DesignRow, values: DesignRow, columns: set[str]) -> bool:
    return all(
        _normalise_value(row[column], column) == _normalise_value(values[column], column)
        for column in columns & row.keys() & values.keys()
    )


def _normalise_value(value: str, column: str) -> str:
    """Equal for the values "Plate 01" and "1" of the column "plate"."""
    return normalise_name(value).removeprefix(column).lstrip(" _-0")


def _get_image_key(text: str) -> tuple[str, ...]:
    path = PurePosixPath(normalise_cell_text(text).replace("\\", "/"))
    has_suffix = path.suffix.lower() in IMAGE_SUFFIXES or is_annotation(Path(path))
    name = get_image_name(path.name if has_suffix else f"{path.name}.tif")
    return ("image", *(normalise_name(part.strip()) for part in [*path.parent.parts, name]))


def _list_spellings(name: str, location: ImageLocation) -> list[str]:
    """The ways in which a row can name an image, the most specific first."""
    paths = ["/".join([*location.directories, location.name]), location.file_path]
    if location.scene:
        paths.insert(0, f"{paths[0]}_{location.scene}")
    parts = [f"{location.root}/{path}".split("/") for path in paths]
    suffixes = ["/".join(path[index:]) for path in parts for index in range(len(path))]
    return [*suffixes, name] if name == location.name else [name, *suffixes]


def _read_directories(
    locations: Mapping[str, ImageLocation], directory_conditions: Mapping[str, str]
) -> dict[str, DesignRow]:
    """Read CONDITION/REPLICATE/image, where the input directory itself may be the condition."""
    has_several_roots = len({location.root for location in locations.values()}) > 1
    nested_roots = {location.root for location in locations.values() if location.directories}
    deep_roots = {location.root for location in locations.values() if len(location.directories) > 1}
    rows = {}
    for name, location in locations.items():
        levels = list(location.directories[:2])
        if not location.is_recursive or location.root not in nested_roots:
            levels = [directory_conditions[name]]
        elif len(levels) == 1 and (has_several_roots or _REPLICATE_NAME.fullmatch(levels[0])):
            levels.insert(0, location.root)
        if (
            len(levels) == 2
            and _REPLICATE_NAME.fullmatch(levels[0])
            and not _REPLICATE_NAME.fullmatch(levels[1])
        ):
            levels.reverse()
        if len(deep_roots) > 1 and location.is_recursive and len(location.directories) > 1:
            levels[1] = f"{location.root}/{levels[1]}"
        rows[name] = dict(zip(("condition", "replicate"), levels, strict=False))
    return rows


def _describe_gaps(assignment: DesignAssignment, uncovered: set[str]) -> None:
    conditions = assignment.conditions
    replicates = assignment.get_columns().get("replicate", {})
    gaps = {
        "The design gives no condition, and so no part in comparisons, to": [
            name for name in assignment.values if name not in conditions
        ],
        "The design does not cover": [name for name in conditions if name in uncovered],
        "The design gives no replicate to": [
            name for name in conditions if replicates and name not in replicates and name not in uncovered
        ],
    }
    assignment.notes[:0] = [
        f"{text} {format_count(len(names), 'image')}: {', '.join(names)}."
        for text, names in gaps.items()
        if names
    ]


def _merge_spellings(assignment: DesignAssignment) -> None:
    """Replace values that differ only in case or a final period by their most frequent spelling."""
    spellings: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for row in assignment.values.values():
        for column, value in row.items():
            spellings[column, _get_spelling_key(value)][value] += 1
    selected = {key: counts.most_common(1)[0][0] for key, counts in spellings.items()}
    for row in assignment.values.values():
        row.update({column: selected[column, _get_spelling_key(value)] for column, value in row.items()})
    assignment.notes += [
        f"In the column {key[0]}, the spellings {' and '.join(counts)} count as {selected[key]}."
        for key, counts in spellings.items()
        if len(counts) > 1
    ]


def _get_spelling_key(value: str) -> str:
    """Case is significant in a genotype such as AA, Aa or aa."""
    is_genotype = re.fullmatch(r"(([a-z])/?\2[ ;]?)+", value.lower())
    return value if is_genotype else normalise_name(value).removesuffix(".")
