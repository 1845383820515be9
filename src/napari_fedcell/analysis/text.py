"""A comparison in words: its result, and its sentences for a methods section."""

from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

import pandas as pd

from napari_fedcell.analysis.comparison import ConditionComparison
from napari_fedcell.analysis.replicates import AnalysisUnit
from napari_fedcell.analysis.significance import TTest, is_unbalanced
from napari_fedcell.measurement.results import PER_FRAME_TEXT
from napari_fedcell.utils.text import format_count, format_name_list

NO_REPLICATES_TEXT = (
    "There is no p value, because no replicates are known and the images of one dish are not independent. "
    "State the replicates with --pattern '{condition}_rep{replicate}_{field}', a --design table, or "
    "CONDITION/REPLICATE directories and --recursive. If each image is an independent sample, give "
    "--replicate image."
)
TEST_TITLES = {TTest.PAIRED: "paired t-test", TTest.WELCH: "Welch's t-test"}
MAX_LISTED_GROUPS = 24


def format_p_value(p: float) -> str:
    """Two significant digits, or as many more as show that `p` is below 0.05."""
    if p < 1e-4:
        return "p < 0.0001"
    texts = (f"{p:#.{digits}g}" for digits in range(2, 18))
    return "p = " + next(text for text in texts if (float(text) < 0.05) == (p < 0.05))


