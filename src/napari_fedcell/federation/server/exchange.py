"""The round loop's interface to clients, and the exchange of one message for their replies."""

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import StrEnum
from typing import Generic, Protocol, TypeVar

from napari_fedcell.federation.protocol.messages import Availability, ClientReply, RoundConfig, RoundMessage
from napari_fedcell.federation.server.exclusions import Exclusion, ExclusionCause, InvalidUpdateError

T = TypeVar("T")


class RegistrationState(StrEnum):
    """The state of a client that is not reporting its `Availability`."""

    INVITED = "invited"
    INVITE_EXPIRED = "invite expired"
    ENROLLED = "enrolled"
    OFFLINE = "offline"
    """Enrolled, but the running server has no recent heartbeat."""
    REVOKED = "revoked"


@dataclass(frozen=True)
class ClientState:
    state: Availability | RegistrationState
    sample_count: int = 0
    attempt_id: Hashable = None
    """Changes when the client has abandoned its pending message."""
    public_key: str = ""
    data_revision: str = ""

    @property
    def is_ready(self) -> bool:
        return self.state == Availability.READY


class ClientTransport(Protocol):
    """Delivers messages to clients, by name: through Flower, or within this process."""

    def get_client_states(self) -> dict[str, ClientState]:
        """Every client that is not revoked, ready or not."""

    def send_message(self, client_names: list[str], message: RoundMessage) -> None:
        """Send `message`, replacing any message that these clients have not answered."""

    def collect_replies(self, *, wait: bool) -> dict[str, ClientReply | InvalidUpdateError]:
        """The replies received since the last call. With `wait`, first block briefly for any event."""

    def cancel_pending_messages(self) -> None:
        """Discard all unanswered messages."""


class MessageExchange(Generic[T]):
    """One message and its replies. At most one reply of each client is accepted, however often it restarts.

    The exchange ends when `quorum` replies are accepted and every other recipient has replied, disconnected
    or exceeded `timeout_seconds`. Below the quorum, every ready client is a recipient and none times out.
    The replies that `find_outliers` names do not count toward `quorum`.
    """

    def __init__(
        self,
        transport: ClientTransport,
        message: RoundMessage,
        validate_reply: Callable[[str, ClientReply], T],
        *,
        quorum: int,
        timeout_seconds: float,
        find_outliers: Callable[[dict[str, T]], dict[str, Exclusion]] = lambda replies: {},
    ) -> None:
        self._transport = transport
        self._message = message
        self._validate_reply = validate_reply
        self._quorum = quorum
        self._timeout_seconds = timeout_seconds
        self._find_outliers = find_outliers
        self._attempt_ids: dict[str, Hashable] = {}  # of each recipient, when the message was last sent
        self._deadline = 0.0
        self.accepted_replies: dict[str, T] = {}
        self.rejections: dict[str, Exclusion] = {}
        self.pending_clients: list[str] = []
        self.client_states = transport.get_client_states()

    def send_to_clients(self, client_names: list[str]) -> None:
        if not client_names:
            return
        if set(client_names) - set(self._attempt_ids):
            self._deadline = time.monotonic() + self._timeout_seconds
        for name in client_names:
            self._attempt_ids[name] = self.client_states[name].attempt_id
            self.rejections.pop(name, None)
        self._transport.send_message(client_names, self._message)

    def poll_replies(self) -> bool:
        """Send the message where needed and process new replies. Return whether the exchange continues."""
        self.client_states = self._transport.get_client_states()
        self.accepted_replies = {
            name: reply for name, reply in self.accepted_replies.items() if name in self.client_states
        }
        has_quorum = self._has_quorum()
        if not has_quorum:
            self._discard_superseded_outliers()
        recipients = [
            name
            for name, state in self.client_states.items()
            if state.is_ready and name not in self.accepted_replies
        ]
        if has_quorum:
            recipients = [name for name in recipients if name in self._attempt_ids]
        self.send_to_clients([name for name in recipients if self._is_new_attempt(name)])
        self.pending_clients = [name for name in recipients if name not in self.rejections]
        if not has_quorum or (self.pending_clients and time.monotonic() <= self._deadline):
            self._receive_replies(wait=True)
            return True
        self._receive_replies(wait=False)  # a client may have replied and then disconnected
        if not self._has_quorum():  # a last reply can turn previous ones into outliers
            return True
        self._transport.cancel_pending_messages()
        return False

    def get_outliers(self) -> dict[str, Exclusion]:
        return self._find_outliers(self.accepted_replies)

    def get_exclusions(self) -> dict[str, Exclusion]:
        """The recipients without a usable reply."""
        missing_names = [name for name in self._attempt_ids if name not in self.accepted_replies]
        return {name: self.explain_missing_reply(name) for name in missing_names} | self.get_outliers()

    def _has_quorum(self) -> bool:
        return len(self.accepted_replies) - len(self.get_outliers()) >= self._quorum

    def _discard_superseded_outliers(self) -> None:
        """An outlier that has rejoined may have corrected its data, so it gets the message again."""
        for name in self.get_outliers():
            if self.client_states[name].is_ready and self._is_new_attempt(name):
                del self.accepted_replies[name]

    def _is_new_attempt(self, name: str) -> bool:
        return name not in self._attempt_ids or self._attempt_ids[name] != self.client_states[name].attempt_id

    def _receive_replies(self, *, wait: bool) -> None:
        for name, reply in self._transport.collect_replies(wait=wait).items():
            try:
                if isinstance(reply, InvalidUpdateError):
                    raise reply
                if name in self.client_states:
                    self.accepted_replies.setdefault(name, self._validate_reply(name, reply))
            except InvalidUpdateError as error:
                self.rejections[name] = error.exclusion

    def explain_missing_reply(self, name: str) -> Exclusion:
        if name not in self.client_states:
            return Exclusion(ExclusionCause.REVOKED)
        if name in self.rejections:
            return self.rejections[name]
        if self.client_states[name].is_ready:
            return Exclusion(ExclusionCause.TIMEOUT)
        return Exclusion(ExclusionCause.UNAVAILABLE, self.client_states[name].state)


