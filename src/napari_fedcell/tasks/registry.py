"""The tasks by name: the built-in ones, and those of the entry point group `napari_fedcell.tasks`."""

import importlib
from typing import TYPE_CHECKING, Annotated

from pydantic import AfterValidator

from napari_fedcell.errors import FedcellError
from napari_fedcell.models.model import ModelInfo
from napari_fedcell.tasks.built_in_specs import (
    CELLS_SPEC,
    GRADING_SPEC,
    PLAIN_UNET_SPEC,
    SLICE_SPEC,
    STARDIST_SPEC,
    VOLUME_SPEC,
)
from napari_fedcell.tasks.spec import TaskSpec
from napari_fedcell.utils.extras import import_extra
from napari_fedcell.utils.plugins import load_plugins
from napari_fedcell.utils.text import normalise_name

if TYPE_CHECKING:
    from napari_fedcell.tasks.base import Task

ENTRY_POINT_GROUP = "napari_fedcell.tasks"
_BUILT_IN_SPECS = {
    "cells": CELLS_SPEC,
    "cells-unet": PLAIN_UNET_SPEC,
    "cells-stardist": STARDIST_SPEC,
    "grading": GRADING_SPEC,
    "lesions": VOLUME_SPEC,
    "lesions-2d": SLICE_SPEC,
}


def _is_valid_plugin(spec: object) -> bool:
    """A model's task follows from its architecture, so a plugin cannot reuse that of a built-in task."""
    reserved = {built_in.architecture for built_in in _BUILT_IN_SPECS.values()}
    return isinstance(spec, TaskSpec) and spec.architecture not in reserved


TASK_SPECS: dict[str, TaskSpec] = load_plugins(ENTRY_POINT_GROUP, _BUILT_IN_SPECS, _is_valid_plugin)
_TRAINABLE_SPECS = {name: spec for name, spec in TASK_SPECS.items() if not spec.is_for_studies_only}


def load_task(name: str) -> "Task":
    """Import the task `name`, and with it its libraries."""
    spec = TASK_SPECS[name]
    module_name, attribute = spec.import_path.split(":")
    if spec.extra:
        return getattr(import_extra(module_name, spec.extra, f"The task '{name}'"), attribute)
    return getattr(importlib.import_module(module_name), attribute)


def _validate_task_name(name: str) -> str:
    key = normalise_name(name).strip()
    if key not in TASK_SPECS:
        raise ValueError(f"'{name}' is not a task; there are: {', '.join(TASK_SPECS)}")
    return key


TaskName = Annotated[str, AfterValidator(_validate_task_name)]


def parse_task_name(name: str) -> str:
    """The name of a task that labs can train, from a user's input."""
    key = normalise_name(name).strip()
    if key not in _TRAINABLE_SPECS:
        raise FedcellError(f"'{name}' is not a task. There are: {', '.join(_TRAINABLE_SPECS)}.")
    return key


def get_task_name(info: ModelInfo) -> str:
    """The task that trains the model `info`."""
    if info.is_for_cells:
        if info.get_architecture().is_trainable:
            return "cells"
        network = info.get_architecture().description
    else:
        for name, spec in _TRAINABLE_SPECS.items():
            if spec.architecture == info.architecture:
                return name
        network = f"a {info.architecture} model"
    raise FedcellError(
        f"'{info.name}' is {network}, which napari-fedcell does not train. "
        "Start from a U-Net such as 'generalist' or 'cyto3'."
    )
