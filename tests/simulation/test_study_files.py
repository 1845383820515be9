import pytest

from napari_fedcell.errors import FedcellError
from napari_fedcell.federation.protocol.plan import FederationPlan
from napari_fedcell.simulation.study import list_built_in_studies, read_study


@pytest.mark.parametrize("name", list_built_in_studies())
def test_a_built_in_study_is_valid_at_every_scale(name):
    full = read_study(name)
    small = read_study(name, "cpu")
    trial = read_study(name.upper(), quick=True)
    assert (full.steps, full.is_trial) == (None, False)
    assert len(full.seeds) >= 3
    assert trial.is_trial
    assert trial.steps * len(trial.arms) <= 360
    assert len(small.seeds) == (3 if full.budget == "plan" else small.folds)
    if full.task == "cells" and full.budget == "shared":  # the others are scaled by epochs or by labs
        assert trial.steps < small.steps <= 1000


def test_the_paper_study_has_the_papers_protocol():
    study = read_study("cells-paper")
    federated = [arm for arm in study.arms if arm.name.startswith("fedavg")]
    assert [arm.partition.labs for arm in federated] == [2, 4, 8, 16]
    plan = study.create_plan(federated[0], 0)
    settings = plan.create_train_settings()
    assert (study.epochs / plan.rounds, settings.batch_size, settings.learning_rate) == (20, 8, 0.001)
    assert not settings.freeze_statistics
    assert not plan.tuning


def test_the_default_arm_is_what_a_server_starts_with():
    study = read_study("cells-sites")
    plan = study.create_plan(next(arm for arm in study.arms if arm.name == "default"), 0)
    assert plan == FederationPlan(standing=False, secure_aggregation=plan.secure_aggregation)


def test_an_omitted_arm_takes_its_comparisons_along(study_file):
    study = read_study(str(study_file), overrides=['without=["joined"]'])
    assert [arm.name for arm in study.arms] == ["start", "central", "alone"]
    assert study.comparisons == ()


def test_settings_as_a_shell_passes_them():
    overrides = ["steps = 50", "plan.crop_size=64", r"model=C:\My models\a.safetensors", "seeds=[4, 5]"]
    study = read_study("cells-paper", "cpu", overrides)
    assert (study.steps, study.model, study.seeds) == (50, r"C:\My models\a.safetensors", (4, 5))
    assert (study.plan["crop_size"], study.plan["rounds"], study.network["width"]) == (64, 10, 16)


def test_sites_match_their_directories_in_any_case_and_unicode_form(study_file):
    study = read_study(str(study_file), overrides=['sites=["Zürich", "liver"]'])
    assert study.select_sites(["Liver", "kidney", "Zu\u0308rich"]) == ["Liver", "Zu\u0308rich"]


def test_a_study_saved_by_notepad_is_the_same(study_file):
    clean = read_study(str(study_file))
    study_file.write_text(study_file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert read_study(str(study_file)) == clean


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("steps = 12", "step = 12", "step: there is no such setting"),
        ('kind = "central"', 'kind = "Central"', "arms.1.kind: Input should be 'untrained', 'central'"),
        ("steps = 12", 'without = ["lonely"]', "not a list of its arms"),
        ('kind = "alone"', 'kind = "alone", step_factor = 2', "needs budget = 'plan'"),
        ("steps = 12", "steps = ", "not TOML"),
        ("steps = 12", "format_version = 2", "format version 2"),
        ("steps = 12", 'task = "fish"', "'fish' is not a task"),
        ("steps = 12", 'source = "("', "source"),
        ("rounds = 3", "rounds = 0", "in the plan of 'start', rounds"),
        ("rounds = 3", "strategy = { momentum = 0.5 }", "strategy: the setting 'name' is missing"),
        ("rounds = 3", "local_epochs = 3", "in place of local_epochs"),
        ('name = "alone"', 'name = "Central"', "two arms are called"),
        ('name = "alone"', 'name = "../alone"', "arms.2.name"),
        ('kind = "central"', 'kind = "central", start = "joined"', "no earlier arm"),
        ('against = "alone"', 'against = "lonely"', "no arm is called 'lonely'"),
    ],
)
def test_a_faulty_study_is_refused_with_its_cause(study_file, old, new, cause):
    study_file.write_text(study_file.read_text().replace(old, new))
    with pytest.raises(FedcellError, match=f"study.toml.*{cause}"):
        read_study(str(study_file))


def test_a_change_reaches_the_arms_that_have_a_table_for_their_task():
    study = read_study("lesions", "cpu", overrides=["plan.rounds=7"])
    assert study.create_plan(study.arms[1], 0).rounds == 7
