"""Secure aggregation with the real aggregator and maskers, and no network."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from federation_harness import compute_weight_shift, create_tiny_model
from federation_stub_lab import RandomStubTrainer, StubTrainer
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from napari_fedcell.federation.client.update_masker import UpdateMasker
from napari_fedcell.federation.local import InProcessTransport, run_local_federation
from napari_fedcell.federation.privacy import masking
from napari_fedcell.federation.privacy.fixed_point import FixedPointCodec, list_segments
from napari_fedcell.federation.privacy.secure_sum import NeighbourGraph
from napari_fedcell.federation.protocol import secure_messages as messages
from napari_fedcell.federation.protocol.codec import create_upload_codec
from napari_fedcell.federation.protocol.keys import generate_private_key, load_private_key
from napari_fedcell.federation.protocol.messages import (
    ClientReply,
    MessageKind,
    RoundConfig,
    RoundMessage,
    RoundPhase,
)
from napari_fedcell.federation.protocol.plan import FederationPlan, ServerLimits
from napari_fedcell.federation.protocol.updates import ModelUpdate
from napari_fedcell.federation.server.aggregator import AggregationError, aggregate_updates
from napari_fedcell.federation.server.exchange import ClientState, RegistrationState, RoundChannel
from napari_fedcell.federation.server.history import RoundHistory
from napari_fedcell.federation.server.round_loop import RoundLoop, RoundObserver

PHASES = ["keys", "shares", "mask", "confirm", "unmask"]
MODEL = create_tiny_model()


class InterceptingTransport(InProcessTransport):
    """One round's labs. `dropouts` has the number of secure requests that a lab answers before it dies."""

    def __init__(self, lab_count, **plan):
        self.plan = FederationPlan(**{"strategy": "fedavg"} | plan)
        with tempfile.TemporaryDirectory() as directory:
            self.loop = RoundLoop(self.plan, ServerLimits(), RoundHistory.create(Path(directory), MODEL))
        self.trainers = {f"lab{index}": RandomStubTrainer(index, 10 + index) for index in range(lab_count)}
        super().__init__(self.loop, self.trainers)
        self.config = RoundConfig(kind="train", round=1, plan=self.loop.plan_digest, model=MODEL.digest)
        aggregate_config = self.config.model_copy(update={"kind": MessageKind.AGGREGATE})
        self.channel = RoundChannel(self, aggregate_config, 60, lambda: None)
        self.dropouts = {}
        self.alter_request = lambda name, request: request
        self.alter_reply = lambda name, request, content: content
        self.exchanges = []

    def get_client_states(self):
        states = super().get_client_states()
        for name, request_count in self.dropouts.items():
            if sum(name == exchange[0] for exchange in self.exchanges) >= request_count:
                states[name] = ClientState(RegistrationState.OFFLINE, public_key=states[name].public_key)
        return states

    def _create_reply(self, name, message):
        if message.config.kind != MessageKind.AGGREGATE:
            return super()._create_reply(name, message)
        request = self.alter_request(name, messages.REQUEST_ADAPTER.validate_json(message.update_bytes))
        reply = super()._create_reply(name, RoundMessage(message.config, request.to_bytes()))
        self.exchanges.append((name, request, reply.update_bytes))
        return ClientReply(reply.metrics, self.alter_reply(name, request, reply.update_bytes))

    def aggregate_round(self):
        aggregator = self.loop.aggregator
        replies = {
            name: aggregator.validate_reply(self._create_reply(name, RoundMessage(self.config)), self.config)
            for name in self.trainers
        }
        return aggregator.aggregate_replies(replies, self.channel)

    def run_secure_sum(self, keys_request):
        names = list(self.trainers)
        return self.loop.aggregator._run_secure_sum(self.channel, names, keys_request, set(range(len(names))))

    def aggregate_plaintext(self, names):
        updates = [self.trainers[name].compute_update(MODEL, self.config, self.plan)[0] for name in names]
        sample_counts = [self.trainers[name].sample_count for name in names]
        return aggregate_updates(self.plan.strategy, updates, sample_counts)

    def get_replies(self, phase):
        """The latest reply of each lab that was sent a request of `phase`."""
        return {name: content for name, request, content in self.exchanges if request.phase == phase}

    def send_request(self, name, request):
        return self._create_reply(name, RoundMessage(self.channel.config, request.to_bytes())).update_bytes


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    lab_count=st.integers(3, 7),
    dropouts=st.dictionaries(st.integers(0, 6), st.integers(0, 9), max_size=4),
    strategy=st.sampled_from(["block-momentum", "plain-fedavg"]),
    encoding=st.sampled_from(["int8", "float32"]),
)
@example(lab_count=16, dropouts={0: 0, 1: 1, 2: 2, 3: 3, 4: 4}, strategy="plain-fedavg", encoding="int8")
@example(lab_count=7, dropouts={0: 2, 1: 7, 2: 8}, strategy="block-momentum", encoding="int8")
def test_the_unmasked_sum_equals_the_plain_one_for_any_dropouts(lab_count, dropouts, strategy, encoding):
    transport = InterceptingTransport(lab_count, strategy=strategy, encoding=encoding)
    transport.dropouts = {f"lab{index}": count for index, count in dropouts.items() if index < lab_count}
    request_count = len(PHASES) * (2 if strategy == "block-momentum" else 1)
    answer_counts = {name: transport.dropouts.get(name, request_count) for name in transport.trainers}
    try:
        aggregate = transport.aggregate_round()
    except AggregationError:
        finished_count = sum(count >= request_count for count in answer_counts.values())
        assert finished_count < max(3, lab_count // 2 + 1)
        return
    survivors = [name for name, count in answer_counts.items() if count >= request_count - 2]
    expected = transport.aggregate_plaintext(survivors)

    assert len(survivors) >= 3
    assert set(aggregate.exclusions) == set(transport.trainers) - set(survivors)
    error = np.linalg.norm(aggregate.deltas - expected.deltas) / np.linalg.norm(expected.deltas)
    assert error < (5e-3 if encoding == "int8" else 1e-5)
    if strategy == "plain-fedavg":
        np.testing.assert_allclose(aggregate.statistics, expected.statistics, atol=1e-6)


@pytest.mark.parametrize("strategy", ["block-momentum", "fedavg"])
@pytest.mark.parametrize("delta", [1.0, -1.0, 0.001])
def test_the_sum_of_200_equal_updates_neither_overflows_nor_is_biased(strategy, delta):
    plan = FederationPlan(strategy=strategy)
    weights = {"weight": np.zeros(1024, np.float32)}
    update = ModelUpdate.from_weights(weights, {"weight": np.full(1024, delta, np.float32)}, "int8")
    update = update.attach_sensitivities(weights, {"weight": np.full(1024, 2.0**-20, np.float32)})
    request = messages.KeysRequest(
        summand="update",
        client_keys=list(map(str, range(200))),
        sample_counts=[],
        max_delta=1,
        row_scales=np.full(4, 2**21, "<u4").tobytes(),
    )
    codec = FixedPointCodec(plan, weights, request)
    vectors = [codec.encode_update(update, client, seed=client) for client in range(200)]
    total = [np.sum(arrays, 0, dtype=arrays[0].dtype) for arrays in zip(*vectors, strict=True)]
    assert codec.decode_sum(total, set(range(200)))[0].mean() == pytest.approx(delta, rel=0.02)


@pytest.mark.parametrize("strategy", ["block-momentum", "fedavg", "plain-fedavg"])
def test_the_masked_vectors_are_less_than_twice_the_plain_update(strategy):
    plan = FederationPlan(strategy=strategy)
    segments = list_segments(plan, MODEL.weights, messages.Summand.UPDATE)
    if plan.strategy.needs_sensitivity:
        segments += list_segments(plan, MODEL.weights, messages.Summand.ROW_SCALES)
    masked_size = sum(dtype.itemsize * count for dtype, count in segments)
    assert masked_size < 2 * create_upload_codec(plan, MODEL.weights).encoded_size


def test_a_mask_does_not_repeat_between_chunks_or_arrays():
    vector = [np.zeros(masking.CHUNK_BYTES // 4 + 3, np.uint64), np.zeros(100, np.uint64)]
    masking.apply_mask(vector, b"secret", np.add)
    values = np.concatenate(vector)
    assert len(np.unique(values)) == len(values)


def replace_round_key(request):
    first, second = request.advertisements[0], request.advertisements[1]
    forged = first.model_copy(update={"mask_key": second.mask_key[::-1]})
    return messages.SharesRequest(advertisements=request.advertisements | {0: forged})


def alter_shares(request):
    shares = request.shares_by_sender[0].by_recipient
    altered = messages.EncryptedShares(by_recipient={peer: share[::-1] for peer, share in shares.items()})
    return messages.MaskRequest(shares_by_sender=request.shares_by_sender | {0: altered})


def keep_last_two(field):
    def alter_request(request):
        entries = getattr(request, field)
        kept = {2, 3} if isinstance(entries, set) else {client: entries[client] for client in (2, 3)}
        return request.model_copy(update={field: kept})

    return alter_request


@pytest.mark.parametrize(
    ("phase", "alter_request"),
    [
        ("keys", lambda request: request.model_copy(update={"sample_counts": [1.0, 1.0, 1.0, 1e6]})),
        ("keys", lambda request: request.model_copy(update={"client_keys": request.client_keys[-1:] * 4})),
        ("shares", replace_round_key),
        ("shares", keep_last_two("advertisements")),
        ("mask", alter_shares),
        ("mask", keep_last_two("shares_by_sender")),
        ("confirm", keep_last_two("survivors")),
        ("confirm", lambda request: messages.ConfirmRequest(survivors={0, 1, 2})),
        ("unmask", keep_last_two("confirmations")),
    ],
)
def test_a_lab_refuses_an_invalid_request(phase, alter_request):
    transport = InterceptingTransport(4)
    transport.alter_request = lambda name, request: (
        alter_request(request) if (name, request.phase) == ("lab3", phase) else request
    )
    transport.aggregate_round()
    assert [name for name, content in transport.get_replies(phase).items() if not content] == ["lab3"]


def test_a_lab_requires_its_own_min_labs_whatever_the_server_requires():
    transport = InterceptingTransport(3)
    transport.loop.aggregator.plan = transport.plan.model_copy(update={"min_labs": 2})
    transport.dropouts = {"lab0": 2}
    with pytest.raises(AggregationError):
        transport.aggregate_round()
    assert transport.get_replies("confirm") == {"lab1": b"", "lab2": b""}


def test_labs_that_confirmed_different_survivors_reveal_nothing():
    transport = InterceptingTransport(5)

    def drop_first_lab(name, request):
        is_deceived = request.phase == "confirm" and name in ("lab3", "lab4")
        return messages.ConfirmRequest(survivors={1, 2, 3, 4}) if is_deceived else request

    transport.alter_request = drop_first_lab
    transport.dropouts = dict.fromkeys(transport.trainers, 4)
    with pytest.raises(AggregationError):
        transport.aggregate_round()
    confirmations = dict(
        enumerate(map(messages.Confirmation.model_validate_json, transport.get_replies("confirm").values()))
    )
    assert not transport.send_request("lab3", messages.UnmaskRequest(confirmations=confirmations))
    del confirmations[0], confirmations[1], confirmations[2]
    assert not transport.send_request("lab4", messages.UnmaskRequest(confirmations=confirmations))


def test_a_lab_does_not_reveal_the_other_share_of_a_peer():
    transport = InterceptingTransport(4)
    transport.aggregate_round()
    _, request, revealed_shares = transport.exchanges[-1]
    assert transport.send_request("lab3", request) == revealed_shares  # as after a lost reply
    assert not transport.send_request("lab3", messages.ConfirmRequest(survivors={1, 2, 3}))
    assert not transport.send_request("lab3", request)


def test_a_wrong_share_fails_the_sum():
    transport = InterceptingTransport(3)
    wrong_shares = messages.RevealedShares(by_owner=dict.fromkeys(range(3), bytes(16))).to_bytes()
    transport.alter_reply = lambda name, request, content: (
        wrong_shares if (name, request.phase) == ("lab0", "unmask") else content
    )
    with pytest.raises(AggregationError, match="do not cancel"):
        transport.aggregate_round()


@pytest.mark.parametrize("phase", PHASES)
def test_a_truncated_reply_counts_as_a_dropout(phase):
    transport = InterceptingTransport(4)
    transport.alter_reply = lambda name, request, content: (
        content[:-1] if (name, request.phase) == ("lab0", phase) else content
    )
    assert list(transport.aggregate_round().exclusions) == (["lab0"] if phase in PHASES[:3] else [])


def test_a_retry_has_new_masks_and_the_same_sum():
    transport = InterceptingTransport(3)
    first_sum = transport.aggregate_round().deltas
    first_uploads = transport.get_replies("mask")
    np.testing.assert_array_equal(transport.aggregate_round().deltas, first_sum)
    for name, upload in transport.get_replies("mask").items():
        is_equal = np.frombuffer(upload, np.uint16) == np.frombuffer(first_uploads[name], np.uint16)
        assert is_equal.mean() < 0.01


def test_a_round_whose_sum_fails_is_repeated(tmp_path):
    transport = InterceptingTransport(3, rounds=1)
    transport.loop.history = RoundHistory.create(tmp_path, MODEL)
    transport.dropouts = {"lab0": PHASES.index("mask")}
    status_messages = []

    class ReconnectingObserver(RoundObserver):
        def on_status(self, status):
            if status.phase == RoundPhase.WAITING:
                status_messages.append(status.message)
                transport.dropouts = {}

    transport.loop.run(transport, ReconnectingObserver())
    assert status_messages == [
        "Round 1 is repeated, because its masked sum failed: 2 of the required 3 labs remain."
    ]
    assert list(RoundHistory(tmp_path).last_round.labs) == ["lab0", "lab1", "lab2"]


@pytest.mark.parametrize("dropout_phase", ["keys", "mask"])
def test_an_update_is_not_summed_with_other_labs(dropout_phase):
    transport = InterceptingTransport(4)
    transport.aggregate_round()
    transport.exchanges = []
    transport.dropouts = {"lab0": PHASES.index(dropout_phase)}
    with pytest.raises(AggregationError):
        transport.aggregate_round()
    assert transport.get_replies("unmask") == {}

    transport.exchanges = []
    assert list(transport.aggregate_round().exclusions) == ["lab0"]
    assert [trainer.retry_index for trainer in transport.trainers.values()] == [0, 1, 1, 1]


def test_two_sums_do_not_differ_by_the_update_of_one_restarted_lab(tmp_path):
    transport = InterceptingTransport(3)
    key = load_private_key(generate_private_key())
    transport._maskers["lab0"] = UpdateMasker(key, tmp_path / "sums.json")
    transport.aggregate_round()
    transport.exchanges = []
    transport._maskers["lab0"] = UpdateMasker(key, tmp_path / "sums.json")
    transport.trainers["lab0"].seed = 99  # it has lost its optimiser's state
    with pytest.raises(AggregationError):
        transport.aggregate_round()
    assert transport.get_replies("unmask") == {}

    assert not transport.aggregate_round().exclusions
    assert [trainer.retry_index for trainer in transport.trainers.values()] == [1, 1, 1]


def test_an_update_is_not_summed_again_with_other_scales():
    transport = InterceptingTransport(3, strategy="block-momentum")
    transport.aggregate_round()
    keys_request = next(request for _, request, _ in transport.exchanges[::-1] if request.phase == "keys")
    row_scales = np.frombuffer(keys_request.row_scales, "<u4") // 16
    altered_request = keys_request.model_copy(update={"row_scales": row_scales.tobytes()})

    with pytest.raises(ValueError, match="0 of the required 3 labs"):
        transport.run_secure_sum(altered_request)


@pytest.mark.parametrize(
    ("actual_counts", "listed_counts"), [([10, 10, 10], [10, 1, 1]), ([1000, 2, 2], [1000, 2, 2])]
)
def test_the_server_cannot_give_one_lab_nearly_all_the_weight(actual_counts, listed_counts):
    transport = InterceptingTransport(3)
    transport.loop.aggregator.limits = ServerLimits(max_weight_ratio=1000)
    for trainer, count in zip(transport.trainers.values(), actual_counts, strict=True):
        trainer.sample_count = count
    transport.dropouts = dict.fromkeys(transport.trainers, 3)
    with pytest.raises(AggregationError, match="0 of the required"):
        transport.aggregate_round()
    keys_request = transport.exchanges[0][1]
    transport.dropouts = {}

    with pytest.raises(ValueError, match=r"1 of the required 3 labs|10 times"):
        transport.run_secure_sum(keys_request.model_copy(update={"sample_counts": listed_counts}))


def test_labs_with_different_lists_of_round_keys_do_not_mask_against_each_other():
    transport = InterceptingTransport(4)

    def omit_first_lab(name, request):
        if name == "lab3" and request.phase in ("shares", "mask"):
            field = "advertisements" if request.phase == "shares" else "shares_by_sender"
            entries = {client: entry for client, entry in getattr(request, field).items() if client}
            return request.model_copy(update={field: entries})
        return request

    transport.alter_request = omit_first_lab
    transport.dropouts = dict.fromkeys(transport.trainers, 2)
    with pytest.raises(AggregationError):
        transport.aggregate_round()
    replies = transport.get_replies("shares").values()
    shares = dict(enumerate(map(messages.EncryptedShares.model_validate_json, replies)))

    assert not transport.send_request("lab3", messages.MaskRequest(shares_by_sender=shares))


def create_advertisements(lab_count):
    key_bytes = np.random.default_rng(0).bytes
    return {
        client: messages.KeyAdvertisement(
            cipher_key=key_bytes(32), mask_key=key_bytes(32), update_id=b"", signature=b""
        )
        for client in range(lab_count)
    }


@pytest.mark.parametrize("min_labs", [3, 10, 15])
def test_a_sparse_graph_has_no_maskable_group_below_min_labs(min_labs):
    assert NeighbourGraph(create_advertisements(32), min_labs).threshold >= min_labs


@pytest.mark.parametrize(("lab_count", "neighbour_count"), [(1, 0), (2, 1), (11, 10), (32, 12), (200, 18)])
def test_the_graph_is_symmetric_and_sparse(lab_count, neighbour_count):
    advertisements = create_advertisements(lab_count)
    graph = NeighbourGraph(advertisements, min_client_count=3)
    neighbours = {client: graph.list_neighbours(client, advertisements) for client in advertisements}
    assert {len(peers) for peers in neighbours.values()} == {neighbour_count}
    assert all(client in neighbours[peer] for client in neighbours for peer in neighbours[client])
    assert 2 * graph.threshold > neighbour_count + 1
    assert graph.is_connected(set(advertisements))
    assert graph.is_connected(set(advertisements) - set(neighbours[0])) == (lab_count <= 11)


@pytest.mark.parametrize("is_secure", [True, False])
def test_a_lab_clips_its_update_to_the_bound_of_the_plan(tmp_path, is_secure):
    plan = FederationPlan(rounds=1, strategy="fedavg", max_rms_delta=0.02, secure_aggregation=is_secure)
    trainers = {"a": StubTrainer(0.01), "b": StubTrainer(0.015), "c": StubTrainer(0.05)}
    model = run_local_federation(MODEL, trainers, tmp_path, plan).load_model(1)
    assert compute_weight_shift(model, MODEL) == pytest.approx(0.015, rel=0.01)


@pytest.mark.parametrize("strategy", ["median", "trimmed-mean"])
def test_a_strategy_that_reads_single_updates_needs_the_plan_to_say_so(strategy):
    with pytest.raises(ValidationError, match="secure_aggregation = false"):
        FederationPlan(strategy=strategy)


def test_switching_secure_aggregation_off_needs_new_consent():
    assert FederationPlan().compute_digest("") != FederationPlan(secure_aggregation=False).compute_digest("")
