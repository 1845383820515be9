"""The thread that sends heartbeats, also during training, and keeps the server's latest response."""

import hmac
import logging
import secrets
import threading
import time
from contextlib import suppress

from napari_fedcell.errors import FedcellError
from napari_fedcell.federation.client.connection import ServerConnection, ServerUnavailableError
from napari_fedcell.federation.protocol.messages import Availability, HeartbeatRequest, HeartbeatResponse

MAX_RETRY_INTERVAL_SECONDS = 10.0
logger = logging.getLogger(__name__)


def compute_data_revision(private_key: str, data_digest: str) -> str:
    """A keyed hash, by which a server can detect a change of the data but cannot test a guess of them."""
    return hmac.digest(private_key.encode(), data_digest.encode(), "sha256").hex()


class HeartbeatSender:
    def __init__(
        self,
        connection: ServerConnection,
        sample_count: int,
        data_revision: str,
        agreed_plan: str,
        availability: Availability,
        shares_name: bool = False,
    ) -> None:
        self._connection = connection
        self.current_request = HeartbeatRequest(
            session=secrets.token_hex(16),
            attempt=0,
            availability=availability,
            agreed_plan=agreed_plan,
            samples=sample_count,
            data_revision=data_revision,
            shares_name=shares_name,
        )
        self._response: HeartbeatResponse | None = None
        self._fatal_error: Exception | None = None
        self._response_event = threading.Event()
        self._stop_event = threading.Event()
        self.connection_error: str | None = None
        threading.Thread(target=self._send_heartbeats, name="heartbeat", daemon=True).start()

    def get_latest_response(self) -> HeartbeatResponse | None:
        """Return None while disconnected. Raise an error that no retry can fix, such as revocation."""
        if self._fatal_error:
            raise self._fatal_error
        return self._response

    def wait_for_response(self, timeout_seconds: float) -> None:
        self._response_event.wait(timeout_seconds)
        self._response_event.clear()

    def send_availability(self, availability: Availability, agreed_plan: str | None) -> None:
        """Start a new attempt immediately, which makes the server resend any unanswered message."""
        fields = {
            "availability": availability,
            "agreed_plan": agreed_plan,
            "attempt": self.current_request.attempt + 1,
        }
        self.current_request = self.current_request.model_copy(update=fields)
        with suppress(FedcellError):  # the thread retries, and reports the error
            self._connection.send_heartbeat(self.current_request)

    def stop(self) -> None:
        self._stop_event.set()
        self.send_availability(Availability.LEFT, None)

    def _send_heartbeats(self) -> None:
        outage_start_time = 0.0
        while not self._stop_event.is_set():
            try:
                request = self.current_request.model_copy(update={"seen": self._response})
                self._response = self._connection.send_heartbeat(request)
                self.connection_error = None
            except ServerUnavailableError as error:
                if not self.connection_error:
                    outage_start_time = time.monotonic()
                    logger.info("Heartbeat failed: %s", error)
                self._response = None
                self.connection_error = str(error)
                backoff_seconds = 0.3 + (time.monotonic() - outage_start_time) / 10
                self._stop_event.wait(min(backoff_seconds, MAX_RETRY_INTERVAL_SECONDS))
            except Exception as error:
                self._fatal_error = error
                self._stop_event.set()
            self._response_event.set()
