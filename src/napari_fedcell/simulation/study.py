"""A study's file: the data's layout, the arms to train and the comparisons to make."""

import re
from collections.abc import Iterable, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StringConstraints, ValidationError, model_validator

from napari_fedcell.datasets.grouping import SOURCE_PATTERN
from napari_fedcell.errors import FedcellError, format_validation_error
from napari_fedcell.federation.protocol.plan import FederationPlan
from napari_fedcell.simulation.partitions import AnyPartitioner, SitePartitioner
from napari_fedcell.tasks.registry import TASK_SPECS, TaskName
from napari_fedcell.utils.settings_files import apply_overrides, merge_settings, read_toml
from napari_fedcell.utils.storage import Settings
from napari_fedcell.utils.text import normalise_name

BUILT_IN_STUDIES_DIRECTORY = Path(__file__).with_name("studies")
PRIVACY_STUDY_NAME = "cells-privacy"
"""It has no file, because its arms follow from its data. See `privacy_study`."""
PERSONALISED_SUFFIX = ", own"
"""Appended to a federated arm's name for its clients' personalised models."""
EXTERNAL_SITES_SUFFIX = ", outside"
"""Appended to an arm's name for its scores on all samples of the sites that it did not train on."""
QUICK_RUN_STEPS = 360  # over all arms
SHARED_BUDGET_PLAN = {"rounds": 20, "local_epochs": 5}
"""The defaults under a shared budget. They are those of release 0.1.0, so that its studies resume."""


class DatasetLayout(Settings):
    """Paths relative to the data directory. A `*` stands for the names of the sites."""

    train: str
    test: str | None = None
    """Without it, part of each site's sources is set aside."""
    baseline: str | None = None
    channels: tuple[int | str, ...] = Field(default=(), max_length=2)


class ArmKind(StrEnum):
    UNTRAINED = "untrained"
    CENTRAL = "central"
    ALONE = "alone"
    FEDERATED = "federated"


class Arm(Settings):
    name: Annotated[str, StringConstraints(pattern=r"^\w[\w .+=-]{0,58}\w$")]
    kind: ArmKind
    task: TaskName | None = None
    start: str | None = None
    """An earlier arm, whose model this one starts from."""
    data: Literal["train", "baseline"] = "train"
    partition: AnyPartitioner = SitePartitioner()
    outside: Annotated[int, Field(ge=0)] | tuple[str, ...] = 0
    """Sites that do not train: their names, or their count in alphabetical order."""
    scores_outside: bool = False
    """Also score all cases of those sites, and the test cases of the sites that the study leaves out."""
    step_factor: int = Field(default=1, ge=1, le=200)
    """Multiplies the steps that the plan gives each lab."""
    network: dict[str, Any] = Field(default_factory=dict)
    plan: dict[str, Any] = Field(default_factory=dict)
    """Fields of a federation's plan, which override the study's."""


class TaskOverrides(Settings):
    """Overrides of the study's fields for the arms of one task."""

    epochs: float | None = Field(default=None, gt=0, le=100_000)
    plan: dict[str, Any] = Field(default_factory=dict)
    network: dict[str, Any] = Field(default_factory=dict)


class ComparisonSpec(Settings):
    model: str
    against: str
    scores: tuple[str, ...] = ()
    """By default the task's first."""
    sites: tuple[str, ...] = ()
    outside_only: bool = False
    """Only the sites that did not train `against`."""
    by_site: bool = False
    at_least: float | None = None
    """The target for the difference."""
    is_precondition: bool = False
    """If this target is missed, the others do not count."""
    label: str = Field(default="", max_length=100)
    """With a label, the difference is a row of the figure of gains."""


class TargetSpec(Settings):
    """A target for the primary metric or, with `faster_than`, for the fraction of round time saved."""

    model: str
    at_least: float
    faster_than: str | None = None


class PublishedScores(Settings):
    source: str
    scores: dict[str, dict[str, float]]
    """By the name of the model here that is their counterpart."""


