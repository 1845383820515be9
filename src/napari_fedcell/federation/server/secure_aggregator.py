"""The server's side of secure aggregation. It relays the clients' messages, and learns only the sum."""

from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import numpy as np

from napari_fedcell.federation.privacy.fixed_point import FixedPointCodec, list_segments
from napari_fedcell.federation.privacy.masking import Vector
from napari_fedcell.federation.privacy.secure_sum import MAX_WEIGHT_RATIO, SumTranscript, remove_masks
from napari_fedcell.federation.protocol import secure_messages as messages
from napari_fedcell.federation.protocol.messages import ClientReply, RoundConfig
from napari_fedcell.federation.protocol.plan import FederationPlan, ServerLimits
from napari_fedcell.federation.server import screening
from napari_fedcell.federation.server.aggregator import AggregateUpdate, AggregationError, Aggregator
from napari_fedcell.federation.server.exchange import RoundChannel
from napari_fedcell.federation.server.exclusions import ExclusionCause, InvalidUpdateError
from napari_fedcell.models.model import Weights

T = TypeVar("T")


class SecureAggregator(Aggregator[screening.ValidatedReply]):
    """Screens the scalars that the clients report. Those that pass then send masked updates."""

    def __init__(self, plan: FederationPlan, weights: Weights, limits: ServerLimits) -> None:
        super().__init__(plan, weights, limits)
        self._weights = weights  # only their shapes are used

    @property
    def max_reply_bytes(self) -> int:
        segments = list_segments(self.plan, self._weights, messages.Summand.UPDATE)
        return sum(dtype.itemsize * count for dtype, count in segments)

    def validate_reply(self, reply: ClientReply, config: RoundConfig) -> screening.ValidatedReply:
        screening.validate_metrics(reply.metrics, config, self.limits)
        if reply.update_bytes or reply.metrics.summary is None:
            raise InvalidUpdateError(
                ExclusionCause.MALFORMED, "it must have a summary and no unmasked update"
            )
        screening.validate_summary(reply.metrics.summary, self.codec.layout)
        return screening.ValidatedReply(reply.metrics, reply.metrics.summary)

    def aggregate_replies(
        self, replies: Mapping[str, screening.ValidatedReply], channel: RoundChannel
    ) -> AggregateUpdate:
        try:
            return self._sum_updates(replies, channel)
        except ValueError as error:
            raise AggregationError(str(error)) from error

    def _sum_updates(
        self, replies: Mapping[str, screening.ValidatedReply], channel: RoundChannel
    ) -> AggregateUpdate:
        names = list(replies)
        weight_ratio = min(self.limits.max_weight_ratio, MAX_WEIGHT_RATIO)
        sample_counts = screening.cap_sample_counts(
            [reply.metrics.samples for reply in replies.values()],
            self.limits.model_copy(update={"max_weight_ratio": weight_ratio}),
        )
        has_equal_weights = np.ptp(self.plan.strategy.compute_client_weights(np.array(sample_counts))) == 0
        request = messages.KeysRequest(
            summand=messages.Summand.UPDATE,
            client_keys=channel.get_public_keys(names),
            sample_counts=[] if has_equal_weights else sample_counts,
            max_delta=max(reply.summary.max_delta for reply in replies.values()),
        )
        clients = set(range(len(names)))
        if self.codec.has_sensitivities:
            scales_request = request.model_copy(update={"summand": messages.Summand.ROW_SCALES})
            vector, clients = self._run_secure_sum(channel, names, scales_request, clients)
            request = request.model_copy(update={"row_scales": vector[1].tobytes()})
        vector, clients = self._run_secure_sum(channel, names, request, clients)
        deltas, statistics = FixedPointCodec(self.plan, self._weights, request).decode_sum(vector, clients)
        dropped_names = [name for client, name in enumerate(names) if client not in clients]
        return AggregateUpdate(deltas, statistics, {name: channel.exclusions[name] for name in dropped_names})

    def _run_secure_sum(
        self, channel: RoundChannel, names: list[str], keys_request: messages.KeysRequest, clients: set[int]
    ) -> tuple[Vector, set[int]]:
        """Return the sum, and those of `clients` that it contains."""
        transcript = SumTranscript(channel.config, keys_request, self.plan.min_labs)
        codec = FixedPointCodec(self.plan, self._weights, keys_request)

        def run_phase(
            recipients: Iterable[int], request: messages.SecureMessage, parse: Callable[[int, bytes], T]
        ) -> dict[int, T]:
            indices = {names[client]: client for client in sorted(recipients)}
            replies = channel.request_replies(
                list(indices), request.to_bytes(), lambda name, content: parse(indices[name], content)
            )
            return {indices[name]: reply for name, reply in replies.items()}

        def parse_advertisement(client: int, content: bytes) -> messages.KeyAdvertisement:
            advertisement = messages.KeyAdvertisement.model_validate_json(content)
            transcript.verify_advertisement(client, advertisement)
            return advertisement

        def parse_shares(client: int, content: bytes) -> messages.EncryptedShares:
            shares = messages.EncryptedShares.model_validate_json(content)
            if sorted(shares.by_recipient) != transcript.graph.list_neighbours(client, advertisements):
                raise ValueError("its shares are not for its neighbours")
            return shares

        def parse_confirmation(client: int, content: bytes) -> messages.Confirmation:
            confirmation = messages.Confirmation.model_validate_json(content)
            transcript.verify_confirmation(client, confirmation)
            return confirmation

        advertisements = run_phase(clients, keys_request, parse_advertisement)
        transcript.set_advertisements(advertisements)
        shares = run_phase(
            advertisements, messages.SharesRequest(advertisements=advertisements), parse_shares
        )
        transcript.set_senders(shares)
        mask_request = messages.MaskRequest(shares_by_sender=shares)
        masked_vectors = run_phase(shares, mask_request, lambda _, content: codec.parse_vector(content))
        transcript.set_survivors(masked_vectors)
        vector = codec.create_vector()
        while masked_vectors:
            for total, array in zip(vector, masked_vectors.popitem()[1], strict=True):
                np.add(total, array, out=total)
        survivors = transcript.survivors
        confirmations = run_phase(survivors, messages.ConfirmRequest(survivors=survivors), parse_confirmation)
        transcript.check_quorum(confirmations, survivors)
        revealed_shares = run_phase(
            confirmations,
            messages.UnmaskRequest(confirmations=confirmations),
            lambda _, content: messages.RevealedShares.model_validate_json(content),
        )
        remove_masks(vector, transcript, revealed_shares)
        if vector[0].any():
            raise ValueError("the masks do not cancel, so a lab has sent a wrong share or mask")
        return vector, survivors
