"""The server's state directory, which is all that a backup needs."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from pydantic import field_validator

from napari_fedcell.errors import FedcellError
from napari_fedcell.federation.privacy.audit_log import AuditLog
from napari_fedcell.federation.protocol.plan import FederationPlan, ServerLimits
from napari_fedcell.federation.server.history import RoundHistory
from napari_fedcell.utils.storage import VersionedRecord, acquire_file_lock


class ServerConfig(VersionedRecord):
    """The configuration of the last start. Except for `host`, it provides the next start's defaults."""

    plan: FederationPlan
    limits: ServerLimits
    host: str
    port: int
    public_address: str | None
    address: str
    """The HOST:PORT in invites."""
    known_hosts: list[str]
    """Every host that any invite may contain. The generated certificate is valid for all of them."""
    certificate: Path | None
    certificate_key: Path | None
    authority: str | None
    status_token: str

    @field_validator("plan", mode="before")
    @classmethod
    def _migrate_plan(cls, fields: Any) -> Any:
        """A plan of release 0.1.0 gets secure aggregation, unless its strategy rules that out."""
        if not isinstance(fields, dict) or "secure_aggregation" in fields:
            return fields
        plan = FederationPlan.model_validate(fields | {"secure_aggregation": False})
        return fields | {"secure_aggregation": not plan.strategy.needs_individual_updates}

    @field_validator("plan", mode="before")
    @classmethod
    def _keep_plan_finite(cls, fields: Any) -> Any:
        """The labs of release 0.1.0 consented to one cycle."""
        return {"standing": False} | fields if isinstance(fields, dict) else fields


class StateDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_path = path / "server.json"
        self.keys_directory = path / "keys"
        self.rounds_directory = path / "rounds"
        self.labs_path = path / "labs.json"
        self.audit_log = AuditLog(path / "audit.jsonl")

    def load_config(self) -> ServerConfig:
        if not self.config_path.exists():
            self.validate_files()
            raise FedcellError(f"{self.path} is not a server's state directory. 'fedcell serve' creates one.")
        return ServerConfig.read_json(self.config_path)

    def validate_files(self) -> None:
        """Raise if a file is missing that the others prove to have existed. Defaults must not replace it."""
        has_rounds = RoundHistory.has_trained_rounds(self.rounds_directory)
        has_started = has_rounds or self.labs_path.exists() or self.audit_log.path.exists()
        has_generated_authority = (
            self.config_path.exists() and not ServerConfig.read_json(self.config_path).certificate
        )
        is_required = {
            self.config_path: has_started,
            self.rounds_directory / "index.json": has_started,
            self.labs_path: has_rounds or self.audit_log.contains_text('"event": "enrolled"'),
            self.audit_log.path: has_rounds,
            self.keys_directory / "authority.key": has_generated_authority,
        }
        for path in is_required:
            if is_required[path] and not path.exists():
                raise FedcellError(
                    f"{path} is missing, but {self.path} contains the rest of a federation's state. "
                    "Restore the file from a backup, or start in a new directory with --model set to "
                    f"the last model in {self.rounds_directory}."
                )

    def get_certificate_paths(self, config: ServerConfig) -> tuple[Path, Path]:
        """The certificate and its key."""
        if config.certificate:
            return config.certificate, config.certificate_key or config.certificate
        return self.keys_directory / "server.pem", self.keys_directory / "server.key"

    def acquire_lock(self) -> AbstractContextManager[None]:
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise FedcellError(f"Cannot use {self.path} as a state directory: {error.strerror}.") from error
        return acquire_file_lock(
            self.path / "server.lock", f"A server is already running on {self.path}. Stop it first."
        )

    def roll_back(self, round_number: int) -> None:
        """Make round `number` the current one, with its optimiser state. Later rounds then run again."""
        self.load_config()
        with self.acquire_lock():
            history = RoundHistory(self.rounds_directory)
            previous_round = history.last_round.number
            history.roll_back(round_number)
            self.audit_log.append_event(
                "rolled back", round=round_number, from_round=previous_round, model=history.last_round.model
            )
