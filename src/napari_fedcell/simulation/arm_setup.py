"""The clients, samples and step counts of one arm of a study with one seed."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from napari_fedcell.datasets.dataset import Dataset
from napari_fedcell.datasets.labelled_images import MIN_IMAGES_FOR_VALIDATION
from napari_fedcell.datasets.splits import group_by_site
from napari_fedcell.errors import FedcellError
from napari_fedcell.federation.protocol.plan import FederationPlan
from napari_fedcell.simulation.data import StudyData
from napari_fedcell.simulation.partitions import ClientPartition, allocate_proportionally
from napari_fedcell.simulation.study import Arm, ArmKind, Study
from napari_fedcell.tasks.dataset_split import DatasetSplit
from napari_fedcell.tasks.registry import load_task

QUICK_RUN_SCORED_LABS = 2


@dataclass(frozen=True)
class ArmClient:
    """A client of an arm, with its step counts for the rounds and for personalisation."""

    partition: ClientPartition
    step_count: int
    tuning_step_count: int = 0
    split: DatasetSplit | None = None
    """The data with which it selects its own model."""
    is_realistic: bool = False
    """Whether it scores every round on `split`, and also considers the starting model and training alone."""


@dataclass(frozen=True)
class ArmSetup:
    arm: Arm
    task_name: str
    plan: FederationPlan
    clients: Sequence[ArmClient]
    curve_rounds: Sequence[int]
    keeps_best: bool = False
    """Whether every round is validated, and the best is the arm's model."""

    @property
    def key(self) -> tuple[str, int]:
        return self.arm.name, self.plan.seed

    @property
    def total_step_count(self) -> int:
        return sum(client.step_count + client.tuning_step_count for client in self.clients)


def get_external_sites(arm: Arm, data: StudyData) -> Sequence[str]:
    """Return the sites that are excluded from training. A count always leaves at least one site in."""
    sites = sorted(group_by_site(data.splits[arm.data]))
    return sites[:-1][: arm.outside] if isinstance(arm.outside, int) else arm.outside


def create_arm_setup(study: Study, arm: Arm, seed: int, data: StudyData) -> ArmSetup:
    """Partition the samples, and give each client its steps."""
    task_name = study.get_task_name(arm)
    plan = study.create_plan(arm, seed)
    if arm.kind == ArmKind.UNTRAINED:
        return ArmSetup(arm, task_name, plan, [], [])
    partitions = _create_partitions(study, arm, seed, data)
    if study.budget == "plan":
        clients = _create_planned_clients(arm, plan, partitions)
    else:
        clients = _create_shared_budget_clients(study, arm, plan, partitions, data)
    if arm.kind != ArmKind.FEDERATED:  # skip models that are never scored
        clients = [client for client in clients if client.partition.is_scored]
    if not clients:
        raise FedcellError(f"'{arm.name}' has no lab with labels to train alone.")
    rounds = min(plan.rounds, *(client.step_count for client in clients))
    keeps_best = plan.task_spec.keeps_best and arm.kind != ArmKind.ALONE and bool(data.validation)
    point_count = rounds if keeps_best else study.curve_points
    curve_rounds = sorted({round(rounds * (point + 1) / point_count) for point in range(point_count)} - {0})
    plan = plan.model_copy(update={"min_labs": 1, "rounds": rounds})
    return ArmSetup(arm, task_name, plan, clients, curve_rounds, keeps_best)


def _create_partitions(study: Study, arm: Arm, seed: int, data: StudyData) -> list[ClientPartition]:
    samples = data.splits[arm.data]
    sites = study.select_sites(group_by_site(samples), seed)
    external_sites = get_external_sites(arm, data)
    if set(external_sites) - set(group_by_site(samples)) or set(sites) <= set(external_sites):
        raise FedcellError(
            f"'{arm.name}' cannot leave out {', '.join(external_sites)}: the sites are {', '.join(sites)}."
        )
    samples = [sample for sample in samples if sample.site in sites and sample.site not in external_sites]
    get_class_label = load_task(study.get_task_name(arm)).get_class_label
    partitions = []
    scored_counts: Counter[str | None] = Counter()
    for partition in arm.partition.partition_samples(samples, np.random.default_rng(seed), get_class_label):
        if study.max_lab_images and len(partition.samples) > study.max_lab_images:
            indices = np.random.default_rng(seed).permutation(len(partition.samples))[: study.max_lab_images]
            partition = replace(partition, samples=[partition.samples[index] for index in indices])
        scored_counts[partition.site] += partition.is_scored
        max_count = study.max_scored_labs or (QUICK_RUN_SCORED_LABS if study.is_trial else math.inf)
        is_scored = partition.is_scored and scored_counts[partition.site] <= max_count
        partitions.append(replace(partition, is_scored=is_scored))
    return partitions


