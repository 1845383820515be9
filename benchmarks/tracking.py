"""Score tracking on simulated sequences with py-ctcmetrics, and time it, beside laptrack.

Run `python benchmarks/tracking.py SITES accuracy speed`, where SITES holds the labelled sites whose outlines
are simulated. It prints Markdown tables. Settings were chosen with `--split train --seeds 0 1`.
"""

import argparse
import time
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from ctc_metrics.scripts.evaluate import calculate_metrics
from laptrack import LapTrack
from sites import print_header, print_row
from skimage.measure import regionprops_table

from napari_fedcell.datasets.simulated_sequence import (
    Dynamics,
    corrupt_masks,
    extract_outlines,
    simulate_sequence,
)
from napari_fedcell.image.overlap import compute_overlap
from napari_fedcell.tracking.detection import detect_cells
from napari_fedcell.tracking.linking import link_cells
from napari_fedcell.tracking.rendering import render_frame

SIMILAR_SCENE = "Fast nuclei that look alike"
SCENES = {
    "Dividing nuclei": ("nuclei_fluorescence", Dynamics(), 80),
    "Crowded nuclei": ("nuclei_fluorescence", Dynamics(speed=0.15, coverage=0.45), 80),
    "Migrating cells": (
        "cells_phase",
        Dynamics(speed=0.5, deformation=0.06, cycle_length=100, coverage=0.15),
        40,
    ),
    "Bacterial colony": (
        "bacteria_phase",
        Dynamics(0.05, deformation=0.01, cycle_length=7.5, coverage=0.004, is_colony=True),
        2,
    ),
    SIMILAR_SCENE: ("nuclei_fluorescence", Dynamics(speed=0.6, deformation=0.08), 50),
}
CONDITIONS = {"correct masks": (0, 1), "5% wrong masks": (0.05, 1), "every fourth frame": (0, 4)}
FRAME_COUNT = 45


def read_outlines(site_directory):
    paths = sorted(site_directory.glob("*_masks.png"))[:12]
    return extract_outlines(cv2.imread(str(path), cv2.IMREAD_UNCHANGED) for path in paths)


def track_with_fedcell(masks):
    tracks = link_cells(detect_cells(masks))
    return [render_frame(masks, tracks, frame) for frame in range(len(masks))], tracks.parent_track_ids


def measure_centroids(masks):
    tables = [pd.DataFrame(regionprops_table(mask, properties=("label", "centroid"))) for mask in masks]
    return pd.concat([table.assign(frame=frame) for frame, table in enumerate(tables)], ignore_index=True)


def link_with_laptrack(centroids, **settings):
    return LapTrack(**settings).predict_dataframe(
        centroids, ["centroid-0", "centroid-1"], only_coordinate_cols=False
    )


def track_with_laptrack(masks, **settings):
    """A closed gap becomes a parent with one daughter, as in the Cell Tracking Challenge's format."""
    nodes, splits, _ = link_with_laptrack(measure_centroids(masks), **settings)
    nodes = nodes.reset_index(drop=True).sort_values(["track_id", "frame"])
    is_first = nodes["track_id"].diff() != 0
    is_start = is_first | (nodes["frame"].diff() != 1)
    nodes["segment"] = is_start.cumsum()
    parents = {segment: segment - 1 for segment in nodes["segment"][is_start & ~is_first]}
    segments = nodes.groupby("track_id")["segment"]
    for split in splits.itertuples():
        parents[segments.min()[split.child_track_id]] = segments.max()[split.parent_track_id]
    tracked = []
    for mask, (_, frame_nodes) in zip(masks, nodes.groupby("frame"), strict=True):
        lookup = np.zeros(int(mask.max()) + 1, np.int32)
        lookup[frame_nodes["label"]] = frame_nodes["segment"]
        tracked.append(lookup[mask])
    return tracked, parents


def build_track_table(frame_labels, parents):
    frames = (
        pd.Series(frame_labels)
        .explode()
        .dropna()
        .astype(int)
        .reset_index(name="label")
        .groupby("label")["index"]
    )
    return np.array([[label, group.min(), group.max(), parents.get(label, 0)] for label, group in frames])


