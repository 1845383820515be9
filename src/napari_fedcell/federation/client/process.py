"""Running a lab's client in a child process."""

import signal

from napari_fedcell.errors import Cancelled
from napari_fedcell.federation.client.options import ClientOptions, ClientResult, ClientStatus, ConsentRequest
from napari_fedcell.utils.child_process import ChildProcess, ParentChannel
from napari_fedcell.utils.progress import Progress


class ClientProcess(ChildProcess[ClientResult]):
    """Its events are `ClientStatus` and `ConsentRequest`. The latter blocks until `send_consent`."""

    def __init__(self, options: ClientOptions, name: str = "", **environment: str) -> None:
        super().__init__(_run_client_worker, options, environment=environment, name=name)

    def send_consent(self, is_granted: bool) -> None:
        self.send_reply(is_granted)


def start_pull_process(invite: str, options: ClientOptions | None) -> ChildProcess[ClientResult]:
    """Run `pull_global_model`, which trains, outside the viewer's process. Its events are `ClientStatus`."""
    return ChildProcess(_run_pull_worker, invite, options)


class _ChannelFrontend:
    """A `ClientFrontend` that forwards to the parent process."""

    def __init__(self, channel: ParentChannel) -> None:
        self._channel = channel

    def request_consent(self, consent_form: str) -> bool:
        self._channel.send_event(ConsentRequest(text=consent_form))
        return bool(self._channel.receive_reply())

    def show_status(self, status: ClientStatus) -> None:
        self._channel.send_event(status)


def _run_pull_worker(channel: ParentChannel, invite: str, options: ClientOptions | None) -> ClientResult:
    from napari_fedcell.federation.client.model_delivery import pull_global_model

    def send_progress(event: Progress) -> None:
        if channel.stop_event.is_set():
            raise Cancelled
        channel.send_event(ClientStatus(text=event.message, done=event.done, total=event.total))

    return pull_global_model(invite, options, send_progress)


def _run_client_worker(channel: ParentChannel, options: ClientOptions) -> ClientResult:
    signal.signal(signal.SIGTERM, lambda *_: channel.stop_event.set())  # a clean exit notifies the server
    from napari_fedcell.federation.client.client import run_client

    return run_client(options, _ChannelFrontend(channel), channel.stop_event)
