"""A lab's position in a federation's cycles. Only a standing federation has more than one cycle."""

from napari_fedcell.federation.client.options import ClientResult
from napari_fedcell.federation.protocol.messages import HeartbeatResponse
from napari_fedcell.federation.protocol.plan import FederationPlan


class CycleTracker:
    """The last round of the current cycle, and the result of the previous cycle.

    Attributes
    ----------
    last_round
        None until the server has announced a cycle that this lab has not completed.
    previous_result
        None until a lab that stays has completed a cycle.
    """

    def __init__(self) -> None:
        self.last_round: int | None = None
        self.previous_result: ClientResult | None = None
        self._previous_round = 0

    def reset_last_round(self) -> None:
        self.last_round = None

    def update_last_round(self, plan: FederationPlan, response: HeartbeatResponse) -> None:
        """The server can cancel a cycle that has not started, but cannot extend the one the lab joined."""
        next_round = response.round if response.is_finished else response.round + 1
        last_round = plan.compute_cycle_end(next_round)
        if last_round <= self._previous_round:
            self.last_round = None
        else:
            self.last_round = min(last_round, self.last_round or last_round)

    def record_result(self, round_number: int, result: ClientResult) -> None:
        """End the current cycle, whose global model is that of `round_number`."""
        self._previous_round = round_number
        self.previous_result = result
        self.reset_last_round()

    def get_recorded_result(self, round_number: int) -> ClientResult | None:
        """The previous cycle's result, if that cycle ended at `round_number`."""
        return self.previous_result if round_number == self._previous_round else None

    def accepts_round(self, round_number: int) -> bool:
        return 1 <= round_number <= (self.last_round or 0)

    def is_complete(self, finished_round: int) -> bool:
        return self.last_round is not None and finished_round >= self.last_round
