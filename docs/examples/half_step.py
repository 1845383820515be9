"""A complete strategy, used with `fedcell serve --strategy half-step`.

Register it in the pyproject.toml of the package that contains it:

    [project.entry-points."napari_fedcell.strategies"]
    half-step = "half_step:HalfStep"
"""

from typing import Literal

import numpy as np

from napari_fedcell.federation.strategies.base import OptimizerState, RoundContext, Strategy


class HalfStep(Strategy):
    name: Literal["half-step"] = "half-step"

    def compute_server_step(
        self, deltas: np.ndarray, state: OptimizerState, context: RoundContext
    ) -> tuple[np.ndarray, OptimizerState]:
        return deltas / 2, {}
