import pytest

from napari_fedcell.io.generated import write_site
from napari_fedcell.simulation.run import ComputeSettings, StudyRunner
from napari_fedcell.simulation.study import read_study

STUDY = """
title = "Small <b>study</b>"
model = "new"
network = { width = 4 }
steps = 12
curve_points = 1
plan = { rounds = 3, crop_size = 32, batch_size = 2, freeze_statistics = false }
layouts = [{ train = "*/train", test = "*/test" }]
arms = [
  { name = "start", kind = "untrained" },
  { name = "central", kind = "central" },
  { name = "alone", kind = "alone" },
  { name = "joined", kind = "federated" },
]
comparisons = [{ model = "joined, own", against = "alone", scores = ["loss"], at_least = -100 }]
"""


@pytest.fixture(scope="session")
def sites(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sites")
    for seed, (name, style, count) in enumerate([("=1+1 $x^$", "fluorescence", 7), ("phase", "phase", 4)]):
        write_site(directory / name / "train", style, count, seed, shape=(64, 64), diameter=24)
        write_site(directory / name / "test", style, 2, 10 + seed, shape=(64, 64), diameter=24)
    return directory


@pytest.fixture
def study_file(tmp_path):
    (tmp_path / "study.toml").write_text(STUDY)
    return tmp_path / "study.toml"


@pytest.fixture
def create_runner(sites, study_file, tmp_path):
    def create_runner(*overrides, output_name="out", data=sites, progress=lambda event: None):
        study = read_study(str(study_file), overrides=overrides)
        return StudyRunner(
            study, data, tmp_path / output_name, ComputeSettings(threads=1, device="cpu"), progress
        )

    return create_runner
