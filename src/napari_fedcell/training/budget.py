"""Dividing a training's time among its stages, and estimating the time that remains."""

import math
import threading
import time

from napari_fedcell.utils.progress import MIN_SECONDS_FOR_ESTIMATE

SAFETY_FRACTION = 0.03
"""Of the budget, for the step that crosses a stage's deadline and for variation in the scoring time."""
EXIT_SECONDS = 3
"""For writing the model and for the interpreter's exit, which unloads PyTorch."""
STOP_TIMEOUT_SECONDS = 30
"""The most time for cross-validation steps after `stop_event` is set."""


class TimeBudget:
    """The clock of one training. A stage is one learning-rate schedule.

    Parameters
    ----------
    start_time
        The `time.monotonic` at which the user started it, before the imports, which take seconds.
    minutes
        The time limit of the whole training, or None for no limit.
    stop_event
        Requests the end of the training, with the best model so far as its result.
    """

    def __init__(
        self, start_time: float, minutes: float | None, stop_event: threading.Event | None = None
    ) -> None:
        self.stop_event = stop_event or threading.Event()
        self.reserved_seconds = 0.0
        """For the work after the current stage that is not training steps, such as scoring."""
        self.start_time = start_time
        self._deadline = self.start_time + (1 - SAFETY_FRACTION) * 60 * (minutes or math.inf) - EXIT_SECONDS
        self._expected_end_time: float | None = None
        self.start_stage(1.0)

    def start_stage(self, time_fraction: float) -> None:
        """Start a stage that may take `time_fraction` of the time that remains for training steps."""
        self._stage_start_time = time.monotonic()
        self._stage_fraction = time_fraction

    def get_stage_seconds(self) -> float:
        """The duration allowed for the current stage. It is infinite without a limit."""
        return self._stage_fraction * (self._deadline - self.reserved_seconds - self._stage_start_time)

    def apply_stop_timeout(self) -> None:
        """Bring the deadline forward if `stop_event` is set."""
        if self.stop_event.is_set():
            stop_deadline = time.monotonic() + STOP_TIMEOUT_SECONDS + self.reserved_seconds
            self._deadline = min(self._deadline, stop_deadline)

    def get_elapsed_fraction(self) -> float:
        """From 0 to 1, how much of the current stage's time has passed."""
        elapsed_seconds = time.monotonic() - self._stage_start_time
        stage_seconds = self.get_stage_seconds()
        return elapsed_seconds / stage_seconds if elapsed_seconds < stage_seconds else 1.0

    def update_estimate(self, completed_fraction: float) -> None:
        """Extrapolate the end of the training from the `completed_fraction` of the current stage."""
        elapsed_seconds = time.monotonic() - self._stage_start_time
        if elapsed_seconds >= MIN_SECONDS_FOR_ESTIMATE:
            training_seconds = elapsed_seconds / completed_fraction / self._stage_fraction
            self._expected_end_time = self._stage_start_time + training_seconds + self.reserved_seconds

    def clear_estimate(self) -> None:
        self._expected_end_time = None

    def get_remaining_seconds(self) -> float | None:
        """None before the first estimate and after the estimated end."""
        if self._expected_end_time is None:
            return None
        remaining_seconds = min(self._expected_end_time, self._deadline) - time.monotonic()
        return remaining_seconds if remaining_seconds > 0 else None
