"""Cellpose 3.1.1.3, in a process of its own because it cannot share one with Cellpose 4.

It is installed into .peer/ on first use. Its dependencies come with the `sam` extra.
"""

import functools
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

PEER_DIRECTORY = Path(__file__).parents[1] / ".peer"
DOCUMENTED_TRAINING = {"SGD": True, "learning_rate": 0.1, "weight_decay": 1e-4}


@functools.cache
def install_peer() -> str:
    if not (PEER_DIRECTORY / "cellpose").is_dir():
        install = ["install", "--quiet", "--no-deps", "--target", PEER_DIRECTORY, "cellpose==3.1.1.3"]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    os.environ["CELLPOSE_LOCAL_MODELS_PATH"] = str(PEER_DIRECTORY / "models")
    return str(PEER_DIRECTORY)


@functools.cache
def _get_worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepend_path, (install_peer(),))


def _prepend_path(directory):
    sys.path.insert(0, directory)


def run_in_peer(function, *arguments):
    """Run one of the functions below in Cellpose 3's process."""
    return _get_worker().submit(function, *arguments).result()


def time_call(function, *arguments, **options):
    start_time = time.perf_counter()
    result = function(*arguments, **options)
    return result, time.perf_counter() - start_time


def _load_model(checkpoint, device):
    import torch
    from cellpose import models

    return models.CellposeModel(pretrained_model=str(checkpoint), device=torch.device(device))


@functools.cache
def _load_warm_model(checkpoint, device):
    model = _load_model(checkpoint, device)
    model.eval(
        np.random.default_rng(0).random((64, 64)), channels=[0, 0], diameter=30, cellprob_threshold=-99
    )
    return model


def segment_images(checkpoint, device, images, diameter):
    """The labels, and the seconds."""
    (labels, *_), seconds = time_call(
        _load_warm_model(checkpoint, device).eval, images, channels=[0, 0], diameter=diameter
    )
    return labels, seconds


def segment_volume(checkpoint, volume, diameter, anisotropy):
    """The labels of `do_3D` for a (Z, Y, X) volume, and the CPU seconds."""
    model = _load_warm_model(checkpoint, "cpu")
    options = {"channels": [0, 0], "z_axis": 0, "diameter": diameter, "anisotropy": anisotropy}
    start_time = time.process_time()
    labels = model.eval(volume, do_3D=True, **options)[0]
    return labels, time.process_time() - start_time


def time_mask_building(field, diameter):
    from cellpose.dynamics import resize_and_compute_masks

    return time_call(resize_and_compute_masks, field[:2], field[2], niter=int(200 * diameter / 30))[1]


def time_target_flows(labels):
    from cellpose.dynamics import masks_to_flows

    masks_to_flows(labels[:128, :128])  # compiles
    return time_call(masks_to_flows, labels)[1]


def train_model(checkpoint, device, images, labels, epochs, output_directory=None, save_every=1000):
    """Train with the documented settings, and return the seconds of each step but the first."""
    from unittest import mock

    from cellpose import train

    model = _load_model(checkpoint, device)
    times = []
    loss = train._loss_fn_seg
    model.net.mkldnn = False

    def record_time(*arguments):
        times.append(time.perf_counter())
        return loss(*arguments)

    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        mock.patch.object(train, "_loss_fn_seg", record_time),
    ):
        saving = {
            "save_path": output_directory or temporary_directory,
            "save_every": save_every,
            "save_each": True,
        }
        options = {"channels": [0, 0], "n_epochs": epochs, "min_train_masks": 1, "model_name": "tuned"}
        train.train_seg(model.net, images, labels, **options, **saving, **DOCUMENTED_TRAINING)
    return np.diff(times)
