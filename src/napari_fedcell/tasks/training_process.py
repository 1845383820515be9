"""Trains on a directory in a child process, so that the caller's process never imports PyTorch."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from napari_fedcell.training.budget import TimeBudget
from napari_fedcell.training.comparison import ModelComparison
from napari_fedcell.training.settings import TrainSettings
from napari_fedcell.utils.child_process import ChildProcess, ParentChannel, iterate_events
from napari_fedcell.utils.progress import Progress, ProgressCallback

PREPARING_MESSAGE = "Preparing to train…"


@dataclass(frozen=True)
class TrainingEvent(Progress):
    loss: float | None = None
    ap50: float | None = None
    data_summary: str | None = None


@dataclass(frozen=True)
class TrainingSummary:
    """The new model's name in the store, and its comparison with the initial model, if one was possible."""

    model_name: str
    initial_ap50: float | None
    final_ap50: float | None
    comparison: ModelComparison | None
    notes: Sequence[str] = ()


def train_in_child_process(
    directory: Path,
    model_name: str,
    settings: TrainSettings,
    stop_event: threading.Event,
    progress: ProgressCallback,
) -> TrainingSummary:
    """Train and store the model. Each step reports a `TrainingEvent`.

    Setting `stop_event` keeps the best model so far, whereas cancelling terminates the child.
    """
    latest = Progress(0, 0, PREPARING_MESSAGE)
    is_stop_sent = False
    with ChildProcess(_run_training_worker, directory, model_name, settings) as child:
        for _, event in iterate_events(child):
            if stop_event.is_set() and not is_stop_sent:
                child.send_reply(True)
                is_stop_sent = True
            if event is not None:
                latest = Progress(
                    event.done, event.total, event.message, remaining_seconds=event.remaining_seconds
                )
            progress(event or latest)
    return child.result


def _run_training_worker(
    channel: ParentChannel, directory: Path, model_name: str, settings: TrainSettings
) -> TrainingSummary:
    budget = TimeBudget(time.monotonic(), settings.minutes)  # the imports take seconds
    from napari_fedcell.models.store import add_model, load_model
    from napari_fedcell.tasks.local_training import train_on_directory

    def wait_for_stop_request() -> None:
        if channel.receive_reply():
            budget.stop_event.set()

    def send_progress(event: Progress) -> None:
        loss = getattr(event, "loss", None)
        ap50 = getattr(event, "scores", {}).get("ap50")
        channel.send_event(
            TrainingEvent(
                event.done, event.total, event.message, loss, ap50, remaining_seconds=event.remaining_seconds
            )
        )

    def send_data_summary(lines: list[str]) -> None:
        channel.send_event(TrainingEvent(0, 0, PREPARING_MESSAGE, data_summary=" ".join(lines)))

    threading.Thread(target=wait_for_stop_request, daemon=True).start()
    result = train_on_directory(
        directory,
        load_model(model_name),
        settings,
        budget=budget,
        on_data_described=send_data_summary,
        progress=send_progress,
    )
    return TrainingSummary(
        model_name=add_model(result.model),
        initial_ap50=result.initial_scores["ap50"] if result.initial_scores else None,
        final_ap50=result.final_scores["ap50"] if result.final_scores else None,
        comparison=result.comparison,
        notes=result.notes,
    )
