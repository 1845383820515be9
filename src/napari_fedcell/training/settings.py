"""The training settings of a user, a federation's plan or a study."""

from pydantic import Field

from napari_fedcell.utils.storage import Device, Settings


class TrainSettings(Settings):
    epochs: int = Field(default=100, ge=1, le=100_000)
    minutes: float | None = Field(default=None, gt=0)
    """The time limit of a local training, scoring included. It can only reduce the number of steps."""
    early_stopping: bool = True
    """End a local training when its validation scores no longer improve."""
    batch_size: int = Field(default=8, ge=1, le=1024)
    crop_size: int = Field(default=96, ge=16, le=1024, multiple_of=8)
    """Small crops give more steps for the same arithmetic, and so reach a score sooner."""
    learning_rate: float = Field(default=1e-3, gt=0, le=1)
    weight_decay: float = Field(default=1e-5, ge=0, le=1)
    momentum: float = Field(default=0.9, ge=0, lt=1)
    """Adam's first decay rate."""
    freeze_statistics: bool = True
    """Keep the normalisation statistics of the starting model. Switch off to train from scratch."""
    proximal_mu: float = Field(default=0.0, ge=0)
    """FedProx's coefficient of the distance from the weights last loaded."""
    seed: int = Field(default=0, ge=0)
    device: Device = "auto"
    threads: int | None = Field(default=None, ge=1)
