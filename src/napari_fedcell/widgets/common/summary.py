"""The count of a layer's cells and their histogram, which is also the legend of their colours."""

from qtpy.QtWidgets import QWidget

from napari_fedcell.measurement.morphology import filter_border_cells, format_column_title
from napari_fedcell.utils.text import format_count
from napari_fedcell.widgets.common import controls
from napari_fedcell.widgets.common.cell_layer import CellLayer
from napari_fedcell.widgets.common.colormaps import ColourScale
from napari_fedcell.widgets.common.colours import SPINDLE_INDEX_COLUMN
from napari_fedcell.widgets.common.plots import Histogram


class CellSummary(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self._cells: CellLayer | None = None
        self._empty_text = ""
        self.summary_label = controls.MessageLabel()
        self.histogram = Histogram()
        controls.create_column(self, self.summary_label, self.histogram)

    def set_cell_layer(self, cells: CellLayer | None, empty_text: str = "") -> None:
        """`empty_text` replaces the count while it is zero."""
        self._empty_text = empty_text
        if cells is not self._cells:
            if self._cells is not None:
                self._cells.measurements_updated.disconnect(self._update_summary)
                self._cells.measurement_failed.disconnect(self.summary_label.setText)
            if cells is not None:
                cells.measurements_updated.connect(self._update_summary)
                cells.measurement_failed.connect(self.summary_label.setText)
        self._cells = cells
        self._update_summary()

    def _update_summary(self) -> None:
        if (cells := self._cells) is None or (table := cells.table) is None:
            self.summary_label.setText("Measuring…" if cells else "")
            return self.histogram.hide()
        included_cells = filter_border_cells(table, cells.include_border)
        text = format_count(len(table), "cell") + (" in all frames" if cells.axes[0] == "T" else "")
        if border_count := len(table) - len(included_cells):
            text += f". Without the {border_count:,} cut by the edge"
        if len(included_cells):
            elongated_fraction = (included_cells["phenotype"] == "elongated").mean()
            median = included_cells[SPINDLE_INDEX_COLUMN].median()
            text += f": {elongated_fraction:.0%} elongated, median spindle index {median:.2f}"
        self.summary_label.setText(self._empty_text if table.empty and self._empty_text else f"{text}.")
        scale = cells.colour_scale or ColourScale.from_table(
            table, SPINDLE_INDEX_COLUMN, cells.elongation_threshold
        )
        counts, colours = scale.compute_histogram(included_cells)
        marker_position = (
            float(scale.normalise_values(cells.elongation_threshold))
            if scale.column == SPINDLE_INDEX_COLUMN
            else None
        )
        axis_labels = (f"{scale.low:.4g}", f"≥ {scale.high:.4g}")
        self.histogram.show_bars(
            format_column_title(table.head(1), scale.column), counts, axis_labels, colours, marker_position
        )
