"""The server's only port. Nothing is reachable except through these routes."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TypeVar

from pydantic import BaseModel, ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from napari_fedcell.errors import FedcellError
from napari_fedcell.federation.protocol.keys import PUBLIC_KEY_HEADER
from napari_fedcell.federation.protocol.messages import EnrolmentRequest, HeartbeatRequest
from napari_fedcell.federation.server.client_manager import ClientSession
from napari_fedcell.federation.server.client_registry import AuthorizationError, RegisteredClient
from napari_fedcell.federation.server.coordinator import Coordinator
from napari_fedcell.federation.server.guards import (
    MAX_CONTROL_BODY_BYTES,
    RateLimiter,
    check_protocol_version,
    read_body,
    verify_request_signature,
)
from napari_fedcell.federation.server.status_page import render_status_page
from napari_fedcell.federation.transport.flower_private.superlink import FLEET_ENDPOINTS

M = TypeVar("M", bound=BaseModel)

ANONYMOUS_REQUESTS_PER_SECOND = 10
MODEL_DOWNLOAD_COST_REQUESTS = 50
LONG_POLL_TIMEOUT_SECONDS = 15
STREAM_CHUNK_BYTES = 2**20


class Gateway:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._client_manager = coordinator.client_manager
        self._registry = coordinator.client_registry
        self._limits = coordinator.config.limits
        self._client_rate_limiter = RateLimiter(self._limits.requests_per_second)
        self._anonymous_rate_limiter = RateLimiter(ANONYMOUS_REQUESTS_PER_SECOND)
        self._change_event = asyncio.Event()
        self.is_closing = False
        routes = [
            Route("/health", self._serve_health),
            Route("/enrol", self._handle_enrolment, methods=["POST"]),
            Route("/offer", self._serve_offer),
            Route("/model", self._serve_model),
            Route("/check-in", self._handle_heartbeat, methods=["POST"]),
            Route("/status", self._serve_status_page),
            Route("/status.json", self._serve_status_json),
            *(
                Route(f"/v1/fleet/{endpoint}", self._handle_fleet_request, methods=["POST"])
                for endpoint in FLEET_ENDPOINTS
            ),
        ]
        self.app = Starlette(
            routes=routes,
            lifespan=self._manage_lifespan,
            exception_handlers={FedcellError: _create_error_response},
        )
        self.app.router.redirect_slashes = False

    @asynccontextmanager
    async def _manage_lifespan(self, app: Starlette) -> AsyncIterator[None]:
        def notify_clients() -> None:
            self._change_event.set()
            self._change_event = asyncio.Event()

        self._client_manager.notify_clients = partial(
            asyncio.get_running_loop().call_soon_threadsafe, notify_clients
        )
        yield

    def _limit_anonymous_request(self, request: Request) -> None:
        self._anonymous_rate_limiter.consume_tokens(request.client.host if request.client else "")

    def _authenticate_client(self, request: Request, cost: float = 1) -> RegisteredClient:
        """Return the client that signed `request`. Anonymous requests have a separate rate limit."""
        try:
            client = self._registry.find_by_public_key(request.headers.get(PUBLIC_KEY_HEADER, ""))
            if client is None:
                raise HTTPException(
                    401, "The server does not know this lab's key. Ask the operator for an invite."
                )
            verify_request_signature(request)
            check_protocol_version(request)
            _reject_revoked_client(client)
        except HTTPException:
            self._limit_anonymous_request(request)
            raise
        self._client_rate_limiter.consume_tokens(client.name, cost)
        return client

    async def _serve_health(self, request: Request) -> Response:
        self._limit_anonymous_request(request)
        return PlainTextResponse("ok")

    async def _handle_enrolment(self, request: Request) -> Response:
        self._limit_anonymous_request(request)
        check_protocol_version(request)
        key = verify_request_signature(request)
        enrolment = await _parse_request(request, EnrolmentRequest)
        client = (
            self._registry.enrol_client(enrolment.token, key)
            if enrolment.accept
            else self._registry.get_invited_client(enrolment.token)
        )
        return _create_json_response(self._coordinator.create_offer(client))

    async def _serve_offer(self, request: Request) -> Response:
        return _create_json_response(self._coordinator.create_offer(self._authenticate_client(request)))

    async def _serve_model(self, request: Request) -> Response:
        self._authenticate_client(request, MODEL_DOWNLOAD_COST_REQUESTS)
        round_loop = self._coordinator.round_loop
        round_number = 0 if "start" in request.query_params else None
        if "best" in request.query_params:
            round_number = round_loop.history.find_best_round(round_loop.plan)
        serialised_model = round_loop.global_model.serialised_model
        if round_number is not None:
            # Loading verifies the digest, and serialising drops a 0.1.0 file's image checksums.
            serialised_model = await asyncio.to_thread(
                lambda: round_loop.history.load_model(round_number).to_bytes()
            )

        async def iter_chunks() -> AsyncIterator[bytes]:
            for start in range(0, len(serialised_model), STREAM_CHUNK_BYTES):
                yield serialised_model[start : start + STREAM_CHUNK_BYTES]

        return StreamingResponse(iter_chunks(), headers={"content-length": str(len(serialised_model))})

    async def _handle_heartbeat(self, request: Request) -> Response:
        """A long poll: respond as soon as the response differs from the one that the client has seen."""
        client = self._authenticate_client(request)
        heartbeat = await _parse_request(request, HeartbeatRequest)
        session = self._coordinator.handle_heartbeat(client, heartbeat)
        if session is None:
            raise HTTPException(409, "This lab has joined again from another program, which takes over.")
        deadline = time.monotonic() + min(LONG_POLL_TIMEOUT_SECONDS, self._limits.offline_seconds / 3)
        while (
            response := self._coordinator.create_heartbeat_response(client.name, session)
        ) == heartbeat.seen:
            if time.monotonic() > deadline or self.is_closing:
                break
            with suppress(TimeoutError):
                async with asyncio.timeout(0.5):
                    await self._change_event.wait()
            _reject_revoked_client(self._registry.find_by_public_key(session.public_key) or client)
        return _create_json_response(response)

    async def _handle_fleet_request(self, request: Request) -> ASGIApp:
        session = self._client_manager.get_session(self._authenticate_client(request))
        is_upload = "/push-" in request.url.path
        if session is None or (is_upload and session.pending_message_id is None):
            raise HTTPException(410, "The server has no pending message for this request.")
        body = await read_body(
            request, self._limits.max_request_bytes if is_upload else MAX_CONTROL_BODY_BYTES
        )
        if is_upload:
            self._count_upload(session, len(body))

        async def forward_request(scope: Scope, receive: Receive, send: Send) -> None:
            buffered_messages: list[Message] = [{"type": "http.request", "body": body}]

            async def replay_body() -> Message:
                return buffered_messages.pop() if buffered_messages else await receive()

            await self._coordinator.superlink.fleet_app(dict(scope), replay_body, send)
            if is_upload:
                self._client_manager.notify_round_loop()

        return forward_request

    def _count_upload(self, session: ClientSession, byte_count: int) -> None:
        session.uploaded_bytes += byte_count
        max_bytes = self._client_manager.max_upload_bytes
        if session.uploaded_bytes > max_bytes:
            self._client_manager.notify_round_loop()
            size = f"{session.uploaded_bytes:,} bytes or more"
            raise HTTPException(413, f"An update of {size} is over the limit of {max_bytes:,}.")

    async def _serve_status_page(self, request: Request) -> Response:
        self._authenticate_operator(request)
        return render_status_page(self._coordinator.get_status())

    async def _serve_status_json(self, request: Request) -> Response:
        self._authenticate_operator(request)
        return _create_json_response(self._coordinator.get_status())

    def _authenticate_operator(self, request: Request) -> None:
        token = request.query_params.get("token", "")
        if not secrets.compare_digest(token.encode(), self._coordinator.config.status_token.encode()):
            self._limit_anonymous_request(request)
            raise HTTPException(401, "This page needs the link that 'fedcell status' prints.")


def _reject_revoked_client(client: RegisteredClient) -> None:
    if client.revoked:
        raise HTTPException(403, "The operator has revoked this lab's access.")


async def _parse_request(request: Request, message_class: type[M]) -> M:
    try:
        return message_class.model_validate_json(await read_body(request, MAX_CONTROL_BODY_BYTES))
    except ValidationError as error:
        raise HTTPException(400, "The server cannot parse this request.") from error


def _create_json_response(content: BaseModel) -> Response:
    return Response(content.model_dump_json(), media_type="application/json")


def _create_error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, AuthorizationError):
        return PlainTextResponse(str(error), 403)
    return PlainTextResponse(
        "The server cannot use its state directory; its disk may be full. Try again later.", 507
    )
