"""The actions with which a simulated user corrects a prediction to AP50 0.95: Add tool against outlines.

    python benchmarks/clicks.py SITES MODEL [--split train] [--images N] [--site NAME]

An action is one aimed position of the mouse. A click and a deletion are 1; a box and a split are 2.
An outline is its vertices: the fewest with which its polygon has an IoU of 0.8 with the true cell. Further
columns count outlines of IoU 0.9, and every gesture as 1, also a whole outline.

Both users delete the false cells that overlap no missed cell, then take the missed cells from the largest,
and stop at AP50 0.95. Both try Split on a cell that is mostly inside a neighbour's mask. An outline is
always right, and replaces a false cell that it mostly covers at no cost. The user of the Add tool deletes
such a cell first, clicks, drags a box if the IoU is below 0.5, and draws the outline if it still is.
Clicks and box corners have Gaussian errors of 0.2 and 0.1 cell radii, the corners 0.3 pixels more.
"""

import argparse
import math
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
from sites import DIAMETERS, find_site, print_header, print_row

from napari_fedcell import load_model
from napari_fedcell.annotation.editing import split_cells
from napari_fedcell.annotation.prompts import Prompt
from napari_fedcell.annotation.proposals import CellProposer, compute_checksum
from napari_fedcell.errors import FedcellError
from napari_fedcell.image.outlines import fill_polygons
from napari_fedcell.image.overlap import compute_overlap
from napari_fedcell.measurement.metrics import compute_metrics
from napari_fedcell.segmentation.segmenter import get_segmenter
from napari_fedcell.segmentation.settings import SegmentSettings
from napari_fedcell.tasks.cells.loading import load_labelled_images

TARGET_AP50 = 0.95
OUTLINE_IOUS = (0.8, 0.9)
ACTION_COSTS = {"deletion": 1, "split": 2, "click": 1, "box": 2}
CHANNELS = {"cells_phase_nuclear": (0, 1)}


def compute_iou(first, second):
    return (first & second).sum() / (first | second).sum()


def count_vertices(mask, min_iou):
    """The fewest vertices of a Douglas-Peucker simplification of the outline that reaches `min_iou`."""
    factor = 4  # so that the outline follows the edges of the pixels, and not their centres
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    crop = mask[y : y + height, x : x + width]
    enlarged = np.kron(crop, np.ones((factor, factor), np.uint8))
    contour = max(cv2.findContours(enlarged, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0], key=len)
    min_iou *= compute_iou(fill_polygons([(contour[:, 0, ::-1] + 0.5) / factor - 0.5], crop.shape), crop)
    for tolerance in np.geomspace(max(enlarged.shape) / 2, 0.5, 60):
        vertices = (cv2.approxPolyDP(contour, tolerance, closed=True)[:, 0, ::-1] + 0.5) / factor - 0.5
        if len(vertices) >= 3 and compute_iou(fill_polygons([vertices], crop.shape), crop) >= min_iou:
            break
    return len(vertices)


