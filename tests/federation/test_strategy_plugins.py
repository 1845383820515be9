"""Third-party strategies, registered through real entry points."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TESTS_DIRECTORY = Path(__file__).parents[1]
ENTRY_POINTS = """
[napari_fedcell.strategies]
half-step = half_step:HalfStep
missing = no_such_module:Strategy
not-a-class = half_step:np
unnamed = half_step:Strategy
duplicate = napari_fedcell.federation.strategies.robust:Median
"""
PROGRAM = """
import pathlib, sys
import half_step  # importing a plugin before the registry must not cause an import cycle
from federation_harness import compute_weight_shift, create_tiny_model
from federation_stub_lab import StubTrainer
from napari_fedcell.federation.local import run_local_federation
from napari_fedcell.federation.protocol.plan import FederationPlan
from napari_fedcell.federation.strategies.registry import BUILT_IN_STRATEGIES, STRATEGIES

plan = FederationPlan(rounds=1, min_labs=1, strategy="half-step")
history = run_local_federation(create_tiny_model(), {"a": StubTrainer(0.02)}, pathlib.Path(sys.argv[1]), plan)
print(compute_weight_shift(history.load_model(1), create_tiny_model()))
print(*STRATEGIES.keys() - BUILT_IN_STRATEGIES.keys())
"""


@pytest.mark.process
def test_the_example_strategy_halves_the_step_and_invalid_entry_points_are_skipped(tmp_path):
    metadata_directory = tmp_path / "example-1.0.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Metadata-Version: 2.1\nName: example\nVersion: 1.0\n")
    (metadata_directory / "entry_points.txt").write_text(ENTRY_POINTS)
    shutil.copy(TESTS_DIRECTORY.parent / "docs" / "examples" / "half_step.py", tmp_path)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(TESTS_DIRECTORY)])}

    command = [sys.executable, "-c", PROGRAM, tmp_path / "rounds"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
    shift, plugin_names = result.stdout.splitlines()
    assert float(shift) == pytest.approx(0.01, rel=0.01)
    assert plugin_names == "half-step"
