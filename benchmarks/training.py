"""Training beside Cellpose 3, from the same checkpoint of the standard width.

    python benchmarks/training.py SITES CHECKPOINT step [finetune] [--device cuda]

step      Eight 224 px crops, augmentation included; the median of several steps.
finetune  The generalist's time to the AP50 that Cellpose 3 reaches on 8 images in 100 epochs, which is read
          from cellpose3_curve.json and timed as 100 of the steps above.
few       The generalist after `fedcell train` on two images of each site that it has never seen, within two
          minutes on one core.
record    Write cellpose3_curve.json again. It takes 100 of Cellpose's steps.
"""

import functools
import json
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import peer
from sites import UNSEEN_SITES, compute_mean_ap50, parse_arguments, print_header, print_row

from napari_fedcell import load_model, segment, train
from napari_fedcell.datasets.labelled_images import compute_median_diameter
from napari_fedcell.tasks.cells.loading import load_labelled_images
from napari_fedcell.tasks.cells.objective import CellObjective
from napari_fedcell.training.loop import Trainer
from napari_fedcell.training.settings import TrainSettings

SITE = "cells_phase_nuclear"
IMAGE_COUNT = 8
PEER_EPOCHS = 100
EPOCH_COUNTS = (3, 10)
CURVE = Path(__file__).with_name("cellpose3_curve.json")


def load_split(part):
    images = load_labelled_images(ARGUMENTS.sites / SITE / part, channels=(0,))
    return images[:IMAGE_COUNT] if part == "train" else images


def train_peer(epochs, *saving):
    images = load_split("train")
    data = [image.plane[0] for image in images], [image.relabel_sequentially() for image in images]
    return peer.run_in_peer(peer.train_model, ARGUMENTS.model, ARGUMENTS.device, *data, epochs, *saving)


def count_timed_steps():
    return 5 if ARGUMENTS.device == "cpu" else 50


@functools.cache
def time_peer_step():
    return float(np.median(train_peer(count_timed_steps() + 1)))


def report_step():
    model = load_model(ARGUMENTS.model)
    times = []
    settings = TrainSettings(crop_size=224, device=ARGUMENTS.device)
    trainer = Trainer(CellObjective(load_split("train"), model), model, settings)
    trainer.run_steps(count_timed_steps() + 1, progress=lambda _: times.append(time.perf_counter()))
    step_seconds = float(np.median(np.diff(times)))
    print_header("Cellpose 3, s a step", "Ours", "Ratio")
    print_row(time_peer_step(), step_seconds, f"{time_peer_step() / step_seconds:.2f}x")


def score_model(model, test_images):
    options = {"axes": "CYX", "channels": range(len(test_images[0].plane)), "device": ARGUMENTS.device}
    return compute_mean_ap50(test_images, [segment(image.plane, model, **options) for image in test_images])


def time_training(site, image_count, **settings):
    """The generalist, trained on the first images of a site, and the seconds including its validation."""
    with tempfile.TemporaryDirectory() as directory:
        for path in sorted((ARGUMENTS.sites / site / "train").iterdir())[: 2 * image_count]:
            shutil.copy(path, directory)
        return peer.time_call(train, directory, model="generalist", device=ARGUMENTS.device, **settings)


def report_fine_tuning():
    target = json.loads(CURVE.read_text())["ap50_by_epoch"][str(PEER_EPOCHS)]
    peer_seconds = PEER_EPOCHS * time_peer_step()
    print(f"\nCellpose 3 reaches AP50 {target:.3f} in {peer_seconds:.0f} s.")
    print_header("Our epochs", "AP50", "Seconds", "Ratio")
    print_row(0, score_model(load_model("generalist"), load_split("test")), "", "")
    for epochs in EPOCH_COUNTS:
        model, seconds = time_training(SITE, IMAGE_COUNT, epochs=epochs, channels=0)
        print_row(
            epochs, score_model(model, load_split("test")), f"{seconds:.0f}", f"{peer_seconds / seconds:.1f}x"
        )


def report_few_images():
    print_header("Site", "AP50 before", "After", "Seconds")
    for site in ARGUMENTS.site or UNSEEN_SITES:
        test_images = load_labelled_images(ARGUMENTS.sites / site / "test")
        model, seconds = time_training(site, 2, minutes=2, threads=1)
        print_row(
            site,
            score_model(load_model("generalist"), test_images),
            score_model(model, test_images),
            f"{seconds:.0f}",
        )


def record_peer_curve():
    test_images = load_split("test")
    diameter = compute_median_diameter(load_split("train"))
    curve = {}
    with tempfile.TemporaryDirectory() as directory:
        train_peer(PEER_EPOCHS, directory, 25)
        files = {epoch + 1: f"tuned_epoch_{epoch:04d}" for epoch in (25, 50, 75)} | {PEER_EPOCHS: "tuned"}
        for epoch, name in files.items():
            job = (
                Path(directory, "models", name),
                ARGUMENTS.device,
                [image.plane[0] for image in test_images],
                diameter,
            )
            curve[epoch] = round(
                compute_mean_ap50(test_images, peer.run_in_peer(peer.segment_images, *job)[0]), 4
            )
    setting = {
        "checkpoint": ARGUMENTS.model.name,
        "site": SITE,
        "images": IMAGE_COUNT,
        **peer.DOCUMENTED_TRAINING,
    }
    CURVE.write_text(json.dumps(setting | {"ap50_by_epoch": curve}, indent=2) + "\n")


if __name__ == "__main__":
    ARGUMENTS = parse_arguments(
        __doc__,
        {
            "step": report_step,
            "finetune": report_fine_tuning,
            "few": report_few_images,
            "record": record_peer_curve,
        },
    )
    for part in ARGUMENTS.parts:
        part()
