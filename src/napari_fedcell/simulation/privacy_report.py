"""The tables, figure and report of the study `cells-privacy`."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import stats

from napari_fedcell.io.tables import write_table
from napari_fedcell.reporting.figures import save_figure
from napari_fedcell.reporting.report import ReportImage, ReportSection, write_report
from napari_fedcell.simulation.privacy_study import PrivacyResult

COLOURS = {"source image": "tab:blue", "file": "tab:orange", "none": "0.25"}
"""By the protected unit."""
ACCURACY_TEXT = (
    "AP50 is the mean over the test images, each segmented at the diameter of its own labels. The gain is "
    "over the starting model, with a 95% bootstrap interval over those images, which is too narrow if they "
    "are crops of few source images. gain_fraction divides it by the gain of the same images without privacy."
)
AUDIT_TEXT = (
    "The AUC is the probability that an image that trained has a lower loss than one that did not: 0.5 is "
    "chance, and 1 is certain detection. The calibrated attack first subtracts the starting model's loss. "
    "Intervals are 95% bootstrap intervals. A failed attack proves nothing about stronger ones."
)


def compute_attack_auc(member_losses: np.ndarray, non_member_losses: np.ndarray) -> float:
    """The area under the ROC curve of the rule that calls an image a member below a threshold of loss."""
    return float(np.sign(non_member_losses[:, None] - member_losses).mean() + 1) / 2


def _estimate_with_interval(
    name: str, statistic: Callable[..., float], *samples: np.ndarray
) -> dict[str, float]:
    low = high = np.nan
    if min(map(len, samples)) > 1:
        low, high = stats.bootstrap(
            samples, statistic, n_resamples=2000, vectorized=False, method="percentile", random_state=0
        ).confidence_interval
    return {name: statistic(*samples), f"{name}_low": low, f"{name}_high": high}


def _describe_arm(result: PrivacyResult) -> dict[str, object]:
    arm = result.arm
    return {
        "images": arm.image_count,
        "epsilon": arm.epsilon or np.nan,
        "protected_unit": arm.protected_unit,
        "repeat": arm.repeat,
    }


def build_accuracy_table(results: Sequence[PrivacyResult]) -> pd.DataFrame:
    """The first of `results` is the starting model's."""
    table = pd.DataFrame(
        {
            **_describe_arm(result),
            "units": result.source_count,
            "spent_epsilon": result.spent_epsilon,
            "test_images": len(result.test_scores),
            "ap50": np.mean(result.test_scores),
            **_estimate_with_interval(
                "gain", np.mean, np.subtract(result.test_scores, results[0].test_scores)
            ),
        }
        for result in results
    )
    plain_gains = table[table["protected_unit"] == "none"].set_index("images")["gain"]
    table["gain_fraction"] = table["gain"] / table["images"].map(plain_gains.where(plain_gains > 0))
    return table.astype({"units": "Int64"})


def build_audit_table(results: Sequence[PrivacyResult]) -> pd.DataFrame:
    rows = []
    for result in results[1:]:
        if result.losses:
            member_count = result.arm.image_count
            row = _describe_arm(result) | {"non_members": len(result.losses) - member_count}
            losses = np.array(result.losses)
            for name, values in {"auc": losses, "calibrated_auc": losses - results[0].losses}.items():
                groups = np.split(values, [member_count])
                row |= _estimate_with_interval(name, compute_attack_auc, *groups)
            rows.append(row)
    return pd.DataFrame(rows)


def _plot_runs(axes: Axes, rows: pd.DataFrame, x: str, y: str, label: str) -> None:
    """A dot for each run, and a line through their means."""
    colour = COLOURS[rows["protected_unit"].iloc[0]]
    means = rows.groupby(x)[y].mean()
    axes.plot(rows[x], rows[y], ".", color=colour)
    axes.plot(means.index, means, color=colour, label=label)


def _plot_by_image_count(axes: Axes, table: pd.DataFrame, y: str) -> None:
    epsilon = table["epsilon"].max()
    private_rows = table[(table["protected_unit"] == "file") & (table["epsilon"] == epsilon)]
    _plot_runs(axes, table[table["protected_unit"] == "none"], "images", y, "no privacy")
    _plot_runs(axes, private_rows, "images", y, f"epsilon {epsilon:g} for each file")
    axes.set(xlabel="Training images", xticks=table["images"].unique())


def plot_privacy_study(accuracy: pd.DataFrame, audit: pd.DataFrame) -> Figure:
    figure = Figure((10, 3.9), layout="constrained")
    by_epsilon, by_count, by_attack = figure.subplots(1, 3)
    trained = accuracy[accuracy["images"] > 0]
    complete = trained[trained["images"] == trained["images"].max()]
    for unit, rows in complete.groupby("protected_unit"):
        if unit == "none":
            by_epsilon.axhline(rows["ap50"].iloc[0], color=COLOURS[unit], label="no privacy")
        else:
            _plot_runs(by_epsilon, rows, "epsilon", "ap50", f"for each {unit} ({rows['units'].iloc[0]})")
    by_epsilon.set(
        title="Accuracy and epsilon", xlabel="Epsilon", xticks=complete["epsilon"].dropna().unique()
    )
    _plot_by_image_count(by_count, trained, "ap50")
    by_count.set_title("Accuracy and data")
    by_count.sharey(by_epsilon)
    for axes in (by_epsilon, by_count):
        axes.axhline(accuracy["ap50"].iloc[0], color="0.6", linestyle="--", label="starting model")
        axes.set_ylabel("AP50")
    if not audit.empty:
        _plot_by_image_count(by_attack, audit, "calibrated_auc")
    by_attack.axhline(0.5, color="0.6", linestyle="--", label="chance")
    by_attack.set(title="Detecting training images", ylabel="Calibrated AUC", ylim=(-0.03, 1.03))
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2, frameon=False, fontsize=8)
    return figure


def write_privacy_report(results: Sequence[PrivacyResult], output_directory: Path, is_trial: bool) -> Path:
    accuracy = build_accuracy_table(results)
    audit = build_audit_table(results)
    figure = plot_privacy_study(accuracy, audit)
    write_table(output_directory / "accuracy.csv", accuracy)
    write_table(output_directory / "audit.csv", audit)
    save_figure(figure, output_directory / "privacy.png")
    image = ReportImage("Each dot is one run. Private runs differ by their noise.", figure, is_wide=True)
    sections = [
        ReportSection("Accuracy", ACCURACY_TEXT, [image], accuracy),
        ReportSection("Audit", AUDIT_TEXT, table=audit),
    ]
    path = output_directory / "report.html"
    write_report(path, f"Differential privacy{' (a trial, not a result)' if is_trial else ''}", sections)
    return path
