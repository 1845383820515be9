"""The registry of export formats, and the dispatch to their writers.

The commands' help lists the formats, so this module imports nothing heavy until `export` runs.
"""

import pkgutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from napari_fedcell.errors import FedcellError
from napari_fedcell.utils.progress import Progress, ProgressCallback, ignore_progress

if TYPE_CHECKING:
    from napari_fedcell.io.backup import Backup
    from napari_fedcell.measurement.export_context import ExportContext
    from napari_fedcell.measurement.results import ImageLabels, Measurements


@dataclass(frozen=True)
class ExportFormat:
    """An export format.

    Attributes
    ----------
    name
        The value of `--export`, in lower case. Manifests store it.
    title
        The entry in the panels' Export menu.
    writer
        "module:function", imported on first use. The function takes an `ExportContext`, writes with its
        `write_file`, and returns or yields the paths.
    is_per_image
        Whether the writer is called for each image, with its `ImageLabels` and its file stem as further
        arguments.
    needs_tracks
        Whether the format is offered only for tracked cells.
    """

    name: str
    title: str
    writer: str
    is_per_image: bool = False
    needs_tracks: bool = False

    def load_writer(self) -> Callable[..., Iterable[Path]]:
        writer: Callable[..., Iterable[Path]] = pkgutil.resolve_name(self.writer)
        return writer


EXPORT_FORMATS: dict[str, ExportFormat] = {}


def register_format(
    name: str, title: str, writer: str, *, is_per_image: bool = False, needs_tracks: bool = False
) -> None:
    """Add a format to `export`, the commands and the panels. `ExportFormat` describes the parameters."""
    if name in EXPORT_FORMATS:
        raise ValueError(f"The export format {name!r} is already registered.")
    EXPORT_FORMATS[name] = ExportFormat(name, title, writer, is_per_image, needs_tracks)


_PACKAGE = "napari_fedcell.reporting.exporters"
register_format(
    "labels", "Label TIFF, with its calibration", f"{_PACKAGE}.annotations:export_labels", is_per_image=True
)
register_format("csv", "Tables as CSV", f"{_PACKAGE}.tables:export_csv")
register_format("statistics", "Comparison of conditions as CSV", f"{_PACKAGE}.tables:export_statistics")
register_format("xlsx", "Tables as an Excel workbook", f"{_PACKAGE}.tables:export_workbook")
register_format("rois", "ImageJ ROIs", f"{_PACKAGE}.annotations:export_rois", is_per_image=True)
register_format("geojson", "GeoJSON for QuPath", f"{_PACKAGE}.annotations:export_geojson", is_per_image=True)
register_format("cellpose", "Cellpose _seg.npy", f"{_PACKAGE}.annotations:export_cellpose", is_per_image=True)
register_format("overlay", "Coloured overlay (PNG)", f"{_PACKAGE}.overlay:export_overlay", is_per_image=True)
register_format("figures", "Figures as PNG, SVG and PDF", f"{_PACKAGE}.documents:export_figures")
register_format("report", "HTML report", f"{_PACKAGE}.documents:export_report")
register_format("methods", "Methods paragraph", f"{_PACKAGE}.documents:export_methods")
register_format(
    "ctc",
    "Tracks for the Cell Tracking Challenge",
    f"{_PACKAGE}.tracks:export_ctc",
    is_per_image=True,
    needs_tracks=True,
)
register_format(
    "geff", "Tracks as GEFF", f"{_PACKAGE}.tracks:export_geff", is_per_image=True, needs_tracks=True
)

_EXPLICIT_FORMATS = frozenset({"cellpose"})
"""Not part of "all": a `_seg.npy` is uncompressed, and cannot hold a time-lapse."""
COMPARISON_FORMATS = frozenset({"statistics", "figures", "methods"})
"""What the commands and batches write by default if there are several conditions."""


def format_export_help(*excluded_names: str) -> str:
    """The help of `--export`, for a command that always writes `excluded_names`."""
    names = [name for name in EXPORT_FORMATS if name not in excluded_names]
    return f"Also write these, separated by commas: {', '.join(names)}, or all."


def list_formats(*, has_tracks: bool) -> list[ExportFormat]:
    return [entry for entry in EXPORT_FORMATS.values() if has_tracks or not entry.needs_tracks]


