"""The round loop of real and simulated federations: collect updates, aggregate, save, collect scores."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from statistics import median
from typing import Any

from napari_fedcell.errors import FedcellError
from napari_fedcell.federation.protocol.codec import create_broadcast_codec
from napari_fedcell.federation.protocol.messages import (
    ClientReply,
    MessageKind,
    RoundConfig,
    RoundMessage,
    RoundPhase,
    Scores,
)
from napari_fedcell.federation.protocol.plan import FederationPlan, ServerLimits
from napari_fedcell.federation.protocol.updates import ModelUpdate, ParameterLayout
from napari_fedcell.federation.server.aggregator import (
    AcceptedReply,
    AggregateUpdate,
    AggregationError,
    Aggregator,
    PlaintextAggregator,
)
from napari_fedcell.federation.server.exchange import (
    ClientState,
    ClientTransport,
    MessageExchange,
    RoundChannel,
)
from napari_fedcell.federation.server.exclusions import (
    Exclusion,
    ExclusionCause,
    InvalidUpdateError,
    format_exclusions,
    parse_exclusions,
)
from napari_fedcell.federation.server.history import ClientContribution, RoundHistory, RoundRecord
from napari_fedcell.federation.server.secure_aggregator import SecureAggregator
from napari_fedcell.federation.strategies.base import OptimizerState, RoundContext
from napari_fedcell.models.model import LineageStep, Model
from napari_fedcell.utils.text import format_count

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RoundStatus:
    phase: RoundPhase
    message: str
    rejections: dict[str, Exclusion] = field(default_factory=dict)
    """The updates rejected so far in the current round."""


@dataclass(frozen=True)
class GlobalModel:
    round_number: int
    model: Model
    serialised_model: bytes


class RoundObserver:
    """Receives the loop's events, and stops the loop by raising `Cancelled`."""

    def on_status(self, status: RoundStatus) -> None:
        """Called in every iteration, whether or not the status has changed."""

    def on_round_finished(self, record: RoundRecord) -> None:
        """Called once the round is on disk."""

    def on_save_error(self, error: FedcellError) -> None:
        """Return to make the loop retry the write."""
        raise error


