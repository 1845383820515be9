"""A lab's requests to the gateway. Every byte that leaves the lab passes through `_send_request`."""

import logging
import ssl
from typing import Any, Literal, Self, TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from napari_fedcell.errors import FedcellError, format_validation_error
from napari_fedcell.federation.client.state import Membership, get_transmission_log
from napari_fedcell.federation.protocol.keys import create_signed_headers, encode_public_key, load_private_key
from napari_fedcell.federation.protocol.messages import (
    PROTOCOL_HEADER,
    PROTOCOL_VERSION,
    EnrolmentRequest,
    HeartbeatRequest,
    HeartbeatResponse,
    PlanOffer,
)
from napari_fedcell.models.model import Model
from napari_fedcell.tasks.registry import get_task_name
from napari_fedcell.utils.progress import Progress, ProgressCallback, ignore_progress
from napari_fedcell.utils.text import sanitise_text

M = TypeVar("M", bound=BaseModel)

MAX_RESPONSE_BYTES = 8_000_000
MAX_MODEL_BYTES = 500_000_000
HTTP_TIMEOUT = httpx.Timeout(60, connect=30)
NON_RETRYABLE_STATUS_CODES = {400, 401, 403, 409, 413, 426}
EXPLAINED_STATUS_CODES = {412, 429, 507}  # retryable, with a message for the user as the body
logger = logging.getLogger(__name__)


class ServerUnavailableError(FedcellError):
    """A possibly transient failure, after which a running client retries."""


class RequestRejectedError(FedcellError):
    def __init__(self, message: str, status_code: int) -> None:
        super().__init__(message)
        self.status_code = status_code


