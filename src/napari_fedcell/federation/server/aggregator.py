"""How the clients' replies become one aggregate. The round loop never sees an individual update."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

import numpy as np

from napari_fedcell.federation.protocol.codec import create_upload_codec
from napari_fedcell.federation.protocol.messages import ClientMetrics, ClientReply, RoundConfig
from napari_fedcell.federation.protocol.plan import FederationPlan, ServerLimits
from napari_fedcell.federation.protocol.updates import SENSITIVITY_GROUP_SIZE, ModelUpdate, iter_row_blocks
from napari_fedcell.federation.server import screening
from napari_fedcell.federation.server.exchange import RoundChannel
from napari_fedcell.federation.server.exclusions import Exclusion
from napari_fedcell.federation.strategies.base import Strategy
from napari_fedcell.models.model import Weights


@dataclass(frozen=True)
class AggregateUpdate:
    """The weighted sum of the clients' updates, or the strategy's robust estimate of it.

    Attributes
    ----------
    deltas : ndarray of float32, shape (rows, 256)
        Parameter deltas, in the order of `ParameterLayout`.
    statistics : ndarray of float32, shape (statistics,)
        Running normalisation statistics. They may be empty if the plan freezes them.
    exclusions : dict
        The clients that dropped out during aggregation, by name.
    """

    deltas: np.ndarray
    statistics: np.ndarray
    exclusions: dict[str, Exclusion] = field(default_factory=dict)


class AggregationError(Exception):
    """The replies could not be aggregated, so the round must be repeated."""


class AcceptedReply(Protocol):
    """What the round loop may read of a reply. The rest is private to the aggregator."""

    @property
    def metrics(self) -> ClientMetrics: ...


ReplyT = TypeVar("ReplyT", bound=screening.ValidatedReply)


class Aggregator(ABC, Generic[ReplyT]):
    """Validates the replies of a round and sums their updates. It keeps no state between rounds.

    Parameters
    ----------
    plan : FederationPlan
        Its strategy provides the client weights.
    weights : dict of ndarray
        Any weights of the network, which determine the layout of an update.
    limits : ServerLimits
        The thresholds of validation.
    """

    def __init__(self, plan: FederationPlan, weights: Weights, limits: ServerLimits) -> None:
        self.plan = plan
        self.codec = create_upload_codec(plan, weights)
        self.limits = limits

    @property
    def max_reply_bytes(self) -> int:
        """The size of the reply that carries the update."""
        return self.codec.encoded_size

    @abstractmethod
    def validate_reply(self, reply: ClientReply, config: RoundConfig) -> ReplyT:
        """Check one client's reply to `config`, independently of the others.

        Raises
        ------
        InvalidUpdateError
            If the reply must not be aggregated.
        """

    def find_outliers(self, replies: Mapping[str, ReplyT]) -> dict[str, Exclusion]:
        """Compare validated replies, by client name, and return those to exclude. At least one remains."""
        outliers = screening.find_norm_outliers(replies, self.limits)
        remaining_metrics = {name: reply.metrics for name, reply in replies.items() if name not in outliers}
        return outliers | screening.find_label_fit_outliers(remaining_metrics, self.limits)

    @abstractmethod
    def aggregate_replies(self, replies: Mapping[str, ReplyT], channel: RoundChannel) -> AggregateUpdate:
        """Aggregate one or more validated replies, by client name. `channel` reaches those clients again.

        Floating-point sums follow the order of `replies`, so equal orders give bit-identical results.

        Raises
        ------
        AggregationError
            If too few clients remain.
        """


class PlaintextAggregator(Aggregator[screening.ValidatedUpdate]):
    """Reads each update unmasked, so it supports every strategy and verifies the reported scalars."""

    def validate_reply(self, reply: ClientReply, config: RoundConfig) -> screening.ValidatedUpdate:
        screening.validate_metrics(reply.metrics, config, self.limits)
        return screening.validate_update(reply, self.codec, self.plan.max_rms_delta)

    def aggregate_replies(
        self, replies: Mapping[str, screening.ValidatedUpdate], channel: RoundChannel
    ) -> AggregateUpdate:
        updates = [reply.model_update for reply in replies.values()]
        sample_counts = [reply.metrics.samples for reply in replies.values()]
        return aggregate_updates(
            self.plan.strategy, updates, screening.cap_sample_counts(sample_counts, self.limits)
        )


def aggregate_updates(
    strategy: Strategy, updates: Sequence[ModelUpdate], sample_counts: Sequence[float]
) -> AggregateUpdate:
    """Decodes one block of rows at a time, so that memory does not grow by a float32 model per client."""
    client_weights = strategy.compute_client_weights(np.array(sample_counts))
    client_weights = (client_weights / client_weights.sum()).astype(np.float32)
    deltas = np.empty(updates[0].codes.shape, np.float32)
    for rows in iter_row_blocks(len(deltas)):
        values = np.stack([update.decode_deltas(rows).ravel() for update in updates])
        if strategy.needs_sensitivity:
            sensitivities = np.stack([update.decode_sensitivities(rows).ravel() for update in updates])
            values *= (sensitivities / (client_weights @ sensitivities)).repeat(SENSITIVITY_GROUP_SIZE, 1)
        deltas[rows] = strategy.aggregate_values(values, client_weights).reshape(deltas[rows].shape)
    statistics = np.stack([update.statistics for update in updates])
    return AggregateUpdate(deltas, strategy.aggregate_values(statistics, client_weights))
