"""A lab's side of secure aggregation. The unmasked update goes no further than this module."""

import hashlib
import logging
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric import ec
from pydantic import BaseModel, Field

from napari_fedcell.federation.privacy.fixed_point import FixedPointCodec
from napari_fedcell.federation.privacy.secure_sum import SumParticipant, SumTranscript
from napari_fedcell.federation.protocol.codec import create_upload_codec
from napari_fedcell.federation.protocol.invites import hash_token
from napari_fedcell.federation.protocol.keys import encode_public_key
from napari_fedcell.federation.protocol.messages import ClientMetrics, ClientReply, RoundConfig, RoundMessage
from napari_fedcell.federation.protocol.plan import FederationPlan
from napari_fedcell.federation.protocol.secure_messages import (
    REQUEST_ADAPTER,
    UPDATE_ID_BYTES,
    ConfirmRequest,
    KeysRequest,
    MaskRequest,
    SecureRequest,
    SharesRequest,
    Summand,
    UnmaskRequest,
)
from napari_fedcell.models.model import Weights
from napari_fedcell.utils.storage import VersionedRecord

ROUND_FIELDS = {"plan", "round", "model"}
NEXT_REQUEST_TYPES: dict[type, type] = {
    KeysRequest: SharesRequest,
    SharesRequest: MaskRequest,
    MaskRequest: ConfirmRequest,
    ConfirmRequest: UnmaskRequest,
}
logger = logging.getLogger(__name__)


class _RoundEntry(BaseModel):
    retry_index: int = 0
    cohorts: dict[Summand, str] = Field(default_factory=dict)
    """The digest of each sum that this lab has confirmed with its current update."""


class _CohortRecord(VersionedRecord):
    """Two sums that differ in one lab's term would reveal that term, so an update is confirmed in one sum.

    The record is stored, because a restarted lab would train almost the same update again.
    """

    entries: dict[str, _RoundEntry] = Field(default_factory=dict)

    def get_entry(self, config: RoundConfig) -> _RoundEntry:
        return self.entries.setdefault(f"{config.round}-{config.model}", _RoundEntry())


@dataclass(frozen=True)
class _HeldUpdate:
    reply: ClientReply
    config: RoundConfig
    plan: FederationPlan
    weights: Weights
    update_id: bytes


class _SumSession:
    """The state of one sum. The constructor checks `request` against what the lab knows itself."""

    def __init__(
        self, held: _HeldUpdate, config: RoundConfig, request: KeysRequest, key: ec.EllipticCurvePrivateKey
    ) -> None:
        if config.model_dump(include=ROUND_FIELDS) != held.config.model_dump(include=ROUND_FIELDS):
            raise ValueError("this lab's update is for another plan, round or model")
        self.held = held
        self.request = request
        self.index = request.client_keys.index(encode_public_key(key))
        transcript = SumTranscript(config, request, held.plan.min_labs)
        counts = request.sample_counts  # the server may only cap them all at one value
        if counts and counts[self.index] != min(held.reply.metrics.samples, max(counts)):
            raise ValueError("this lab's sample count was altered")
        self.participant = SumParticipant(transcript, self.index, key, held.update_id)

    def create_masked_vector(self, request: MaskRequest) -> bytes:
        held = self.held
        update = create_upload_codec(held.plan, held.weights).decode_update(held.reply.update_bytes)
        if update.compute_max_delta() > self.request.max_delta:
            raise ValueError("max_delta is below this lab's largest delta")
        seed = int.from_bytes(hashlib.sha256(held.reply.update_bytes).digest())
        codec = FixedPointCodec(held.plan, held.weights, self.request)
        vector = codec.encode_update(update, self.index, seed)
        self.participant.mask_vector(request, vector)
        return b"".join(array.data for array in vector)