class ServerConnection:
    """Honours HTTPS_PROXY. It may be used from several threads."""

    def __init__(self, membership: Membership) -> None:
        self.membership = membership
        self.address = membership.invite.address
        try:
            self._key = load_private_key(membership.key)
            self._client = httpx.Client(
                verify=_create_ssl_context(membership.invite.authority), timeout=HTTP_TIMEOUT
            )
        except (ValueError, ImportError, ssl.SSLError, httpx.InvalidURL) as error:
            raise FedcellError(
                f"Cannot use the key in {membership.path}, or the HTTPS_PROXY setting: {error}"
            ) from error
        self._last_logged_heartbeat: HeartbeatRequest | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._client.close()

    def log_transmission(self, event: str, **details: Any) -> None:
        """Log what is about to be sent. If logging fails, this raises and nothing is sent."""
        get_transmission_log().append_event(event, to=self.address, **details)

    def fetch_offer(self) -> PlanOffer:
        """Fetch the plan, without consuming the invite."""
        return self._fetch_offer_if_enrolled() or self._present_invite(accept=False)

    def enrol_client(self) -> None:
        """Consume the invite, unless already enrolled. The key is saved before the server receives it."""
        if self.membership.lab is None:
            offer = self._fetch_offer_if_enrolled()
            self.membership.save()
            self.membership.lab = (offer or self._present_invite(accept=True)).lab
            self.membership.save()
        self.membership.set_as_current()

    def send_heartbeat(self, heartbeat: HeartbeatRequest) -> HeartbeatResponse:
        client_state = heartbeat.model_copy(update={"seen": None})
        if client_state != self._last_logged_heartbeat:
            self.log_transmission(
                "sign of life, repeated until it changes", **client_state.model_dump(exclude={"seen"})
            )
            self._last_logged_heartbeat = client_state
        return self._parse_response(
            HeartbeatResponse, self._send_request("/check-in", heartbeat.model_dump_json().encode())
        )

    def download_model(
        self, progress: ProgressCallback = ignore_progress, *, version: Literal["best", "start"] | None = None
    ) -> Model:
        self.log_transmission("asked for the global model")
        path = f"/model?{version}" if version else "/model"
        content = self._send_request(path, max_bytes=MAX_MODEL_BYTES, progress=progress)
        model = Model.from_bytes(content, f"The model from {self.address}")
        get_task_name(model.info)  # raises for a network that no task trains
        return model

    def send_fleet_request(self, endpoint: str, body: bytes) -> bytes:
        try:
            return self._send_request(f"/v1/fleet/{endpoint}", body, content_type="application/protobuf")
        except RequestRejectedError as error:
            if error.status_code == 413:
                raise
            # Flower rejects a transfer that began before a server restart or a suspend. The next
            # heartbeat detects a permanent rejection.
            raise ServerUnavailableError(f"{self.address} no longer accepts this message.") from error

    def _fetch_offer_if_enrolled(self) -> PlanOffer | None:
        """A saved key may be enrolled without the lab knowing, if the server's response was lost."""
        if not self.membership.path.exists():
            return None
        self.log_transmission("asked for the plan")
        try:
            return self._parse_response(PlanOffer, self._send_request("/offer"))
        except RequestRejectedError as error:
            if error.status_code != 401 or self.membership.lab:
                raise
            return None

    def _present_invite(self, *, accept: bool) -> PlanOffer:
        self.log_transmission(
            "used the invite" if accept else "showed the invite", public_key=encode_public_key(self._key)
        )
        enrolment = EnrolmentRequest(token=self.membership.invite.token, accept=accept)
        return self._parse_response(
            PlanOffer, self._send_request("/enrol", enrolment.model_dump_json().encode())
        )

    def _parse_response(self, message_class: type[M], content: bytes) -> M:
        try:
            return message_class.model_validate_json(content)
        except ValidationError as error:
            cause = sanitise_text(format_validation_error(error))
            raise FedcellError(
                f"{self.address} sent a response that this lab does not accept: {cause}"
            ) from error

    def _send_request(
        self,
        path: str,
        body: bytes | None = None,
        *,
        content_type: str = "application/json",
        max_bytes: int = MAX_RESPONSE_BYTES,
        progress: ProgressCallback = ignore_progress,
    ) -> bytes:
        headers = create_signed_headers(self._key) | {
            PROTOCOL_HEADER: PROTOCOL_VERSION,
            "content-type": content_type,
            "accept-encoding": "identity",
        }
        method = "GET" if body is None else "POST"
        url = f"https://{self.address}{path}"
        chunks = []
        size = 0
        try:
            with self._client.stream(method, url, content=body, headers=headers) as response:
                expected_size = int(response.headers.get("content-length", 0))
                for chunk in response.iter_raw():
                    size += len(chunk)
                    if size > max_bytes:
                        raise FedcellError(f"The response from {self.address} exceeds {max_bytes:,} bytes.")
                    chunks.append(chunk)
                    progress(Progress(size, expected_size, "Getting the global model"))
        except httpx.HTTPError as error:
            raise ServerUnavailableError(self._describe_failure(error)) from error
        if response.status_code == 200:
            return b"".join(chunks)
        logger.debug("%s %s returned HTTP status %d", method, path, response.status_code)
        server_message = sanitise_text(b"".join(chunks).decode(errors="replace"))
        if response.status_code in NON_RETRYABLE_STATUS_CODES:
            raise RequestRejectedError(server_message, response.status_code)
        if response.status_code in EXPLAINED_STATUS_CODES:
            raise ServerUnavailableError(server_message)
        raise ServerUnavailableError(f"{self.address} responded with HTTP status {response.status_code}.")

    def _describe_failure(self, error: httpx.HTTPError) -> str:
        if certificate_error := _find_certificate_error(error):
            cause = certificate_error.verify_message
            return (
                f"{self.address} is not the server that this lab trusts ({cause}). The server may have "
                "been set up anew, a firewall may be inspecting the connection, or this computer's clock "
                "may be wrong."
            )
        if isinstance(error, httpx.ProxyError):
            return f"The proxy does not let this computer reach {self.address} ({error})."
        return (
            f"Cannot reach the server at {self.address} ({str(error) or 'no response'}). "
            "Check that it is running, and that this network or its HTTPS_PROXY allows the connection."
        )


def _find_certificate_error(error: BaseException | None) -> ssl.SSLCertVerificationError | None:
    """httpx and httpcore each wrap the original exception in a generic one."""
    while error is not None and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error


def _create_ssl_context(authority: str | None) -> ssl.SSLContext:
    if authority:
        return ssl.create_default_context(cadata=authority)
    context = httpx.create_ssl_context()
    context.load_default_certs()  # includes an institution's private certificate authority
    return context
