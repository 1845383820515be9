"""A report as one HTML file, which needs no other file and no network."""

import base64
import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jinja2
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from napari_fedcell import __version__
from napari_fedcell.reporting.figures import encode_figure, encode_png
from napari_fedcell.utils.storage import write_bytes

MAX_TABLE_ROWS = 1000


@dataclass(frozen=True, eq=False)
class ReportImage:
    """An RGB array or a figure, with its caption."""

    caption: str
    content: np.ndarray | Figure
    is_wide: bool = False

    def to_data_url(self) -> str:
        if isinstance(self.content, Figure):
            media_subtype = "svg+xml"
            content = encode_figure(self.content, "svg")
        else:
            media_subtype = "png"
            content = encode_png(self.content)
        return f"data:image/{media_subtype};base64,{base64.b64encode(content).decode()}"


@dataclass(frozen=True, eq=False)
class ReportSection:
    """A heading with any of plain text, images and a table, in that order."""

    title: str
    text: str = ""
    images: Sequence[ReportImage] = ()
    table: pd.DataFrame | None = None
    formats: Mapping[str, str] = field(default_factory=dict)
    """Format specifications by column. Other floats get three significant digits."""


def write_report(path: str | Path, title: str, sections: Sequence[ReportSection]) -> None:
    """Write the page. All text is escaped, never interpreted as markup."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""), autoescape=True, trim_blocks=True
    )
    templates.filters["format_value"] = _format_value
    page = templates.get_template("report.html.jinja").render(
        title=title,
        sections=sections,
        max_rows=MAX_TABLE_ROWS,
        version=__version__,
        today=datetime.date.today(),
    )
    write_bytes(Path(path), page.encode(errors="replace"))


def _format_value(value: object, specification: str | None) -> object:
    if pd.isna(value):
        return ""
    if specification:
        return format(value, specification)
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}"
    return value