class RoundChannel:
    """Lets an aggregator send further requests to the clients that have trained in a round.

    Parameters
    ----------
    transport : ClientTransport
    config : RoundConfig
        The header of every request.
    timeout_seconds : float
        For each request.
    on_poll : callable
        Called while replies are pending. It may raise `Cancelled`.
    """

    def __init__(
        self,
        transport: ClientTransport,
        config: RoundConfig,
        timeout_seconds: float,
        on_poll: Callable[[], None],
    ) -> None:
        self.config = config
        self.exclusions: dict[str, Exclusion] = {}
        """Why each client has failed to answer a request."""
        self._transport = transport
        self._timeout_seconds = timeout_seconds
        self._on_poll = on_poll

    def get_public_keys(self, client_names: list[str]) -> list[str]:
        """Raises ValueError if a client has been revoked."""
        states = self._transport.get_client_states()
        if revoked_names := [name for name in client_names if name not in states]:
            raise ValueError(f"{revoked_names[0]} was revoked")
        return [states[name].public_key for name in client_names]

    def request_replies(
        self, client_names: list[str], content: bytes, parse_reply: Callable[[str, bytes], T]
    ) -> dict[str, T]:
        """Return the parsed replies, by name. `parse_reply` rejects one by raising ValueError."""

        def validate_reply(name: str, reply: ClientReply) -> T:
            if not reply.update_bytes:
                raise InvalidUpdateError(ExclusionCause.MASKING_DECLINED)
            try:
                return parse_reply(name, reply.update_bytes)
            except ValueError as error:
                raise InvalidUpdateError(ExclusionCause.MALFORMED, "a secure aggregation reply") from error

        message = RoundMessage(self.config, content)
        exchange = MessageExchange(
            self._transport, message, validate_reply, quorum=0, timeout_seconds=self._timeout_seconds
        )
        states = exchange.client_states
        exchange.send_to_clients([name for name in client_names if name in states and states[name].is_ready])
        while exchange.poll_replies():
            self._on_poll()
        for name in set(client_names) - set(exchange.accepted_replies):
            self.exclusions[name] = exchange.explain_missing_reply(name)
        return exchange.accepted_replies
