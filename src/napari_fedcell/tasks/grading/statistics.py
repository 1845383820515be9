"""The tables of a study of grading, from each tile's true and predicted class."""

import numpy as np
import pandas as pd

from napari_fedcell.reporting.report import ReportSection


def build_grading_sections(scores: pd.DataFrame) -> dict[str, ReportSection]:
    classes = sorted({*scores["truth"], *scores["predicted"]})
    overall = []
    by_class = []
    confusion = []
    for model, rows in scores.groupby("model", sort=False):
        counts = pd.crosstab(rows["truth"], rows["predicted"]).reindex(classes, columns=classes, fill_value=0)
        table = compute_class_scores(counts)
        present = table[table["tiles"] > 0]
        overall.append(
            {
                "model": model,
                "accuracy": np.trace(counts) / len(rows),
                "macro F1": present["F1"].mean(),
                "weighted F1": np.average(present["F1"], weights=present["tiles"]),
            }
        )
        by_class.append(table.rename_axis("class").reset_index().assign(model=model))
        confusion.append(counts.add_prefix("as ").rename_axis("true class").reset_index().assign(model=model))
    truth = scores.drop_duplicates(["site", "case"])["truth"]
    overall.append(
        {"model": "always the commonest class", "accuracy": truth.value_counts().max() / len(truth)}
    )
    with_magnification = scores.assign(magnification=scores["magnification"].replace("", "not stated"))
    by_magnification = with_magnification.groupby(["model", "magnification"], sort=False)["accuracy"]
    return {
        "f1": ReportSection("Accuracy and F1", "Over the tiles of all seeds.", table=pd.DataFrame(overall)),
        "classes": ReportSection("Each class", table=_concatenate_by_model(by_class)),
        "confusion": ReportSection(
            "Confusion matrices", "Tiles, summed over seeds.", table=_concatenate_by_model(confusion)
        ),
        "magnifications": ReportSection(
            "Accuracy by magnification",
            table=by_magnification.agg(tiles="size", accuracy="mean").reset_index(),
        ),
    }


def compute_class_scores(counts: pd.DataFrame) -> pd.DataFrame:
    """From a confusion matrix whose rows are the truth. A class that is never predicted has no precision."""
    correct_counts = np.diag(counts)
    true_counts = counts.sum(axis=1)
    predicted_counts = counts.sum(axis=0)
    return pd.DataFrame(
        {
            "tiles": true_counts,
            "precision": correct_counts / predicted_counts,
            "recall": correct_counts / true_counts,
            "F1": 2 * correct_counts / (true_counts + predicted_counts),
        }
    )


def _concatenate_by_model(tables: list[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(tables).set_index("model").reset_index()
