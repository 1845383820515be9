"""`FederationClient`, which connects a lab's trainer to a server, from consent to the last round."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from functools import partial

from napari_fedcell.errors import Cancelled, FedcellError
from napari_fedcell.federation.client import consent, state
from napari_fedcell.federation.client.connection import (
    MAX_RESPONSE_BYTES,
    ServerConnection,
    ServerUnavailableError,
)
from napari_fedcell.federation.client.control import ClientControl
from napari_fedcell.federation.client.cycle import CycleTracker
from napari_fedcell.federation.client.dataset_trainer import DatasetTrainer, load_dataset_trainer
from napari_fedcell.federation.client.global_model import GlobalModelCache, StaleRoundError
from napari_fedcell.federation.client.heartbeat import HeartbeatSender, compute_data_revision
from napari_fedcell.federation.client.model_delivery import deliver_model, store_best_model
from napari_fedcell.federation.client.options import (
    ClientFrontend,
    ClientOptions,
    ClientPhase,
    ClientResult,
    ClientStatus,
)
from napari_fedcell.federation.client.private_trainer import load_private_trainer
from napari_fedcell.federation.client.update_masker import UpdateMasker
from napari_fedcell.federation.privacy.accounting import BudgetExhaustedError
from napari_fedcell.federation.protocol.codec import create_broadcast_codec
from napari_fedcell.federation.protocol.keys import load_private_key
from napari_fedcell.federation.protocol.messages import (
    Availability,
    ClientReply,
    HeartbeatResponse,
    MessageKind,
    PlanOffer,
    RoundConfig,
    RoundMessage,
    RoundPhase,
)
from napari_fedcell.federation.transport.flower_apps import parse_round_message, run_client_app
from napari_fedcell.federation.transport.flower_private.supernode import MessageLostError, SuperNode
from napari_fedcell.models.model import ModelInfo
from napari_fedcell.utils.progress import Progress, ProgressCallback
from napari_fedcell.utils.text import sanitise_text

TrainerLoader = Callable[[ClientOptions, ModelInfo, ProgressCallback], DatasetTrainer]
POLL_INTERVAL_SECONDS = 0.25
RETRY_INTERVAL_SECONDS = 2.0
STAY_ADVICE = "To train in its next rounds, join with 'Stay for later rounds' or --stay."
PAYLOAD_NAMES = {
    MessageKind.TRAIN: "update",
    MessageKind.AGGREGATE: "masked update",
    MessageKind.EVALUATE: "scores",
}
logger = logging.getLogger(__name__)


def run_client(
    options: ClientOptions,
    frontend: ClientFrontend,
    stop_event: threading.Event,
    load_trainer: TrainerLoader = load_dataset_trainer,
) -> ClientResult:
    """Join a federation, and train until the plan is complete, the lab leaves, or `stop_event` is set.

    The invite is consumed only after the data have been loaded and the user has consented.
    """
    with (
        state.acquire_client_lock(keeps_pause=options.as_agreed),  # an unattended restart stays paused
        ServerConnection(state.Membership.load_or_create(options.invite)) as connection,
    ):
        try:
            return FederationClient(options, frontend, stop_event, connection, load_trainer).run()
        except Cancelled:
            return ClientResult(text="Stopped.")


class FederationClient:
    """The constructor loads the data, obtains consent and enrols. `run` handles the server's messages."""

    def __init__(
        self,
        options: ClientOptions,
        frontend: ClientFrontend,
        stop_event: threading.Event,
        connection: ServerConnection,
        load_trainer: TrainerLoader,
    ) -> None:
        self._options = options
        self._frontend = frontend
        self._control = ClientControl(options, stop_event)
        self._connection = connection
        self._membership = connection.membership
        self._status = self._shown_status = ClientStatus(text="")
        self._handled_message_ids: deque[str] = deque(maxlen=8)
        self._last_training: tuple[tuple[RoundConfig, int], ClientReply] | None = None
        self._masker = UpdateMasker(
            load_private_key(self._membership.key),
            self._membership.path.with_name(f"sums-of-{self._membership.path.name}"),
            connection.log_transmission,
        )
        self._last_uploaded_round: int | None = None
        self._cycle = CycleTracker()
        self._offer = connection.fetch_offer()
        if self._offer.plan.privacy:
            load_trainer = load_private_trainer
        self._trainer = load_trainer(options, self._offer.model, self._report_local_progress)
        self._cache = GlobalModelCache(self._trainer, connection.download_model)
        self._accept_offer(self._offer)

    def run(self) -> ClientResult:
        self._control.start_timer()
        result = self._run_cycle()
        while self._is_staying() and self._membership.agreement and not self._control.get_stop_message():
            self._cycle.record_result(self._cache.round_number, result)
            result = self._run_cycle()
        return result

    def _is_staying(self) -> bool:
        return self._options.stay and self._offer.plan.standing and not self._options.one_round

    def _run_cycle(self) -> ClientResult:
        self._heartbeat = HeartbeatSender(
            self._connection,
            self._trainer.sample_count,
            compute_data_revision(self._membership.key, self._trainer.data_digest),
            self._offer.plan_digest,
            self._control.get_availability(),
            self._options.share_name,
        )
        try:
            stop_message = self._run_message_loop()
        except BudgetExhaustedError as error:
            stop_message = str(error)
        finally:
            self._heartbeat.stop()
        logger.info("Disconnected after round %d: %s", self._cache.round_number, stop_message)
        self._update_status(round=max(self._status.round, self._cache.round_number), seconds_left=None)
        if self._cycle.is_complete(self._status.round):
            self._show_status(ClientPhase.FINISHED, "Finished.")
        else:
            self._show_status(ClientPhase.DISCONNECTED, "Disconnected.")
        return self._store_models(stop_message)

    def _accept_offer(self, offer: PlanOffer, preface: str = "") -> None:
        if bool(offer.plan.privacy) != bool(self._offer.plan.privacy):  # the data are split differently
            change = "on" if offer.plan.privacy else "off"
            raise FedcellError(
                f"The operator has switched differential privacy {change}. Join again to see the plan."
            )
        has_consent = consent.is_consent_valid(
            self._membership.agreement, offer, self._options, self._trainer
        )
        if not (self._options.as_agreed and has_consent):
            self._report_local_progress(Progress(0, 0, "Timing a training step"))
            form = consent.format_consent_form(offer, self._connection.address, self._trainer, self._options)
            if not self._frontend.request_consent(preface + form):
                raise consent.ConsentDeclinedError(is_enrolled=bool(self._membership.lab))
        self._membership.agreement = consent.compute_consent_digest(offer, self._options, self._trainer)
        self._offer = offer
        self._cycle.reset_last_round()
        self._update_privacy_budget()
        self._connection.enrol_client()
        self._membership.save()
        logger.info("Accepted plan %.12s of %s", offer.plan_digest, self._connection.address)

    def _run_message_loop(self) -> str:
        """Handle heartbeat responses until the client stops. Return the message that says why."""
        while not (stop_message := self._control.get_stop_message()):
            if self._control.get_availability() != self._heartbeat.current_request.availability:
                self._send_availability()
            try:
                if response := self._heartbeat.get_latest_response():
                    if stop_message := self._handle_response(response):
                        break
                elif connection_error := self._heartbeat.connection_error:
                    self._show_status(ClientPhase.CONNECTING, f"{connection_error} Trying again.")
                else:
                    self._show_status(ClientPhase.CONNECTING, "Connecting")
            except ServerUnavailableError as error:
                self._show_status(ClientPhase.CONNECTING, f"{error} Trying again.")
                self._send_availability()
                self._control.stop_event.wait(RETRY_INTERVAL_SECONDS)
            except (MessageLostError, StaleRoundError, Cancelled) as error:
                logger.debug("Abandoned the current message: %r", error)
                self._send_availability()
                self._control.stop_event.wait(POLL_INTERVAL_SECONDS)
            self._heartbeat.wait_for_response(POLL_INTERVAL_SECONDS)
        return stop_message

    def _send_availability(self) -> None:
        self._heartbeat.send_availability(self._control.get_availability(), self._offer.plan_digest)

    def _handle_response(self, response: HeartbeatResponse) -> str | None:
        """Return a stop message if this lab's participation is complete."""
        cause = sanitise_text(response.left_out or "")
        warning = f"This lab was left out of the latest round: {cause}." if cause else ""
        self._update_status(round=response.round, seconds_left=response.seconds_left, warning=warning)
        availability = self._heartbeat.current_request.availability
        if response.plan == self._offer.plan_digest:
            self._cycle.update_last_round(self._offer.plan, response)
        completion_message = self._get_completion_message(response.round)
        if response.plan != self._offer.plan_digest:
            self._heartbeat.send_availability(Availability.AWAITING_CONSENT, None)
            offer = self._connection.fetch_offer()
            if offer.plan_digest != self._offer.plan_digest:
                self._accept_offer(offer, "The operator has changed the plan.\n\n")
        elif availability != Availability.READY:
            self._show_unavailability(availability)
        elif self._cycle.previous_result and self._cycle.last_round is None:
            text = f"{self._cycle.previous_result.text} Waiting for a lab with new labelled images."
            self._show_status(ClientPhase.WAITING, text)
        elif completion_message and response.phase not in (RoundPhase.SAVING, RoundPhase.SCORING):
            progress = partial(self._report_round_progress, ClientPhase.SYNCHRONISING, None)
            self._cache.synchronise_model(response.model, response.round, progress)
            return completion_message
        elif response.message and response.message not in self._handled_message_ids:
            self._handled_message_ids.append(response.message)
            config = self._exchange_messages(response)
            if config.kind == MessageKind.EVALUATE:
                return self._get_completion_message(config.round)
        elif not (self._masker.is_summing and response.phase == RoundPhase.TRAINING):
            self._show_status(ClientPhase.WAITING, self._format_waiting_message(response))
        return None

    def _format_waiting_message(self, response: HeartbeatResponse) -> str:
        if response.phase == RoundPhase.WAITING:
            ready_count = max(response.labs_ready, 1)  # the server may not have counted this lab yet
            return f"Waiting for other labs: {ready_count} ready, {self._offer.plan.min_labs} needed."
        if response.phase == RoundPhase.SAVING:
            return "Waiting for the server."
        return "Waiting for the other labs."

    def _get_completion_message(self, finished_round: int) -> str | None:
        if self._cycle.is_complete(finished_round):
            has_missed_cycle = self._offer.plan.standing and not (
                self._last_uploaded_round or self._is_staying()
            )
            advice = f" {STAY_ADVICE}" if has_missed_cycle else ""
            return f"The federation has finished, after round {finished_round}.{advice}"
        uploaded_round = self._last_uploaded_round
        if self._options.one_round and uploaded_round and finished_round >= uploaded_round:
            return f"This lab's one round, round {uploaded_round}, is done."
        return None

    def _exchange_messages(self, response: HeartbeatResponse) -> RoundConfig:
        """Receive the pending Flower message and send the reply. Return the message's configuration."""
        node = SuperNode(self._connection.send_fleet_request, response.node)
        max_bytes = MAX_RESPONSE_BYTES
        if self._cache.model:
            max_bytes += create_broadcast_codec(self._offer.plan, self._cache.model.weights).encoded_size
        self._connection.log_transmission("asked for its next order", message=response.message)
        try:
            message = node.receive_message(max_bytes)
            config = parse_round_message(message).config
            self._handled_message_ids.append(message.metadata.message_id)
            reply = run_client_app(self._create_reply, message, response.node, self._offer.limits.chunk_bytes)
        except ValueError as error:
            raise FedcellError(
                f"{self._connection.address} sent an invalid message, which this lab has rejected."
            ) from error
        payload_name = PAYLOAD_NAMES[config.kind]
        self._show_status(ClientPhase.SENDING, f"Round {config.round}: sending the {payload_name}")
        node.send_message(reply)
        logger.info("Sent the %s of round %d", payload_name, config.round)
        if config.kind == MessageKind.TRAIN:
            self._last_uploaded_round = config.round
        return config

    def _create_reply(self, message: RoundMessage) -> ClientReply:
        config = message.config
        plan = self._offer.plan
        if config.plan != self._offer.plan_digest or not self._cycle.accepts_round(config.round):
            raise StaleRoundError
        if config.kind == MessageKind.AGGREGATE:
            return self._answer_secure_request(message)

        def create_callback(phase: ClientPhase) -> ProgressCallback:
            return partial(self._report_round_progress, phase, config)

        is_training = config.kind == MessageKind.TRAIN
        model = self._cache.synchronise_model(
            config.model,
            config.round - 1 if is_training else config.round,
            create_callback(ClientPhase.SYNCHRONISING),
            self._cache.rebuild_model(message, plan),
        )
        self._trainer.retry_index = self._masker.select_retry_index(config) if is_training else 0
        training_key = config, self._trainer.retry_index
        if not is_training:
            reply = self._trainer.create_reply(model, config, plan)
        elif self._last_training and self._last_training[0] == training_key:
            reply = self._last_training[1]  # repeated after a failed upload or a server restart
        else:
            self._trainer.get_trainer(model, plan, create_callback(ClientPhase.PREPARING))
            reply = self._trainer.create_reply(model, config, plan, create_callback(ClientPhase.TRAINING))
            self._last_training = training_key, reply
            self._update_privacy_budget()
        if is_training and plan.secure_aggregation:
            reply = self._masker.hold_update(reply, config, plan, model.weights)
        # A pause during the last step must still prevent the upload.
        self._report_round_progress(ClientPhase.SENDING, config, Progress(0, 0, "Sending"))
        self._connection.log_transmission(
            "update" if is_training else "scores",
            **reply.metrics.model_dump(),
            weight_change_bytes=len(reply.update_bytes),
        )
        return reply

    def _answer_secure_request(self, message: RoundMessage) -> ClientReply:
        reply = self._masker.answer_request(message)
        self._report_round_progress(
            ClientPhase.SENDING, message.config, Progress(0, 0, "Sending the masked update")
        )
        self._connection.log_transmission(
            "secure aggregation", round=message.config.round, byte_count=len(reply.update_bytes)
        )
        return reply

    def _store_models(self, stop_message: str) -> ClientResult:
        has_left = self._handle_leave_flag()
        if result := self._cycle.get_recorded_result(self._cache.round_number):
            return result
        model = self._cache.model
        if model is None or self._cache.round_number == 0 or self._control.stop_event.is_set():
            return ClientResult(text=stop_message)
        plan = self._offer.plan
        best_model = self._cache.best_model_tracker.best
        progress = self._report_local_progress
        if plan.task_spec.keeps_best and best_model and best_model is not model:
            stop_message += f" {store_best_model(best_model, self._trainer, progress)}"
        if not has_left:  # a lab that leaves must not block in a pause
            progress = self._report_tuning_progress
        result = deliver_model(
            model,
            self._cache.scores,
            self._trainer,
            self._connection,
            self._offer,
            self._cache.round_number,
            progress,
        )
        self._handle_leave_flag()
        return result.model_copy(update={"text": f"{stop_message} {result.text}"})

    def _handle_leave_flag(self) -> bool:
        has_left = state.is_flag_set("leave")
        if has_left:
            self._membership.revoke_consent()
            state.set_control_flag("leave", False)
        return has_left

    def _report_round_progress(self, phase: ClientPhase, config: RoundConfig | None, event: Progress) -> None:
        """Show the progress of work for the server, and abort that work once it is no longer needed."""
        response = self._heartbeat.get_latest_response()
        if self._control.get_stop_message() or self._control.get_availability() != Availability.READY:
            raise Cancelled
        if response and config and _is_superseded(config, response):
            raise StaleRoundError
        text = f"Round {config.round}: {event.message.lower()}" if config else event.message
        self._show_status(phase, text, event.done, event.total)

    def _report_tuning_progress(self, event: Progress) -> None:
        """Fine-tuning needs no server, but still blocks during pauses and outside the training hours."""
        while not self._control.is_leave_requested():
            availability = self._control.get_availability()
            if availability == Availability.READY:
                self._show_status(ClientPhase.FINE_TUNING, event.message, event.done, event.total)
                return
            if self._control.get_stop_message():  # a lab does not wait beyond its time limit
                break
            self._show_unavailability(availability)
            self._control.stop_event.wait(POLL_INTERVAL_SECONDS)
        raise Cancelled

    def _report_local_progress(self, event: Progress) -> None:
        """Show the progress of loading data or storing models, which neither pauses nor times out."""
        if self._control.is_leave_requested():
            raise Cancelled
        self._frontend.show_status(ClientStatus(text=event.message, done=event.done, total=event.total))

    def _show_unavailability(self, availability: Availability) -> None:
        if availability == Availability.PAUSED:
            self._show_status(ClientPhase.PAUSED, "Paused.")
        else:
            self._show_status(ClientPhase.OUTSIDE_HOURS, f"Idle outside {self._options.hours}.")

    def _update_privacy_budget(self) -> None:
        if privacy := self._offer.plan.privacy:
            self._update_status(privacy_budget=state.get_privacy_ledger().describe_budget(privacy))

    def _update_status(self, **fields: object) -> None:
        self._status = self._status.model_copy(update=fields)

    def _show_status(self, phase: ClientPhase, text: str, done: int = 0, total: int = 0) -> None:
        plan = self._offer.plan
        score = self._cache.scores.get(plan.task_spec.metric_names[0])
        if score is not None:
            self._membership.record_score(self._cache.round_number, score)
        self._update_status(
            phase=phase,
            text=text,
            done=done,
            total=total,
            rounds=self._cycle.last_round or plan.compute_cycle_end(self._status.round),
            score_title=plan.task_spec.score_title,
            score_by_round=self._membership.score_by_round,
        )
        if self._status != self._shown_status:
            self._shown_status = self._status
            self._frontend.show_status(self._status)


def _is_superseded(config: RoundConfig, response: HeartbeatResponse) -> bool:
    is_outdated = response.round >= config.round or response.plan != config.plan
    return config.kind == MessageKind.TRAIN and is_outdated