class RoundLoop:
    """Continues `history` to the end of a cycle of the plan's rounds."""

    def __init__(self, plan: FederationPlan, limits: ServerLimits, history: RoundHistory) -> None:
        self.plan = plan
        self.limits = limits
        self.history = history
        self.plan_digest = plan.compute_digest(history.rounds[0].model)
        model = history.load_model(history.last_round.number)
        self.global_model = GlobalModel(history.last_round.number, model, model.to_bytes())
        self.last_exclusions = parse_exclusions(history.last_round.left_out)
        self.layout = ParameterLayout(model.weights)
        aggregator_class = SecureAggregator if plan.secure_aggregation else PlaintextAggregator
        self.aggregator: Aggregator[Any] = aggregator_class(plan, model.weights, limits)
        self._broadcast_codec = create_broadcast_codec(plan, model.weights)
        self._optimiser_state = history.load_optimiser_state(plan.strategy.name)

    @property
    def _next_round_number(self) -> int:
        return self.global_model.round_number + 1

    def run(self, transport: ClientTransport, observer: RoundObserver) -> Model:
        last_round = self.find_last_round(transport)
        while self.global_model.round_number < last_round:
            self._run_round(transport, observer)
        message = f"Finished after round {self.global_model.round_number}."
        if self.plan.standing:
            message += " More rounds follow when enough labs are connected and one has new labelled images."
        observer.on_status(RoundStatus(RoundPhase.FINISHED, message))
        return self.global_model.model

    def find_last_round(self, transport: ClientTransport) -> int:
        """The end of the current cycle or, if that is over and another is due, of the next."""
        round_number = self.global_model.round_number
        cycle_end = self.plan.compute_cycle_end(round_number)
        if round_number == cycle_end and self._is_cycle_due(transport.get_client_states()):
            return self.plan.compute_cycle_end(round_number + 1)
        return cycle_end

    def _is_cycle_due(self, client_states: dict[str, ClientState]) -> bool:
        """Whether enough clients are ready, and one has samples that less than half a cycle has seen."""
        ready_clients = _filter_ready_clients(client_states)
        return len(ready_clients) >= self.plan.min_labs and any(
            2 * self.history.count_rounds_with(name, state.sample_count, state.data_revision)
            < self.plan.rounds
            for name, state in ready_clients.items()
        )

    def prune_checkpoints(self) -> None:
        self.history.prune_checkpoints(self.limits.keep_models, self.history.find_best_round(self.plan))

    def estimate_remaining_seconds(self) -> float | None:
        recent_durations = [record.seconds for record in self.history.rounds[1:][-5:]]
        if not recent_durations:
            return None
        round_number = self.global_model.round_number
        return median(recent_durations) * max(self.plan.compute_cycle_end(round_number) - round_number, 0)

    def _run_round(self, transport: ClientTransport, observer: RoundObserver) -> None:
        round_number = self._next_round_number
        parent_digest = self.global_model.model.digest
        client_states = self._wait_for_clients(transport, observer)
        start_time = time.monotonic()
        replies, exclusions = self._collect_updates(transport, observer, client_states)
        scores = {name: reply.metrics.scores for name, reply in replies.items()}
        replies = {name: reply for name, reply in replies.items() if name not in exclusions}
        channel = self._create_channel(transport, observer)
        try:
            aggregate = self.aggregator.aggregate_replies(replies, channel)
        except AggregationError as error:
            message = f"Round {round_number} is repeated, because its masked sum failed: {error}."
            observer.on_status(RoundStatus(RoundPhase.WAITING, message, channel.exclusions))
            return
        exclusions |= aggregate.exclusions
        replies = {name: reply for name, reply in replies.items() if name not in exclusions}
        message = f"Round {round_number}: combining {len(replies)} updates."
        observer.on_status(RoundStatus(RoundPhase.SAVING, message))
        _retry_write(observer, partial(self.history.add_scores, scores))
        ready_clients = _filter_ready_clients(client_states)
        step = self._finish_round(
            observer, aggregate, replies, exclusions, ready_clients, time.monotonic() - start_time
        )
        del replies, aggregate  # frees the updates while the clients evaluate
        config = self._create_config(
            MessageKind.EVALUATE, round_number, parent=parent_digest, info=self.global_model.model.info
        )
        evaluation_message = RoundMessage(config, self._broadcast_codec.encode_update(step))
        self._collect_scores(transport, observer, evaluation_message, list(scores))

    def _wait_for_clients(
        self, transport: ClientTransport, observer: RoundObserver
    ) -> dict[str, ClientState]:
        while True:
            client_states = transport.get_client_states()
            ready_names = [name for name, state in client_states.items() if state.is_ready]
            if len(ready_names) >= self.plan.min_labs:
                return client_states
            observer.on_status(self._create_waiting_status(client_states, ready_names, {}))
            transport.collect_replies(wait=True)

    def _create_waiting_status(
        self, client_states: dict[str, ClientState], active_names: list[str], rejections: dict[str, Exclusion]
    ) -> RoundStatus:
        missing = [
            f"{name} ({rejections.get(name, client_state.state)})"
            for name, client_state in client_states.items()
            if name not in active_names
        ]
        if len(client_states) < self.plan.min_labs:
            missing.append(f"{self.plan.min_labs - len(client_states)} not yet invited")
        message = (
            f"Round {self._next_round_number} has {len(active_names)} of the {self.plan.min_labs} labs "
            f"it needs. Waiting for: {', '.join(missing)}."
        )
        return RoundStatus(RoundPhase.WAITING, message, rejections)

    def _create_config(self, kind: MessageKind, round_number: int, **fields: Any) -> RoundConfig:
        model_digest = self.global_model.model.digest
        return RoundConfig(kind=kind, round=round_number, plan=self.plan_digest, model=model_digest, **fields)

    def _create_channel(self, transport: ClientTransport, observer: RoundObserver) -> RoundChannel:
        config = self._create_config(MessageKind.AGGREGATE, self._next_round_number)
        status = RoundStatus(RoundPhase.TRAINING, f"Round {config.round}: the labs send masked updates.")
        timeout_seconds = max(60 * self.plan.round_minutes, self.limits.offline_seconds)
        return RoundChannel(transport, config, timeout_seconds, partial(observer.on_status, status))

    def _collect_updates(
        self, transport: ClientTransport, observer: RoundObserver, client_states: dict[str, ClientState]
    ) -> tuple[dict[str, AcceptedReply], dict[str, Exclusion]]:
        """Return the validated replies, sorted by client name and including outliers, and the exclusions."""
        plan = self.plan
        max_samples = None
        if plan.batch_clipping < 1:
            largest_count = max(state.sample_count for state in client_states.values() if state.is_ready)
            max_samples = max(1, math.ceil(plan.batch_clipping * largest_count))
        config = self._create_config(MessageKind.TRAIN, self._next_round_number, max_samples=max_samples)
        exchange = MessageExchange(
            transport,
            RoundMessage(config),
            lambda _, reply: self.aggregator.validate_reply(reply, config),
            quorum=plan.min_labs,
            timeout_seconds=60 * plan.round_minutes,
            find_outliers=self.aggregator.find_outliers,
        )
        while exchange.poll_replies():
            rejections = dict(exchange.rejections)
            if not exchange.pending_clients:  # until then, a pending update can change which are outliers
                rejections |= exchange.get_outliers()
            active_names = sorted({*exchange.accepted_replies, *exchange.pending_clients} - set(rejections))
            if len(active_names) < plan.min_labs:
                status = self._create_waiting_status(exchange.client_states, active_names, rejections)
            else:
                last_round = plan.compute_cycle_end(config.round)
                message = f"Round {config.round} of {last_round}: training in {', '.join(active_names)}."
                status = RoundStatus(RoundPhase.TRAINING, message, rejections)
            observer.on_status(status)
        return dict(sorted(exchange.accepted_replies.items())), exchange.get_exclusions()

    def _compute_step(
        self, aggregate: AggregateUpdate, client_count: int
    ) -> tuple[ModelUpdate, OptimizerState]:
        plan = self.plan
        context = RoundContext(plan.get_round_in_cycle(self._next_round_number), plan.rounds, client_count)
        state = self._optimiser_state if context.round_number > 1 else {}
        deltas, state = plan.strategy.compute_server_step(aggregate.deltas, state, context)
        statistics = aggregate.statistics
        if plan.create_train_settings().freeze_statistics:
            statistics = self.layout.flatten_statistics(self.global_model.model.weights)
        return ModelUpdate.from_deltas(deltas, statistics, plan.encoding), state

    def _finish_round(
        self,
        observer: RoundObserver,
        aggregate: AggregateUpdate,
        replies: dict[str, AcceptedReply],
        exclusions: dict[str, Exclusion],
        ready_clients: dict[str, ClientState],
        duration_seconds: float,
    ) -> ModelUpdate:
        """Save and publish the next global model. Return the step that leads to it."""
        step, optimiser_state = self._compute_step(aggregate, len(replies))
        model = self._derive_model(step, len(replies))
        record = RoundRecord(
            number=self._next_round_number,
            model=model.digest,
            strategy=self.plan.strategy.name,
            seconds=duration_seconds,
            labs={
                name: ClientContribution(samples=reply.metrics.samples, loss=reply.metrics.loss)
                for name, reply in replies.items()
            },
            available_samples={name: state.sample_count for name, state in ready_clients.items()},
            data_revisions={name: state.data_revision for name, state in ready_clients.items()},
            left_out=format_exclusions(exclusions),
        )
        serialised_model = model.to_bytes()
        _retry_write(observer, partial(self.history.add_round, record, serialised_model, optimiser_state))
        logger.info("Saved round %d: %d updates, %d excluded", record.number, len(replies), len(exclusions))
        self.last_exclusions = exclusions
        self.global_model = GlobalModel(record.number, model, serialised_model)
        self._optimiser_state = optimiser_state
        _retry_write(observer, partial(observer.on_round_finished, record))
        self.prune_checkpoints()
        return step

    def _derive_model(self, step: ModelUpdate, client_count: int) -> Model:
        """The next model. Its lineage has one step for each cycle, and names no lab."""
        round_number = self._next_round_number
        parent = self.global_model.model
        starts_cycle = self.plan.get_round_in_cycle(round_number) == 1
        lineage_step = LineageStep(
            kind="federated",
            description=f"Round {round_number} of a federation ({self.plan.strategy.name}), "
            f"from {format_count(client_count, 'lab')}",
            parent=parent.digest if starts_cycle else parent.info.lineage[-1].parent,
            settings=self.plan.model_dump(mode="json"),
        )
        initial_lineage = parent.info.lineage if starts_cycle else parent.info.lineage[:-1]
        # `channels` is preserved, so that a lab that joins late selects the same channels as in round 1.
        fields = {
            "name": f"global-round-{round_number}",
            "lineage": (*initial_lineage, lineage_step),
            "trained_diameter": None,
        }
        return Model(parent.info.model_copy(update=fields), step.apply_to_weights(parent.weights))

    def _collect_scores(
        self,
        transport: ClientTransport,
        observer: RoundObserver,
        message: RoundMessage,
        client_names: list[str],
    ) -> None:
        def validate_reply(name: str, reply: ClientReply) -> Scores:
            if reply.metrics.model != message.config.model:
                raise InvalidUpdateError(ExclusionCause.STALE)
            return reply.metrics.scores

        status = RoundStatus(
            RoundPhase.SCORING, f"Round {message.config.round}: the labs score the new model."
        )
        observer.on_status(status)
        exchange = MessageExchange(
            transport, message, validate_reply, quorum=0, timeout_seconds=60 * self.plan.round_minutes
        )
        states = exchange.client_states
        exchange.send_to_clients([name for name in client_names if name in states and states[name].is_ready])
        while exchange.poll_replies():
            observer.on_status(status)
        _retry_write(observer, partial(self.history.add_scores, exchange.accepted_replies))


def _filter_ready_clients(client_states: dict[str, ClientState]) -> dict[str, ClientState]:
    return {name: state for name, state in client_states.items() if state.is_ready}


def _retry_write(observer: RoundObserver, write: Callable[[], None]) -> None:
    """A round's result stays in memory for as long as the disk is full."""
    while True:
        try:
            return write()
        except FedcellError as error:
            observer.on_save_error(error)
