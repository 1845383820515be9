"""Engines, which run a study's clients, and the transport through which the round loop reaches them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from napari_fedcell.federation.local import InProcessTransport
from napari_fedcell.federation.protocol.messages import ClientReply, MessageKind, RoundMessage
from napari_fedcell.federation.protocol.plan import FederationPlan
from napari_fedcell.federation.server.round_loop import GlobalModel, RoundLoop
from napari_fedcell.simulation.clients import ClientStateStore, SimulatedClient
from napari_fedcell.utils.progress import ProgressCallback


@dataclass(frozen=True)
class ClientRequest:
    """A training message with everything that its client needs to handle it."""

    client: SimulatedClient
    message: RoundMessage
    plan: FederationPlan
    global_model: GlobalModel


class SimulationEngine(Protocol):
    name: str

    def run_requests(
        self, requests: Sequence[ClientRequest], progress: ProgressCallback
    ) -> Iterator[tuple[ClientRequest, ClientReply]]:
        """Run `requests` in any order. A client's `state` is updated before its reply is yielded."""


class LocalEngine:
    """Runs the clients sequentially in this process."""

    name = "local"

    def run_requests(
        self, requests: Sequence[ClientRequest], progress: ProgressCallback
    ) -> Iterator[tuple[ClientRequest, ClientReply]]:
        for request in requests:
            model = request.global_model.model
            yield request, request.client.create_reply(model, request.message.config, request.plan, progress)


class EngineTransport(InProcessTransport):
    """Runs training messages on an engine, and saves each client's state."""

    def __init__(
        self,
        round_loop: RoundLoop,
        clients: Sequence[SimulatedClient],
        engine: SimulationEngine,
        state_store: ClientStateStore,
        progress: ProgressCallback,
    ) -> None:
        self._clients = {client.config.name: client for client in clients}
        super().__init__(round_loop, self._clients)
        self._engine = engine
        self._state_store = state_store
        self._progress = progress
        for index, client in enumerate(clients):
            client.state = state_store.read_state(index, round_loop.global_model.round_number)

    def _handle_messages(self, messages: dict[str, RoundMessage]) -> Iterator[tuple[str, ClientReply]]:
        # Evaluation runs in this process: it is short, and needs no client state.
        if not any(message.config.kind == MessageKind.TRAIN for message in messages.values()):
            yield from super()._handle_messages(messages)
            return
        requests = [
            ClientRequest(self._clients[name], message, self._round_loop.plan, self._round_loop.global_model)
            for name, message in messages.items()
        ]
        for request, reply in self._engine.run_requests(requests, self._progress):
            name = request.client.config.name
            client_index = list(self._clients).index(name)
            self._state_store.write_state(client_index, request.message.config.round, request.client.state)
            yield name, reply
