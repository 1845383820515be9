"""What the figures of a comparison share: colours, and text that is never interpreted."""

import re
import textwrap
from typing import Any

from matplotlib.figure import Figure

from napari_fedcell.analysis.comparison import ConditionComparison
from napari_fedcell.utils.text import sanitise_text

REFERENCE_COLOUR = "#777777"
# Paul Tol's "muted" scheme, which is distinguishable with any common colour blindness.
CONDITION_COLOURS = (
    *("#cc6677", "#332288", "#44aa99", "#ddcc77", "#882255"),
    *("#88ccee", "#117733", "#999933", "#aa4499"),
)
FONT_SIZE = 8
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False, "fontsize": FONT_SIZE}
SMALL_TEXT: dict[str, Any] = PLAIN_TEXT | {"fontsize": 6.5}


def assign_condition_colours(comparison: ConditionComparison) -> dict[str, str]:
    """Grey for the reference. If the colours do not suffice, all other conditions have the first."""
    names = sorted(set(comparison.table["condition"]) - {comparison.reference})
    colours = (
        CONDITION_COLOURS if len(names) <= len(CONDITION_COLOURS) else CONDITION_COLOURS[:1] * len(names)
    )
    return {comparison.reference: REFERENCE_COLOUR} | dict(zip(names, colours, strict=False))


def add_caption(figure: Figure, text: str) -> None:
    lines = textwrap.fill(text, int(18 * figure.get_figwidth()), break_on_hyphens=False)
    figure.supxlabel(lines, color="0.3", **SMALL_TEXT)


def wrap_name(name: str, line_length: int, max_length: int = 120) -> str:
    """A printable name, wrapped into lines that break after its separators where it has any."""
    pattern = rf".{{1,{line_length}}}$|.{{1,{line_length}}}[ _/-]|.{{1,{line_length}}}"
    return "\n".join(line.strip() for line in re.findall(pattern, shorten_name(name, max_length)))


def shorten_name(name: str, max_length: int) -> str:
    """A printable name, with an ellipsis in its middle if it is longer than `max_length`."""
    name = sanitise_text(name, len(name))
    half = max_length // 2
    return name if len(name) <= max_length else f"{name[: half - 1]}…{name[-half:]}"
