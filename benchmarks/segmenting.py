"""Segmenting beside Cellpose 3, with the same checkpoint of the standard width, images and diameter.

    python benchmarks/segmenting.py SITES CHECKPOINT PART... [--device cuda] [--site NAME]

images     Each site's test/ images, one by one.
megapixel  A 1024 px mosaic of them, with the elongated cells apart.
turned     The accuracy on that mosaic in its eight orientations, for a site with few cells.
builtin    The built-in models on that mosaic, warm, with the true diameter and with `auto`.
flows      From flows to masks, and from masks to flow targets, on those mosaics.
cold       One 256 px image through each program's command, in a new process.
folder     200 images of 256 px through each program's command.

In `images` and `megapixel`, Cellpose 3 is warm, while our time includes calibrating and compiling
unless it is marked as warm.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import peer
import tifffile
from peer import time_call
from sites import (
    DIAMETERS,
    ORIGINAL_SITES,
    UNSEEN_SITES,
    build_mosaic,
    compute_mean_ap50,
    parse_arguments,
    print_header,
    print_row,
)

from napari_fedcell import load_model, measure, segment
from napari_fedcell.datasets.labelled_images import LabelledImage, compute_median_diameter
from napari_fedcell.image.overlap import compute_overlap
from napari_fedcell.segmentation import segmenter
from napari_fedcell.segmentation.masks import compute_masks
from napari_fedcell.segmentation.settings import SegmentSettings
from napari_fedcell.segmentation.targets import compute_target_flows
from napari_fedcell.tasks.cells.loading import load_labelled_images
from napari_fedcell.utils.storage import get_data_directory

FLOW_SITES = ["nuclei_fluorescence", "cells_phase"]


def iter_sites(default=ORIGINAL_SITES + UNSEEN_SITES):
    for site in ARGUMENTS.site or default:
        test_images = load_labelled_images(ARGUMENTS.sites / site / "test")
        yield site, test_images, round(compute_median_diameter(test_images))


def clear_disk_cache():
    shutil.rmtree(get_data_directory() / "cache", ignore_errors=True)


def time_fedcell(model, images, diameter, is_first=True):
    if is_first:
        segmenter._recent.clear()
        clear_disk_cache()
    planes = [image.plane[0] for image in images]
    return time_call(lambda: [segment(plane, model, diameter, device=ARGUMENTS.device) for plane in planes])


def time_cellpose(images, diameter):
    planes = [image.plane[0] for image in images]
    return peer.run_in_peer(peer.segment_images, ARGUMENTS.model, ARGUMENTS.device, planes, diameter)


def format_elongated_scores(truth, predicted_labels):
    """AP50 among the elongated cells, and the mean relative error of the spindle index of those found."""
    overlap = compute_overlap(truth, predicted_labels)
    pairs = np.flatnonzero(overlap.iou > 0.5)
    true, predicted = (
        measure(labels).set_index("label")["spindle_index"] for labels in (truth, predicted_labels)
    )
    true_indices = true[overlap.first_labels[overlap.first_indices[pairs]]].to_numpy()
    matched_labels = overlap.second_labels[overlap.second_indices[pairs]]
    errors = (predicted[matched_labels].to_numpy() / true_indices - 1)[true_indices > 3]
    ap50 = len(errors) / ((true > 3).sum() + (predicted.drop(matched_labels) > 3).sum())
    return f"{ap50:.3f}, {np.abs(errors).mean():.1%}, {errors.mean():+.1%}"


def report_images():
    print_header("Site", "Diameter", "Cellpose 3, AP50", "Ours", "Cellpose 3, s an image", "Ratio")
    for site, test_images, _ in iter_sites():
        diameter = DIAMETERS[site]
        (expected, peer_seconds) = time_cellpose(test_images, diameter)
        (predicted, seconds_taken) = time_fedcell(MODEL, test_images, diameter)
        scores = compute_mean_ap50(test_images, expected), compute_mean_ap50(test_images, predicted)
        print_row(
            site,
            diameter,
            *scores,
            f"{peer_seconds / len(test_images):.1f}",
            f"{peer_seconds / seconds_taken:.1f}x",
        )


def report_megapixel():
    print_header("Site", "Cellpose 3, AP50", "Ours", "Cellpose 3, s", "Ratio")
    elongated_rows = []
    for site, test_images, diameter in iter_sites():
        field = [build_mosaic(test_images)]
        (expected, peer_seconds) = time_cellpose(field, diameter)
        (predicted, seconds_taken) = time_fedcell(MODEL, field, diameter)
        scores = compute_mean_ap50(field, expected), compute_mean_ap50(field, predicted)
        print_row(site, *scores, f"{peer_seconds:.1f}", f"{peer_seconds / seconds_taken:.1f}x")
        if (count := (measure(field[0].labels)["spindle_index"] > 3).sum()) >= 30:
            elongated_rows.append(
                (
                    site,
                    count,
                    *(
                        format_elongated_scores(field[0].labels, predictions[0])
                        for predictions in (expected, predicted)
                    ),
                )
            )
    print("\nElongated cells: AP50, mean absolute and mean signed error of the spindle index")
    print_header("Site", "Cells", "Cellpose 3", "Ours")
    for row in elongated_rows:
        print_row(*row)


def report_orientations():
    print_header("Site", "Cellpose 3, AP50", "Ours", "Lowest difference", "Highest")
    for site, test_images, diameter in iter_sites(["cells_phase"]):
        first = build_mosaic(test_images)
        pairs = [(first.plane[0], first.labels), (first.plane[0].T, first.labels.T)]
        orientations = [
            [np.rot90(part, rotation).copy() for part in pair] for pair in pairs for rotation in range(4)
        ]
        fields = [LabelledImage("mosaic", plane[None], labels) for plane, labels in orientations]
        expected, predicted = (
            np.array(
                [compute_mean_ap50([field], [labels]) for field, labels in zip(fields, results, strict=True)]
            )
            for results, _ in (time_cellpose(fields, diameter), time_fedcell(MODEL, fields, diameter))
        )
        print_row(
            site,
            expected.mean(),
            predicted.mean(),
            (predicted - expected).min(),
            (predicted - expected).max(),
        )


def report_built_in_models():
    print_header("Site", "Cellpose 3, s", "`generalist`", "With `auto`", "`starter`", "With `auto`")
    models = [load_model(name) for name in ("generalist", "starter")]
    for site, test_images, diameter in iter_sites():
        field = [build_mosaic(test_images)]
        peer_seconds = time_cellpose(field, diameter)[1]
        ratios = []
        for model in models:
            time_fedcell(model, field, diameter, is_first=False)
            for setting in (diameter, "auto"):
                seconds = time_fedcell(model, field, setting, is_first=False)[1]
                ratios.append(f"{peer_seconds / seconds:.1f}x")
        print_row(site, f"{peer_seconds:.1f}", *ratios)


def report_flows():
    print_header("Site", "To masks: Cellpose 3, s", "Ratio", "To targets: Cellpose 3, s", "Ratio")
    for site, test_images, diameter in iter_sites(FLOW_SITES):
        field = build_mosaic(test_images)
        predicted = segmenter.get_segmenter(MODEL, "cpu").predict_flows(field.plane, diameter)
        to_masks = peer.run_in_peer(peer.time_mask_building, predicted.field, diameter)
        to_targets = peer.run_in_peer(peer.time_target_flows, field.relabel_sequentially())
        masks = time_call(compute_masks, predicted, SegmentSettings())[1]
        targets = time_call(compute_target_flows, field.relabel_sequentially())[1]
        ratios = f"{to_masks / masks:.0f}x", f"{to_targets / targets:.0f}x"
        print_row(site, f"{to_masks:.2f}", ratios[0], f"{to_targets:.2f}", ratios[1])


def run_module(*arguments, **environment):
    command = [sys.executable, "-m", *map(str, arguments)]
    return time_call(subprocess.run, command, env=os.environ | environment, check=True, capture_output=True)[
        1
    ]


def time_commands(count, repeats):
    _, test_images, diameter = next(iter_sites())
    print_header("Command", "Seconds", "Share of Cellpose 3's")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory, "images")
        directory.mkdir()
        for index in range(count):
            tifffile.imwrite(directory / f"{index}.tif", test_images[index % len(test_images)].plane[0])
        options = ["--pretrained_model", ARGUMENTS.model, "--diameter", diameter, "--save_tif", "--no_npy"]
        options += [
            "--dir",
            directory,
            "--savedir",
            temporary_directory,
            *["--use_gpu"] * (ARGUMENTS.device != "cpu"),
        ]
        peer_seconds = median(
            run_module("cellpose", *options, PYTHONPATH=peer.install_peer()) for _ in range(repeats)
        )
        print_row("Cellpose 3", f"{peer_seconds:.1f}", "")
        for title, choices in {
            "The same checkpoint": ["--model", ARGUMENTS.model, "--diameter", diameter],
            "Starter, no options": ["--model", "starter"],
            "Generalist, no options": ["--model", "generalist"],
        }.items():
            command = [
                "napari_fedcell",
                "segment",
                directory,
                *choices,
                "--device",
                ARGUMENTS.device,
                "--out",
            ]
            clear_disk_cache()
            first, *later = (
                run_module(*command, tempfile.mkdtemp(dir=temporary_directory)) for _ in range(repeats + 1)
            )
            for use, seconds_taken in {"first use": first, "later": median(later)}.items():
                print_row(f"{title}, {use}", f"{seconds_taken:.1f}", f"{seconds_taken / peer_seconds:.2f}")


def report_cold_start():
    time_commands(1, repeats=3)
    print_row("fedcell --help", f"{median(run_module('napari_fedcell', '--help') for _ in range(5)):.2f}", "")


def report_directory():
    time_commands(200, repeats=1)


if __name__ == "__main__":
    PARTS = {
        "images": report_images,
        "megapixel": report_megapixel,
        "builtin": report_built_in_models,
        "turned": report_orientations,
        "flows": report_flows,
        "cold": report_cold_start,
        "folder": report_directory,
    }
    ARGUMENTS = parse_arguments(__doc__, PARTS)
    MODEL = load_model(ARGUMENTS.model)
    segment(np.random.default_rng(0).random((64, 64)), "starter", 30, cell_threshold=-99)  # the imports
    for part in ARGUMENTS.parts:
        part()
