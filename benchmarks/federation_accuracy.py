"""What federating does to AP50 on real sites.

    python benchmarks/federation_accuracy.py SITES [consortium] [bad-lab] [encoding] [unchecked]

SITES holds a directory for each site, each with train/ and test/ in Cellpose's layout. The runs of five labs
start from --model, and are scored on test/ with each image's true diameter.

consortium A real server and four lab processes on loopback, with two images of --site each and the default
           plan. It starts from the generalist, and is scored at the automatic diameter.
bad-lab    Five labs in this process. One mixes up its masks, or scales its update by 100.
encoding   The same five labs, with changes sent as float32 instead of eight bits.
unchecked  The lab with mixed-up masks again, with the server's checks switched off.
"""

import argparse
import dataclasses
import os
import shutil
import tempfile
from pathlib import Path
from statistics import fmean

import numpy as np

from napari_fedcell.federation.client.dataset_trainer import DatasetTrainer
from napari_fedcell.federation.local import run_local_federation
from napari_fedcell.federation.loopback import run_loopback_federation
from napari_fedcell.federation.protocol.plan import FederationPlan, ServerLimits
from napari_fedcell.models.checkpoint import read_model
from napari_fedcell.models.store import load_model
from napari_fedcell.tasks.cells.loading import load_labelled_images
from napari_fedcell.tasks.cells.scoring import evaluate_cell_model
from napari_fedcell.tasks.cells.task import TASK, evaluate_with_automatic_diameter, split_labelled_images
from napari_fedcell.utils.progress import ignore_progress

UNSEEN_SITES = ["cells_phase_nuclear", "cells_tissue_fluorescence"]
GOOD_LABS = [*UNSEEN_SITES, "nuclei_fluorescence", "nuclei_histology"]
BAD_LAB = "cells_phase"
IMAGES_PER_LAB = 20
DISABLED_LIMITS = ServerLimits(max_length_ratio=1e9, min_label_fit=-1)


class UnscoredTrainer(DatasetTrainer):
    """Only test/ counts here, so the labs' own scores would be wasted time."""

    def __init__(self, images):
        super().__init__(split_labelled_images(images))

    def evaluate_model(self, model, progress):
        return {}


class ScaledTrainer(UnscoredTrainer):
    def train_round(self, model, *arguments):
        trained = super().train_round(model, *arguments)
        weights = {name: old + 100 * (trained.weights[name] - old) for name, old in model.weights.items()}
        return dataclasses.replace(trained, weights=weights)


def mismatch_masks(images):
    """Give each image the masks of the next one."""
    mismatched = []
    for image, other in zip(images, images[1:] + images[:1], strict=True):
        height, width = np.minimum(image.labels.shape, other.labels.shape)
        plane = image.plane[:, :height, :width]
        labels = other.labels[:height, :width]
        mismatched.append(dataclasses.replace(image, plane=plane, labels=labels))
    return mismatched


def print_scores(title, model, test_sets, note=""):
    scores = [evaluate_cell_model(model, images)["ap50"] for images in test_sets.values()]
    print(f"{title:<34}{'  '.join(f'{s:.3f}' for s in scores)}  mean {fmean(scores):.3f}  {note}", flush=True)


def run_consortium(initial_model, site, seed):
    """Time the labs from the server's start until each has chosen its own model."""
    test_samples = TASK.load_samples(site / "test", {}, ignore_progress)

    def print_score(title, model):
        evaluations = evaluate_with_automatic_diameter(model, test_samples, "auto", ignore_progress)
        print(f"{title:<34}{fmean(evaluation.scores['ap50'] for evaluation in evaluations):.3f}", flush=True)

    print(f"\nFour labs with two images of {site.name}, seed {seed}. AP50 at the automatic diameter")
    print_score("before", initial_model)
    image_paths = np.random.default_rng(seed).permutation(sorted((site / "train").glob("*_img.*")))
    with tempfile.TemporaryDirectory() as directory:
        labs = {f"lab {index + 1}": Path(directory, f"images-{index + 1}") for index in range(4)}
        for index, lab_directory in enumerate(labs.values()):
            lab_directory.mkdir()
            for image_path in image_paths[2 * index : 2 * index + 2]:
                shutil.copy(image_path, lab_directory)
                shutil.copy(image_path.with_name(image_path.name.replace("_img.", "_masks.")), lab_directory)
        plan = FederationPlan()
        start_times = os.times()
        model = run_loopback_federation(
            initial_model, labs, Path(directory), rounds=plan.rounds, tuning=plan.tuning
        )
        end_times = os.times()
        print_score("global", model)
        for path in sorted(Path(directory).glob("lab-*/models/*-own*.safetensors")):
            print_score(f"{path.parents[1].name}, own", read_model(path))
    cpu_seconds = sum(end_times[2:4]) - sum(start_times[2:4])
    wall_seconds = end_times.elapsed - start_times.elapsed
    print(f"{wall_seconds:.0f} s; {cpu_seconds:.0f} CPU-s in the server and all labs")


def run_five_labs(initial_model, sites, parts, rounds, seed):
    images = {
        site: load_labelled_images(sites / site / "train")[:IMAGES_PER_LAB] for site in [*GOOD_LABS, BAD_LAB]
    }
    test_sets = {site: load_labelled_images(sites / site / "test") for site in GOOD_LABS}

    def run_scenario(title, fifth_trainer, limits=None, **changes):
        labs = {site: UnscoredTrainer(images[site]) for site in GOOD_LABS} | {BAD_LAB: fifth_trainer}
        plan = FederationPlan(rounds=rounds, local_epochs=1, seed=seed, **changes)
        with tempfile.TemporaryDirectory() as directory:
            history = run_local_federation(initial_model, labs, Path(directory), plan, limits)
            rejected = [lab for record in history.rounds for lab in record.left_out]
            note = f"refused: {rejected.count(BAD_LAB)} of the fifth lab, {len(rejected)} in all"
            print_scores(title, history.load_model(rounds), test_sets, note)

    print(f"\nFive labs, {rounds} rounds of one epoch, seed {seed}. AP50 on {', '.join(GOOD_LABS)}")
    print_scores("before", initial_model, test_sets)
    run_scenario("clean", UnscoredTrainer(images[BAD_LAB]))
    if "encoding" in parts:
        run_scenario("clean, float32", UnscoredTrainer(images[BAD_LAB]), encoding="float32")
    if "bad-lab" in parts:
        run_scenario("masks mixed up", UnscoredTrainer(mismatch_masks(images[BAD_LAB])))
        run_scenario("update x 100", ScaledTrainer(images[BAD_LAB]))
    if "unchecked" in parts:
        run_scenario(
            "masks mixed up, checks off", UnscoredTrainer(mismatch_masks(images[BAD_LAB])), DISABLED_LIMITS
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sites", type=Path)
    parser.add_argument("parts", nargs="*", default=["consortium", "bad-lab", "encoding"])
    parser.add_argument("--model", default="starter", help="a name or a file; default: starter")
    parser.add_argument("--site", default=UNSEEN_SITES[0])
    parser.add_argument("--rounds", type=int, default=6, help="of the five labs")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    initial_model = load_model(arguments.model)
    if "consortium" in arguments.parts:
        run_consortium(load_model("generalist"), arguments.sites / arguments.site, arguments.seed)
    if {"bad-lab", "encoding", "unchecked"} & set(arguments.parts):
        run_five_labs(initial_model, arguments.sites, arguments.parts, arguments.rounds, arguments.seed)
