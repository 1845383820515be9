"""A comparison as the tables that are written: conditions, replicates, tests and Prism's columns."""

import pandas as pd

from napari_fedcell.analysis.comparison import ConditionComparison
from napari_fedcell.analysis.significance import TTest
from napari_fedcell.measurement.conditions import get_natural_key

_TEST_COLUMNS = ["difference", "ci_low", "ci_high", "p", "p_adjusted"]
_DETAIL_COLUMNS = ["n", "reference_n", "t", "df", "cohens_d", "cohens_d_ci_low", "cohens_d_ci_high"]


def build_comparison_tables(comparison: ConditionComparison) -> dict[str, pd.DataFrame]:
    """The tables by file stem."""
    context = {
        "measure": comparison.measure,
        "reference": comparison.reference,
        "unit_of_analysis": str(comparison.unit or ""),
    }
    replicates = comparison.replicates
    return {
        "conditions": comparison.table.assign(**context),
        "replicates": _prepend_groups(comparison, replicates).assign(**context),
        "condition_tests": build_test_table(comparison),
        "prism": _build_prism_table(comparison),
    }


def build_test_table(comparison: ConditionComparison) -> pd.DataFrame:
    tests = comparison.tests
    table = tests[["group"]].assign(
        reference=comparison.reference,
        **{name: tests[name] for name in _TEST_COLUMNS},
        measure=comparison.measure,
        test=[test and str(test) for test in tests["test"].astype(object).where(tests["test"].notna(), None)],
        unit_of_analysis=comparison.unit and str(comparison.unit),
        **{name: tests[name] for name in _DETAIL_COLUMNS},
        **{
            f"reference_{name}": tests["reference_group"].map(comparison.table[name])
            for name in comparison.factors
        },
    )
    return _prepend_groups(comparison, table)


def _prepend_groups(comparison: ConditionComparison, table: pd.DataFrame) -> pd.DataFrame:
    """Replace the column `group` with the condition and the factors."""
    groups = comparison.table.loc[table["group"], ["condition", *comparison.factors]].set_axis(table.index)
    return pd.concat([groups, table.drop(columns="group")], axis="columns")


def _build_prism_table(comparison: ConditionComparison) -> pd.DataFrame:
    """A column for each group. In a paired comparison, each row is one replicate."""
    replicates = comparison.replicates
    if (comparison.tests["test"] == TTest.PAIRED).any():
        names = sorted(set(replicates["replicate"]), key=get_natural_key)
        rows = pd.Index(names).get_indexer(replicates["replicate"])
    else:
        rows = replicates.groupby("group").cumcount()
    table = replicates.assign(row=rows).pivot(index="row", columns="group", values="value")
    return table.reindex(columns=comparison.table.index).rename(columns=comparison.format_group)
