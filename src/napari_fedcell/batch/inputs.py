"""The inputs of a batch: its images with their channel files, and their validated design."""

from dataclasses import dataclass
from pathlib import Path

from napari_fedcell.batch.output_directory import OutputDirectory
from napari_fedcell.batch.run_record import FailureRecord
from napari_fedcell.errors import FedcellError
from napari_fedcell.io.file_names import is_plain_directory
from napari_fedcell.io.provenance import InputFile, read_provenance_records
from napari_fedcell.measurement.conditions import choose_reference, get_unique_directory_names
from napari_fedcell.measurement.design.assignment import assign_design, check_coverage
from napari_fedcell.measurement.design.channels import (
    ChannelGroup,
    describe_joined_channels,
    describe_separate_channels,
    group_channel_files,
)
from napari_fedcell.measurement.design.discovery import InputRoots, find_image_paths
from napari_fedcell.measurement.design.images import assign_input_design
from napari_fedcell.measurement.design.storage import DesignRecord
from napari_fedcell.utils.text import escape_surrogates


@dataclass
class BatchInputs:
    paths: list[Path]
    groups: list[ChannelGroup]
    roots: InputRoots
    design: DesignRecord
    failures: list[FailureRecord]
    notes: list[str]

    def restore_separate_channels(self, output_directory: OutputDirectory) -> None:
        """Resume a batch that segmented each channel file alone, unless a pattern asks to join them."""
        pattern = self.design.get_pattern()
        is_explicit = pattern is not None and "channel" in pattern.fields
        if not is_explicit and any(output_directory.has_channel_masks(group.source) for group in self.groups):
            self.groups = [ChannelGroup(path, InputFile(path)) for path in self.paths]
            self.notes = describe_separate_channels(self.paths, pattern)


def find_batch_inputs(
    inputs: list[Path],
    output_directory: Path,
    *,
    recursive: bool,
    pattern: str | None,
    design: str | Path | None,
    reference: str | None,
) -> BatchInputs:
    """Raise FedcellError if there is no image, or the design or `reference` fits none.

    `pattern` and `design` default to those that are stored in `output_directory`.
    """
    record = DesignRecord.load_directory(output_directory).apply_options(pattern, design)
    recursive = recursive or record.needs_recursion()
    paths = find_image_paths(inputs, recursive=recursive)
    if not paths:
        advice = "" if recursive else " Subdirectories are not searched without --recursive."
        raise FedcellError(f"There are no images in {', '.join(map(str, inputs))}.{advice}")
    groups = group_channel_files(paths, record.get_pattern())
    roots = InputRoots(inputs, recursive=recursive)
    if record.pattern or record.rows or reference:
        assignment = assign_input_design(record, groups, roots)
        if pattern or design:
            check_coverage(record, assignment)
        if reference:
            previous_conditions = _list_previous_conditions(record, paths, output_directory)
            choose_reference([*assignment.conditions.values(), *previous_conditions], reference)
    failures = _list_empty_directories(inputs, recursive)
    return BatchInputs(paths, groups, roots, record, failures, describe_joined_channels(groups))


def _list_previous_conditions(record: DesignRecord, paths: list[Path], output_directory: Path) -> list[str]:
    """The conditions of the masks that are in `output_directory` already."""
    sources = {item.name: Path(item.source) for item in read_provenance_records(output_directory)}
    directory_names = get_unique_directory_names(path.parent for path in [*sources.values(), *paths])
    conditions = {name: directory_names[path.parent] for name, path in sources.items()}
    if sources and not record.is_active:  # new directories can lengthen the names of all
        return list(directory_names.values())
    return list(assign_design(record, conditions).conditions.values())


def _list_empty_directories(inputs: list[Path], recursive: bool) -> list[FailureRecord]:
    names = [
        escape_surrogates(path)
        for path in inputs
        if is_plain_directory(path) and not find_image_paths([path], recursive=recursive)
    ]
    return [FailureRecord(source=name, message=f"There are no images in {name}.") for name in names]
