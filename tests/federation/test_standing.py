"""Time budgets, further cycles for new samples, and the best round."""

import pytest
from federation_harness import create_tiny_model
from federation_stub_lab import StubTrainer

from napari_fedcell.datasets.labelled_images import LabelledImage
from napari_fedcell.federation.client.dataset_trainer import DatasetTrainer
from napari_fedcell.federation.client.heartbeat import compute_data_revision
from napari_fedcell.federation.local import run_local_federation
from napari_fedcell.federation.protocol.plan import FederationPlan, ServerLimits, read_plan
from napari_fedcell.io.generated import generate_cells
from napari_fedcell.tasks.cells.task import split_labelled_images
from napari_fedcell.training.loop import TrainProgress


@pytest.mark.parametrize(
    ("image_count", "fields", "expected_steps"),
    [
        (1, {}, 8),
        (1, {"local_seconds": 1e-9}, 2),
        (2, {}, 13),
        (1, {"local_epochs": 2, "local_seconds": 1e-9}, 14),
    ],
)
def test_a_lab_takes_its_steps_within_the_time_budget(image_count, fields, expected_steps):
    cells = [generate_cells(seed, shape=(48, 48), diameter=16) for seed in range(image_count)]
    images = [LabelledImage(str(index), image[None], labels) for index, (image, labels) in enumerate(cells)]
    plan = FederationPlan(**{"crop_size": 32, "local_seconds": 3600} | fields)
    events = []
    DatasetTrainer(split_labelled_images(images)).train_round(
        create_tiny_model(), plan, 1, 1.0, events.append
    )
    assert sum(isinstance(event, TrainProgress) for event in events) == expected_steps


def test_a_plan_file_replaces_fixed_epochs_with_a_time_budget(tmp_path):
    (tmp_path / "plan.toml").write_text("local_seconds = 5")
    plan, _ = read_plan(tmp_path / "plan.toml", (FederationPlan(local_epochs=5), ServerLimits()))
    assert plan == FederationPlan(local_seconds=5)


@pytest.mark.parametrize(
    ("sample_counts", "is_standing", "cycle_count"),
    [
        ({"a": 2, "b": 2}, True, 1),
        ({"a": 2, "b": 3}, True, 2),
        ({"a": 2, "late": 1}, True, 2),
        ({"late": 1}, True, 1),
        ({"a": 2, "late": 1}, False, 1),
    ],
)
def test_a_cycle_follows_only_for_new_samples_and_enough_labs(
    tmp_path, sample_counts, is_standing, cycle_count
):
    plan = FederationPlan(
        rounds=2, min_labs=2, standing=is_standing, strategy="fedavg", secure_aggregation=False
    )
    for counts in ({"a": 2, "b": 2}, sample_counts, sample_counts):
        labs = {name: StubTrainer(0.01, count) for name, count in counts.items()}
        history = run_local_federation(create_tiny_model(), labs, tmp_path, plan)
    lineage = history.load_model(history.last_round.number).info.lineage
    assert [step.description.split()[1] for step in lineage] == ["2", "4"][:cycle_count]
    assert [step.parent for step in lineage] == [record.model for record in history.rounds[:-1:2]]


def create_split(image_count, erased_label=0):
    cells = [generate_cells(seed, shape=(96, 96), diameter=16) for seed in range(image_count)]
    split = split_labelled_images(
        LabelledImage(str(index), image[None], labels * (labels != erased_label))
        for index, (image, labels) in enumerate(cells)
    )
    split.hold_out_regions()
    return split


@pytest.mark.parametrize(
    ("before", "after", "cycle_count"), [((2, 0), (2, 0), 1), ((2, 1), (2, 0), 2), ((4, 0), (5, 0), 2)]
)
def test_new_labels_start_a_cycle_although_as_many_images_train(tmp_path, before, after, cycle_count):
    plan = FederationPlan(rounds=1, min_labs=1, strategy="fedavg", secure_aggregation=False)
    for arguments in (before, after, after):
        trainer = StubTrainer(0.01, before[0])
        trainer.data_digest = DatasetTrainer(create_split(*arguments)).data_digest
        history = run_local_federation(create_tiny_model(), {"lab": trainer}, tmp_path, plan)
    assert history.last_round.number == cycle_count


def test_the_data_revision_depends_on_the_labs_key_and_data():
    revisions = {compute_data_revision(key, digest) for key in ("a", "b") for digest in ("c", "d")}
    assert len(revisions) == 4


class PeakingTrainer(StubTrainer):
    def evaluate_model(self, model, progress):
        return {"ap50": 0.9 if model.info.name == "global-round-2" else 0.5}


def test_the_best_round_is_retained_until_the_next_cycle(tmp_path):
    plan = FederationPlan(rounds=4, min_labs=1, strategy="fedavg", secure_aggregation=False)
    for lab, retained_rounds, best_round in [("first", [0, 2, 4], 2), ("late", [0, 7, 8], 8)]:
        labs = {lab: PeakingTrainer(0.01)}
        history = run_local_federation(create_tiny_model(), labs, tmp_path, plan, ServerLimits(keep_models=1))
        assert history.list_retained_rounds() == retained_rounds
        assert history.find_best_round(plan) == best_round


def test_a_late_lab_trains_with_a_lab_that_stayed(federation):
    federation.start_server(rounds=1, min_labs=2, tuning=0)
    staying = federation.add_client("staying").start("--yes", "--stay")
    assert federation.add_client("first").start().wait_for_exit() == 0
    federation.wait_until(lambda: "Waiting for a lab with new" in staying.read_log())
    assert federation.add_client("late").start().wait_for_exit() == 0
    assert federation.get_contributors() == [["first", "staying"], ["late", "staying"]]
    assert staying.process.poll() is None
    assert len(federation.read_audit_events("started")) == 1
