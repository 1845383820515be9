"""Labels with their context, for one image and for many: what is exported and reported."""

import csv
import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import pandas as pd

from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import Channels, Image, Pixels
from napari_fedcell.image.labels import convert_to_labels
from napari_fedcell.io.provenance import InputFile, ProvenanceRecord
from napari_fedcell.io.tables import escape_csv_text, write_table
from napari_fedcell.measurement import ELONGATION_THRESHOLD
from napari_fedcell.measurement.conditions import (
    DEFAULT_MEASURE,
    check_comparable,
    choose_reference,
    find_cell_column,
    list_comparable_measures,
)
from napari_fedcell.measurement.morphology import filter_border_cells, measure_cells, summarise_cells
from napari_fedcell.measurement.tracks import (
    DEFAULT_TRACK_MEASURE,
    TRACK_MEASURES,
    TrackedLabels,
    describe_tracks,
    measure_tracks,
)
from napari_fedcell.utils.storage import back_up_file
from napari_fedcell.utils.text import format_count, format_name_list

# Design columns that identify or annotate an image, and so are not experimental factors.
_IDENTIFIER_COLUMN = re.compile(
    r"replicate|well|plate|row|col(umn)?|f|field|fov|s|site|pos(ition)?|tile|scene|i|n|idx|index|num(ber)?"
    r"|(\w+_)?id|(file_?)?name|file|rest|date|operator|(note|remark|comment)s?"
)
REMOVED_CELL_COLUMNS = ["image", "frame", "label", "condition", "reason"]
PER_FRAME_TEXT = ", counted once in each frame"


@dataclass(frozen=True, eq=False)
class ImageLabels:
    """One image's labels. `cells` is their table, if it has been made already."""

    name: str
    labels: Pixels
    axes: str = "YX"
    pixel_size: Mapping[str, float] = field(default_factory=dict)
    image: Image | None = None
    cells: pd.DataFrame | None = None
    elongation_threshold: float = ELONGATION_THRESHOLD
    include_border: bool = False
    methods_text: str = ""
    channels: Channels = ()
    """The channels of `image` that were segmented. Overlays show the first."""
    path: Path | None = None
    """The file that `labels` were read from."""
    is_prediction: bool = False
    """Whether nobody has reviewed `labels`. Exported annotations are then marked, and never trained on."""
    is_corrected: bool = False
    """Whether `labels` include edits from the image's project."""
    nuclei: Pixels | None = None
    """The labels of the nuclei, with the shape of `labels`."""
    frame_interval: float | None = None
    """The seconds between time points, if known."""
    tracks: TrackedLabels | None = None
    """If given, its repaired masks are measured, and not `labels`."""

    @property
    def frame_count(self) -> int:
        return self.labels.shape[0] if self.axes[0] == "T" else 1

    def compute_measurements(self) -> pd.DataFrame:
        cells = measure_cells(
            self.tracks.labels if self.tracks else self.labels,
            name=self.name,
            pixel_size=self.pixel_size,
            axes=self.axes,
            image=self.image,
            nuclei=self.nuclei,
            elongation_threshold=self.elongation_threshold,
            is_converted=self.tracks is not None,
        )
        if self.tracks:
            return self.tracks.add_track_columns(cells, self.pixel_size, self.frame_interval)
        return cells

    def compute_source_digests(self, record: ProvenanceRecord | None) -> str:
        """The digests of the image and the masks, for `Measurements.source_digests`."""
        if record:
            return f"{record.source_digest} {record.masks_digest}"
        image_paths = (self.image.channel_paths or [self.image.path]) if self.image else []
        return " ".join(InputFile(path).digest for path in (*image_paths, self.path) if path)


