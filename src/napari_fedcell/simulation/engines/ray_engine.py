"""Labs as the nodes of Flower's simulation, on a Ray cluster of this computer or an existing one.

A message carries the client's state, and its samples are in Ray's object store. So any worker can run any
client, and a cluster needs this package but none of the files.
"""

import logging
import os
import site
import socket
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from napari_fedcell.errors import FedcellError
from napari_fedcell.federation.protocol.messages import ClientReply, RoundMessage
from napari_fedcell.federation.protocol.plan import FederationPlan
from napari_fedcell.models.model import Model
from napari_fedcell.simulation.clients import SimulatedClient, SimulatedClientConfig
from napari_fedcell.simulation.engines.base import ClientRequest
from napari_fedcell.utils.extras import import_extra
from napari_fedcell.utils.progress import Progress, ProgressCallback

if TYPE_CHECKING:
    from napari_fedcell.federation.transport.flower_private.simulation import Attachment, SimulatedNodes

CLIENTS_PER_WORKER = 16
CLIENTS_PER_GPU = 4


class RayEngine:
    name = "ray"

    def __init__(self, nodes: "SimulatedNodes") -> None:
        self._nodes = nodes
        self._references: dict[SimulatedClientConfig, tuple[Any, bytes]] = {}

    def run_requests(
        self, requests: Sequence[ClientRequest], progress: ProgressCallback
    ) -> Iterator[tuple[ClientRequest, ClientReply]]:
        configs = [request.client.config for request in requests]
        self._references = {config: self._references.get(config) or _put_config(config) for config in configs}
        requests_by_name = {request.client.config.name: request for request in requests}
        replies = self._nodes.exchange_messages(
            [
                (name, request.message, self._create_attachment(request))
                for name, request in requests_by_name.items()
            ],
            lambda: progress(Progress(0, 0, "Training on Ray")),
        )
        for name, reply, attachment in replies:
            request = requests_by_name[name]
            request.client.state = attachment["state"]
            yield request, reply

    def _create_attachment(self, request: ClientRequest) -> "Attachment":
        return {
            "config": self._references[request.client.config][1],
            "plan": request.plan.model_dump_json(),
            "model": request.global_model.serialised_model,
            "state": request.client.state,
        }


def _put_config(config: SimulatedClientConfig) -> tuple[Any, bytes]:
    """Return the object reference, which keeps `config` in Ray's store, and its serialised form."""
    import ray

    reference = ray.put(config)
    return reference, ray.cloudpickle.dumps(reference)


@lru_cache(CLIENTS_PER_WORKER)
def _load_client(serialised_reference: bytes) -> SimulatedClient:
    import ray

    # Unpickling is safe here: the study's process created these bytes.
    return SimulatedClient(ray.get(ray.cloudpickle.loads(serialised_reference)))


def _handle_message(message: RoundMessage, attachment: "Attachment") -> tuple[ClientReply, "Attachment"]:
    client = _load_client(attachment["config"])
    client.state = attachment["state"]
    model = Model.from_bytes(attachment["model"], "The study's model")
    reply = client.create_reply(model, message.config, FederationPlan.model_validate_json(attachment["plan"]))
    return reply, {"state": client.state}


@contextmanager
def isolate_ray_environment() -> Iterator[None]:
    """Processes that Ray starts in this context bind to loopback and make no outbound requests."""
    with tempfile.TemporaryDirectory(prefix="fedcell-ray-") as home:
        # Without this file in HOME, Ray queries cloud metadata services even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        original_environment = os.environ.copy()
        os.environ.update(
            PYTHONUSERBASE=site.getuserbase(),  # keeps packages from `pip install --user` importable
            HOME=home,
            USERPROFILE=home,
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        )
        try:
            yield
        finally:
            for name in os.environ.keys() - original_environment.keys():
                del os.environ[name]
            os.environ.update(original_environment)


@contextmanager
def start_ray_engine(
    client_count: int, address: str | None, threads: int, device: str
) -> Iterator[RayEngine]:
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
    with nullcontext() if is_remote_address(address) else isolate_ray_environment():
        ray = import_extra("ray", "simulation", "The engine 'ray'")
        _connect_to_cluster(ray, address)
    from napari_fedcell.federation.transport.flower_private.simulation import start_simulated_nodes

    try:
        max_core_count = max(node["Resources"].get("CPU", 0) for node in ray.nodes())
        if threads > max_core_count:
            raise FedcellError(
                f"--threads is {threads}, but no Ray node has more than {max_core_count:g} cores."
            )
        has_gpus = device != "cpu" and ray.cluster_resources().get("GPU")
        resources = {"num_cpus": threads, "num_gpus": 1 / CLIENTS_PER_GPU if has_gpus else 0}
        with start_simulated_nodes(_handle_message, client_count, resources) as nodes:
            yield RayEngine(nodes)
    finally:
        ray.shutdown()


def is_remote_address(address: str | None) -> bool:
    return bool(address) and urlsplit(f"//{address}").hostname not in ("127.0.0.1", "localhost", "::1")


def _connect_to_cluster(ray: Any, address: str | None) -> None:
    options = {"logging_level": logging.ERROR, "log_to_driver": False}
    if not address:
        ray.init("local", include_dashboard=False, **options)
        return
    try:
        parts = urlsplit(f"//{address}")
        socket.create_connection((parts.hostname, parts.port or 0), 10).close()  # Ray retries for minutes
        ray.init(address, **options)
    except (OSError, ValueError, RuntimeError) as error:
        raise FedcellError(
            f"Cannot use the Ray cluster at {address}, which should be HOST:PORT: {error}"
        ) from error
