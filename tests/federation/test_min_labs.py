"""No round is published from fewer than `min_labs` accepted updates."""

import pytest


@pytest.mark.parametrize("replacement", ["outlier", "third"])
def test_a_round_waits_until_a_screened_update_is_replaced(federation, replacement):
    federation.start_server(rounds=1, min_labs=2)
    federation.add_client("good").start()
    outlier = federation.add_client("outlier", step=1.0).start()
    federation.wait_for_log_message("outlier (refused, too large")
    assert federation.get_contributors() == []

    if replacement == "outlier":
        outlier.kill()
        outlier.step = 0.01
        outlier.start()
    else:
        federation.add_client(replacement).start()

    federation.wait_until(federation.get_contributors)
    assert federation.get_contributors() == [["good", replacement]]
    assert federation.compute_weight_shift() == pytest.approx(0.01, rel=0.01)
