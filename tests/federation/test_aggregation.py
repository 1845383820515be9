"""Update encoding, strategies and update validation, with the real round loop and no network."""

import dataclasses

import numpy as np
import pytest
from federation_harness import compute_weight_shift, create_tiny_model
from federation_stub_lab import StubTrainer
from flwr.app import Array, ArrayRecord, Message, Metadata, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower
from hypothesis import given
from hypothesis import strategies as st

from napari_fedcell.errors import FedcellError
from napari_fedcell.federation.local import run_local_federation
from napari_fedcell.federation.protocol.codec import UpdateCodec
from napari_fedcell.federation.protocol.plan import FederationPlan, ServerLimits
from napari_fedcell.federation.protocol.updates import VALUES_PER_ROW, ModelUpdate, ParameterLayout
from napari_fedcell.federation.server.aggregator import aggregate_updates
from napari_fedcell.federation.server.history import RoundHistory, RoundRecord
from napari_fedcell.federation.strategies import adaptive, averages, base, momentum, robust
from napari_fedcell.models.model import is_running_statistic
from napari_fedcell.models.network import build_network
from napari_fedcell.training.schedule import compute_learning_rate_factor

STRATEGIES = [
    "block-momentum",
    "fedavg",
    "fedprox",
    "fedavgm",
    "fedadam",
    "fedyogi",
    "median",
    "trimmed-mean",
]


@pytest.fixture
def run_federation(tmp_path):
    def run_plan(*labs, limits=None, **plan):
        is_secure = plan.get("strategy") not in ("median", "trimmed-mean", "trimmed mean")
        defaults = {"rounds": 1, "min_labs": len(labs), "strategy": "fedavg", "secure_aggregation": is_secure}
        plan = FederationPlan(**defaults | plan)
        trainers = {f"lab{index}": lab for index, lab in enumerate(labs)}
        history = run_local_federation(create_tiny_model(), trainers, tmp_path, plan, limits)
        return history, history.load_model(history.last_round.number)

    return run_plan


@given(seed=st.integers(0, 1000), exponent=st.integers(-8, 0))
def test_int8_error_is_within_half_a_step_and_decoding_is_exact(seed, exponent):
    before = create_tiny_model().weights
    rng = np.random.default_rng(seed)
    after = {
        name: a + rng.normal(0, 10.0**exponent, a.shape).astype(np.float32) for name, a in before.items()
    }
    layout = ParameterLayout(before)
    update = ModelUpdate.from_weights(before, after, "int8")
    codec = UpdateCodec(layout, "int8")
    received = codec.decode_update(codec.encode_update(update))

    exact = layout.flatten_parameters(after) - layout.flatten_parameters(before)
    assert (abs(received.decode_deltas(slice(None)) - exact) <= abs(exact).max(1, keepdims=True) / 253).all()
    sender_weights = update.apply_to_weights(before)
    receiver_weights = received.apply_to_weights(before)
    assert all(np.array_equal(sender_weights[name], receiver_weights[name]) for name in before)
    assert all(
        np.array_equal(receiver_weights[name], after[name]) for name in before if is_running_statistic(name)
    )