class OutlineUser:
    def __init__(self, truth, predicted):
        self.truth = truth
        self.labels = predicted.copy()
        self.counts = Counter()

    def find_errors(self):
        """The missed true labels from the largest, and the false labels."""
        overlap = compute_overlap(self.truth, self.labels)
        is_match = overlap.iou >= 0.5
        by_area = np.argsort(-overlap.first_areas, kind="stable")
        missed = overlap.first_labels[by_area[~np.isin(by_area, overlap.first_indices[is_match])]]
        return missed, np.delete(overlap.second_labels, overlap.second_indices[is_match])

    def correct_image(self):
        while compute_metrics(self.truth, self.labels)["ap50"] < TARGET_AP50:
            missed, false_labels = self.find_errors()
            isolated = np.setdiff1d(false_labels, self.labels[np.isin(self.truth, missed)])
            if len(isolated):
                self.delete_cells(isolated[:1])
                continue
            mask = self.truth == missed[0]
            self.counts["cell"] += 1
            if not self.split_neighbour(mask, false_labels):
                self.add_cell(mask, np.intersect1d(false_labels, self.labels[mask]))
        return self.counts

    def delete_cells(self, cells):
        self.labels[np.isin(self.labels, cells)] = 0
        self.counts["deletion"] += len(cells)

    def is_labelled(self, mask):
        label = np.bincount(self.labels[mask], minlength=2)[1:].argmax() + 1
        return compute_iou(self.labels == label, mask) >= 0.5

    def apply_edits(self, edits):
        for edit in edits:
            self.labels[edit.indices] = edit.label

    def split_neighbour(self, mask, false_labels):
        """Cut the cell off a correct cell's mask with a straight line, if the user can see that it works."""
        label = np.bincount(self.labels[mask]).argmax()
        if not label or label in false_labels:
            return False
        inside = np.argwhere(mask & (self.labels == label))
        outside = np.argwhere(~mask & (self.labels == label))
        if not len(outside):
            return False
        normal = outside.mean(axis=0) - inside.mean(axis=0)
        normal /= max(np.linalg.norm(normal), 1e-6)
        middle = inside.mean(axis=0) + normal * np.quantile((inside - inside.mean(axis=0)) @ normal, 0.95)
        direction = normal[::-1] * (1, -1) * 3 * math.sqrt(len(inside))
        previous = self.labels.copy()
        missed_count = len(self.find_errors()[0])
        with suppress(FedcellError):
            cell = self.labels * (self.labels == label)
            cell.flat[np.argmin(cell)] = self.labels.max()  # so that the new label is unused
            self.apply_edits(split_cells(cell, np.array([middle - direction, middle + direction])))
        if len(self.find_errors()[0]) < missed_count:
            self.counts["split"] += 1
            return True
        self.labels = previous
        return False

    def add_cell(self, mask, overlapping_false_labels):
        for label in overlapping_false_labels:
            if mask[self.labels == label].mean() > 0.5:
                self.labels[self.labels == label] = 0
        self.labels[mask] = self.labels.max() + 1
        self.counts["outline"] += 1
        for min_iou in OUTLINE_IOUS:
            self.counts[min_iou] += count_vertices(mask, min_iou)


class ClickUser(OutlineUser):
    def __init__(self, truth, predicted, proposer, latencies):
        super().__init__(truth, predicted)
        self.proposer = proposer
        self.latencies = latencies
        self.proposed_cells = set()
        self.rng = np.random.default_rng(0)

    def add_cell(self, mask, overlapping_false_labels):
        self.delete_cells(
            [label for label in overlapping_false_labels if is_obstacle(self.labels == label, mask)]
        )
        free_pixels = np.argwhere(mask & (self.labels == 0))
        pixels = np.argwhere(mask)
        if 2 * len(free_pixels) >= len(pixels):
            radius = math.sqrt(len(pixels) / math.pi)
            target = pixels.mean(axis=0) + self.rng.normal(0, 0.2 * radius, 2)
            click = free_pixels[[np.linalg.norm(free_pixels - target, axis=1).argmin()]]
            corners = np.array([pixels.min(axis=0) - 0.5, pixels.max(axis=0) + 0.5])
            corners += self.rng.normal(0, 0.1 * radius + 0.3, (2, 2))
            previous = self.labels.copy()
            for name, prompt in (("click", Prompt(click)), ("box", Prompt(corners, is_box=True))):
                self.counts[name] += 1
                self.submit_prompt(prompt)
                if self.is_labelled(mask):
                    self.counts[f"successful {name}"] += 1
                    self.counts["iou"] += compute_iou(self.labels == self.labels.max(), mask)
                    return
            added = np.setdiff1d(self.labels, previous)
            self.delete_cells([label for label in added if mask[self.labels == label].mean() <= 0.5])
            self.labels = previous
        super().add_cell(mask, np.intersect1d(overlapping_false_labels, self.labels[mask]))

    def submit_prompt(self, prompt):
        start = time.process_time()
        with suppress(FedcellError):
            proposal = self.proposer.propose_cell(self.labels, prompt, self.proposed_cells)
            self.latencies.append(time.process_time() - start)
            self.apply_edits(proposal.edits)
            self.proposed_cells.add(compute_checksum(proposal.edits[-1].indices))