@dataclass(frozen=True, eq=False)
class Measurements:
    """The cells of any number of images.

    The dicts are keyed by image name. `label_loaders` read an image's labels again, so that they need not all
    be in memory. `failures` describe files that gave no cells, and `notes` are warnings.
    """

    cells: pd.DataFrame
    frame_counts: dict[str, int]
    conditions: dict[str, str] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    label_loaders: dict[str, Callable[[], ImageLabels]] = field(default_factory=dict)
    pixel_size: Mapping[str, float] = field(default_factory=dict)
    """Empty unless all images have the same."""
    elongation_threshold: float = ELONGATION_THRESHOLD
    include_border: bool = False
    methods_text: str = ""
    reference: str | None = None
    """The reference condition, if the user named one, directly or as the first input."""
    source_digests: dict[str, str] = field(default_factory=dict)
    """By image name: identifies the image and the masks, where they are files with a known digest."""
    removed_cells: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=REMOVED_CELL_COLUMNS))
    """The cells that filters and exclusions took out of `cells`, each with its `reason`."""
    design: dict[str, dict[str, str]] = field(default_factory=dict)
    """The design's columns other than the condition, such as `replicate` and `well`: text by image name."""

    @classmethod
    def from_image_labels(cls, result: ImageLabels) -> Self:
        result = replace(result, labels=convert_to_labels(result.labels, result.axes, result.name))
        return cls(
            result.compute_measurements() if result.cells is None else result.cells.assign(image=result.name),
            {result.name: result.frame_count},
            label_loaders={result.name: lambda: result},
            pixel_size=result.pixel_size,
            elongation_threshold=result.elongation_threshold,
            include_border=result.include_border,
            methods_text=result.methods_text,
            source_digests={result.name: repr((result.channels, result.is_prediction))},
        )

    @property
    def has_conditions(self) -> bool:
        return len(set(self.conditions.values())) > 1

    @property
    def has_tracks(self) -> bool:
        return "track_id" in self.cells

    @property
    def design_factors(self) -> tuple[str, ...]:
        """The design's columns that vary and are not identifiers, such as a dose: the second factors."""
        return tuple(
            column
            for column, values in self.design.items()
            if not _IDENTIFIER_COLUMN.fullmatch(column) and len(set(values.values())) > 1
        )

    def add_design(self, conditions: Mapping[str, str], columns: Mapping[str, Mapping[str, str]]) -> Self:
        """Add the design to the tables. A column with a measurement's name gets the prefix "design_"."""
        measured_columns = {*self.cells, *summarise_cells(self.cells.head(0))}
        design = {
            f"design_{column}" if column in measured_columns else column: self._select_images(values)
            for column, values in columns.items()
        }
        result = replace(self, conditions=self._select_images(conditions), design=design)
        return replace(result, cells=result._add_design_columns(self.cells))

    def _select_images(self, values: Mapping[str, str]) -> dict[str, str]:
        return {name: values[name] for name in self.frame_counts if name in values}

    def _add_design_columns(self, table: pd.DataFrame) -> pd.DataFrame:
        is_partial = 0 < len(self.conditions) < len(self.frame_counts)
        columns = {"condition": self.conditions} if self.has_conditions or self.design or is_partial else {}
        return table.assign(
            **{name: table["image"].map(values) for name, values in (columns | self.design).items()}
        )

    def describe_design(self) -> list[str]:
        """A line with each condition's numbers of images and replicates, if there is a design."""
        if not self.design:
            return []
        names = defaultdict(list)
        for name, condition in self.conditions.items():
            names[condition].append(name)
        replicates = self.design.get("replicate", {})
        descriptions = []
        for condition, image_names in names.items():
            replicate_count = len({replicates[name] for name in image_names if name in replicates})
            suffix = f" in {format_count(replicate_count, 'replicate')}" if replicate_count else ""
            descriptions.append(f"{condition} ({format_count(len(image_names), 'image')}{suffix})")
        return [f"Conditions: {format_name_list(descriptions, 12)}"]

    def get_reference(self) -> str | None:
        """The reference condition; None if there are no conditions to compare."""
        return choose_reference(self.conditions.values(), self.reference) if self.has_conditions else None

    def describe_reference(self) -> list[str]:
        return [f"Reference condition: {self.get_reference()}"] if self.has_conditions else []

    def describe_tracks(self) -> list[str]:
        return [describe_tracks(self.compute_tracks())] if self.has_tracks else []

    def get_default_measure(self) -> str:
        """The speed, if there are tracks with common units."""
        is_speed_comparable = (
            self.has_tracks and len(self.cells[["unit", "time_unit"]].drop_duplicates()) == 1
        )
        return DEFAULT_TRACK_MEASURE if is_speed_comparable else DEFAULT_MEASURE

    def choose_measure(self, requested: str | None, previous: str) -> str:
        """The column to compare by: `requested`, else `previous` if it exists, else the default."""
        summary, cells = self.get_compared_tables(requested or previous)
        is_available = previous in list_comparable_measures(summary) or find_cell_column(cells, previous)
        measure = requested or (previous if is_available else DEFAULT_MEASURE)
        check_comparable(summary, measure, cells)
        return measure

    def get_compared_tables(self, measure: str) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The summary and the cells that count. For `TRACK_MEASURES`, each track is one cell of frame 0."""
        summary = self.compute_summary()
        if not (self.has_tracks and measure in TRACK_MEASURES):
            return summary, filter_border_cells(self.cells, self.include_border)
        tracks = self.compute_tracks()
        units = tracks[["image", "unit", "time_unit"]].drop_duplicates("image")
        summary = summary[summary["frame"] == 0].drop(columns="unit").merge(units, "left", on="image")
        return summary, tracks.assign(frame=0, label=tracks["track_id"])

    def compute_digest(self) -> str:
        """A SHA-256 of everything that an export of these measurements shows."""
        digest = hashlib.sha256(pd.util.hash_pandas_object(self.cells, index=False).to_numpy().tobytes())
        context = (
            list(self.cells),
            self.frame_counts,
            self.conditions,
            self.design,
            self.get_reference(),
            self.source_digests,
            self.elongation_threshold,
            self.include_border,
            self.methods_text,
            self.failures,
            self.notes,
        )
        digest.update(ascii(context).encode())
        digest.update(pd.util.hash_pandas_object(self.removed_cells, index=False).to_numpy().tobytes())
        return digest.hexdigest()

    def remove_cells(self, reasons: pd.Series) -> Self:
        """Move cells to `removed_cells`. `reasons` has the index of `cells`, and null retains one."""
        reasons = reasons.dropna()
        if reasons.empty:
            return self
        removed = self.cells.loc[reasons.index, ["image", "frame", "label"]]
        removed = removed.assign(
            condition=removed["image"].map(lambda name: self.conditions.get(name, "")), reason=reasons
        )
        tables = [table for table in (self.removed_cells, removed) if len(table)]
        return replace(
            self,
            cells=self.cells.drop(index=reasons.index).reset_index(drop=True),
            removed_cells=pd.concat(tables, ignore_index=True),
        )

    def count_removed_cells(self) -> pd.DataFrame:
        """The number of removed `cells` for each `condition` and `reason`."""
        return (
            self.removed_cells.groupby(["condition", "reason"], sort=False).size().reset_index(name="cells")
        )

    def format_counts(self) -> str:
        cell_count = len(self.cells)
        image_count = len(self.frame_counts)
        frame_text = self.describe_frame_counting()
        return f"{format_count(cell_count, 'cell')} in {format_count(image_count, 'image')}{frame_text}."

    def describe_frame_counting(self) -> str:
        """A suffix for a number of cells, which is empty without time-lapses."""
        return PER_FRAME_TEXT if any(count > 1 for count in self.frame_counts.values()) else ""

    def compute_summary(self) -> pd.DataFrame:
        """A row for each image and frame, with its design."""
        table = summarise_cells(self.cells, self.frame_counts, include_border=self.include_border)
        return self._add_design_columns(table)

    def compute_tracks(self) -> pd.DataFrame:
        """A row for each track, with its design. It requires `has_tracks`."""
        return self._add_design_columns(measure_tracks(self.cells, self.include_border))

    def write_tables(self, output_directory: str | Path, prefix: str = "") -> list[Path]:
        """Write `cells.csv`, `summary.csv`, and any `tracks.csv` or `removed_cells.csv`."""
        paths = validate_table_paths(Path(output_directory), prefix)
        tables = [self.cells, self.compute_summary()]
        tracks_path = Path(output_directory) / f"{prefix}tracks.csv"
        if self.has_tracks:
            check_overwrite_allowed(tracks_path, b"drift_corrected_speed")
            paths.append(tracks_path)
            tables.append(self.compute_tracks())
        elif "drift_corrected_speed" in _read_column_names(tracks_path):  # it describes the previous cells
            back_up_file(tracks_path)
        for path, table in zip(paths, tables, strict=True):
            if _read_column_names(path) - {
                escape_csv_text(name) for name in table
            }:  # a user may have added columns
                back_up_file(path)
            write_table(path, table)
        removed_path = Path(output_directory) / f"{prefix}removed_cells.csv"
        if len(self.removed_cells):
            check_overwrite_allowed(removed_path, b"condition,reason")
            write_table(removed_path, self.removed_cells)
            return [*paths, removed_path]
        if _read_column_names(removed_path) == set(REMOVED_CELL_COLUMNS):
            removed_path.unlink()
        return paths


def _read_column_names(path: Path) -> set[str]:
    if not path.is_file():
        return set()
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        return set(next(csv.reader(file), ()))


def validate_table_paths(directory: Path, prefix: str = "") -> list[Path]:
    """The paths of the two tables. Raises FedcellError if another program's files are there."""
    paths = [directory / f"{prefix}cells.csv", directory / f"{prefix}summary.csv"]
    for path in paths:
        check_overwrite_allowed(path, b"spindle_index")
    return paths


def check_overwrite_allowed(path: Path, signature: bytes) -> None:
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if signature not in file.read(2**16):
                raise FedcellError(
                    f"{path} was not written by napari-fedcell, and the results would replace it. "
                    "Move it, or choose another output directory."
                )
