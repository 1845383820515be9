"""Annotations from which magicgui builds a widget for an API function.

They are strings and dicts, which magicgui resolves on use, so this imports neither it nor napari.
"""

from typing import TYPE_CHECKING, Any, Optional

if TYPE_CHECKING:
    ImageData = Any
    LabelsData = Any
    OptionalImageData = Any
    OptionalLabelsData = Any
else:
    ImageData = "napari.types.ImageData"
    LabelsData = "napari.types.LabelsData"
    OptionalImageData = Optional[ImageData]  # noqa: UP045  (a string has no `|`)
    OptionalLabelsData = Optional[LabelsData]  # noqa: UP045

_FIELDS_MODULE = "napari_fedcell.widgets.function_fields"

NO_FIELD = {"widget_type": "EmptyWidget", "visible": False, "gui_only": True}
TEXT_FIELD = {"widget_type": f"{_FIELDS_MODULE}.TextField"}
NUMBERS_FIELD = {"widget_type": f"{_FIELDS_MODULE}.NumbersField"}
MODEL_FIELD = {"widget_type": f"{_FIELDS_MODULE}.ModelField"}
