"""The gateway's request checks: version, signature, clock, rate and size."""

import asyncio
import time
from collections import OrderedDict

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from napari_fedcell import __version__
from napari_fedcell.federation.protocol.keys import MAX_CLOCK_SKEW, PUBLIC_KEY_HEADER, verify_signed_headers
from napari_fedcell.federation.protocol.messages import PROTOCOL_HEADER, PROTOCOL_VERSION

MAX_CONTROL_BODY_BYTES = 16_000
BODY_TIMEOUT_SECONDS = 600
BURST_SECONDS = 10
MAX_TRACKED_CALLERS = 10_000


class RateLimiter:
    """A token bucket for each caller, with `per_second` tokens a second and a capacity of `BURST_SECONDS`."""

    def __init__(self, per_second: float) -> None:
        self._per_second = per_second
        self._refill_times: OrderedDict[str, float] = OrderedDict()

    def consume_tokens(self, caller: str, token_count: float = 1) -> None:
        now = time.monotonic()
        refill_time = max(self._refill_times.get(caller, now), now)
        if refill_time > now + BURST_SECONDS:
            message = f"Too many requests: the server allows {self._per_second:g} a second."
            raise HTTPException(429, message, {"retry-after": str(BURST_SECONDS)})
        self._refill_times[caller] = refill_time + token_count / self._per_second
        self._refill_times.move_to_end(caller)
        if len(self._refill_times) > MAX_TRACKED_CALLERS:
            self._refill_times.popitem(last=False)


def check_protocol_version(request: Request) -> None:
    client_version = request.headers.get(PROTOCOL_HEADER, "none")
    if client_version != PROTOCOL_VERSION:
        raise HTTPException(
            426,
            f"The versions differ: the server uses protocol {PROTOCOL_VERSION} and this computer "
            f"{client_version[:20]}. Install napari-fedcell {__version__}, which the server runs.",
        )


def verify_request_signature(request: Request) -> str:
    """Return the public key that signed the request, if its timestamp is recent."""
    try:
        clock_skew = verify_signed_headers(request.headers)
    except ValueError as error:
        raise HTTPException(401, "This request is not signed by a lab's key.") from error
    if abs(clock_skew) > MAX_CLOCK_SKEW:
        minutes = abs(clock_skew.total_seconds()) / 60
        direction = "ahead of" if clock_skew.total_seconds() > 0 else "behind"
        raise HTTPException(
            412,
            f"This computer's clock is {minutes:,.0f} minutes {direction} "
            "the server's. Set the date, time and time zone automatically, or ask the operator to.",
        )
    return request.headers[PUBLIC_KEY_HEADER]


async def read_body(request: Request, max_bytes: int) -> bytes:
    """Read the body. Reject it as soon as its declared or received size exceeds `max_bytes`."""

    def check_size(size: int) -> None:
        if size > max_bytes:
            raise HTTPException(
                413, f"A request of {size:,} bytes is over the server's limit of {max_bytes:,} bytes."
            )

    check_size(int(request.headers.get("content-length", 0)))
    chunks = []
    size = 0
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                size += len(chunk)
                check_size(size)
                chunks.append(chunk)
    except (ClientDisconnect, TimeoutError) as error:
        raise HTTPException(408, "The request body is incomplete.") from error
    return b"".join(chunks)
