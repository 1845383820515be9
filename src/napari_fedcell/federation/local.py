"""The real round loop with clients in this process and no network, for studies and tests."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from napari_fedcell.errors import FedcellError
from napari_fedcell.federation.client.trainer import ClientTrainer
from napari_fedcell.federation.client.update_masker import UpdateMasker
from napari_fedcell.federation.protocol.keys import generate_private_key, load_private_key
from napari_fedcell.federation.protocol.messages import (
    Availability,
    ClientReply,
    MessageKind,
    RoundMessage,
    RoundPhase,
)
from napari_fedcell.federation.protocol.plan import FederationPlan, ServerLimits
from napari_fedcell.federation.server.exchange import ClientState
from napari_fedcell.federation.server.exclusions import InvalidUpdateError
from napari_fedcell.federation.server.history import RoundHistory
from napari_fedcell.federation.server.round_loop import RoundLoop, RoundObserver, RoundStatus
from napari_fedcell.models.model import Model


class InProcessTransport:
    """A `ClientTransport` whose clients are always ready, and run sequentially."""

    def __init__(self, round_loop: RoundLoop, trainers: Mapping[str, ClientTrainer]) -> None:
        self._round_loop = round_loop
        self._trainers = trainers
        self._maskers = {name: UpdateMasker(load_private_key(generate_private_key())) for name in trainers}
        self._pending_messages: dict[str, RoundMessage] = {}

    def get_client_states(self) -> dict[str, ClientState]:
        return {
            name: ClientState(
                Availability.READY,
                trainer.sample_count,
                public_key=self._maskers[name].public_key,
                data_revision=trainer.data_digest,
            )
            for name, trainer in self._trainers.items()
        }

    def send_message(self, client_names: list[str], message: RoundMessage) -> None:
        self._pending_messages |= dict.fromkeys(client_names, message)

    def collect_replies(self, *, wait: bool) -> dict[str, ClientReply | InvalidUpdateError]:
        messages = self._pending_messages
        self._pending_messages = {}
        return dict(self._handle_messages(messages))

    def cancel_pending_messages(self) -> None:
        self._pending_messages.clear()

    def _handle_messages(self, messages: dict[str, RoundMessage]) -> Iterator[tuple[str, ClientReply]]:
        for name, message in messages.items():
            yield name, self._create_reply(name, message)

    def _create_reply(self, name: str, message: RoundMessage) -> ClientReply:
        config = message.config
        masker = self._maskers[name]
        if config.kind == MessageKind.AGGREGATE:
            return masker.answer_request(message)
        model = self._round_loop.global_model.model
        plan = self._round_loop.plan
        if config.kind == MessageKind.EVALUATE or not plan.secure_aggregation:
            return self._trainers[name].create_reply(model, config, plan)
        self._trainers[name].retry_index = masker.select_retry_index(config)
        reply = self._trainers[name].create_reply(model, config, plan)
        return masker.hold_update(reply, config, plan, model.weights)


class FailFastObserver(RoundObserver):
    """Raises instead of waiting for more clients, for federations whose clients are fixed."""

    def on_status(self, status: RoundStatus) -> None:
        if status.phase == RoundPhase.WAITING:
            raise FedcellError(status.message)


def run_local_federation(
    model: Model,
    trainers: Mapping[str, ClientTrainer],
    rounds_directory: Path,
    plan: FederationPlan,
    limits: ServerLimits | None = None,
) -> RoundHistory:
    """Run `plan`, resuming after any rounds in `rounds_directory`."""
    history = RoundHistory.resume_or_create(rounds_directory, model)
    round_loop = RoundLoop(plan, limits or ServerLimits(), history)
    round_loop.run(InProcessTransport(round_loop, trainers), FailFastObserver())
    return history
