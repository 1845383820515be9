"""The images among a batch's inputs, and their design before anything is segmented."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from napari_fedcell.errors import FedcellError
from napari_fedcell.io.readers import scene_names
from napari_fedcell.measurement.conditions import get_unique_directory_names
from napari_fedcell.measurement.design.assignment import DesignAssignment, assign_design
from napari_fedcell.measurement.design.channels import ChannelGroup
from napari_fedcell.measurement.design.discovery import ImageLocation, InputRoots
from napari_fedcell.measurement.design.storage import DesignRecord


def assign_input_design(
    record: DesignRecord, groups: Sequence[ChannelGroup], roots: InputRoots
) -> DesignAssignment:
    """The design of every scene of `groups`, by its path below the inputs."""
    condition_names = get_unique_directory_names(group.path.parent for group in groups)
    file_locations = [roots.locate_image(group.path, group.source.path) for group in groups]
    has_several_roots = len({location.root for location in file_locations}) > 1
    locations = {}
    conditions = {}
    for group, file_location in zip(groups, file_locations, strict=True):
        has_fields = bool(record.pattern or record.rows)
        for location in _locate_scenes(group.source.path, file_location) if has_fields else [file_location]:
            parts = [location.root] if has_several_roots else []
            parts += [*location.directories, "_".join(filter(None, [location.name, location.scene]))]
            locations["/".join(parts)] = location
            conditions["/".join(parts)] = condition_names[group.path.parent]
    return assign_design(record.model_copy(update={"locations": locations}), conditions)


def _locate_scenes(path: Path, location: ImageLocation) -> list[ImageLocation]:
    with suppress(FedcellError):  # reported when the file is processed
        if len(scenes := scene_names(path)) > 1:
            return [location.model_copy(update={"scene": scene}) for scene in scenes]
    return [location]
