"""The model that a training or a federation starts from: a stored one, or a task's new network."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from napari_fedcell.datasets.dataset import Sample
from napari_fedcell.errors import FedcellError
from napari_fedcell.models.model import Model
from napari_fedcell.tasks.base import NetworkOptions
from napari_fedcell.tasks.registry import TASK_SPECS, get_task_name, load_task, parse_task_name


@dataclass(frozen=True)
class ModelFactory:
    """Creates a new model once the samples are loaded, since they may determine its classes."""

    task_name: str
    options: NetworkOptions

    def create_model(self, seed: int, samples: Sequence[Sample] = ()) -> Model:
        return load_task(self.task_name).create_model(self.options, seed, samples)


def select_initial_model(
    task_name: str | None, is_model_named: bool, options: NetworkOptions, load_model: Callable[[], Model]
) -> Model | ModelFactory:
    """`load_model` returns the model that the user named, or else the default model."""
    task_name = task_name and parse_task_name(task_name)
    if task_name and not is_model_named and not TASK_SPECS[task_name].starts_from_default_model:
        return ModelFactory(task_name, options)
    if options:
        raise FedcellError(
            f"'{min(options)}' is a setting of a new network for lesions or grading. Name that task, and no "
            "model to start from."
        )
    model = load_model()
    if task_name and task_name != get_task_name(model.info):
        model_task_name = get_task_name(model.info)
        raise FedcellError(
            f"'{model.info.name}' is {TASK_SPECS[model_task_name].network_description}, for the task "
            f"'{model_task_name}', not '{task_name}'."
        )
    return model
