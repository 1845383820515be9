"""The model card: a model's data, lineage and scores as plain text."""

from napari_fedcell.models.model import LineageStep, Model
from napari_fedcell.utils.text import SCORE_TITLES

SCORE_SAMPLE_KEY = "score_sample"
"""The entry of a lineage step's `settings` that describes the sample behind its scores."""


def format_model_card(model: Model, licence: str = "") -> str:
    info = model.info
    lines = [info.name, ""]
    if info.is_for_cells:
        description = info.get_architecture().description
        lines.append(f"Network: {description}, for cells rescaled to {info.diameter:.0f} px")
    if info.trained_diameter:
        lines.append(f"Cell diameter in its last training images: {info.trained_diameter:.0f} px")
    if info.channels:
        lines.append(f"Channels of its last training images: {', '.join(map(str, info.channels))}")
    if licence:
        lines.append(f"Licence: {licence}")
    lines += [f"Digest of the weights: {model.digest[:12]}", "", "Data and lineage, oldest first"]
    lines += [_format_step(number, step) for number, step in enumerate(info.lineage, 1)] or ["Not recorded"]
    return "\n".join(lines)


def _format_step(number: int, step: LineageStep) -> str:
    lines = [f"{number}. {step.created:%Y-%m-%d}: {step.description}"]
    if step.parent:
        lines.append(f"Started from the weights {step.parent[:12]}")
    scores = [
        f"{title} {step.scores[name]:.2f}" for name, title in SCORE_TITLES.items() if name in step.scores
    ]
    if scores:
        sample = step.settings.get(SCORE_SAMPLE_KEY, "sample size not recorded")
        lines.append(f"Scores: {', '.join(scores)} ({sample})")
    return "\n    ".join(lines)
