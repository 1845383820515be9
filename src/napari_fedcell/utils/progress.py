"""Progress reporting. A callback cancels the work by raising `errors.Cancelled`."""

from collections.abc import Callable
from dataclasses import dataclass, field

PROGRESS_STEPS_PER_SUBTASK = 1000
MIN_SECONDS_FOR_ESTIMATE = 2


@dataclass(frozen=True)
class Progress:
    """`done` of `total` units of the stage that `message` names. A total of 0 means unknown."""

    done: int
    total: int
    message: str
    remaining_seconds: float | None = field(default=None, kw_only=True)
    """For all stages together, if the work can estimate it."""


ProgressCallback = Callable[[Progress], None]


def ignore_progress(event: Progress) -> None:
    """The default callback, which does nothing."""


def create_subtask_progress(
    progress: ProgressCallback, index: int, count: int, title: str
) -> ProgressCallback:
    """A callback for part `index` of `count`, which reports to `progress` how far the whole has come."""

    def report_progress(event: Progress) -> None:
        subtask_steps = PROGRESS_STEPS_PER_SUBTASK * event.done // event.total if event.total else 0
        progress(
            Progress(
                index * PROGRESS_STEPS_PER_SUBTASK + subtask_steps, count * PROGRESS_STEPS_PER_SUBTASK, title
            )
        )

    return report_progress
