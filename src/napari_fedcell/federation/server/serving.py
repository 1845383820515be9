"""Starting a server: its socket, gateway thread and coordinator."""

import ipaddress
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import uvicorn

from napari_fedcell.errors import FedcellError
from napari_fedcell.federation.server.configuration import (
    ServeOptions,
    create_config,
    load_initial_model,
    resolve_plan,
)
from napari_fedcell.federation.server.coordinator import Coordinator
from napari_fedcell.federation.server.gateway import Gateway
from napari_fedcell.federation.server.history import RoundHistory
from napari_fedcell.federation.server.process import notify_parent_process
from napari_fedcell.federation.server.state import ServerConfig, StateDirectory
from napari_fedcell.federation.server.status import format_address
from napari_fedcell.tasks.registry import get_task_name

DEFAULT_PORT = 8443
# Below the usual limit of open files, and on Windows below that of its selector.
MAX_CONNECTIONS = {"darwin": 200, "win32": 450}.get(sys.platform, 900)
logger = logging.getLogger(__name__)


def run_server(
    directory: Path, options: ServeOptions, log_message: Callable[[str], None], stop_event: threading.Event
) -> None:
    """Run a federation, or resume it, and offer its model until `stop_event` is set."""
    state_directory = StateDirectory(directory)
    with state_directory.acquire_lock():
        state_directory.validate_files()
        previous_config = state_directory.load_config() if state_directory.config_path.exists() else None
        initial_model = load_initial_model(state_directory, options, is_new=previous_config is None)
        plan, limits = resolve_plan(options, previous_config, get_task_name(initial_model.info))
        default_port = previous_config.port if previous_config else DEFAULT_PORT
        port = default_port if options.port is None else options.port
        with _create_listener(options.host, port) as listener:
            config = create_config(
                state_directory, options, previous_config, plan, limits, listener.getsockname()[1]
            )
            RoundHistory.resume_or_create(state_directory.rounds_directory, initial_model)
            config.write_json(state_directory.config_path, private=True)
            coordinator = Coordinator(state_directory, config, log_message, stop_event)
            with _run_gateway(
                Gateway(coordinator), listener, *state_directory.get_certificate_paths(config), stop_event
            ):
                log_message(_format_startup_message(state_directory, config, listener))
                logger.info("Serving %s on port %d", directory, config.port)
                notify_parent_process()
                coordinator.run()


def _create_listener(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        cause = (
            "no such host"
            if isinstance(error, socket.gaierror)
            else str(error.strerror).partition(" (")[0].lower()
        )
        raise FedcellError(
            f"Cannot listen on {host}, port {port}: {cause}. Choose another --port or --host."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # avoids a 40 ms delay per small response
    return listener


@contextmanager
def _run_gateway(
    gateway: Gateway, listener: socket.socket, certificate: Path, key: Path, stop_event: threading.Event
) -> Iterator[None]:
    uvicorn_config = uvicorn.Config(
        gateway.app,
        ssl_certfile=certificate,
        ssl_keyfile=key,
        log_level="error",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        ws="none",
        # Windows' default loop stops listening permanently if a connection is reset during accept.
        loop="asyncio:SelectorEventLoop" if os.name == "nt" else "auto",
        limit_concurrency=MAX_CONNECTIONS,
        timeout_keep_alive=30,
        timeout_graceful_shutdown=2,
    )
    server = uvicorn.Server(uvicorn_config)

    def serve_requests() -> None:
        try:
            server.run([listener.dup()])
        finally:
            stop_event.set()

    thread = threading.Thread(target=serve_requests, name="gateway", daemon=True)
    thread.start()
    try:
        while not server.started:
            if not thread.is_alive():
                raise FedcellError("The gateway did not start.")
            time.sleep(0.01)
        yield
    finally:
        gateway.is_closing = True
        server.should_exit = True
        thread.join()


def _format_startup_message(
    state_directory: StateDirectory, config: ServerConfig, listener: socket.socket
) -> str:
    lines = [
        f"Serving on {format_address(config.host, config.port)}. Invites carry the address {config.address}."
    ]
    if ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        public_options = f"--host 0.0.0.0 --public-address NAME:{config.port}"
        lines.append(f"Only this computer can connect. To let others in, add: {public_options}")
    lines.append(f'To invite a lab: fedcell invite "{state_directory.path}" LAB_NAME')
    lines.append(f'To watch: fedcell status "{state_directory.path}"')
    return "\n".join(lines)
