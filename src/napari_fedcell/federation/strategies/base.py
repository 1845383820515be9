"""The interface of a strategy."""

from dataclasses import dataclass

import numpy as np

from napari_fedcell.utils.storage import Settings

OptimizerState = dict[str, np.ndarray]
"""The server optimiser's state, which is saved with every round."""


@dataclass(frozen=True)
class RoundContext:
    round_number: int
    """From 1 to `round_count`."""
    round_count: int
    client_count: int
    """The number of updates that were aggregated."""


class Strategy(Settings):
    """Client weighting and the server's optimisation step. The defaults are federated averaging.

    A subclass declares `name: Literal["my-name"] = "my-name"`, and is registered under that name in the entry
    point group `napari_fedcell.strategies`, on the server and in every lab. Its other pydantic fields are
    its settings in the plan. Instances are immutable: state between rounds belongs in `OptimizerState`.
    """

    name: str

    @property
    def needs_sensitivity(self) -> bool:
        """Whether clients also send their RMS gradients, by which their deltas are weighted per group."""
        return False

    @property
    def needs_individual_updates(self) -> bool:
        """Whether `aggregate_values` is overridden, which rules out secure aggregation."""
        return type(self).aggregate_values is not Strategy.aggregate_values

    def get_client_settings(self) -> dict[str, float | bool]:
        """Return the fields of `TrainSettings` that this strategy overrides for local training."""
        return {}

    def compute_client_weights(self, sample_counts: np.ndarray) -> np.ndarray:
        """Compute each client's weight in the aggregate.

        Parameters
        ----------
        sample_counts : ndarray, shape (clients,)
            The training samples that each client reports, capped by `max_weight_ratio`.

        Returns
        -------
        ndarray, shape (clients,)
            Non-negative weights, which the aggregator normalises.
        """
        return sample_counts

    def aggregate_values(self, values: np.ndarray, client_weights: np.ndarray) -> np.ndarray:
        """Reduce the clients' values to one vector, by default their weighted sum.

        A strategy that overrides this needs a plan with `secure_aggregation = false`.

        Parameters
        ----------
        values : ndarray of float32, shape (clients, n)
            One block of parameter deltas, or the normalisation statistics; never a complete update.
        client_weights : ndarray of float32, shape (clients,)
            They sum to 1.

        Returns
        -------
        ndarray of float32, shape (n,)
        """
        return client_weights @ values

    def compute_server_step(
        self, deltas: np.ndarray, state: OptimizerState, context: RoundContext
    ) -> tuple[np.ndarray, OptimizerState]:
        """Compute what to add to the global parameters. Normalisation statistics never pass through here.

        Parameters
        ----------
        deltas : ndarray of float32, shape (rows, 256)
            The aggregate of the clients' trained parameters minus the global ones.
        state : OptimizerState
            As returned in the previous round; empty in this strategy's first round.
        context : RoundContext

        Returns
        -------
        step : ndarray of float32, shape (rows, 256)
        state : OptimizerState
        """
        return deltas, {}
