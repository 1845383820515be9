"""The options, status and result of a lab's client: all that a front end imports."""

import re
from datetime import time
from enum import StrEnum
from pathlib import Path
from typing import Protocol

from pydantic import Field, field_validator

from napari_fedcell.errors import FedcellError
from napari_fedcell.utils.storage import Device, Settings


class ClientOptions(Settings):
    data: Path
    invite: str | None = None
    channels: tuple[int | str, ...] = ()
    axes: str | None = None
    independent_files: bool = False
    """For differential privacy: no two files are crops of one source image, whatever their names."""
    share_name: bool = False
    """Let the server name this lab to the other labs."""
    one_round: bool = False
    stay: bool = False
    """Stay connected after a cycle, and train in each further one."""
    threads: int | None = Field(default=None, ge=1, le=1024)
    hours: str | None = None
    """The time of day at which the lab trains, such as 19:00-07:00."""
    max_hours: float | None = Field(default=None, gt=0)
    device: Device = "auto"
    as_agreed: bool = False
    """Do not ask about a plan that the lab has agreed to for the same data."""

    @field_validator("hours")
    @classmethod
    def _normalise_hours(cls, hours: str | None) -> str | None:
        if not hours or not hours.strip():
            return None
        start, end = _parse_hours(hours)
        return f"{start:%H:%M}-{end:%H:%M}"

    def is_within_training_hours(self, now: time) -> bool:
        if self.hours is None:
            return True
        start, end = _parse_hours(self.hours)
        return start <= now < end if start < end else not end <= now < start


def _parse_hours(text: str) -> tuple[time, time]:
    time_pattern = r"\s*([01]?\d|2[0-4])(?:[:.]([0-5]\d))?\s*"
    match = re.fullmatch(f"{time_pattern}(?:-|–|to){time_pattern}", text)
    if not match:
        raise FedcellError(
            f"'{text}' is not a valid range of hours. Write it on the 24-hour clock, like 19:00-07:00."
        )
    numbers = [int(number or 0) for number in match.groups()]
    return time(numbers[0] % 24, numbers[1]), time(numbers[2] % 24, numbers[3])


class ClientPhase(StrEnum):
    PREPARING = "preparing"
    CONNECTING = "connecting"
    WAITING = "waiting"
    PAUSED = "paused"
    OUTSIDE_HOURS = "outside hours"
    SYNCHRONISING = "synchronising"
    """Downloading or evaluating the global model."""
    TRAINING = "training"
    SENDING = "sending"
    FINE_TUNING = "fine-tuning"
    FINISHED = "finished"
    DISCONNECTED = "disconnected"


class ConsentRequest(Settings):
    text: str


class ClientStatus(Settings):
    text: str
    phase: ClientPhase = ClientPhase.PREPARING
    done: int = 0
    total: int = 0
    """`done` of `total` steps of the current phase; 0 while waiting."""
    round: int = 0
    """Finished rounds, of `rounds`."""
    rounds: int = 0
    seconds_left: float | None = None
    score_title: str = ""
    score_by_round: dict[int, float] = Field(default_factory=dict)
    warning: str = ""
    privacy_budget: str = ""


class JoiningReport(Settings):
    """What joining gave the lab, formatted for a front end. `path` is the page that has all of it."""

    header: list[str]
    rows: list[list[str]]
    caption: str
    verdicts: list[str]
    notes: list[str]
    preview_titles: list[str]
    preview_png: bytes
    """One overlay for each of `preview_titles`, in a row."""
    path: Path


class ClientResult(Settings):
    """The result of joining or pulling. `model` is the received model's name in the lab's store, if any."""

    text: str
    model: str | None = None
    is_worse: bool = False
    """Whether the lab's default model won the selection."""
    report: JoiningReport | None = None
    is_for_cells: bool = True
    problem: str = ""
    """Why the model could not be scored on `ClientOptions.data`."""


class ClientFrontend(Protocol):
    def request_consent(self, consent_form: str) -> bool:
        """Show the consent form, and return the user's answer."""

    def show_status(self, status: ClientStatus) -> None: ...
