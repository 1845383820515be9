"""The design of mask files: from the options, or as the batch that wrote them stored it."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from napari_fedcell.io.file_names import get_image_name
from napari_fedcell.io.provenance import read_provenance_records, read_reference_directory
from napari_fedcell.measurement.conditions import (
    find_named_reference,
    get_natural_key,
    get_unique_directory_names,
)
from napari_fedcell.measurement.design.assignment import (
    DesignAssignment,
    DesignNote,
    assign_design,
    check_coverage,
)
from napari_fedcell.measurement.design.channels import describe_separate_channels
from napari_fedcell.measurement.design.discovery import ImageLocation, InputRoots
from napari_fedcell.measurement.design.storage import DesignRecord
from napari_fedcell.measurement.mask_discovery import create_mask_files, find_mask_paths
from napari_fedcell.measurement.mask_sources import MaskFile


@dataclass(frozen=True)
class MaskDesign:
    """`files` are in table order. `reference` is the first input's condition, or else the stored one."""

    files: list[MaskFile]
    assignment: DesignAssignment
    reference: str | None


def resolve_mask_design(
    inputs: list[Path],
    failures: list[str],
    *,
    recursive: bool = False,
    pattern: str | None = None,
    design: str | Path | None = None,
    group_files: Callable[[list[MaskFile]], list[MaskFile]] = list,
) -> MaskDesign:
    """Find the masks among `inputs` and their design. An input without masks is appended to `failures`."""
    options = DesignRecord().apply_options(pattern, design)
    recursive = recursive or options.needs_recursion()
    paths = find_mask_paths(inputs, failures, recursive=recursive)
    directories = _assign_condition_directories(group_files(create_mask_files(paths, options.get_pattern())))
    condition_names = get_unique_directory_names(directories.values())
    stored = {parent: DesignRecord.load_directory(parent) for parent in {path.parent for path in paths}}
    roots = InputRoots(inputs, recursive=recursive)
    # Masks that share a pattern and a table are resolved together, so that only unused rows are reported.
    keys = {parent: _get_options_key(record, pattern, design) for parent, record in stored.items()}
    files_by_key = defaultdict(list)
    for file in directories:
        files_by_key[keys[file.path.parent]].append(file)
    assignment = DesignAssignment()
    for files in files_by_key.values():
        previous = stored[files[0].path.parent]
        record = DesignRecord(
            pattern=previous.pattern if pattern is None else options.pattern,
            rows=previous.rows if design is None else options.rows,
            locations={file.name: _locate_masks(file, stored[file.path.parent], roots) for file in files},
        )
        partial = assign_design(record, {file.name: condition_names[directories[file]] for file in files})
        if options.is_active:
            check_coverage(record, partial)
        assignment.values.update(partial.values)
        channel_notes = describe_separate_channels(map(_get_source_path, files), record.get_pattern())
        assignment.notes += map(DesignNote, [*partial.notes, *channel_notes])
    return MaskDesign(list(directories), assignment, _find_reference(inputs, directories, assignment, stored))


def store_design_options(
    directory: Path, pattern: str | None, design: str | Path | None, reference: str | None
) -> None:
    """Make the options of `measure` those of the batch in `directory`, so that its tables keep them."""
    if (pattern is not None or design is not None or reference) and read_provenance_records(directory):
        record = DesignRecord.load_directory(directory).apply_options(pattern, design)
        record.reference = reference or record.reference
        record.save_directory(directory)


def _get_options_key(record: DesignRecord, pattern: str | None, design: str | Path | None) -> str:
    return repr((record.pattern if pattern is None else "", record.rows if design is None else []))


def _get_source_path(file: MaskFile) -> Path:
    return (
        Path(file.provenance.source)
        if file.provenance
        else file.path.with_name(f"{get_image_name(file.path)}.tif")
    )


def _locate_masks(file: MaskFile, stored: DesignRecord, roots: InputRoots) -> ImageLocation:
    """A batch's masks have their image's location, unless only their own directories state a design."""
    location = roots.locate_image(file.path, file.channel_source.path if file.channel_source else None)
    if file.provenance:
        source_location = stored.get_location(file.provenance.name, file.provenance.source)
        is_nested = location.is_recursive and bool(location.directories)
        location = location if is_nested and not source_location.is_recursive else source_location
    return location.model_copy(update={"name": Path(file.name).name}) if file.frames else location


def _assign_condition_directories(files: list[MaskFile]) -> dict[MaskFile, Path]:
    """Each mask's directory; or, within one directory of a batch's results, that of its image."""
    source_directories = {file: Path(file.provenance.source).parent for file in files if file.provenance}
    if len({file.path.parent for file in files}) > 1 or len(set(source_directories.values())) < 2:
        return {file: file.path.parent for file in files}
    directories = {file: source_directories.get(file, file.path.parent) for file in files}
    return dict(sorted(directories.items(), key=lambda item: get_natural_key(item[1])))


def _find_reference(
    inputs: list[Path],
    directories: dict[MaskFile, Path],
    assignment: DesignAssignment,
    stored: dict[Path, DesignRecord],
) -> str | None:
    """The condition of the first input, or else the reference of the batch that wrote all the masks."""
    conditions = assignment.conditions
    file_conditions = {file: conditions[file.name] for file in directories if file.name in conditions}
    reference = find_named_reference(inputs, {file.path: name for file, name in file_conditions.items()})
    if reference or len(stored) != 1:
        return reference
    ((masks_directory, record),) = stored.items()
    if record.is_active or record.reference in conditions.values():
        return record.reference
    reference_directory = read_reference_directory(masks_directory)
    names = {name for file, name in file_conditions.items() if directories[file] == reference_directory}
    return names.pop() if len(names) == 1 else None