def is_obstacle(false_mask, mask):
    overlap = (false_mask & mask).sum()
    return overlap > 0.1 * mask.sum() or overlap > 0.5 * false_mask.sum()


def count_actions(counts, min_iou):
    return counts[min_iou] + sum(cost * counts[name] for name, cost in ACTION_COSTS.items())


def count_gestures(counts):
    return counts["outline"] + sum(counts[name] for name in ACTION_COSTS)


def print_counts(title, outlines, clicks):
    perfect_count = outlines["outline"] + outlines["deletion"] + ACTION_COSTS["split"] * outlines["split"]
    print_row(
        title,
        clicks["cell"],
        *(clicks[name] for name in ("successful click", "successful box", "split", "outline", "deletion")),
        count_actions(clicks, OUTLINE_IOUS[0]),
        count_actions(outlines, OUTLINE_IOUS[0]),
        *(f"{count_actions(clicks, iou) / max(count_actions(outlines, iou), 1):.2f}" for iou in OUTLINE_IOUS),
        f"{count_gestures(clicks) / max(count_gestures(outlines), 1):.2f}",
        f"{perfect_count / max(count_actions(outlines, OUTLINE_IOUS[0]), 1):.2f}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sites", type=Path)
    parser.add_argument("model")
    parser.add_argument("--split", choices=("train", "test"), default="test")
    parser.add_argument(
        "--images", type=int, default=4, help="of each site, evenly spaced in the order of names"
    )
    parser.add_argument("--site", action="append", help="only this site; may be repeated")
    arguments = parser.parse_args()
    segmenter = get_segmenter(load_model(arguments.model), "cpu")
    print_header(
        *("Site", "Missed cells", "By a click", "By a box", "By a split", "By an outline", "Deletions"),
        *("Actions with Add", "Actions with outlines", "Ratio", "Ratio at IoU 0.9", "Ratio of gestures"),
        "Ratio if one click replaced each outline",
    )
    all_outlines = Counter()
    all_clicks = Counter()
    latencies = []
    for site in arguments.site or DIAMETERS:
        images = load_labelled_images(
            find_site(arguments.sites, site) / arguments.split, CHANNELS.get(site, ())
        )
        outlines = Counter()
        clicks = Counter()
        for image in images[:: max(len(images) // arguments.images, 1)][: arguments.images]:
            result = segmenter.segment_plane(image.plane, SegmentSettings())
            proposer = CellProposer(image.plane, segmenter, SegmentSettings(), result.flows)
            proposer.warm_up()
            outlines += OutlineUser(image.labels, result.labels).correct_image()
            clicks += ClickUser(image.labels, result.labels, proposer, latencies).correct_image()
        print_counts(site, outlines, clicks)
        all_outlines += outlines
        all_clicks += clicks
    print_counts("**All**", all_outlines, all_clicks)
    median, high, longest = 1000 * np.percentile(latencies, (50, 95, 100))
    added_count = all_clicks["successful click"] + all_clicks["successful box"]
    vertex_counts = [round(all_outlines[iou] / all_outlines["outline"], 1) for iou in OUTLINE_IOUS]
    print(f"\n{len(latencies)} prompts, CPU ms: median {median:.0f}, 95% {high:.0f}, maximum {longest:.0f}")
    print(f"{all_clicks['click']} clicks and {all_clicks['box']} boxes were tried.")
    print(f"Mean IoU of the cells that they added: {all_clicks['iou'] / added_count:.2f}")
    print(f"Mean vertex count of an outline of IoU {OUTLINE_IOUS}: {vertex_counts}")


if __name__ == "__main__":
    main()
