"""The magicgui fields of the API functions. magicgui imports this module by the names in `gui_hints`."""

from typing import Any

from magicgui import register_type
from magicgui.type_map import type2callback
from magicgui.widgets import ComboBox, FunctionGui, LineEdit
from napari.types import LabelsData

from napari_fedcell.api import TrackResult
from napari_fedcell.errors import FedcellError
from napari_fedcell.models import store


class TextField(LineEdit):
    """A line edit whose value is the parameter's default while it is blank."""

    def __init__(self, value: Any = None, **options: Any) -> None:
        self._default = value
        super().__init__(value=value or "", **options)

    def get_value(self) -> Any:
        text = super().get_value().strip()
        return self._parse_text(text) if text else self._default

    def _parse_text(self, text: str) -> Any:
        return text


class NumbersField(TextField):
    """One number, or several that are separated by spaces."""

    def _parse_text(self, text: str) -> float | list[float]:
        try:
            numbers = [float(part) for part in text.split()]
        except ValueError:
            raise FedcellError(
                f"{self.name} must be numbers that are separated by spaces, such as 0.65, not '{text}'."
            ) from None
        return numbers[0] if len(numbers) == 1 else numbers


class ModelField(ComboBox):
    """The installed cell models, with the default one selected."""

    def __init__(self, value: str | None = None, **options: Any) -> None:
        options["nullable"] = False
        super().__init__(value=value or store.get_default_model_name(), choices=_list_model_names, **options)


def _list_model_names(field: ComboBox) -> list[str]:
    return [model.name for model in store.list_models() if model.is_for_cells]


def _add_tracked_labels(gui: FunctionGui, result: TrackResult, return_type: type) -> None:
    for add_layer in type2callback(LabelsData):
        add_layer(gui, result.labels, LabelsData)


register_type(TrackResult, return_callback=_add_tracked_labels)