@pytest.mark.parametrize(
    ("strategy", "create_flower_strategy"),
    [
        (averages.FedAvg(), lambda: flower.FedAvg()),
        (momentum.FedAvgM(nesterov=False), lambda: flower.FedAvgM(server_momentum=0.6)),
        (adaptive.FedAdam(), lambda: flower.FedAdam(eta=0.01)),
        (adaptive.FedYogi(), lambda: flower.FedYogi(eta=0.01)),
        (robust.Median(), lambda: flower.FedMedian()),
        (robust.TrimmedMean(), lambda: flower.FedTrimmedAvg(beta=0.2)),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_strategies_match_flower(strategy, create_flower_strategy):
    rng = np.random.default_rng(0)
    samples = [3, 10, 20, 7, 15]
    flower_strategy = create_flower_strategy()
    weights = rng.normal(0, 0.1, (2, VALUES_PER_ROW)).astype(np.float32)
    state = {}
    for number in (1, 2, 3):
        client_deltas = rng.normal(0, 0.01, (5, 2, VALUES_PER_ROW)).astype(np.float32)
        current = (
            {"w": weights}
            if isinstance(flower_strategy, flower.FedAdam | flower.FedYogi)
            else ArrayRecord({"w": Array(weights)})
        )
        flower_strategy.current_arrays = current
        replies = [
            _create_flower_reply(weights + deltas, count)
            for deltas, count in zip(client_deltas, samples, strict=True)
        ]
        expected = flower_strategy.aggregate_train(number, replies)[0]["w"].numpy()

        updates = [
            ModelUpdate.from_deltas(deltas, np.zeros(0, np.float32), "float32") for deltas in client_deltas
        ]
        mean = aggregate_updates(strategy, updates, samples).deltas
        step, state = strategy.compute_server_step(mean, state, base.RoundContext(number, 3, 5))
        weights = weights + step
        assert step.dtype == np.float32
        np.testing.assert_allclose(weights, expected, atol=1e-6)


def _create_flower_reply(weights, samples):
    content = RecordDict(
        {"arrays": ArrayRecord({"w": Array(weights)}), "metrics": MetricRecord({"num-examples": samples})}
    )
    return Message(content, metadata=Metadata(1, "", 2, 1, "", "", 0.0, 1.0, "train"))


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_no_server_optimiser_touches_batchnorm_statistics(run_federation, strategy, frozen):
    labs = StubTrainer(0.01, statistic_value=0.01), StubTrainer(0.02, statistic_value=0.03)
    _, model = run_federation(*labs, rounds=4, strategy=strategy, freeze_statistics=frozen)

    start = create_tiny_model()
    state = build_network(model).state_dict()  # loads strictly
    assert compute_weight_shift(model, start) > 0
    for name in filter(is_running_statistic, model.weights):
        np.testing.assert_allclose(model.weights[name], start.weights[name] if frozen else 0.02, rtol=1e-6)
    counters = [value for name, value in state.items() if name.endswith("num_batches_tracked")]
    assert counters
    assert all(value.ndim == 0 and not value.is_floating_point() for value in counters)


@pytest.mark.parametrize(("labs", "gain"), [(1, 1), (2, 2), (7, 7), (50, 10)])
def test_block_momentum_converges_to_the_sum_of_updates_and_decays_with_the_learning_rate(labs, gain):
    strategy = momentum.BlockMomentum()
    state = {}
    steps = []
    for number in range(1, 201):
        update = np.full(1, compute_learning_rate_factor((number - 0.5) / 200), np.float32)
        step, state = strategy.compute_server_step(update, state, base.RoundContext(number, 200, labs))
        steps.append(step / update)
    assert step.dtype == np.float32
    np.testing.assert_allclose(steps[100:], gain, rtol=1e-3)


def test_default_client_weights_are_equal(run_federation):
    _, model = run_federation(
        StubTrainer(0.01, samples=10), StubTrainer(0.03, samples=90), strategy=FederationPlan().strategy
    )
    assert compute_weight_shift(model, create_tiny_model()) == pytest.approx(0.02, rel=0.01)


class GradientStubTrainer(StubTrainer):
    """Its RMS gradient is `output` in the output layer, and `rest` elsewhere."""

    def __init__(self, step, output, rest):
        super().__init__(step)
        self.output_gradient = output
        self.other_gradient = rest

    def train_round(self, model, *arguments):
        squares = {
            n: np.full_like(a, (self.output_gradient if n.startswith("output") else self.other_gradient) ** 2)
            for n, a in model.weights.items()
        }
        return dataclasses.replace(super().train_round(model, *arguments), squared_gradients=squares)


def test_default_aggregation_weights_parameters_by_sensitivity(run_federation):
    labs = (
        GradientStubTrainer(0.01, output=2**-10, rest=2**-14),
        GradientStubTrainer(-0.01, output=2**-12, rest=2**-14),
    )
    _, model = run_federation(*labs, strategy=FederationPlan().strategy)
    deltas = {name: array - create_tiny_model().weights[name] for name, array in model.weights.items()}
    assert np.median(deltas["output.2.weight"]) == pytest.approx(0.01 * (4 - 1) / 5, rel=0.02)
    np.testing.assert_allclose(deltas["upsample.up.res_up_3.proj.1.weight"], 0, atol=1e-6)


def test_impossible_sensitivities_are_rejected(run_federation):
    with pytest.raises(FedcellError, match="impossible sensitivities"):
        run_federation(GradientStubTrainer(0.01, output=1, rest=1), strategy=FederationPlan().strategy)


def test_plain_fedavg_averages_the_statistics_too(run_federation):
    _, model = run_federation(
        StubTrainer(0.01, statistic_value=0.01),
        StubTrainer(0.01, 30, statistic_value=0.05),
        strategy="plain-fedavg",
    )
    for name in filter(is_running_statistic, model.weights):
        np.testing.assert_allclose(model.weights[name], 0.04, rtol=1e-6)


def test_fedprox_sets_the_proximal_term():
    assert FederationPlan(strategy={"name": "FedProx", "mu": 0.5}).create_train_settings().proximal_mu == 0.5
    assert FederationPlan().create_train_settings().proximal_mu == 0


def test_trimmed_mean_trims_four_labs_too(run_federation):
    _, model = run_federation(*map(StubTrainer, (0.01, 0.02, 0.02, 0.08)), strategy="trimmed mean")
    assert compute_weight_shift(model, create_tiny_model()) == pytest.approx(0.02, rel=0.01)


def test_batch_clipping_shortens_the_large_lab_and_weighs_what_it_processed(run_federation):
    small = StubTrainer(0.01, samples=20)
    large = StubTrainer(0.04, samples=80)
    history, model = run_federation(small, large, batch_clipping=0.5)

    assert (small.epoch_fractions, large.epoch_fractions) == ([1.0], [0.5])
    assert [contribution.samples for contribution in history.last_round.labs.values()] == [20, 40]
    assert compute_weight_shift(model, create_tiny_model()) == pytest.approx(0.03, rel=0.01)


@pytest.mark.parametrize(
    ("outlier", "cause"),
    [
        (StubTrainer(1.0, fit=0.8), "norm is 100 times"),
        (StubTrainer(0.02, fit=0.03), "masks do not seem to belong"),
    ],
)
@pytest.mark.parametrize("peer_count", [1, 4])
def test_an_outlier_is_excluded_and_does_not_count_toward_min_labs(
    run_federation, tmp_path, outlier, cause, peer_count
):
    labs = [outlier, *(StubTrainer(0.01, fit=0.7) for _ in range(peer_count))]
    with pytest.raises(FedcellError, match=f"has {peer_count} of the {peer_count + 1} labs.*{cause}"):
        run_federation(*labs)
    assert RoundHistory(tmp_path).last_round.number == 0

    history, model = run_federation(*labs, min_labs=peer_count)

    assert list(history.last_round.left_out) == ["lab0"]
    assert cause in history.last_round.left_out["lab0"]
    assert compute_weight_shift(model, create_tiny_model()) == pytest.approx(0.01, rel=0.01)


@pytest.mark.parametrize(
    "labs",
    [
        (StubTrainer(0.001, samples=3), StubTrainer(0.03, samples=3000)),
        (StubTrainer(0.0), StubTrainer(0.01)),
        (StubTrainer(0.01, fit=0.01), StubTrainer(0.01, fit=0.15)),
    ],
    ids=["a large lab", "an idle lab", "an untrained network"],
)
def test_legitimate_differences_are_not_excluded(run_federation, labs):
    assert run_federation(*labs)[0].last_round.left_out == {}


def test_a_large_sample_count_is_capped(run_federation):
    _, model = run_federation(StubTrainer(0.01), StubTrainer(0.01), StubTrainer(-0.01, samples=90_000))
    assert compute_weight_shift(model, create_tiny_model()) == pytest.approx(
        0.01 * (20 - 100) / 120, rel=0.01
    )


@pytest.mark.parametrize(
    ("lab", "cause"),
    [
        (StubTrainer(1e6), "too large"),
        (StubTrainer(0.01, statistic_value=-1.0), "variance is negative"),
        (StubTrainer(np.nan), "nothing was sent"),
    ],
)
def test_an_invalid_update_of_a_single_client_is_rejected(run_federation, lab, cause):
    with pytest.raises(FedcellError, match=cause):
        run_federation(lab, freeze_statistics=False)


def test_rounds_store_lineage_and_scores_within_the_retention_limit(run_federation):
    history, model = run_federation(
        StubTrainer(0.01), StubTrainer(0.01), rounds=5, limits=ServerLimits(keep_models=2)
    )

    assert history.list_retained_rounds() == [0, 4, 5]
    assert [record.scores for record in history.rounds] == [
        {"lab0": {"ap50": 0.5}, "lab1": {"ap50": 0.5}}
    ] * 6
    assert [(step.kind, step.parent) for step in model.info.lineage] == [
        ("federated", history.rounds[0].model)
    ]
    assert b"lab0" not in model.to_bytes()


def test_a_round_is_not_the_best_for_the_absence_of_a_weak_lab(tmp_path):
    history = RoundHistory.create(tmp_path, create_tiny_model())
    for number, scores in enumerate([{"strong": 0.9, "weak": 0.3}, {"strong": 0.8}], 1):
        by_lab = {lab: {"accuracy": score} for lab, score in scores.items()}
        history.add_round(RoundRecord(number=number, model="", scores=by_lab), b"", {})
    assert history.find_best_round(FederationPlan(task="grading", min_labs=1)) == 1
    assert history.find_best_round(FederationPlan(task="grading", min_labs=3)) is None
