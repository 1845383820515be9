"""Hypotheses that a cell is split in two, or two cells are merged, for up to `MAX_GAP - 1` frames."""

from collections.abc import Iterator

import numpy as np

from napari_fedcell.image.run_length import expand_ranges
from napari_fedcell.tracking.cells import Cells, compute_squared_norms, interpolate_cells, unite_cells
from napari_fedcell.tracking.hypotheses import MAX_GAP, MIN_GAIN, Event, Hypotheses
from napari_fedcell.tracking.link_model import measure_links
from napari_fedcell.tracking.search import CellIndex, list_pairs, unite_pairs
from napari_fedcell.tracking.sequence_model import SequenceModel

_MIN_FRAGMENT_FRACTION = 0.1
_LOG_PERSISTENCE = np.log(0.2)
"""Of an error lasting one more frame."""


def propose_splits(
    model: SequenceModel, open_targets: np.ndarray, source_index: CellIndex, target_index: CellIndex
) -> Iterator[Hypotheses]:
    """Pairs of adjacent fragments whose union resembles a cell before them and a cell after them."""
    cells = model.cells
    nearest = model.index.find_nearest(cells.frames[open_targets], cells.centroids[open_targets], 5)
    fragments = unite_pairs(np.sort(list_pairs(open_targets, nearest), axis=0))
    fragments = fragments[:, _can_be_fragments(cells, fragments)]
    unions = _unite_fragments(cells, fragments)
    # Given their union, two fragments have one more position inside it, and one more size and shape.
    fragment_scores = model.log_rates[Event.SPLIT] + model.score_morphologies(unions) - unions.log_sizes
    union_rows, sources, scores = _link_unions(model, fragments, source_index, -1)
    scores += fragment_scores[union_rows]
    paths = np.vstack([sources, fragments[:, union_rows]])
    for _ in range(MAX_GAP - 1):
        path_rows, targets, target_scores = _link_unions(model, paths[-2:], target_index, 1)
        yield model.create_hypotheses(
            Event.SPLIT,
            paths[:, path_rows],
            np.vstack([targets, paths[1:, path_rows]]),
            scores[path_rows] + target_scores,
        )
        last = paths[-2:].ravel()
        successors = model.index.find_nearest(cells.frames[last] + 1, cells.centroids[last], 1).reshape(2, -1)
        scores = (
            scores + model.score_links(last, successors.ravel()).reshape(2, -1).sum(axis=0) + _LOG_PERSISTENCE
        )
        is_continued = _can_be_fragments(cells, successors)
        paths = np.vstack([paths, successors])[:, is_continued]
        scores = scores[is_continued]


def propose_merges(model: SequenceModel, links: Hypotheses) -> Iterator[Hypotheses]:
    """Pairs of links that skip the same frames, in which one detection resembles the union of both cells."""
    cells = model.cells
    all_pairs = np.array([links.sources[:, 0], links.targets[:, 0]])
    for gap in range(2, MAX_GAP + 1):
        pairs = all_pairs[:, cells.frames[all_pairs[1]] - cells.frames[all_pairs[0]] == gap]
        before, after = map(cells.select_rows, pairs)
        first, second = _pair_parts(model, interpolate_cells(before, after, 1 / gap))
        is_distinct = (pairs[:, first] != pairs[:, second]).all(axis=0)
        first = first[is_distinct]
        second = second[is_distinct]
        link_scores = model.score_links(*pairs)
        scores = (
            link_scores[first]
            + link_scores[second]
            + model.log_rates[Event.MERGE]
            + (gap - 2) * _LOG_PERSISTENCE
        )
        hosts = []
        for offset in range(1, gap):
            parts = interpolate_cells(before, after, offset / gap)
            unions = unite_cells(parts.select_rows(first), parts.select_rows(second))
            hosts.append(model.index.find_nearest(unions.frames, unions.centroids, 1)[:, 0])
            features = measure_links(unions, np.arange(len(unions)), cells, hosts[-1])
            scores += model.links.compute_log_densities(features, np.zeros_like(features.steps))
            is_larger = cells.sizes[hosts[-1]] > np.maximum(parts.sizes[first], parts.sizes[second])
            scores[(hosts[-1] < 0) | ~is_larger] = -np.inf
        sources, targets = (np.array([rows[first], rows[second], *hosts]) for rows in pairs)
        yield model.create_hypotheses(Event.MERGE, sources, targets, scores)


def _can_be_fragments(cells: Cells, pairs: np.ndarray) -> np.ndarray:
    offsets = cells.centroids[pairs[1]] - cells.centroids[pairs[0]]
    # An ellipse extends 2 standard deviations along the offset; this allows 2.5.
    extents = 2.5 * np.sqrt(np.einsum("ni,fnij,nj->fn", offsets, cells.covariances[pairs], offsets))
    is_adjacent = compute_squared_norms(offsets) < extents.sum(axis=0)
    sizes = cells.sizes[pairs]
    return (
        is_adjacent
        & (pairs >= 0).all(axis=0)
        & (sizes.min(axis=0) > _MIN_FRAGMENT_FRACTION * sizes.sum(axis=0))
    )


def _unite_fragments(cells: Cells, fragments: np.ndarray) -> Cells:
    return unite_cells(cells.select_rows(fragments[0]), cells.select_rows(fragments[1]))


def _link_unions(
    model: SequenceModel, fragments: np.ndarray, index: CellIndex, direction: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The pair, cell and score of each plausible link to a later cell, or earlier if `direction` is -1."""
    cells = model.cells
    unions = _unite_fragments(cells, fragments)
    nearest = [
        index.find_nearest(unions.frames + direction * gap, unions.centroids, 4 - gap) for gap in (1, 2)
    ]
    union_rows, rows = list_pairs(np.arange(len(unions)), np.hstack(nearest))
    if direction > 0:
        features = measure_links(unions, union_rows, cells, rows)
    else:
        features = measure_links(cells, rows, unions, union_rows)
    scores = model.links.compute_log_densities(features, model.forward_velocities[rows])
    scores += model.score_misses(features.gaps)
    is_plausible = scores > model.start_scores[fragments[0, union_rows]] + MIN_GAIN
    return union_rows[is_plausible], rows[is_plausible], scores[is_plausible]


def _pair_parts(model: SequenceModel, parts: Cells) -> np.ndarray:
    """The pairs of `parts` that lie inside the same, larger detection."""
    cells = model.cells
    rows, hosts = list_pairs(
        np.arange(len(parts)), model.index.find_nearest(parts.frames, parts.centroids, 3)
    )
    max_distances = cells.major_radii[hosts] + 2 * model.links.step.scales.max()
    is_inside = compute_squared_norms(cells.centroids[hosts] - parts.centroids[rows]) < max_distances**2
    is_inside &= cells.sizes[hosts] > 1.1 * parts.sizes[rows]
    hosts, rows = unite_pairs(np.array([hosts, rows])[:, is_inside])
    first, second = expand_ranges(np.arange(len(hosts)) + 1, np.cumsum(np.bincount(hosts))[hosts])
    return unite_pairs(np.array([rows[first], rows[second]]))
