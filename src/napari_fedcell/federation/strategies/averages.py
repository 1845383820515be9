"""Strategies that apply the weighted mean unchanged."""

from typing import Literal

from pydantic import Field

from napari_fedcell.federation.strategies.base import Strategy


class FedAvg(Strategy):
    name: Literal["fedavg"] = "fedavg"


class PlainFedAvg(Strategy):
    """FedAvg as first published: the labs learn new normalisation statistics, and those are averaged too."""

    name: Literal["plain-fedavg"] = "plain-fedavg"

    def get_client_settings(self) -> dict[str, float | bool]:
        return {"freeze_statistics": False}


class FedProx(Strategy):
    name: Literal["fedprox"] = "fedprox"
    mu: float = Field(default=0.01, gt=0, le=100)
    """The weight of the proximal term, which penalises the distance from the global model."""

    def get_client_settings(self) -> dict[str, float | bool]:
        return {"proximal_mu": self.mu}
