"""The study `cells-privacy`."""

import numpy as np
import pandas as pd
import pytest
from federation_harness import create_tiny_model

from napari_fedcell.io.generated import write_site
from napari_fedcell.simulation.privacy_report import (
    build_audit_table,
    compute_attack_auc,
    write_privacy_report,
)
from napari_fedcell.simulation.privacy_study import (
    PrivacyArm,
    PrivacyResult,
    PrivacyStudyRunner,
    create_privacy_study,
)
from napari_fedcell.utils.progress import ignore_progress


@pytest.mark.parametrize(("members", "expected"), [([0, 1], 1), ([4, 5], 0), ([2, 3], 0.5), ([0, 2.5], 0.75)])
def test_the_auc_counts_pairs_in_which_the_member_has_the_lower_loss(members, expected):
    assert compute_attack_auc(np.array(members), np.array([2, 3])) == expected


def test_calibration_finds_members_that_are_harder_than_the_other_images():
    def create_result(image_count, losses):
        arm = PrivacyArm(image_count=image_count)
        return PrivacyResult(arm=arm, source_count=None, spent_epsilon=None, test_scores=[], losses=losses)

    table = build_audit_table([create_result(0, [5, 6, 1, 2]), create_result(2, [4, 5, 1, 2])])

    assert table[["auc", "calibrated_auc"]].to_numpy().tolist() == [[0, 1]]


@pytest.mark.slow
def test_a_quick_study_writes_its_tables_and_resumes(tmp_path):
    for seed, name in enumerate(("train", "test")):
        write_site(tmp_path / name, "fluorescence", 3, seed, shape=(64, 64))
    create_tiny_model().write_file(tmp_path / "tiny.safetensors")
    study = create_privacy_study([f"model={tmp_path / 'tiny.safetensors'}", "epsilons=[8]"], quick=True)
    runner = PrivacyStudyRunner(study, tmp_path, "cpu", None, ignore_progress)

    results = runner.run_arms(tmp_path / "out", print)
    write_privacy_report(results, tmp_path / "out", is_trial=True)

    accuracy = pd.read_csv(tmp_path / "out" / "accuracy.csv")
    assert accuracy["images"].tolist() == [0, 2, 3, 3, 3, 2]
    assert accuracy["spent_epsilon"][3:].between(7.9, 8).all()
    assert pd.read_csv(tmp_path / "out" / "audit.csv")["protected_unit"].tolist() == ["none", "file"]
    assert runner.run_arms(tmp_path / "out", print) == results
