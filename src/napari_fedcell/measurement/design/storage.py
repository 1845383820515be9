"""The design options, as a batch stores them with its masks."""

from pathlib import Path
from typing import Self

from pydantic import Field

from napari_fedcell.io.provenance import STATE_DIRECTORY_NAME
from napari_fedcell.measurement.design.discovery import ImageLocation, InputRoots
from napari_fedcell.measurement.design.pattern import PathPattern, parse_pattern
from napari_fedcell.measurement.design.table import DesignRow, read_design_table
from napari_fedcell.utils.storage import VersionedRecord

_FILE_NAME = "design.json"


class DesignRecord(VersionedRecord):
    """`rows` are a copy of the design file, and `locations` are keyed by image name."""

    pattern: str = ""
    rows: list[DesignRow] = Field(default_factory=list)
    reference: str | None = None
    locations: dict[str, ImageLocation] = Field(default_factory=dict)

    @classmethod
    def load_directory(cls, directory: Path) -> Self:
        """The stored design of a batch's output directory; an empty one if there is none."""
        path = directory / STATE_DIRECTORY_NAME / _FILE_NAME
        return cls.read_json(path) if path.is_file() else cls()

    def save_directory(self, directory: Path) -> None:
        self.write_json(directory / STATE_DIRECTORY_NAME / _FILE_NAME)

    @property
    def is_active(self) -> bool:
        """False if the design is only that each directory is a condition."""
        return bool(self.pattern or self.rows) or any(item.is_recursive for item in self.locations.values())

    def get_location(self, name: str, source: str) -> ImageLocation:
        """The stored location of an image, or else that of its `source` file as an input of its own."""
        return self.locations.get(name) or InputRoots([], recursive=False).locate_image(Path(source))

    def set_location(self, name: str, location: ImageLocation) -> None:
        """An image that is processed again without `recursive` keeps the directories of its design."""
        if location.is_recursive or name not in self.locations or not self.locations[name].is_recursive:
            self.locations[name] = location

    def get_pattern(self) -> PathPattern | None:
        return parse_pattern(self.pattern) if self.pattern else None

    def needs_recursion(self) -> bool:
        pattern = self.get_pattern()
        return pattern is not None and pattern.directory_count > 0

    def apply_options(self, pattern: str | None, design: str | Path | None) -> Self:
        """A validated copy with the options that are not None. An empty option removes the stored one."""
        record = self.model_copy(update={"locations": dict(self.locations)})
        if pattern is not None:
            record.pattern = pattern
        if design is not None:
            record.rows = read_design_table(Path(design)) if design else []
        record.get_pattern()
        return record