class Study(Settings):
    format_version: Literal[1] = 1
    title: str
    description: str = ""
    task: TaskName = "cells"
    layouts: tuple[DatasetLayout, ...] = Field(min_length=1, max_length=20)
    """The first whose directories exist is used."""
    source: re.Pattern[str] = SOURCE_PATTERN
    """What it matches at the start of a case's name is the patient or source image: set12 of set12_0."""
    model: str = "starter"
    """A name or a file to start from, or `new`."""
    network: dict[str, Any] = Field(default_factory=dict)
    """The settings of a new model."""
    tasks: dict[TaskName, TaskOverrides] = Field(default_factory=dict)
    seeds: tuple[Annotated[int, Field(ge=0, lt=2**32)], ...] = Field(
        default=(0,), min_length=1, max_length=100
    )
    sites: tuple[str, ...] = ()
    """The sites that train. If the data have none of them, all sites do."""
    one_site_per_seed: bool = False
    """Seed k uses only site k, counted cyclically."""
    max_lab_images: int | None = Field(default=None, ge=1)
    max_scored_labs: int | None = Field(default=None, ge=1)
    """Of each site: only the first labs train alone and select their own models."""
    max_outside_cases: int | None = Field(default=None, ge=1)
    """Of all the sites that the study leaves out."""
    budget: Literal["shared", "plan"] = "shared"
    """Whether an arm's labs share `epochs` or `steps`, or each holds out data and trains as a real lab."""
    epochs: float = Field(default=100, gt=0, le=100_000)
    steps: int | None = Field(default=None, ge=1, le=10**8)
    """In place of `epochs`: the steps of an arm, summed over its labs."""
    equal_steps: bool = False
    """Every lab takes as many steps, whatever its size."""
    plan: dict[str, Any] = Field(default_factory=dict)
    validation_share: float = Field(default=0.2, ge=0, le=0.5)
    test_share: float = Field(default=0.25, gt=0, le=0.5)
    folds: int = Field(default=1, ge=1, le=100)
    """Above 1, cross-validation by source over all cases: seed k tests fold k, counted cyclically."""
    score_on: Literal["test", "validation"] = "test"
    automatic_diameter: bool = False
    """Whether cells are scored at the estimated diameter, and not at that of the labels."""
    average: Literal["sites", "cases"] = "sites"
    curve_points: int = Field(default=4, ge=0, le=100)
    arms: tuple[Arm, ...] = Field(min_length=1, max_length=40)
    comparisons: tuple[ComparisonSpec, ...] = Field(default=(), max_length=200)
    targets: tuple[TargetSpec, ...] = Field(default=(), max_length=200)
    published: PublishedScores | None = None
    is_trial: bool = False

    @model_validator(mode="after")
    def _validate_references(self) -> Self:
        earlier_arms: dict[str, Arm] = {}
        for arm in self.arms:
            if normalise_name(arm.name) in map(normalise_name, earlier_arms):
                raise ValueError(f"two arms are called '{arm.name}'")
            if arm.start and (arm.start not in earlier_arms or earlier_arms[arm.start].kind == ArmKind.ALONE):
                raise ValueError(
                    f"'{arm.name}' starts from '{arm.start}', which is no earlier arm with one model"
                )
            if arm.data == "baseline" and not all(layout.baseline for layout in self.layouts):
                raise ValueError(f"'{arm.name}' trains on the baseline set, which a layout lacks")
            if self.automatic_diameter and self.get_task_name(arm) != "cells":
                raise ValueError(
                    f"automatic_diameter needs the task 'cells', which '{arm.name}' does not have"
                )
            if arm.step_factor > 1 and self.budget != "plan":
                raise ValueError(f"the step_factor of '{arm.name}' needs budget = 'plan'")
            try:
                self.create_plan(arm, 0)
            except ValidationError as error:
                raise ValueError(f"in the plan of '{arm.name}', {format_validation_error(error)}") from error
            earlier_arms[arm.name] = arm
        referenced_names = [name for pair in self.comparisons for name in (pair.model, pair.against)]
        referenced_names += [
            name for target in self.targets for name in (target.model, target.faster_than) if name
        ]
        for name in [*referenced_names, *(self.published.scores if self.published else ())]:
            if get_arm_name(name) not in earlier_arms:
                raise ValueError(f"no arm is called '{name}'")
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError("a seed is given twice")
        if self.folds > 1 and self.one_site_per_seed:
            raise ValueError(f"folds={self.folds} cannot be combined with one_site_per_seed")
        if self.score_on == "validation" and not self.validation_share:
            raise ValueError("scoring on validation cases needs a validation_share above 0")
        return self

    def select_sites(self, available_sites: Iterable[str], seed: int | None = None) -> list[str]:
        """The sites that train with `seed`, or with any seed."""
        available_sites = sorted(available_sites)
        site_keys = set(map(normalise_name, self.sites))
        sites = [site for site in available_sites if normalise_name(site) in site_keys] or available_sites
        return [sites[seed % len(sites)]] if self.one_site_per_seed and seed is not None else sites

    def get_task_name(self, arm: Arm) -> str:
        return arm.task or self.task

    def get_task_overrides(self, arm: Arm) -> TaskOverrides:
        return self.tasks.get(self.get_task_name(arm), TaskOverrides())

    def get_network_options(self, arm: Arm) -> dict[str, Any]:
        fields = self.network | self.get_task_overrides(arm).network | arm.network
        quick_settings = TASK_SPECS[self.get_task_name(arm)].quick_run_options if self.is_trial else {}
        if quick_settings.get("encoder", fields.get("encoder")) != fields.get("encoder"):
            fields.pop("encoder_file", None)  # it holds another encoder's weights
        return fields | quick_settings

    def create_plan(self, arm: Arm, seed: int) -> FederationPlan:
        fields = self.plan | self.get_task_overrides(arm).plan | arm.plan
        if fields.get("privacy"):
            raise ValueError(f"only the study {PRIVACY_STUDY_NAME} trains with differential privacy")
        if set_elsewhere := fields.keys() & {"seed", "min_labs", "local_epochs", "task"}:
            raise ValueError(f"a study has fields of its own in place of {min(set_elsewhere)}")
        if self.budget == "shared":
            fields = SHARED_BUDGET_PLAN | TASK_SPECS[self.get_task_name(arm)].plan_defaults | fields
        fields |= {"standing": False}
        if arm.kind != ArmKind.FEDERATED:  # a strategy also sets how its labs train
            fields |= {"strategy": "fedavg", "tuning": 0}
        fields |= {"secure_aggregation": False}  # simulated labs have no server to hide updates from
        plan = FederationPlan.model_validate(fields | {"seed": seed, "task": self.get_task_name(arm)})
        quick_settings = {"rounds": min(plan.rounds, 2), "local_steps": 2, "crop_size": 64, "batch_size": 4}
        return plan.model_copy(update=quick_settings) if self.is_trial else plan


