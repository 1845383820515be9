"""The running federation: it runs the round loop, and reports its state to clients and the operator."""

import gc
import threading
from collections.abc import Callable
from contextlib import suppress

from napari_fedcell.errors import Cancelled, FedcellError
from napari_fedcell.federation.protocol.messages import (
    HeartbeatRequest,
    HeartbeatResponse,
    PlanOffer,
    RoundPhase,
)
from napari_fedcell.federation.server.client_manager import ClientManager, ClientSession
from napari_fedcell.federation.server.client_registry import ClientRegistry, RegisteredClient
from napari_fedcell.federation.server.history import RoundHistory, RoundRecord
from napari_fedcell.federation.server.memory import set_mmap_threshold
from napari_fedcell.federation.server.round_loop import RoundLoop, RoundObserver, RoundStatus
from napari_fedcell.federation.server.state import ServerConfig, StateDirectory
from napari_fedcell.federation.server.status import ServerStatus, build_status
from napari_fedcell.federation.transport.flower_private.superlink import SuperLink

RETRY_INTERVAL_SECONDS = 2.0
CYCLE_POLL_INTERVAL_SECONDS = 1.0  # Windows delivers Ctrl+C only between waits


class Coordinator(RoundObserver):
    def __init__(
        self,
        state_directory: StateDirectory,
        config: ServerConfig,
        log_message: Callable[[str], None],
        stop_event: threading.Event,
    ) -> None:
        self.config = config
        self.round_loop = RoundLoop(
            config.plan, config.limits, RoundHistory(state_directory.rounds_directory)
        )
        self.client_registry = ClientRegistry(state_directory)
        self.superlink = SuperLink()
        self.client_manager = ClientManager(self.round_loop, self.client_registry, self.superlink)
        self._audit_log = state_directory.audit_log
        self._log_message = log_message
        self._stop_event = stop_event
        self._status = RoundStatus(RoundPhase.WAITING, "Starting.")
        self._ready_client_count = 0
        self._agreed_plans: dict[str, str | None] = {}

    def run(self) -> None:
        """Run the remaining rounds and every further cycle, until `stop_event` is set."""
        set_mmap_threshold()
        last_round = self.round_loop.history.last_round
        # A crash between saving a round and logging it leaves the audit log one round behind.
        if last_round.number and not self._audit_log.contains_text(last_round.model):
            self.on_round_finished(last_round)
        self.round_loop.prune_checkpoints()
        self._audit_log.append_event(
            "started",
            round=last_round.number,
            plan=self.round_loop.plan_digest,
            settings=self.config.plan.model_dump(),
        )
        with suppress(Cancelled):
            self.superlink.run_server_app(self._run_cycles)

    def _run_cycles(self) -> None:
        self.round_loop.run(self.client_manager, self)
        while not self._stop_event.wait(CYCLE_POLL_INTERVAL_SECONDS):
            if not self._is_finished(self.round_loop.global_model.round_number):
                self.round_loop.run(self.client_manager, self)

    def _is_finished(self, round_number: int) -> bool:
        return round_number >= self.round_loop.find_last_round(self.client_manager)

    def on_status(self, status: RoundStatus) -> None:
        if self._stop_event.is_set() and status.phase != RoundPhase.SAVING:
            raise Cancelled
        if status == self._status:
            return
        for name, exclusion in status.rejections.items() - self._status.rejections.items():
            with suppress(FedcellError):  # the round's audit entry repeats it
                self._audit_log.append_event("update refused", lab=name, reason=str(exclusion))
        if status.message != self._status.message:
            self._log_message(status.message)
        self._status = status
        client_states = self.client_manager.get_client_states()
        self._ready_client_count = sum(state.is_ready for state in client_states.values())
        self.client_manager.notify_clients()
        if status.phase == RoundPhase.SCORING:  # the round's updates have just been released
            gc.collect()

    def on_round_finished(self, record: RoundRecord) -> None:
        sample_counts = {name: contribution.samples for name, contribution in record.labs.items()}
        self._audit_log.append_event(
            "round", round=record.number, model=record.model, labs=sample_counts, left_out=record.left_out
        )
        for name, reason in record.left_out.items():
            self._log_message(f"Round {record.number} finished without {name}: {reason}.")

    def on_save_error(self, error: FedcellError) -> None:
        message = f"{error} The round stays in memory and is saved as soon as writing succeeds."
        self.on_status(RoundStatus(RoundPhase.SAVING, message))
        if self._stop_event.wait(RETRY_INTERVAL_SECONDS):
            raise error

    def handle_heartbeat(self, client: RegisteredClient, heartbeat: HeartbeatRequest) -> ClientSession | None:
        """Return None if a newer process with the same key has superseded the sender."""
        if session := self.client_manager.get_session(client):
            if heartbeat.session in session.expired_session_ids:
                return None
            latest = session.last_heartbeat
            if heartbeat.session == latest.session and heartbeat.attempt < latest.attempt:
                return session  # delivered out of order
        # Consent takes effect only once it is in the audit log.
        previous_plan = self._agreed_plans.get(client.name)
        if heartbeat.agreed_plan != previous_plan:
            event = "consent" if heartbeat.agreed_plan else "consent ended"
            self._audit_log.append_event(event, lab=client.name, plan=heartbeat.agreed_plan or previous_plan)
            self._agreed_plans[client.name] = heartbeat.agreed_plan
        if heartbeat.shares_name != client.shares_name:
            self.client_registry.set_name_sharing(client.public_key, heartbeat.shares_name)
        return self.client_manager.record_heartbeat(client, heartbeat)

    def create_offer(self, client: RegisteredClient) -> PlanOffer:
        global_model = self.round_loop.global_model
        return PlanOffer(
            lab=client.name,
            plan=self.config.plan,
            limits=self.config.limits,
            starting_model=self.round_loop.history.rounds[0].model,
            model=global_model.model.info,
            named_labs=self.client_registry.list_shared_names(client.name),
            round=global_model.round_number,
        )

    def create_heartbeat_response(self, client_name: str, session: ClientSession) -> HeartbeatResponse:
        global_model = self.round_loop.global_model
        exclusion = (self.round_loop.last_exclusions | self._status.rejections).get(client_name)
        return HeartbeatResponse(
            plan=self.round_loop.plan_digest,
            round=global_model.round_number,
            is_finished=self._is_finished(global_model.round_number),
            phase=self._status.phase,
            model=global_model.model.digest,
            labs_ready=self._ready_client_count,
            seconds_left=self.round_loop.estimate_remaining_seconds(),
            node=session.node_id,
            message=session.pending_message_id,
            left_out=exclusion.cause.value if exclusion else None,
        )

    def get_status(self) -> ServerStatus:
        client_states = self.client_manager.get_client_states()
        return build_status(
            self.config,
            self.round_loop.history,
            self.client_registry,
            self._status,
            {name: client_state.state for name, client_state in client_states.items()},
            self.round_loop.estimate_remaining_seconds(),
        )
