"""Properties of aggregation, the metrics and the invite. Those of flows and tiles are in segmentation/."""

import numpy as np
import pytest
from drawn_cells import create_labels_strategy
from federation_harness import create_tiny_model
from hypothesis import given
from hypothesis import strategies as st

from napari_fedcell.errors import FedcellError
from napari_fedcell.federation.protocol.invites import ADDRESS_PATTERN, INVITE_PREFIX, Invite
from napari_fedcell.federation.protocol.plan import FederationPlan
from napari_fedcell.federation.protocol.updates import ModelUpdate
from napari_fedcell.federation.server.aggregator import aggregate_updates
from napari_fedcell.measurement.metrics import compute_metrics

WEIGHTS = create_tiny_model().weights


def create_random_update(rng):
    after = {
        name: array + rng.normal(0, 0.01, array.shape).astype(np.float32) for name, array in WEIGHTS.items()
    }
    squares = {name: 10 ** rng.uniform(-12, -4, array.shape) for name, array in WEIGHTS.items()}
    return ModelUpdate.from_weights(WEIGHTS, after, "int8").attach_sensitivities(WEIGHTS, squares)


@given(
    name=st.sampled_from(["block-momentum", "fedavg", "median", "trimmed-mean"]),
    samples=st.lists(st.integers(1, 1000), min_size=1, max_size=5),
    seed=st.integers(0, 1000),
)
def test_combined_updates_lie_between_the_labs_in_any_order(name, samples, seed):
    strategy = FederationPlan(strategy=name, secure_aggregation=False).strategy
    rng = np.random.default_rng(seed)
    updates = [create_random_update(rng) for _ in samples]
    values = np.stack([update.decode_deltas(slice(None)) for update in updates])
    combined = aggregate_updates(strategy, updates, samples).deltas
    assert (values.min(0) - 1e-6 <= combined).all()
    assert (combined <= values.max(0) + 1e-6).all()
    assert np.allclose(aggregate_updates(strategy, updates[::-1], samples[::-1]).deltas, combined, atol=1e-6)
    assert np.allclose(
        aggregate_updates(strategy, updates[:1] * len(samples), samples).deltas, values[0], atol=1e-6
    )


@given(create_labels_strategy((6, 7)), create_labels_strategy((6, 7)))
def test_scores_are_bounded_ordered_and_invariant_to_label_values(truth, predicted):
    scores = compute_metrics(truth, predicted)
    assert all(0 <= value <= 1 + 1e-9 for name, value in scores.items() if name != "count_error")
    assert scores["ap50"] >= scores["ap75"] >= scores["ap90"]
    assert scores["dice"] >= scores["iou"]
    assert compute_metrics(truth.astype(int) * 7, predicted.astype(int) * 1000) == pytest.approx(scores)
    assert compute_metrics(predicted, truth)["pq"] == pytest.approx(scores["pq"])
    assert compute_metrics(truth, truth)["pq"] == 1


@given(
    address=st.from_regex(ADDRESS_PATTERN, fullmatch=True),
    authority=st.none() | st.text(max_size=900),
    token=st.binary(min_size=16, max_size=16).map(bytes.hex),
)
def test_any_invite_round_trips(address, authority, token):
    invite = Invite(address=address, authority=authority, token=token)
    assert Invite.from_text(invite.to_text()) == invite


@given(st.text() | st.text("abcdefghijklmnopqrstuvwxyz234567"))
def test_no_other_text_is_an_invite(text):
    with pytest.raises(FedcellError, match="invite"):
        Invite.from_text(INVITE_PREFIX + text)