class UpdateMasker:
    """Holds the lab's latest update, and answers the server's requests to sum it.

    Parameters
    ----------
    enrolled_key : EllipticCurvePrivateKey
    record_path : Path, optional
        Where the lab records the sum that contains each update. None keeps that in memory.
    log_transmission : callable, optional
        Receives the fingerprints of the enrolled keys in each sum that the lab confirms.
    """

    def __init__(
        self,
        enrolled_key: ec.EllipticCurvePrivateKey,
        record_path: Path | None = None,
        log_transmission: Callable[..., None] = lambda event, **details: None,
    ) -> None:
        self._log_transmission = log_transmission
        self.public_key = encode_public_key(enrolled_key)
        self._enrolled_key = enrolled_key
        self._record_path = record_path
        self._record = _CohortRecord()
        if record_path and record_path.exists():
            self._record = _CohortRecord.read_json(record_path)
        self._held: _HeldUpdate | None = None
        self._session: _SumSession | None = None
        self._expected_type: type | None = None
        self._last_exchange: tuple[RoundMessage, bytes] | None = None

    @property
    def is_summing(self) -> bool:
        return self._session is not None

    def select_retry_index(self, config: RoundConfig) -> int:
        """Count this round's discarded updates, before training. Each index must give another update."""
        entry = self._record.get_entry(config)
        if entry.cohorts and (self._held is None or self._held.config != config):
            self._discard_update(entry)  # it was summed before a restart or a rollback
        return entry.retry_index

    def hold_update(
        self, reply: ClientReply, config: RoundConfig, plan: FederationPlan, weights: Weights
    ) -> ClientReply:
        """Return `reply` to the training message `config`, without its update."""
        update_id = secrets.token_bytes(UPDATE_ID_BYTES)
        if self._held and self._held.reply.update_bytes == reply.update_bytes:
            update_id = self._held.update_id
        self._held = _HeldUpdate(reply, config, plan, weights, update_id)
        self._session = None
        self._last_exchange = None
        return ClientReply(reply.metrics)

    def answer_request(self, message: RoundMessage) -> ClientReply:
        """A reply without bytes is a refusal, which ends the sum. A repeated message gets the same reply."""
        if self._last_exchange is None or self._last_exchange[0] != message:
            try:
                content = self._run_phase(message.config, REQUEST_ADAPTER.validate_json(message.update_bytes))
            except ValueError as error:
                logger.warning("Refused a secure aggregation request: %s", error)
                self._session = None
                content = b""
            self._last_exchange = message, content
        metrics = ClientMetrics(round=message.config.round, model=message.config.model)
        return ClientReply(metrics, self._last_exchange[1])

    def _run_phase(self, config: RoundConfig, request: SecureRequest) -> bytes:
        expected_type = self._expected_type
        self._expected_type = NEXT_REQUEST_TYPES.get(type(request))
        if self._held is None:
            raise ValueError("this lab holds no update")
        if isinstance(request, KeysRequest):
            self._session = _SumSession(self._held, config, request, self._enrolled_key)
            return self._session.participant.advertisement.to_bytes()
        session = self._session
        if session is None or type(request) is not expected_type:
            raise ValueError(f"the phase '{request.phase}' is out of order")
        participant = session.participant
        if isinstance(request, SharesRequest):
            return participant.share_secrets(request).to_bytes()
        if isinstance(request, MaskRequest):
            content = session.create_masked_vector(request)
            self._check_cohort(session, participant.transcript.senders)
            return content
        if isinstance(request, ConfirmRequest):
            confirmation = participant.confirm_survivors(request)
            self._record_cohort(session, request.survivors)
            return confirmation.to_bytes()
        self._session = None
        return participant.reveal_shares(request).to_bytes()

    def _check_cohort(self, session: _SumSession, clients: set[int]) -> str:
        """Return the digest of the sum of `clients`. Discard the update if it was confirmed in another."""
        entry = self._record.get_entry(session.held.config)
        digest = session.participant.transcript.compute_cohort_digest(clients)
        if entry.cohorts.get(session.request.summand, digest) != digest:
            self._discard_update(entry)
            raise ValueError("this update is in a sum with other terms, so the lab trains a new one")
        return digest

    def _discard_update(self, entry: _RoundEntry) -> None:
        self._held = None
        self._session = None
        entry.retry_index += 1
        entry.cohorts = {}
        self._save_record()

    def _record_cohort(self, session: _SumSession, clients: set[int]) -> None:
        entry = self._record.get_entry(session.held.config)
        entry.cohorts[session.request.summand] = self._check_cohort(session, clients)
        self._save_record()
        fingerprints = sorted(hash_token(session.request.client_keys[client]) for client in clients)
        self._log_transmission(
            "confirmed the labs of a sum", round=session.held.config.round, keys=fingerprints
        )

    def _save_record(self) -> None:
        if self._record_path:
            self._record.write_json(self._record_path, private=True)
