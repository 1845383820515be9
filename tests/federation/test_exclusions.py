"""Exclusions survive storage and a server restart."""

import pytest
from federation_harness import create_tiny_model
from federation_stub_lab import StubTrainer

from napari_fedcell.federation.local import run_local_federation
from napari_fedcell.federation.protocol.plan import FederationPlan, ServerLimits
from napari_fedcell.federation.server.exclusions import (
    Exclusion,
    ExclusionCause,
    format_exclusions,
    parse_exclusions,
)
from napari_fedcell.federation.server.history import RoundHistory
from napari_fedcell.federation.server.round_loop import RoundLoop


@pytest.mark.parametrize("detail", ["", "fit: 0.03, others: 0.70"])
def test_every_exclusion_round_trips_through_its_stored_form(detail):
    exclusions = {cause.name: Exclusion(cause, detail) for cause in ExclusionCause}
    assert parse_exclusions(format_exclusions(exclusions)) == exclusions


def test_exclusions_of_release_0_1_0_are_parsed_and_unknown_causes_are_omitted():
    stored = {"a": "refused, too large: 9 times as long as the other labs' updates", "b": "unknown: cause"}
    causes = {name: exclusion.cause for name, exclusion in parse_exclusions(stored).items()}
    assert causes == {"a": ExclusionCause.NORM_TOO_LARGE}


def test_a_restarted_round_loop_restores_the_last_exclusions(tmp_path):
    plan = FederationPlan(rounds=1, min_labs=1)
    trainers = {"valid": StubTrainer(0.01), "outlier": StubTrainer(1.0)}
    run_local_federation(create_tiny_model(), trainers, tmp_path, plan)

    exclusions = RoundLoop(plan, ServerLimits(), RoundHistory(tmp_path)).last_exclusions

    assert list(exclusions) == ["outlier"]
    assert exclusions["outlier"].cause == ExclusionCause.NORM_TOO_LARGE
