"""The plan to which labs consent, the server's limits, and the file that contains both."""

import hashlib
import math
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, StringConstraints, field_validator, model_validator

from napari_fedcell.federation.protocol.updates import UpdateEncoding
from napari_fedcell.federation.strategies.momentum import BlockMomentum
from napari_fedcell.federation.strategies.registry import AnyStrategy
from napari_fedcell.tasks.registry import TASK_SPECS, TaskName
from napari_fedcell.tasks.spec import TaskSpec
from napari_fedcell.training.settings import TrainSettings
from napari_fedcell.utils.settings_files import read_toml
from napari_fedcell.utils.storage import Settings, validate_model
from napari_fedcell.utils.text import format_count, normalise_name

_DEFAULTS = TrainSettings()
TIME_BUDGET_FIELDS = {"local_steps", "local_seconds"}

Statement = Annotated[str, StringConstraints(strip_whitespace=True, max_length=400)]


class PrivacySettings(Settings):
    """(epsilon, delta)-differential privacy for each source image, which every lab enforces itself."""

    epsilon: float = Field(ge=0.5, le=50)
    delta: float = Field(default=1e-5, ge=1e-9, le=1e-3)
    sample_rate: float = Field(default=0.5, ge=0.001, le=1)
    """The probability that a step uses a given source image."""
    steps_per_round: int = Field(default=2, ge=1, le=1000)
    """Fixed, because a count of epochs or a time budget would depend on the lab's data."""
    learning_rate: float = Field(default=0.04, gt=0, le=1)
    """The RMS change of the trained parameters in the largest step."""


