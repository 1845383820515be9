"""The documented extension examples, registered through real entry points."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import pandas as pd
import pytest

from napari_fedcell.io.generated import generate_cells

EXAMPLES = Path(__file__).parents[1] / "docs" / "examples"
ENTRY_POINTS = """
[napari_fedcell.strategies]
half-step = half_step:HalfStep

[napari_fedcell.tasks]
focus = focus:SPEC
"""
STUDY = """
title = "Focus"
task = "focus"
model = "new"
steps = 300
plan = { rounds = 5, learning_rate = 0.03, tuning = 0, strategy = "half-step" }
layouts = [{ train = "." }]
arms = [{ name = "federated", kind = "federated", partition = { kind = "patients", labs = 2 } }]
"""


def install_examples(site_directory, entry_points):
    """What pip leaves in site-packages. Returns the environment in which Python finds it."""
    metadata_directory = site_directory / "fedcell_examples-1.0.dist-info"
    metadata_directory.mkdir(parents=True)
    (metadata_directory / "METADATA").write_text(
        "Metadata-Version: 2.1\nName: fedcell-examples\nVersion: 1.0\n"
    )
    (metadata_directory / "entry_points.txt").write_text(entry_points)
    for name in ("focus.py", "half_step.py"):
        shutil.copy(EXAMPLES / name, site_directory)
    return {"PYTHONPATH": str(site_directory)}


def test_a_task_and_a_strategy_are_one_file_and_one_entry_point_each(fedcell, tmp_path):
    environment = install_examples(tmp_path / "site", ENTRY_POINTS)
    for category, kernel_size in (("sharp", 1), ("blurred", 9)):
        (tmp_path / "data" / category).mkdir(parents=True)
        for seed in range(12):
            pixels, _ = generate_cells(seed, shape=(64, 64), diameter=16)
            path = tmp_path / "data" / category / f"{seed}.png"
            cv2.imwrite(str(path), cv2.blur(pixels, (kernel_size, kernel_size)))
    (tmp_path / "study.toml").write_text(STUDY)
    for arguments in (
        ("train", tmp_path / "data", "--task", "focus", "--epochs", 2, "--out", tmp_path / "m.safetensors"),
        ("simulate", tmp_path / "study.toml", "--data", tmp_path / "data", "--out", tmp_path / "out"),
    ):
        result = fedcell(*arguments, **environment)
        assert result.returncode == 0, result.stderr
    assert pd.read_csv(tmp_path / "out" / "scores.csv")["accuracy"].mean() > 0.8
    assert "half-step" in (tmp_path / "out" / "report.html").read_text("utf-8")


@pytest.mark.process
def test_listing_tasks_imports_no_torch_and_skips_invalid_entry_points(tmp_path):
    invalid = {
        "missing": "no_such_module:SPEC",
        "not-a-spec": "focus:TASK",
        "cells": "focus:SPEC",
        "same-architecture": "napari_fedcell.tasks.built_in_specs:CELLS_SPEC",
    }
    entry_points = ENTRY_POINTS + "".join(f"{name} = {value}\n" for name, value in invalid.items())
    code = (
        "import logging, sys; logging.basicConfig()\n"
        "from napari_fedcell.tasks.registry import TASK_SPECS\n"
        "print(list(TASK_SPECS)[-2:], TASK_SPECS['cells'].purpose, 'torch' in sys.modules)"
    )
    environment = os.environ | install_examples(tmp_path, entry_points)
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment)
    assert result.stdout == "['lesions-2d', 'focus'] segment cells False\n", result.stderr
    for name in invalid:
        assert f"Skipped the entry point '{name}'" in result.stderr
