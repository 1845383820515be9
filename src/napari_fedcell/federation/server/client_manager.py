"""The connected clients, and the round loop's transport to them through Flower."""

import threading
import time
from base64 import b64decode
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from napari_fedcell.federation.protocol.messages import (
    Availability,
    ClientReply,
    HeartbeatRequest,
    RoundMessage,
)
from napari_fedcell.federation.server.client_registry import ClientRegistry, RegisteredClient
from napari_fedcell.federation.server.exchange import ClientState, RegistrationState
from napari_fedcell.federation.server.exclusions import ExclusionCause, InvalidUpdateError
from napari_fedcell.federation.server.round_loop import RoundLoop
from napari_fedcell.federation.transport.flower_apps import create_flower_messages, parse_client_reply
from napari_fedcell.federation.transport.flower_private.superlink import SuperLink

UPLOAD_OVERHEAD_BYTES = 100_000
POLL_TIMEOUT_SECONDS = 0.25


@dataclass
class ClientSession:
    """A client's state since the server started."""

    public_key: str
    node_id: int
    last_heartbeat: HeartbeatRequest
    last_heartbeat_time: float = 0.0
    expired_session_ids: deque[str] = field(default_factory=lambda: deque(maxlen=16))
    pending_message_id: str | None = None
    uploaded_bytes: int = 0


class ClientManager:
    """A `ClientTransport`. The gateway thread calls the first three methods, the round loop the rest."""

    def __init__(self, round_loop: RoundLoop, registry: ClientRegistry, superlink: SuperLink) -> None:
        self._round_loop = round_loop
        self._limits = round_loop.limits
        self._registry = registry
        self._superlink = superlink
        self._sessions: dict[str, ClientSession] = {}
        self._activity_event = threading.Event()
        # Twice the size, because the remainder of an abandoned upload may be counted too.
        self.max_upload_bytes = 2 * round_loop.aggregator.max_reply_bytes + UPLOAD_OVERHEAD_BYTES
        self.notify_clients: Callable[[], object] = lambda: None

    def get_session(self, client: RegisteredClient) -> ClientSession | None:
        session = self._sessions.get(client.name)
        return session if session and session.public_key == client.public_key else None

    def record_heartbeat(self, client: RegisteredClient, heartbeat: HeartbeatRequest) -> ClientSession:
        """A new session ID means that the client has restarted, and expires the previous ID."""
        session = self.get_session(client)
        if session is None:
            public_key = client.public_key or ""
            node_id = self._superlink.register_node(b64decode(public_key))
            session = self._sessions[client.name] = ClientSession(public_key, node_id, heartbeat)
        if heartbeat.session != session.last_heartbeat.session:
            session.expired_session_ids.append(session.last_heartbeat.session)
        session.last_heartbeat = heartbeat
        session.last_heartbeat_time = time.monotonic()
        self.notify_round_loop()
        return session

    def notify_round_loop(self) -> None:
        self._activity_event.set()

    def get_client_states(self) -> dict[str, ClientState]:
        clients = self._registry.list_clients()
        return {client.name: self._get_client_state(client) for client in clients if not client.revoked}

    def send_message(self, client_names: list[str], message: RoundMessage) -> None:
        sessions = [self._sessions[name] for name in client_names]
        for session in sessions:
            self._cancel_pending_message(session)
        node_ids = [session.node_id for session in sessions]
        flower_messages = create_flower_messages(message, node_ids, self._limits.chunk_bytes)
        for session, message_id in zip(sessions, self._superlink.push_messages(flower_messages), strict=True):
            session.pending_message_id = message_id
        self.notify_clients()

    def collect_replies(self, *, wait: bool) -> dict[str, ClientReply | InvalidUpdateError]:
        if wait:
            self._activity_event.wait(POLL_TIMEOUT_SECONDS)
        self._activity_event.clear()
        pending = {
            session.pending_message_id: (name, session)
            for name, session in self._sessions.copy().items()
            if session.pending_message_id
        }
        replies: dict[str, ClientReply | InvalidUpdateError] = {}
        for message in self._superlink.pull_messages(pending):
            name, session = pending[message.metadata.reply_to_message_id]
            session.pending_message_id = None
            try:
                replies[name] = parse_client_reply(message)
            except ValueError:
                replies[name] = InvalidUpdateError(ExclusionCause.MALFORMED, "it cannot be parsed")
        for name, session in pending.values():
            if session.pending_message_id and session.uploaded_bytes > self.max_upload_bytes:
                detail = f"more than {self.max_upload_bytes:,} bytes"
                replies[name] = InvalidUpdateError(ExclusionCause.OVERSIZED, detail)
                self._cancel_pending_message(session)
        return replies

    def cancel_pending_messages(self) -> None:
        for session in self._sessions.copy().values():
            session.pending_message_id = None
            session.uploaded_bytes = 0
        self._superlink.delete_all_messages()

    def _cancel_pending_message(self, session: ClientSession) -> None:
        if session.pending_message_id:
            self._superlink.delete_message(session.pending_message_id)
        session.pending_message_id = None
        session.uploaded_bytes = 0

    def _get_client_state(self, client: RegisteredClient) -> ClientState:
        if not client.public_key:
            return ClientState(client.state)
        session = self.get_session(client)
        if session is None:
            return ClientState(RegistrationState.OFFLINE, public_key=client.public_key)
        heartbeat = session.last_heartbeat
        state: Availability | RegistrationState = heartbeat.availability
        has_timed_out = time.monotonic() - session.last_heartbeat_time > self._limits.offline_seconds
        if has_timed_out and state != Availability.LEFT:
            state = RegistrationState.OFFLINE
        elif state == Availability.READY and heartbeat.agreed_plan != self._round_loop.plan_digest:
            state = Availability.AWAITING_CONSENT
        sample_count = min(heartbeat.samples, self._limits.max_samples)
        attempt_id = (heartbeat.session, heartbeat.attempt)
        return ClientState(state, sample_count, attempt_id, client.public_key, heartbeat.data_revision or "")
