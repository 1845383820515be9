"""Resolving a server's options against its stored configuration."""

import re
import secrets
import socket
from pathlib import Path
from typing import Any

from pydantic import Field

from napari_fedcell.errors import FedcellError
from napari_fedcell.federation.protocol.invites import ADDRESS_PATTERN
from napari_fedcell.federation.protocol.plan import FederationPlan, ServerLimits, read_plan
from napari_fedcell.federation.server.certificates import (
    check_certificate,
    issue_certificate,
    read_ca_certificate,
)
from napari_fedcell.federation.server.history import RoundHistory
from napari_fedcell.federation.server.state import ServerConfig, StateDirectory
from napari_fedcell.federation.server.status import LOOPBACK_BY_WILDCARD_HOST, format_address
from napari_fedcell.models.built_in import DEFAULT_MODEL_NAME
from napari_fedcell.models.model import Model
from napari_fedcell.models.store import load_model
from napari_fedcell.tasks.initial_model import select_initial_model
from napari_fedcell.tasks.registry import get_task_name, load_task, parse_task_name
from napari_fedcell.utils.settings_files import merge_settings
from napari_fedcell.utils.storage import Settings, validate_model


class ServeOptions(Settings):
    """None keeps the state directory's value, or else the default."""

    host: str = "127.0.0.1"
    port: int | None = Field(default=None, ge=0, le=65535)
    public_address: str | None = None
    model: str | None = None
    task: str | None = None
    network: dict[str, Any] = Field(default_factory=dict)
    """The settings of a new network."""
    plan_file: Path | None = None
    plan_changes: dict[str, Any] = Field(default_factory=dict)
    certificate: Path | None = None
    certificate_key: Path | None = None
    authority: Path | None = None


def load_initial_model(state_directory: StateDirectory, options: ServeOptions, *, is_new: bool) -> Model:
    """The model of round 0: as `options` request for a new federation, else the stored one."""
    if is_new and not RoundHistory.has_index(state_directory.rounds_directory):
        task_name = options.task or None
        if options.plan_file and not (task_name or options.model):
            task_name = read_plan(options.plan_file)[0].task
        initial_model = select_initial_model(
            task_name,
            bool(options.model),
            options.network,
            lambda: load_model(options.model or DEFAULT_MODEL_NAME),
        )
        return initial_model if isinstance(initial_model, Model) else initial_model.create_model(seed=0)
    stored_model = RoundHistory(state_directory.rounds_directory).load_model(0)
    if conflict := _find_conflicting_option(options, stored_model):
        raise FedcellError(
            f"The federation in {state_directory.path} started from another {conflict}. "
            "Omit that option to resume it, or use a new state directory."
        )
    return stored_model


def _find_conflicting_option(options: ServeOptions, stored_model: Model) -> str | None:
    """A service restarts with its original options, so only differing values conflict."""
    task_name = get_task_name(stored_model.info)
    if options.model and load_model(options.model).digest != stored_model.digest:
        return f"model than '{options.model}'"
    if options.task and parse_task_name(options.task) != task_name:
        return f"task than '{options.task}'"
    if options.network:
        task = load_task(task_name)
        # This adds the defaults of the settings that an earlier release did not store.
        stored_settings = task.create_model_info(stored_model.info.settings, ()).settings
        requested_info = task.create_model_info(stored_settings | options.network, ())
        for name, value in requested_info.settings.items():
            if value != stored_settings[name]:
                return f"setting of '{name}'"
    return None


def resolve_plan(
    options: ServeOptions, previous_config: ServerConfig | None, task: str
) -> tuple[FederationPlan, ServerLimits]:
    plan = previous_config.plan if previous_config else FederationPlan(task=task)
    limits = previous_config.limits if previous_config else ServerLimits()
    if options.plan_file:
        plan, limits = read_plan(options.plan_file, (plan, limits))
    if plan.task != task:
        raise FedcellError(
            f"The plan {options.plan_file} is for '{plan.task}', but the model is for '{task}'."
        )
    return validate_model(FederationPlan, merge_settings(plan.model_dump(), options.plan_changes)), limits


def create_config(
    state_directory: StateDirectory,
    options: ServeOptions,
    previous_config: ServerConfig | None,
    plan: FederationPlan,
    limits: ServerLimits,
    port: int,
) -> ServerConfig:
    public_address = options.public_address or (previous_config.public_address if previous_config else None)
    address = public_address or format_address(
        socket.gethostname() if options.host in LOOPBACK_BY_WILDCARD_HOST else options.host, port
    )
    if not re.fullmatch(ADDRESS_PATTERN, address) or not 0 < int(address.rpartition(":")[2]) < 2**16:
        raise FedcellError(
            f"'{address}' is not an address. Give --public-address as HOST:PORT, without https://."
        )
    hosts = sorted(
        {address.rpartition(":")[0].strip("[]"), *(previous_config.known_hosts if previous_config else ())}
    )
    certificate, key, authority = _resolve_certificate(options, previous_config)
    authority_key_path = state_directory.keys_directory / "authority.key"
    if certificate:
        check_certificate(certificate, key or certificate)
    elif previous_config and not authority_key_path.exists():
        raise FedcellError(
            f"{authority_key_path} is missing, and the labs trust no other. Restore it from a backup."
        )
    else:
        authority = issue_certificate(state_directory.keys_directory, hosts)
    return ServerConfig(
        plan=plan,
        limits=limits,
        host=options.host,
        port=port,
        public_address=public_address,
        address=address,
        known_hosts=hosts,
        certificate=certificate,
        certificate_key=key,
        authority=authority,
        status_token=previous_config.status_token if previous_config else secrets.token_hex(16),
    )


def _resolve_certificate(
    options: ServeOptions, previous_config: ServerConfig | None
) -> tuple[Path | None, Path | None, str | None]:
    if options.certificate:
        key = options.certificate_key.absolute() if options.certificate_key else None
        authority = read_ca_certificate(options.authority) if options.authority else None
        return options.certificate.absolute(), key, authority
    if options.certificate_key or options.authority:
        raise FedcellError("--certificate-key and --authority require --certificate.")
    return (
        (previous_config.certificate, previous_config.certificate_key, previous_config.authority)
        if previous_config
        else (None, None, None)
    )