def validate_formats(formats: Iterable[str], *, has_tracks: bool = False) -> set[str]:
    names = {name.strip().lower() for name in formats} - {""}
    unknown_names = names - {*EXPORT_FORMATS, "all"}
    if unknown_names:
        raise FedcellError(
            f"Cannot export as '{min(unknown_names)}'. Choose from: {', '.join(EXPORT_FORMATS)}, all."
        )
    available_names = {entry.name for entry in list_formats(has_tracks=has_tracks)}
    if track_names := names - {*available_names, "all"}:
        raise FedcellError(
            f"Cannot export as '{min(track_names)}' without tracks. Use 'fedcell track' or 'segment --track'."
        )
    return (available_names - _EXPLICIT_FORMATS) | (names - {"all"}) if "all" in names else names


def export(
    subject: "ImageLabels | Measurements",
    out: str | Path,
    formats: Iterable[str],
    progress: ProgressCallback = ignore_progress,
    *,
    compare_by: str | None = None,
    replicate: str | None = None,
    group_by: str | None = None,
    backup: "Backup | None" = None,
) -> list[Path]:
    """Write results in the requested formats, and rebuild the stale exports in the directory.

    Parameters
    ----------
    subject
        One image's labels, whose name then prefixes the tables and figures, or many images' measurements.
    out
        The output directory.
    formats
        Names from `EXPORT_FORMATS`, or "all".
    progress
        Receives progress events, and may raise `Cancelled`.
    compare_by
        The column by which conditions are compared. By default, the one last used in `out`.
    replicate, group_by
        As `--replicate` and `--group-by`. By default, the values last used in `out`.
    backup
        Receives the files that are replaced. By default, a new one.

    Returns
    -------
    list of Path
        The files that were written.
    """
    from napari_fedcell.measurement.export_context import ExportContext, sanitise_file_name
    from napari_fedcell.measurement.manifest import ExportManifest
    from napari_fedcell.measurement.results import ImageLabels, Measurements, validate_table_paths

    requested = validate_formats(formats, has_tracks=True)
    measurements = Measurements.from_image_labels(subject) if isinstance(subject, ImageLabels) else subject
    requested &= {entry.name for entry in list_formats(has_tracks=measurements.has_tracks)}
    prefix = f"{sanitise_file_name(subject.name)}_" if isinstance(subject, ImageLabels) else ""
    manifest = ExportManifest(Path(out), prefix, backup)
    if "csv" in requested:
        validate_table_paths(manifest.directory, manifest.prefix)
        requested |= {"statistics"} if measurements.has_conditions else set()
    candidates = requested | manifest.get_stale_formats()
    is_compared = any(not EXPORT_FORMATS[name].is_per_image for name in candidates & EXPORT_FORMATS.keys())
    if measurements.has_conditions and is_compared:
        manifest.update_comparison(measurements, compare_by, replicate, group_by)
    record = manifest.record
    manifest.input_digest = (
        f"{measurements.compute_digest()} {record.compare_by} {record.replicate} {record.group_by}"
    )
    selected = requested | manifest.get_stale_formats()
    contexts = [
        ExportContext(name, measurements, manifest, is_requested=name in requested)
        for name in EXPORT_FORMATS
        if name in selected
    ]
    is_complete = False
    try:
        paths = list(_run_writers(contexts, progress))
        is_complete = True
    finally:
        manifest.back_up_stale_files(remove_entries=is_complete)
        if selected:
            manifest.save()
    return paths


def _run_writers(contexts: list["ExportContext"], progress: ProgressCallback) -> Iterator[Path]:
    per_image = [context for context in contexts if EXPORT_FORMATS[context.format_name].is_per_image]
    # The CSV tables come first, so that they exist even if another format fails.
    for context in contexts:
        if context.format_name == "csv":
            yield from EXPORT_FORMATS["csv"].load_writer()(context)
    if per_image:
        for image_labels, stem in per_image[0].iter_images(progress):  # each image is read once
            for context in per_image:
                yield from EXPORT_FORMATS[context.format_name].load_writer()(context, image_labels, stem)
    for context in contexts:
        if context.format_name != "csv" and context not in per_image:
            for path in EXPORT_FORMATS[context.format_name].load_writer()(context):
                yield path
                progress(Progress(0, 0, f"Wrote {path.name}"))
