"""A federation's status, for the terminal and the web page."""

import ssl
from collections.abc import Mapping

import httpx

from napari_fedcell.federation.protocol.messages import Availability
from napari_fedcell.federation.protocol.plan import FederationPlan
from napari_fedcell.federation.server.client_registry import ClientRegistry
from napari_fedcell.federation.server.exclusions import format_exclusions
from napari_fedcell.federation.server.history import RoundHistory, RoundRecord
from napari_fedcell.federation.server.round_loop import RoundStatus
from napari_fedcell.federation.server.state import ServerConfig, StateDirectory
from napari_fedcell.utils.storage import Settings, VersionedRecord
from napari_fedcell.utils.text import format_duration

LOOPBACK_BY_WILDCARD_HOST = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class ClientSummary(Settings):
    name: str
    state: str
    rounds: int
    score: float | None


class ServerStatus(VersionedRecord):
    running: bool
    activity: str
    time_left: str | None
    plan: FederationPlan
    secure_aggregation: bool
    labs: list[ClientSummary]
    rounds: list[RoundRecord]
    kept_models: list[int]
    best_round: int | None
    left_out: list[tuple[int, str, str]]
    """Round, lab and reason, newest first."""


def build_status(
    config: ServerConfig,
    history: RoundHistory,
    registry: ClientRegistry,
    round_status: RoundStatus | None = None,
    states: Mapping[str, str] | None = None,
    seconds_left: float | None = None,
) -> ServerStatus:
    """Without `round_status`, the status of a server that is not running."""
    rounds = history.rounds
    states = {**{client.name: client.state for client in registry.list_clients()}, **(states or {})}
    if history.last_round.number >= config.plan.compute_cycle_end(history.last_round.number):
        states = {lab: "finished" if state == Availability.LEFT else state for lab, state in states.items()}
    metric = config.plan.task_spec.metric_names[0]
    latest_scores = {lab: scores.get(metric) for record in rounds for lab, scores in record.scores.items()}
    exclusions = [(record.number, *entry) for record in rounds for entry in record.left_out.items()]
    rejections = round_status.rejections if round_status else {}
    exclusions += [(len(rounds), *entry) for entry in format_exclusions(rejections).items()]
    return ServerStatus(
        running=round_status is not None,
        activity=round_status.message if round_status else "The server is not running.",
        time_left=format_duration(seconds_left) if seconds_left else None,
        plan=config.plan,
        secure_aggregation=config.plan.secure_aggregation,
        labs=[
            ClientSummary(
                name=lab,
                state=state,
                rounds=sum(lab in record.labs for record in rounds),
                score=latest_scores.get(lab),
            )
            for lab, state in states.items()
        ],
        rounds=rounds,
        kept_models=history.list_retained_rounds(),
        best_round=history.find_best_round(config.plan),
        left_out=exclusions[::-1],
    )


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def get_status_page_url(config: ServerConfig) -> str:
    return f"https://{config.address}/status?token={config.status_token}"


def read_status(state_directory: StateDirectory) -> ServerStatus:
    """Query the running server, which may hold unsaved state; else read the state directory."""
    config = state_directory.load_config()
    address = format_address(LOOPBACK_BY_WILDCARD_HOST.get(config.host, config.host), config.port)
    try:
        ssl_context = ssl.create_default_context(cafile=state_directory.get_certificate_paths(config)[0])
        ssl_context.check_hostname = False  # only this exact certificate is trusted, under any name
        ssl_context.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN
        url = f"https://{address}/status.json?token={config.status_token}"
        return ServerStatus.from_json(
            httpx.get(url, verify=ssl_context, trust_env=False, timeout=30).raise_for_status().content,
            address,
        )
    except (httpx.HTTPError, OSError):
        return build_status(
            config, RoundHistory(state_directory.rounds_directory), ClientRegistry(state_directory)
        )
