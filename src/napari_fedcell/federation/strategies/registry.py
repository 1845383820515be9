"""The strategies by name: the built-in ones, and those that other packages register as entry points."""

from typing import TYPE_CHECKING, Annotated, Any, Union, get_args

from pydantic import Field

from napari_fedcell.federation.strategies.adaptive import FedAdam, FedYogi
from napari_fedcell.federation.strategies.averages import FedAvg, FedProx, PlainFedAvg
from napari_fedcell.federation.strategies.base import Strategy
from napari_fedcell.federation.strategies.momentum import BlockMomentum, FedAvgM
from napari_fedcell.federation.strategies.robust import Median, TrimmedMean
from napari_fedcell.utils.plugins import load_plugins

ENTRY_POINT_GROUP = "napari_fedcell.strategies"
BUILT_IN_STRATEGIES: dict[str, type[Strategy]] = {
    "block-momentum": BlockMomentum,
    "fedavg": FedAvg,
    "plain-fedavg": PlainFedAvg,
    "fedprox": FedProx,
    "fedavgm": FedAvgM,
    "fedadam": FedAdam,
    "fedyogi": FedYogi,
    "median": Median,
    "trimmed-mean": TrimmedMean,
}


def _is_valid_plugin(plugin: Any) -> bool:
    """A plan selects its strategy by the field `name`, so that must be a literal of an unused name."""
    if not issubclass(plugin, Strategy):
        return False
    name_field = plugin.model_fields["name"]
    is_literal = get_args(name_field.annotation) == (name_field.default,)
    return is_literal and name_field.default not in BUILT_IN_STRATEGIES


STRATEGIES = {
    strategy.model_fields["name"].default: strategy
    for strategy in load_plugins(ENTRY_POINT_GROUP, BUILT_IN_STRATEGIES, _is_valid_plugin).values()
}

if TYPE_CHECKING:
    AnyStrategy = Strategy
else:
    AnyStrategy = Annotated[Union[*STRATEGIES.values()], Field(discriminator="name")]
