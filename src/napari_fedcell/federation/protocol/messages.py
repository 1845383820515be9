"""The messages between client and server. No field that a client fills accepts free text."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated

from pydantic import Field, StringConstraints

from napari_fedcell.federation.protocol.plan import FederationPlan, ServerLimits
from napari_fedcell.federation.protocol.updates import UpdateSummary
from napari_fedcell.models.model import ModelInfo
from napari_fedcell.tasks.spec import ScoreName
from napari_fedcell.utils.storage import Settings

PROTOCOL_VERSION = "6"  # increment with any change to the messages, `codec` or the Flower version
PROTOCOL_HEADER = "fedcell-protocol"

Digest = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
Token = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{32}$")]
Scores = dict[ScoreName, Annotated[float, Field(ge=0, le=1)]]


class Availability(StrEnum):
    READY = "ready"
    PAUSED = "paused"
    OUTSIDE_HOURS = "outside its hours"
    AWAITING_CONSENT = "asked to agree"
    LEFT = "left"


class RoundPhase(StrEnum):
    WAITING = "waiting"
    TRAINING = "training"
    SCORING = "scoring"
    SAVING = "saving"
    FINISHED = "finished"


class MessageKind(StrEnum):
    TRAIN = "train"
    EVALUATE = "evaluate"
    AGGREGATE = "query"
    """Its bytes are a `SecureRequest`. The values are Flower's message types."""


class RoundConfig(Settings):
    """Train from `model` in round `round`, sum those updates, or evaluate `model`, the round's result."""

    kind: MessageKind
    round: int = Field(ge=0)
    plan: Digest
    model: Digest
    max_samples: int | None = Field(default=None, ge=1)
    """Batch clipping: an epoch is as long as if the lab had this many samples."""
    parent: Digest | None = None
    """The model that the attached update turns into `model`."""
    info: ModelInfo | None = None


class ClientMetrics(Settings):
    """A client's scores of `model` and, with an attached update, the statistics of its training."""

    round: int
    model: Digest
    scores: Scores = Field(default_factory=dict)
    samples: int = Field(default=0, gt=-(2**63), lt=2**63)
    loss: float | None = None
    fit: float | None = Field(default=None, ge=-1, le=1)
    """How well the trained model agrees with the lab's labels: 0 is chance, 1 is perfect."""
    summary: UpdateSummary | None = None


@dataclass(frozen=True)
class RoundMessage:
    config: RoundConfig
    update_bytes: bytes = b""


@dataclass(frozen=True)
class ClientReply:
    metrics: ClientMetrics
    update_bytes: bytes = b""


class EnrolmentRequest(Settings):
    """Requests the invite's `PlanOffer`. With `accept`, it also enrols the key that signed the request."""

    token: Token
    accept: bool


class PlanOffer(Settings):
    """The plan to which a lab is asked to consent."""

    lab: str
    plan: FederationPlan
    limits: ServerLimits
    starting_model: Digest
    model: ModelInfo
    round: int = Field(ge=0)
    named_labs: list[str] = Field(default_factory=list, max_length=1000)
    """The other labs that have agreed to be named."""

    @property
    def plan_digest(self) -> str:
        return self.plan.compute_digest(self.starting_model)


class HeartbeatResponse(Settings):
    """The federation's state, as it concerns one client."""

    plan: Digest
    round: int
    is_finished: bool
    """Whether `round` has ended a cycle, and no further cycle is due."""
    phase: RoundPhase
    model: Digest
    labs_ready: int
    seconds_left: float | None
    node: int
    message: Digest | None
    """The ID of the Flower message that awaits this client's reply."""
    left_out: str | None = None
    """The `ExclusionCause` of the client's latest update, if it was excluded."""


class HeartbeatRequest(Settings):
    """A long poll: the server delays its response while that would equal `seen`."""

    session: Token
    attempt: int = Field(ge=0)
    """Incremented whenever the client abandons a message, so that the server resends it."""
    availability: Availability
    agreed_plan: Digest | None
    samples: int = Field(ge=0)
    data_revision: Digest | None = None
    """Changes whenever the lab's training data do."""
    shares_name: bool = False
    seen: HeartbeatResponse | None = None