def _pool_partitions(partitions: Sequence[ClientPartition]) -> ClientPartition:
    return ClientPartition("central", [sample for partition in partitions for sample in partition.samples])


def _create_planned_clients(
    arm: Arm, plan: FederationPlan, partitions: Sequence[ClientPartition]
) -> list[ArmClient]:
    """A lab has the steps that the plan gives it, also alone, and central training has their sum.

    Only a federated lab holds out data, since only it needs them.
    """
    clients = []
    for partition in partitions:
        split = DatasetSplit(plan.task, Dataset(partition.samples))
        split.hold_out_regions()
        steps_per_epoch = split.task.compute_steps_per_epoch(split.training, plan.crop_size, plan.batch_size)
        step_count = arm.step_factor * plan.rounds * plan.count_local_steps(math.ceil(steps_per_epoch))
        client = ArmClient(partition, step_count)
        if arm.kind == ArmKind.FEDERATED:
            tuning_step_count = math.ceil(plan.tuning * step_count) if partition.is_scored else 0
            client = ArmClient(partition, step_count, tuning_step_count, split, is_realistic=True)
        clients.append(client)
    if arm.kind == ArmKind.CENTRAL:
        return [ArmClient(_pool_partitions(partitions), sum(client.step_count for client in clients))]
    return clients


def _create_shared_budget_clients(
    study: Study, arm: Arm, plan: FederationPlan, partitions: Sequence[ClientPartition], data: StudyData
) -> list[ArmClient]:
    """Every arm has the same total step count over its clients."""
    pooled = _pool_partitions(partitions)
    epochs = study.get_task_overrides(arm).epochs or study.epochs
    total_steps = study.steps or round(
        epochs * load_task(plan.task).compute_steps_per_epoch(pooled.samples, plan.crop_size, plan.batch_size)
    )
    if arm.kind == ArmKind.CENTRAL:
        partitions = [pooled]
    tuning = plan.tuning
    min_steps = plan.rounds + (tuning > 0) if arm.kind == ArmKind.FEDERATED else 1
    if total_steps < min_steps * len(partitions) and not study.is_trial:
        raise FedcellError(
            f"'{arm.name}' has {total_steps:,} steps, too few for {len(partitions)} labs and "
            f"{plan.rounds} rounds. It needs {min_steps * len(partitions):,}."
        )
    weights = [1 if study.equal_steps else len(partition.samples) for partition in partitions]
    clients = []
    step_counts = allocate_proportionally(max(total_steps, min_steps * len(partitions)), weights, min_steps)
    for partition, steps in zip(partitions, step_counts, strict=True):
        tuning_steps = (
            int(np.clip(round(steps * tuning / (1 + tuning)), 1, steps - plan.rounds)) if tuning else 0
        )
        client = ArmClient(partition, steps - tuning_steps)
        if tuning_steps and partition.is_scored:
            split = _create_site_split(study, plan.task, partition, data)
            client = replace(client, tuning_step_count=tuning_steps, split=split)
        clients.append(client)
    return clients


def _create_site_split(
    study: Study, task_name: str, partition: ClientPartition, data: StudyData
) -> DatasetSplit:
    """All of `partition` trains. Its site's validation samples validate, unless the study scores those."""
    can_validate = study.score_on == "test" and len(partition.samples) + 1 >= MIN_IMAGES_FOR_VALIDATION
    split = DatasetSplit(task_name, Dataset(partition.samples))
    split.training = partition.samples
    split.validation = [
        sample for sample in data.validation if can_validate and sample.site == partition.site
    ]
    return split
