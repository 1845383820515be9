"""Each image's labels, in the formats that can be read back as annotations."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from napari_fedcell.image.image import Pixels
from napari_fedcell.io.cellpose_seg import write_cellpose_seg
from napari_fedcell.io.geojson import write_geojson
from napari_fedcell.io.masks import write_masks
from napari_fedcell.io.provenance import read_provenance
from napari_fedcell.io.rois import write_rois
from napari_fedcell.io.tracks import TRACKS_SUFFIX
from napari_fedcell.measurement.export_context import ExportContext
from napari_fedcell.measurement.manifest import ANNOTATION_SUFFIXES
from napari_fedcell.measurement.results import ImageLabels


def export_labels(context: ExportContext, result: ImageLabels, stem: str) -> Iterator[Path]:
    def write_file(path: Path, labels: Pixels = result.labels) -> None:
        write_masks(
            path,
            labels,
            axes=result.axes,
            pixel_size=result.pixel_size,
            frame_interval=result.frame_interval,
            is_prediction=result.is_prediction,
        )

    yield from _write_annotation(context, result, stem, write_file, can_replace_input=True)
    if result.tracks and context.prefix:  # the commands write this file while they track
        yield context.write_file(stem + TRACKS_SUFFIX, partial(write_file, labels=result.tracks.labels))


def export_rois(context: ExportContext, result: ImageLabels, stem: str) -> Iterator[Path]:
    def write_file(path: Path) -> None:
        write_rois(path, result.labels, result.axes, is_prediction=result.is_prediction)

    return _write_annotation(context, result, stem, write_file)


def export_geojson(context: ExportContext, result: ImageLabels, stem: str) -> Iterator[Path]:
    def write_file(path: Path) -> None:
        write_geojson(path, result.labels, result.cells, result.axes, is_prediction=result.is_prediction)

    return _write_annotation(context, result, stem, write_file)


def export_cellpose(context: ExportContext, result: ImageLabels, stem: str) -> Iterator[Path]:
    def write_file(path: Path) -> None:
        write_cellpose_seg(path, result.labels, result.axes, result.image, is_prediction=result.is_prediction)

    return _write_annotation(context, result, stem, write_file)


def _write_annotation(
    context: ExportContext,
    result: ImageLabels,
    stem: str,
    write: Callable[[Path], None],
    *,
    can_replace_input: bool = False,
) -> Iterator[Path]:
    """Write the file, unless that would replace the measured input or, unrequested, a user's file."""
    manifest = context.manifest
    file_name = stem + ANNOTATION_SUFFIXES[context.format_name]
    path = manifest.directory / file_name
    is_input = result.path is not None and path.resolve() == result.path.resolve()
    if is_input:
        is_allowed = context.is_requested and can_replace_input
    else:
        is_allowed = context.is_requested or not path.exists() or manifest.is_unmodified(path)
    if is_allowed:
        yield context.write_file(file_name, write)
    if is_input or read_provenance(path):  # primary data, which is never stale
        manifest.remove_entry(path)
