"""Flower's simulation runtime as `flwr run` starts it, but without a SuperLink's port.

Its public Python entry point is deprecated, and `flwr run` needs the unauthenticated Control API.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from flwr.app import ConfigRecord, Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.simulation.run_simulation import _run_simulation
from flwr.supercore.telemetry import EventType

from napari_fedcell.errors import FedcellError
from napari_fedcell.federation.protocol.messages import ClientReply, RoundMessage
from napari_fedcell.federation.transport.flower_apps import (
    create_flower_messages,
    pack_records,
    parse_client_reply,
    parse_round_message,
)

Attachment = dict[str, Any]
"""Strings and bytes that accompany a message or reply, since a simulated node has no state."""
NodeHandler = Callable[[RoundMessage, Attachment], tuple[ClientReply, Attachment]]
ATTACHMENT_KEY = "attachment"
UNLIMITED_CHUNK_BYTES = 2**40
POLL_INTERVAL_SECONDS = 0.05


class SimulatedNodes:
    def __init__(self, grid: Grid, runtime_future: Future[None], node_count: int) -> None:
        self._grid = grid
        self._runtime_future = runtime_future
        while len(list(grid.get_node_ids())) < node_count:
            self._wait_for_runtime()

    def exchange_messages(
        self, requests: Sequence[tuple[str, RoundMessage, Attachment]], on_poll: Callable[[], None]
    ) -> Iterator[tuple[str, ClientReply, Attachment]]:
        """Send each named request to a different node, and yield the replies as they arrive."""
        flower_messages = []
        for (_, message, attachment), node_id in zip(requests, self._grid.get_node_ids(), strict=False):
            (flower_message,) = create_flower_messages(message, [node_id], UNLIMITED_CHUNK_BYTES)
            flower_message.content[ATTACHMENT_KEY] = ConfigRecord(attachment)
            flower_messages.append(flower_message)
        message_ids = self._grid.push_messages(flower_messages)
        pending_names = dict(zip(message_ids, (name for name, *_ in requests), strict=True))
        while pending_names:
            on_poll()
            self._wait_for_runtime()
            for reply in self._grid.pull_messages(list(pending_names)):
                name = pending_names.pop(reply.metadata.reply_to_message_id)
                if reply.has_error():
                    traceback_lines = (reply.error.reason or "unknown cause").strip().splitlines()
                    cause = traceback_lines[-1].removesuffix("'>")
                    raise FedcellError(f"{name} failed on Ray: {cause}")
                attachment = _pop_attachment(reply)
                yield name, parse_client_reply(reply), attachment

    def _wait_for_runtime(self) -> None:
        if self._runtime_future.done():
            error = self._runtime_future.exception()
            raise FedcellError(f"Flower's simulation has stopped: {error and (error.__cause__ or error)}")
        time.sleep(POLL_INTERVAL_SECONDS)


def _pop_attachment(message: Message) -> Attachment:
    return dict(message.content.pop(ATTACHMENT_KEY))


def _create_client_app(handle_message: NodeHandler) -> ClientApp:
    app = ClientApp()

    @app.train()
    def create_reply(message: Message, context: Context) -> Message:
        attachment = _pop_attachment(message)
        reply, reply_attachment = handle_message(parse_round_message(message), attachment)
        content = pack_records(reply.metrics, reply.update_bytes, UNLIMITED_CHUNK_BYTES)
        content[ATTACHMENT_KEY] = ConfigRecord(reply_attachment)
        return Message(content, reply_to=message)

    return app


@contextmanager
def start_simulated_nodes(
    handle_message: NodeHandler, node_count: int, resources: dict[str, float]
) -> Iterator[SimulatedNodes]:
    """Start nodes on the connected Ray cluster. Its workers must be able to import `handle_message`."""
    logging.getLogger("flwr").disabled = True  # each error also arrives as a reply
    client_app = _create_client_app(handle_message)
    server_app = ServerApp()
    stop_event = threading.Event()
    grid_future: Future[Grid] = Future()
    runtime_future: Future[None] = Future()

    @server_app.main()
    def publish_grid(grid: Grid, context: Context) -> None:
        grid_future.set_result(grid)
        stop_event.wait()

    def run_runtime() -> None:
        try:
            config: dict[str, Any] = {"client_resources": {**resources}}
            exit_event = EventType.PYTHON_API_RUN_SIMULATION_LEAVE
            _run_simulation(node_count, exit_event, client_app, server_app, backend_config=config)
            runtime_future.set_result(None)
        except BaseException as error:
            runtime_future.set_exception(error)
            if not grid_future.done():
                grid_future.set_exception(error)

    thread = threading.Thread(target=run_runtime, daemon=True)
    thread.start()
    try:
        yield SimulatedNodes(grid_future.result(), runtime_future, node_count)
    finally:
        stop_event.set()
        thread.join(10)  # after Ctrl+C, a node may still be in a long round
