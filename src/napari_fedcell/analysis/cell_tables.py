"""Compare a user's own table of cells, which may lack any column but the condition and the values."""

import pandas as pd

from napari_fedcell.analysis.comparison import ConditionComparison, compare_conditions
from napari_fedcell.analysis.replicates import AnalysisUnit, convert_to_text
from napari_fedcell.errors import FedcellError
from napari_fedcell.measurement.conditions import find_cell_column, list_comparable_measures
from napari_fedcell.measurement.morphology import filter_border_cells


def compare_cell_table(
    cells: pd.DataFrame,
    column: str,
    reference: str | None,
    *,
    replicate: str,
    group_by: str,
    include_border: bool,
) -> ConditionComparison:
    """As `compare_conditions`. Images of one name in different conditions or replicates are distinct."""
    if not isinstance(cells, pd.DataFrame) or "condition" not in cells or cells["condition"].nunique() < 2:
        raise FedcellError("cells must be a DataFrame whose 'condition' column has at least two conditions.")
    if not find_cell_column(cells, column):
        choices = ", ".join(map(str, list_comparable_measures(cells)))
        raise FedcellError(f"Cannot compare by '{column}'. Choose from: {choices}.")
    if replicate == AnalysisUnit.IMAGE and "image" not in cells:
        raise FedcellError("replicate='image' needs an 'image' column in cells.")
    defaults = {"image": "", "frame": 0, "label": 0, "touches_border": False}
    cells = cells.assign(**{name: value for name, value in defaults.items() if name not in cells})
    design_columns = [
        "condition",
        replicate,
        *(name.strip() for name in group_by.split(",")),
        "image",
        "unit",
    ]
    design_columns = [name for name in dict.fromkeys(design_columns) if name in cells]
    images = cells[design_columns].drop_duplicates()
    if images["image"].duplicated().any() or images["image"].isna().any():
        first, *others = (convert_to_text(cells[name]) for name in design_columns)
        cells = cells.assign(image=first.str.cat([other.to_numpy() for other in others], sep="/"))
    return compare_conditions(
        cells[[*design_columns, "frame"]].drop_duplicates(["image", "frame"]).reset_index(drop=True),
        column,
        None if reference is None else str(reference),
        cells=filter_border_cells(cells, include_border),
        replicate=replicate,
        group_by=group_by,
    )
