"""Each image with its labels drawn over it."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from napari_fedcell.measurement.export_context import ExportContext
from napari_fedcell.measurement.results import ImageLabels
from napari_fedcell.reporting.figures import encode_png, render_preview
from napari_fedcell.utils.storage import write_bytes

MAX_OVERLAY_SIZE_PIXELS = 4096


def export_overlay(context: ExportContext, result: ImageLabels, stem: str) -> Iterator[Path]:
    content = encode_png(render_preview(result, MAX_OVERLAY_SIZE_PIXELS))
    yield context.write_file(f"{stem}_overlay.png", partial(write_bytes, content=content))