def count_errors(reference, masks, parents):
    """py-ctcmetrics's counts. Cells are matched in memory by its rule: over half of the reference cell."""
    matches = {"labels_ref": [], "labels_comp": [], "mapped_ref": [], "mapped_comp": []}
    for overlap in map(compute_overlap, reference.masks, masks):
        is_match = overlap.intersection > overlap.first_areas[overlap.first_indices] / 2
        matches["labels_ref"].append(overlap.first_labels.tolist())
        matches["labels_comp"].append(overlap.second_labels.tolist())
        matches["mapped_ref"].append(overlap.first_labels[overlap.first_indices[is_match]].tolist())
        matches["mapped_comp"].append(overlap.second_labels[overlap.second_indices[is_match]].tolist())
    expected = build_track_table(matches["labels_ref"], reference.parent_track_ids)
    actual = build_track_table(matches["labels_comp"], parents)
    scores = calculate_metrics(actual, expected, matches, {}, ["TRA", "BC"], is_valid=True)
    return Counter(
        links=int((expected[:, 2] - expected[:, 1] + (expected[:, 3] > 0)).sum()),
        missing_links=scores["AOGM_EA"],
        false_links=scores["AOGM_ED"],
        divisions=scores["gt_divisions"],
        missing_divisions=scores["fn_div(0)"],
        false_divisions=scores["fp_div(0)"],
    )


def compute_f1(counts, kind):
    true_count = counts[kind] - counts[f"missing_{kind}"]
    return 2 * true_count / (true_count + counts[kind] + counts[f"false_{kind}"])


def count_link_errors(counts):
    return counts["missing_links"] + counts["false_links"]


def report_accuracy(arguments):
    print_header(
        "Sequence",
        "Links",
        "Divisions",
        "Link F1",
        "Division F1",
        "Link errors",
        "laptrack",
        "laptrack, adjusted",
    )
    for scene, (site, dynamics, cell_count) in SCENES.items():
        outlines = read_outlines(arguments.sites / site / arguments.split)
        if scene == SIMILAR_SCENE:
            outlines = sorted(outlines, key=lambda outline: abs(outline).mean())[len(outlines) // 2 :][:12]
        for condition, (error_fraction, frame_step) in CONDITIONS.items():
            ours, default, adjusted = Counter(), Counter(), Counter()
            for seed in arguments.seeds:
                reference = simulate_sequence(outlines, dynamics, cell_count, FRAME_COUNT, seed, frame_step)
                masks = corrupt_masks(reference.masks, error_fraction, seed)
                cutoff = (3 * np.median(detect_cells(masks[:1]).cells.radii)) ** 2
                cutoffs = dict.fromkeys(["cutoff", "gap_closing_cutoff", "splitting_cutoff"], cutoff)
                ours += count_errors(reference, *track_with_fedcell(masks))
                default += count_errors(reference, *track_with_laptrack(masks))
                adjusted += count_errors(reference, *track_with_laptrack(masks, **cutoffs))
            print_row(
                f"{scene}, {condition}",
                ours["links"],
                ours["divisions"],
                f"{compute_f1(ours, 'links'):.4f}",
                compute_f1(ours, "divisions"),
                *map(count_link_errors, (ours, default, adjusted)),
            )


def measure_cpu_seconds(function, argument):
    start = time.process_time()
    return function(argument), time.process_time() - start


def report_speed(arguments):
    outlines = read_outlines(arguments.sites / "nuclei_fluorescence" / arguments.split)
    reference = simulate_sequence(outlines, Dynamics(cycle_length=500), 1000, 100, arguments.seeds[0])
    masks = corrupt_masks(reference.masks, 0)
    # Imports and compilation are not timed.
    track_with_fedcell(masks[:3])
    track_with_laptrack(masks[:3])
    print_header("Tracker", "Cells", "Reading masks (CPU s)", "Linking (CPU s)")
    for name, detect, link in (
        ("fedcell", detect_cells, link_cells),
        ("laptrack", measure_centroids, link_with_laptrack),
    ):
        detections, detection_seconds = measure_cpu_seconds(detect, masks)
        print_row(
            name,
            len(getattr(detections, "cells", detections)),
            detection_seconds,
            measure_cpu_seconds(link, detections)[1],
        )


if __name__ == "__main__":
    reports = {"accuracy": report_accuracy, "speed": report_speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sites", type=Path)
    parser.add_argument("parts", nargs="+", choices=reports)
    parser.add_argument("--split", default="test")
    parser.add_argument("--seeds", type=int, nargs="+", default=[100, 101])
    arguments = parser.parse_args()
    for part in arguments.parts:
        reports[part](arguments)