def format_comparison(comparison: ConditionComparison) -> str:
    """The result, with a line for each group and each test."""
    sample_text = f"each {comparison.unit} as one sample and " if comparison.unit else ""
    lines = [f"{comparison.title}, with {sample_text}{comparison.reference} as the reference:"]
    table = comparison.table
    tests = comparison.tests
    if len(table) <= MAX_LISTED_GROUPS:
        lines += [_format_group(comparison, group) for group in table.index]
    else:
        tests = tests.sort_values("p", kind="stable").head(MAX_LISTED_GROUPS // 2)
        lines.append(f"condition_tests.csv has all {len(comparison.tests):,} comparisons, among them:")
    lines += [_format_test(comparison, test) for test in tests.itertuples()]
    lines += _describe_omissions(comparison)
    return "\n".join(lines if comparison.unit else [*lines, NO_REPLICATES_TEXT])


def format_statistics_methods(comparison: ConditionComparison) -> list[str]:
    """The sentences that state the unit of analysis, the reference, the tests and the correction."""
    level_text = f", separately for each {' and '.join(comparison.factors)}" if comparison.factors else ""
    quantity = comparison.title[:1].lower() + comparison.title[1:]
    sentences = [
        f"Each condition was compared by {quantity} with the reference, '{comparison.reference}'{level_text}."
    ]
    if comparison.unit is None:
        return [
            *sentences,
            "Means over images are reported without a statistical test, because no independent replicates "
            "were stated.",
            *_describe_omissions(comparison),
        ]
    return [
        *sentences,
        _describe_unit(comparison),
        *_describe_tests(comparison),
        *_describe_omissions(comparison),
    ]


def format_range(counts: pd.Series) -> str:
    return f"{counts.min():,}" if counts.min() == counts.max() else f"{counts.min():,} to {counts.max():,}"


def _format_group(comparison: ConditionComparison, group: int) -> str:
    row = comparison.table.loc[group]
    if not row["images"]:
        return f"{comparison.format_group(group)}: no value"
    count_text = format_count(row["images"], "image")
    if comparison.unit is AnalysisUnit.REPLICATE:
        count_text = f"n = {format_count(row['replicates'], 'replicate')}, {count_text}"
    elif comparison.unit:
        count_text = f"n = {count_text}"
    spread = "" if pd.isna(row["sd"]) else f" ± {row['sd']:.3g} (SD)"
    return f"{comparison.format_group(group)}: {row['mean']:.4g}{spread}, {count_text}"


def _format_test(comparison: ConditionComparison, test: Any) -> str:
    name = comparison.format_group(test.group)
    if pd.isna(test.reference_group):
        return f"{name}: no test, because {comparison.reference} has no images at that level"
    heading = f"{name} against {comparison.format_group(test.reference_group)}"
    if pd.isna(test.difference):
        return f"{heading}: no test, because one of them has no value"
    text = f"{heading}: difference {test.difference:+.3g}"
    if comparison.unit is None:
        return text
    if pd.isna(test.p):
        return f"{text}; no test, which needs two {comparison.unit}s of each condition and some variation"
    details = TEST_TITLES[test.test]
    if test.test == TTest.PAIRED:
        details += f", {test.n} pairs"
    if comparison.tests["p"].count() > 1:
        details += ", Holm-adjusted"
    interval = f"95% CI {test.ci_low:.3g} to {test.ci_high:.3g}"
    return f"{text} ({interval}), {format_p_value(test.p_adjusted)} ({details})"


def _describe_unit(comparison: ConditionComparison) -> str:
    table = comparison.table
    counts = f"n = {format_range(table['replicates'])} per {'group' if comparison.factors else 'condition'}"
    cell_text = format_count(table["cells"].sum(), comparison.row_noun)
    frame_text = PER_FRAME_TEXT if comparison.is_time_lapse else ""
    if comparison.unit is AnalysisUnit.IMAGE:
        return f"The image was the unit of analysis ({counts}; {cell_text} in total{frame_text})."
    averaged_noun = comparison.row_noun if comparison.is_cell_weighted else "image"
    return (
        f"The {comparison.replicate_column} was the unit of analysis, and was represented by the mean "
        f"over its {averaged_noun}s ({counts}; {cell_text} in "
        f"{format_count(table['images'].sum(), 'image')} in total{frame_text})."
    )


def _describe_tests(comparison: ConditionComparison) -> list[str]:
    tests = comparison.tests[comparison.tests["p"].notna()]
    if tests.empty:
        return [
            f"No test was made, because that needs two {comparison.unit}s of each condition "
            "and some variation."
        ]
    paired = tests[tests["test"] == TTest.PAIRED]
    unpaired = tests[tests["test"] == TTest.WELCH]
    sentences = []
    if len(paired):
        sentences.append(
            "Conditions that shared replicates with the reference were compared by a two-sided paired t-test "
            f"on the shared replicates ({format_range(paired['n'])} pairs)."
        )
    if len(unpaired):
        subject = "The other conditions" if len(paired) else "Conditions"
        sentences.append(f"{subject} were compared by Welch's two-sided t-test.")
    is_limited = any(map(is_unbalanced, unpaired["n"], unpaired["reference_n"]))
    if is_limited and comparison.unit is AnalysisUnit.REPLICATE:
        sentences.append(
            "Where one group had at least twice the replicates of the other, the degrees of freedom were "
            "limited to Welch's value for equal variances."
        )
    packages = f"SciPy {version('scipy')}"
    if len(tests) > 1:
        sentences.append(f"P values were adjusted for {len(tests):,} comparisons by Holm's method.")
        packages += f" and statsmodels {version('statsmodels')}"
    return [
        *sentences,
        "Effects are differences of means with unadjusted 95% confidence intervals.",
        f"The statistics were computed with {packages}.",
    ]


def _describe_omissions(comparison: ConditionComparison) -> Iterator[str]:
    if names := comparison.omitted_images:
        count_text = format_count(len(names), "image")
        details = format_name_list(names)
        yield f"The comparison omits {count_text} without a condition or a replicate: {details}."
    if counts := comparison.missing_value_counts:
        count_text = format_count(sum(counts.values()), comparison.row_noun)
        details = ", ".join(f"{count:,} in '{condition}'" for condition, count in counts.items())
        if len(counts) > MAX_LISTED_GROUPS:
            details = f"up to {max(counts.values()):,} in each of {len(counts):,} conditions"
        yield f"The comparison omits {count_text} with no value of {comparison.cell_column}: {details}."
