"""What joining gave a lab: sentences, a table and overlays. None of it leaves the lab."""

import numpy as np
import pandas as pd

from napari_fedcell.federation.client.options import JoiningReport
from napari_fedcell.federation.client.state import get_federation_directory
from napari_fedcell.reporting.figures import encode_png
from napari_fedcell.reporting.report import ReportImage, ReportSection, write_report
from napari_fedcell.segmentation.tiles import find_highest_contrast_window
from napari_fedcell.tasks.lab_model import CandidateEvaluations, LabModelSelection
from napari_fedcell.training.candidates import Candidate
from napari_fedcell.utils.text import format_count

PREVIEW_SIZE_PIXELS = 256
PREVIEW_GAP_PIXELS = 3
MAX_OVERLAY_SAMPLES = 3


def write_joining_report(selection: LabModelSelection) -> JoiningReport:
    """Write the page, which replaces the previous one. `selection` must have scored several candidates."""
    evaluations = selection.evaluations
    roles = {"Before": Candidate.DEFAULT, "Alone": Candidate.ALONE, "Joined": selection.joined}
    roles = {title: candidate for title, candidate in roles.items() if candidate in evaluations.by_candidate}
    header, rows, caption = _tabulate_scores(selection)
    verdicts = [
        evaluations.compare_candidates(candidate, selection.joined).describe(
            f"Against {title.lower()}, the joined model"
        )
        for title, candidate in roles.items()
        if not candidate.is_joined
    ]
    notes = _describe_limits(selection)
    text = " ".join([caption, *verdicts, *notes])
    sections = [ReportSection("Scores", text, table=pd.DataFrame(rows, columns=header))]
    overlays = [
        _render_overlays(evaluations, index, roles)
        for index in range(min(len(evaluations.samples), MAX_OVERLAY_SAMPLES))
    ]
    sections += [
        ReportSection(f"Held out of {sample.name}", images=[ReportImage(*item) for item in images.items()])
        for sample, images in zip(evaluations.samples, overlays, strict=False)
    ]
    path = get_federation_directory() / "what-joining-gave.html"
    write_report(path, "What joining gave this lab", sections)
    return JoiningReport(
        header=header,
        rows=rows,
        caption=caption,
        verdicts=verdicts,
        notes=notes,
        preview_titles=list(overlays[0]),
        preview_png=encode_png(_compose_preview(list(overlays[0].values()))),
        path=path,
    )


def _tabulate_scores(selection: LabModelSelection) -> tuple[list[str], list[list[str]], str]:
    """Return the header, the rows and the caption. Changes are from the first candidate."""
    evaluations = selection.evaluations
    baseline = next(iter(evaluations.by_candidate))
    rows = []
    for candidate in evaluations.by_candidate:
        comparison = evaluations.compare_candidates(baseline, candidate)
        lower, upper = comparison.interval
        change = f"{comparison.after - comparison.before:+.2f} ({lower:+.2f} to {upper:+.2f})"
        title = f"{candidate} *" if candidate == selection.winner else str(candidate)
        rows.append([title, f"{comparison.after:.2f}", "" if candidate == baseline else change])
    samples = format_count(comparison.sample_count, f"held-out {comparison.sample_noun}")
    caption = f"Scored on {samples} of {format_count(len(evaluations.samples), 'image')}. * Selected."
    return ["Model", comparison.score_title, "Change (95% interval)"], rows, caption


def _describe_limits(selection: LabModelSelection) -> list[str]:
    notes = []
    if selection.is_default_biased:
        notes.append("Your default has trained on these images, which inflates its score, so it cannot win.")
    if selection.alone_step_count:
        notes.append(f"Alone is the starting model after {format_count(selection.alone_step_count, 'step')}.")
    if selection.is_refitted:
        notes.append("After scoring, the selected model was trained on the held-out cells too.")
    return notes


def _render_overlays(
    evaluations: CandidateEvaluations, index: int, roles: dict[str, Candidate]
) -> dict[str, np.ndarray]:
    predictions = {
        title: evaluations.by_candidate[candidate][index].render_prediction()
        for title, candidate in roles.items()
    }
    return {"Your labels": evaluations.task.render_ground_truth(evaluations.samples[index])} | predictions


def _compose_preview(overlays: list[np.ndarray]) -> np.ndarray:
    """The same square of each overlay in a row. It is where the first has most colour, and so most labels."""
    saturation = np.ptp(overlays[0], axis=2)[None].astype(np.float32)
    window = find_highest_contrast_window(saturation, min(PREVIEW_SIZE_PIXELS, *saturation.shape[1:]))
    padding = ((0, 0), (PREVIEW_GAP_PIXELS, PREVIEW_GAP_PIXELS), (0, 0))
    return np.hstack([np.pad(overlay[*window], padding) for overlay in overlays])
