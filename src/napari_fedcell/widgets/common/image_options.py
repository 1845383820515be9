"""Controls for the network's input: axes, channels and cell diameter."""

from collections.abc import Sequence
from typing import Literal

from qtpy.QtCore import Signal
from qtpy.QtWidgets import QDoubleSpinBox, QLabel, QWidget

from napari_fedcell.image.image import Channels, Image
from napari_fedcell.segmentation.settings import MAX_DIAMETER_PIXELS, MIN_DIAMETER_PIXELS
from napari_fedcell.widgets.common import controls
from napari_fedcell.widgets.common.layer_image import has_ambiguous_axes

AXIS_LABELS = {"T": "time", "Z": "depth", "C": "channels", "S": "colour"}
LAYER_PREFIX = "layer:"
INITIAL_DIAMETER_PIXELS = 30
COMMON_AXIS_ORDERS = {
    3: ("ZYX", "TYX", "CYX", "YXC", "YXS"),
    4: ("ZCYX", "TCYX", "TZYX", "CZYX", "CTYX", "ZYXC", "TYXC", "ZYXS", "TYXS"),
    5: ("TZCYX", "TCZYX", "TZYXC", "TZYXS"),
}


class ImageOptions(QWidget):
    """Shows only the rows that apply to the image: none for a 2D greyscale image."""

    axes_selected = Signal(str)
    channels_selected = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.axes_box = controls.create_combo_box(
            "What each dimension of the image is. Change it if it is wrong."
        )
        self.axes_box.activated.connect(self._emit_selected_axes)
        self.cell_box = controls.create_combo_box("The channel that shows the whole cells")
        self.nucleus_box = controls.create_combo_box(
            "A channel that shows the nuclei helps to tell cells apart"
        )
        for box in (self.cell_box, self.nucleus_box):
            box.activated.connect(self.channels_selected)
        self._axes_row = controls.create_column(
            QWidget(), controls.create_row(QLabel("Axes"), self.axes_box, stretch=1)
        )
        channels = controls.create_row(
            QLabel("Cells"), self.cell_box, QLabel("Nuclei"), self.nucleus_box, stretch=1
        )
        channels.setStretch(3, 1)
        self._channel_row = controls.create_column(QWidget(), channels)
        controls.create_column(self, self._axes_row, self._channel_row)
        self.show_image(None)

    @property
    def channels(self) -> Channels:
        cell = self.cell_box.currentData()
        nucleus = self.nucleus_box.currentData()
        if nucleus is None or self.nucleus_layer:
            return () if cell is None else (cell,)
        return (self.cell_box.itemData(1) if cell is None else cell, nucleus)

    @property
    def nucleus_layer(self) -> str | None:
        """The name of the layer selected as the nucleus channel, if any."""
        selected = self.nucleus_box.currentData()
        return selected.removeprefix(LAYER_PREFIX) if str(selected).startswith(LAYER_PREFIX) else None

    def show_image(
        self, image: Image | None, channels: Channels | None = None, other_layers: Sequence[str] = ()
    ) -> None:
        """List the axes and channels of `image`. The channel selection is preserved where possible."""
        selected = (self.cell_box.currentData(), self.nucleus_box.currentData())
        cell, nucleus = selected if channels is None else (*channels, None, None)[:2]
        names = image.channel_labels if image and len(image.channel_labels) > 1 else ()
        # Prefer names to indices, because the channel order can differ between files.
        is_named = bool(image and image.channel_names)
        options = {name: name if is_named else index for index, name in enumerate(names)}
        cell, nucleus = (_resolve_channel(channel, list(options.values())) for channel in (cell, nucleus))
        layer_options = {} if names else {name: LAYER_PREFIX + name for name in other_layers}
        controls.set_combo_items(self.cell_box, {"automatic": None} | options, cell)
        controls.set_combo_items(self.nucleus_box, {"none": None} | options | layer_options, nucleus)
        is_plain_rgb = image is not None and image.axes == "YXS" and not image.axes_guessed
        has_axes = image is not None and len(image.axes) > 2 and not is_plain_rgb
        if image and has_axes:
            self._show_axis_orders(image)
        self._channel_row.setVisible(bool(options or layer_options))
        self._axes_row.setVisible(has_axes)
        self.setVisible(has_axes or bool(options or layer_options))

    def _show_axis_orders(self, image: Image) -> None:
        shape = image.data.shape
        axis_orders = [
            axes for axes in COMMON_AXIS_ORDERS.get(len(shape), ()) if "S" not in axes or shape[-1] in (3, 4)
        ]
        options: dict[str, str | None] = (
            {"Choose what the planes are…": None} if has_ambiguous_axes(image) else {}
        )
        for axes in dict.fromkeys([image.axes, *axis_orders]):
            parts = [
                f"{size} {AXIS_LABELS[axis]}"
                for axis, size in zip(axes, shape, strict=True)
                if axis in AXIS_LABELS
            ]
            suffix = " (a guess)" if axes == image.axes and image.axes_guessed else ""
            options[f"{axes}{suffix}: {', '.join(parts)}"] = axes
        controls.set_combo_items(self.axes_box, options, None if has_ambiguous_axes(image) else image.axes)

    def _emit_selected_axes(self) -> None:
        if axes := self.axes_box.currentData():
            self.axes_selected.emit(axes)


def _resolve_channel(channel: int | str | None, available: list[int | str]) -> int | str | None:
    return available[channel] if isinstance(channel, int) and channel < len(available) else channel


class DiameterBox(QDoubleSpinBox):
    """A cell diameter in pixels. The value 0 means automatic, and displays the estimate."""

    estimate_changed = Signal()

    def __init__(self) -> None:
        super().__init__(minimum=0, maximum=MAX_DIAMETER_PIXELS, decimals=1, suffix=" px", singleStep=5)
        self.setToolTip("How wide a typical cell is. Type 0 to estimate it.")
        self.setKeyboardTracking(False)
        self.show_estimate(None)

    @property
    def diameter(self) -> float | Literal["auto"]:
        return max(MIN_DIAMETER_PIXELS, self.value()) if self.value() else "auto"

    @property
    def displayed_diameter(self) -> float:
        """The value, or else the estimate, or else `INITIAL_DIAMETER_PIXELS`."""
        return self.value() or self._estimated_diameter or INITIAL_DIAMETER_PIXELS

    def show_estimate(self, diameter: float | None) -> None:
        self._estimated_diameter = diameter
        self.setSpecialValueText(f"auto ({diameter:.0f} px)" if diameter else "auto")
        self.estimate_changed.emit()

    def stepBy(self, steps: int) -> None:
        if not self.value() and steps > 0:
            return self.setValue(round(self.displayed_diameter))
        super().stepBy(steps)
