"""The state and the decisions of the Federation panel: joining, consent, pausing, and the received model."""

from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Protocol

from napari_fedcell.errors import FedcellError
from napari_fedcell.federation.client import state as client_state
from napari_fedcell.federation.client.consent_file import save_consent_form
from napari_fedcell.federation.client.options import ClientOptions, ClientResult, ClientStatus, ConsentRequest
from napari_fedcell.federation.client.process import ClientProcess, start_pull_process
from napari_fedcell.models.store import get_default_model_name, set_default_model
from napari_fedcell.utils.child_process import ChildProcess, iterate_events
from napari_fedcell.utils.progress import Progress, ProgressCallback
from napari_fedcell.widgets.common.job_runner import JobRunner


class PanelState(StrEnum):
    IDLE = "idle"
    CONNECTING = "connecting"
    AWAITING_CONSENT = "awaiting consent"
    PARTICIPATING = "participating"


class FederationView(Protocol):
    def show_state(self, state: PanelState) -> None: ...

    def show_consent_form(self, text: str) -> None: ...

    def show_status(self, status: ClientStatus) -> None: ...

    def show_result(self, result: ClientResult) -> None: ...


@dataclass(frozen=True)
class _ClientProgress(Progress):
    event: ClientStatus | ConsentRequest | None


class FederationController:
    """The view calls `set_busy` whenever a job starts or ends, also by an error or by Cancel."""

    def __init__(self, view: FederationView, jobs: JobRunner) -> None:
        self._view = view
        self._jobs = jobs
        self.state = PanelState.IDLE
        self.process: ClientProcess | None = None
        self.result: ClientResult | None = None
        self.status: ClientStatus | None = None
        self._consent_form = ""

    @property
    def is_paused(self) -> bool:
        return client_state.is_flag_set("pause")

    @property
    def can_use_model(self) -> bool:
        """Whether the last job received a model that the cell panels can use."""
        return self.result is not None and self.result.model is not None and self.result.is_for_cells

    def load_membership(self) -> client_state.Membership | None:
        with suppress(FedcellError, OSError):
            return client_state.Membership.load_or_create()
        return None

    def set_busy(self, is_busy: bool) -> None:
        self.status = None
        self.result = None
        self._set_state(PanelState.CONNECTING if is_busy else PanelState.IDLE)

    def join_federation(self, options: ClientOptions) -> None:
        process = self.process = ClientProcess(options)
        self._jobs.start_job(
            lambda progress: _forward_events(process, progress), self._on_result, self._on_progress
        )

    def pull_model(self, invite: str, options: ClientOptions | None) -> None:
        """Download the global model, and select the lab's own on the data of `options` if there are any."""
        self._jobs.start_job(
            lambda progress: _forward_events(start_pull_process(invite, options), progress),
            self._on_result,
            message="Asking the server…",
        )

    def send_consent(self, is_granted: bool) -> None:
        if self.process is not None and self.state == PanelState.AWAITING_CONSENT:
            self._set_state(PanelState.CONNECTING)
            self.process.send_consent(is_granted)

    def save_consent_form(self, path: Path) -> None:
        save_consent_form(path, self._consent_form)

    def toggle_pause(self) -> None:
        client_state.set_control_flag("pause", not self.is_paused)

    def leave_federation(self) -> None:
        client_state.set_control_flag("leave", True)

    def set_model_as_default(self) -> None:
        if self.result is None or self.result.model is None:
            return
        try:
            set_default_model(self.result.model)
        except (FedcellError, OSError) as error:
            return self._jobs.show_error(error)
        self._jobs.show_message(f"The other panels now use '{self.result.model}'.")
        default_name = get_default_model_name()
        self._jobs.clear_message_when(lambda: get_default_model_name() != default_name)
        self.result = None
        self._view.show_state(self.state)

    def _set_state(self, state: PanelState) -> None:
        self.state = state
        self._view.show_state(state)

    def _on_progress(self, progress: Progress) -> None:
        event = progress.event if isinstance(progress, _ClientProgress) else None
        if isinstance(event, ConsentRequest):
            self._consent_form = event.text
            self._view.show_consent_form(event.text)
            self._set_state(PanelState.AWAITING_CONSENT)
        elif isinstance(event, ClientStatus) and event.rounds:  # 0 until the lab has agreed to a plan
            if self.state == PanelState.CONNECTING:
                self._set_state(PanelState.PARTICIPATING)
            self.status = event
            self._view.show_status(event)

    def _on_result(self, result: ClientResult) -> None:
        self.result = result
        self._jobs.show_message(f"{result.text} {result.problem}".strip())
        self._view.show_result(result)


def _forward_events(process: ChildProcess[ClientResult], progress: ProgressCallback) -> ClientResult:
    """Report the child's events until it returns. Cancelling the job terminates the child."""
    status = ClientStatus(text="Starting…")
    with process:
        for _, event in iterate_events(process):
            if isinstance(event, ClientStatus):
                status = event
            progress(_ClientProgress(status.done, status.total, status.text, event))
    return process.result