class FederationPlan(Settings):
    """Everything that a server can request of a lab. Every number has bounds, which the client validates."""

    task: TaskName = "cells"
    """Its `TaskSpec.plan_defaults` override the defaults below."""
    rounds: int = Field(default=10, ge=1, le=2000)
    """The length of a cycle, which one learning-rate schedule spans."""
    standing: bool = True
    """Whether another cycle starts when a lab has new training samples."""
    min_labs: int = Field(default=3, ge=1, le=200)
    secure_aggregation: bool = True
    """Whether the labs mask their updates, so that the server can compute only their sum."""
    max_rms_delta: float = Field(default=0.1, gt=0, le=10)
    """Each lab scales its update down until the RMS change of the parameters is at most this."""
    local_steps: int = Field(default=8, ge=1, le=100_000)
    """A lab's steps in a round, or those of one epoch if they are more."""
    local_seconds: float = Field(default=20.0, gt=0, le=24 * 3600)
    """A lab ends its round early after training for this long."""
    local_epochs: int | None = Field(default=None, ge=1, le=1000)
    """A fixed amount of work in a round, in place of `local_steps` and `local_seconds`."""
    batch_size: int = Field(default=_DEFAULTS.batch_size, ge=1, le=64)
    crop_size: int = Field(default=_DEFAULTS.crop_size, ge=16, le=512, multiple_of=8)
    learning_rate: float = Field(default=_DEFAULTS.learning_rate, gt=0, le=1)
    weight_decay: float = Field(default=_DEFAULTS.weight_decay, ge=0, le=1)
    freeze_statistics: bool = True
    anchoring: bool = True
    """Whether the rounds train with `AnchoredTrainer`, if the network is the generalist's."""
    strategy: AnyStrategy = BlockMomentum()
    tuning: float = Field(default=0.2, ge=0, le=1)
    """After the last round, a lab fine-tunes for this fraction of its steps in all rounds."""
    batch_clipping: float = Field(default=1.0, gt=0, le=1)
    """No lab's epoch is longer than this fraction of the largest lab's."""
    round_minutes: float = Field(default=60.0, gt=0, le=7 * 24 * 60)
    """After this long, a round that has `min_labs` updates stops waiting for the rest."""
    encoding: UpdateEncoding = "int8"
    seed: int = Field(default=0, ge=0, lt=2**32)
    privacy: PrivacySettings | None = None
    operator: Statement = ""
    contact: Statement = ""
    purpose: Statement = ""
    model_terms: Statement = ""
    """Who may use the resulting model, and for what."""

    @model_validator(mode="before")
    @classmethod
    def _apply_task_defaults(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if fields.get("privacy"):  # one cycle spends the whole budget
            fields = fields | {"standing": False}
        spec = TASK_SPECS.get(normalise_name(str(fields.get("task"))).strip())
        return spec.plan_defaults | fields if spec else fields

    @property
    def task_spec(self) -> TaskSpec:
        return TASK_SPECS[self.task]

    @field_validator("strategy", mode="before")
    @classmethod
    def _normalise_strategy(cls, value: Any) -> Any:
        value = {"name": value} if isinstance(value, str) else value
        if isinstance(value, dict) and isinstance(value.get("name"), str):
            return value | {"name": value["name"].lower().replace(" ", "-").replace("_", "-")}
        return value

    @model_validator(mode="after")
    def _validate_secure_aggregation(self) -> Self:
        if self.secure_aggregation and self.strategy.needs_individual_updates:
            raise ValueError(
                f"the strategy '{self.strategy.name}' reads each lab's update, which secure aggregation "
                "prevents. Choose another strategy, or set secure_aggregation = false in the plan file"
            )
        return self

    @model_validator(mode="after")
    def _validate_privacy(self) -> Self:
        if self.privacy and self.task != "cells":
            raise ValueError(f"differential privacy is for the task 'cells', not '{self.task}'")
        if self.privacy and not self.create_train_settings().freeze_statistics:
            raise ValueError(
                "differential privacy does not cover normalisation statistics, so it needs "
                "freeze_statistics = true and a strategy other than 'plain-fedavg'"
            )
        return self

    def list_implied_fields(self) -> set[str]:
        """The fields added since release 0.1.0 whose value is the one that a plan of that release gets.

        Digests omit them, so that stored consents and studies stay valid.
        """
        implied_values = {
            "standing": False,
            **dict.fromkeys(("operator", "contact", "purpose", "model_terms"), ""),
            "privacy": None,
            "anchoring": True,
            "secure_aggregation": not self.strategy.needs_individual_updates,
            "max_rms_delta": FederationPlan.model_fields["max_rms_delta"].default,
        }
        unused_fields = TIME_BUDGET_FIELDS if self.local_epochs else set()
        return unused_fields | {
            name for name, value in implied_values.items() if getattr(self, name) == value
        }

    def compute_cycle_end(self, round_number: int) -> int:
        """The last round of the cycle that contains `round_number`."""
        cycle_count = math.ceil(round_number / self.rounds) if self.standing else 1
        return max(cycle_count, 1) * self.rounds

    def get_round_in_cycle(self, round_number: int) -> int:
        """From 1 to `rounds`."""
        return (round_number - 1) % self.rounds + 1

    def get_schedule_span(self, round_number: int) -> tuple[float, float]:
        """The round's interval of the learning-rate schedule."""
        round_in_cycle = self.get_round_in_cycle(round_number)
        return (round_in_cycle - 1) / self.rounds, round_in_cycle / self.rounds

    def count_local_steps(self, steps_per_epoch: int) -> int:
        """A lab's steps in one round, unless `local_seconds` ends it."""
        if self.local_epochs:
            return steps_per_epoch * self.local_epochs
        return max(steps_per_epoch, self.local_steps)

    def describe_local_work(self) -> str:
        if self.privacy:
            return format_count(self.privacy.steps_per_round, "private step")
        if self.local_epochs:
            return format_count(self.local_epochs, "epoch")
        return f"{format_count(self.local_steps, 'step')} or one epoch, within {self.local_seconds:g} s"

    def compute_digest(self, starting_model: str) -> str:
        """Identify this plan together with the digest `starting_model`. Consent is bound to the result."""
        serialised_plan = self.model_dump_json(exclude=self.list_implied_fields())
        return hashlib.sha256((starting_model + serialised_plan).encode()).hexdigest()

    def create_train_settings(self, **local_settings: Any) -> TrainSettings:
        plan_settings = self.model_dump(include=set(TrainSettings.model_fields))
        return TrainSettings(**plan_settings | self.strategy.get_client_settings() | local_settings)


class ServerLimits(Settings):
    """The server's retention and validation limits. Changing them needs no new consent."""

    keep_models: int = Field(default=20, ge=1)
    offline_seconds: float = Field(default=60.0, ge=2, le=3600)
    max_request_mb: float = Field(default=6.0, ge=0.1, le=100)
    requests_per_second: float = Field(default=100.0, ge=1)
    max_samples: int = Field(default=100_000, ge=1)
    max_weight_ratio: float = Field(default=10.0, ge=1)
    """A lab's sample count is capped at this multiple of the median count."""
    max_length_ratio: float = Field(default=5.0, gt=1)
    """An update whose norm exceeds this multiple of the other labs' median is excluded."""
    min_label_fit: float = Field(default=0.2, ge=-1, le=0.5)
    """A lab with a lower label fit is excluded, if the other labs' median exceeds twice this value."""

    @property
    def max_request_bytes(self) -> int:
        return round(self.max_request_mb * 1e6)

    @property
    def chunk_bytes(self) -> int:
        """The size of an update's chunks, which allows for each request's overhead."""
        return min(self.max_request_bytes - 10_000, 4_000_000)


def read_plan(
    path: Path, base: tuple[FederationPlan, ServerLimits] | None = None
) -> tuple[FederationPlan, ServerLimits]:
    """Read a TOML file with the plan's fields and a table `limits`. `base` provides the defaults."""
    plan = base[0].model_dump() if base else {}
    limits = base[1].model_dump() if base else {}
    fields = read_toml(path, "plan")
    message_prefix = f"The plan {path} is not valid: "
    file_limits = fields.pop("limits", {})
    if TIME_BUDGET_FIELDS & fields.keys():
        fields.setdefault("local_epochs", None)
    return (
        validate_model(FederationPlan, plan | fields, message_prefix),
        validate_model(
            ServerLimits,
            limits | file_limits if isinstance(file_limits, dict) else file_limits,
            message_prefix,
        ),
    )