def list_built_in_studies() -> list[str]:
    return sorted(path.stem for path in BUILT_IN_STUDIES_DIRECTORY.glob("*.toml"))


def read_study(
    name_or_file: str, scale: str | None = None, overrides: Sequence[str] = (), quick: bool = False
) -> Study:
    """The study, overlaid with its table `scales.SCALE` and then each `FIELD=VALUE` of `overrides`."""
    path = Path(name_or_file)
    if not path.is_file():
        if normalise_name(name_or_file) not in list_built_in_studies():
            names = ", ".join(sorted([*list_built_in_studies(), PRIVACY_STUDY_NAME]))
            raise FedcellError(f"'{name_or_file}' is no file, nor one of the studies {names}.")
        path = BUILT_IN_STUDIES_DIRECTORY / f"{normalise_name(name_or_file)}.toml"
    fields = read_toml(path, "study")
    version = fields.get("format_version")
    if isinstance(version, int) and version > 1:
        raise FedcellError(f"The study {path} has format version {version}. Update napari-fedcell to run it.")
    scales = fields.pop("scales", {})
    if not isinstance(scales, dict) or not all(isinstance(table, dict) for table in scales.values()):
        raise FedcellError(f"The study {path} is not valid: each scale is a table, such as [scales.cpu].")
    if scale and scale not in scales:
        raise FedcellError(f"The study {path} has no scale '{scale}'. It has: {', '.join(scales) or 'none'}.")
    try:
        fields = merge_settings(fields, scales.get(scale, {}))
        override_fields = apply_overrides({}, overrides)
        if isinstance(fields.get("tasks"), dict):  # per-task tables would shadow the overrides
            shared = {
                name: override_fields[name] for name in TaskOverrides.model_fields if name in override_fields
            }
            fields = merge_settings(fields, {"tasks": dict.fromkeys(fields["tasks"], shared)})
        fields = merge_settings(fields, override_fields)
        fields = _remove_arms(fields, path)
        if quick:
            fields = merge_settings(
                merge_settings(fields, _create_quick_settings(Study.model_validate(fields))),
                scales.get("quick", {}),
            )
        return Study.model_validate(fields)
    except ValidationError as error:
        raise FedcellError(f"The study {path} is not valid: {format_validation_error(error)}.") from error


def _remove_arms(fields: dict[str, Any], path: Path) -> dict[str, Any]:
    """Remove the arms that the field `without` names, and every reference to them."""
    names = fields.pop("without", [])
    study = Study.model_validate(fields)
    if not isinstance(names, list) or not all(name in [arm.name for arm in study.arms] for name in names):
        raise FedcellError(f"The study {path} is not valid: without={names!r} is not a list of its arms.")

    def is_kept(*model_names: str | None) -> bool:
        return not any(name and get_arm_name(name) in names for name in model_names)

    published = study.published
    if published:
        scores = {name: values for name, values in published.scores.items() if is_kept(name)}
        published = published.model_copy(update={"scores": scores})
    return fields | {
        "arms": [arm for arm in study.arms if arm.name not in names],
        "comparisons": [pair for pair in study.comparisons if is_kept(pair.model, pair.against)],
        "targets": [target for target in study.targets if is_kept(target.model, target.faster_than)],
        "published": published,
    }


def get_arm_name(model_name: str) -> str:
    return model_name.removesuffix(PERSONALISED_SUFFIX).removesuffix(EXTERNAL_SITES_SUFFIX)


def _create_quick_settings(study: Study) -> dict[str, Any]:
    """The settings that shrink a study to a few minutes."""
    return {
        "is_trial": True,
        "seeds": study.seeds[:1],
        "steps": min(max(QUICK_RUN_STEPS // len(study.arms), 1), study.steps or QUICK_RUN_STEPS),
        "curve_points": min(study.curve_points, 2 if len(study.arms) <= 12 else 0),
    }
