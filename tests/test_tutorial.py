from pathlib import Path

import pandas as pd
import pytest
from test_docs import find_code_blocks, parse_commands

from napari_fedcell.batch.review import list_review_images
from napari_fedcell.datasets.sample_experiment import BLURRED_IMAGE_NAME, NUCLEAR_RATIOS
from napari_fedcell.measurement.doubt import score_doubt


def test_the_commands_of_the_tutorial_recover_the_generated_effect(fedcell, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for arguments in parse_commands("".join(find_code_blocks("tutorials/experiment.md", "console"))):
        result = fedcell(*arguments)
        assert result.returncode == 0, result.stderr
    cells = pd.read_csv("results/cells.csv")
    ratios = cells.groupby("condition")["nuclear_cytoplasmic_ratio_GFP"].median()
    assert ratios.to_dict() == pytest.approx(NUCLEAR_RATIOS, rel=0.15)
    tests = pd.read_csv("results/condition_tests.csv")
    assert tests[["test", "unit_of_analysis", "reference"]].values.tolist() == [
        ["paired", "replicate", "control"]
    ]
    for name in ("results/methods.txt", "results/prism.csv", "areas/report.html"):
        assert Path(name).is_file()
    qualities = {image.file.name: image.measure_quality() for image in list_review_images(Path("results"))}
    assert [name for name, doubt in score_doubt(qualities, {}).items() if doubt.causes] == [
        BLURRED_IMAGE_NAME
    ]
