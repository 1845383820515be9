"""`TaskSpec`: what a server or a command's options know of a task, without importing its libraries."""

from dataclasses import dataclass, field
from typing import Any, Literal

from napari_fedcell.utils.text import SCORE_TITLES

ScoreName = Literal["ap50", "ap75", "pq", "dice", "accuracy"]


@dataclass(frozen=True)
class TaskSpec:
    """A task's registration. Every command imports the module that defines it, so that must not import torch.

    Attributes
    ----------
    import_path
        ``MODULE:NAME`` of the `Task` instance.
    architecture
        The `ModelInfo.architecture` of its new models.
    purpose, network_description
        Phrases for the consent text, such as "segment cells" and "a U-Net".
    metric_names
        The validation scores that a lab reports to the server. Models are ranked by them in this order.
    extra
        The extra of napari-fedcell that installs its dependencies.
    plan_defaults
        Its defaults for training and for a federation's plan.
    quick_run_options
        The network options for ``--quick``.
    keeps_best
        Whether training returns the model that validated best, and not the last.
    starts_from_default_model
        Whether training starts from the user's default model, and not from a new network.
    is_for_studies_only
        Whether only `fedcell simulate` offers it.
    """

    import_path: str
    architecture: str
    purpose: str
    network_description: str
    metric_names: tuple[ScoreName, ...]
    extra: str | None = None
    plan_defaults: dict[str, Any] = field(default_factory=dict)
    quick_run_options: dict[str, Any] = field(default_factory=dict)
    keeps_best: bool = False
    starts_from_default_model: bool = False
    is_for_studies_only: bool = False

    @property
    def score_title(self) -> str:
        return SCORE_TITLES[self.metric_names[0]]
