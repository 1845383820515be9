"""Merging manual labels into a prediction."""

from collections.abc import Sequence

import numpy as np

from napari_fedcell.annotation.corrections import ImageCorrections
from napari_fedcell.image.overlap import compute_overlap

MIN_LINK_IOU = 0.25


def merge_corrections(predicted: np.ndarray, corrected: np.ndarray, manual_mask: np.ndarray) -> np.ndarray:
    """A new prediction, but with `corrected` wherever `manual_mask` is set. Any number of axes.

    Predicted cells that lie mostly in the mask are removed, so a deleted cell stays deleted.
    """
    if not manual_mask.any():
        return predicted
    areas = np.bincount(predicted.ravel())
    is_retained = 2 * np.bincount(predicted[manual_mask], minlength=len(areas)) < areas
    is_retained[0] = False
    manual_labels, manual_indices = np.unique(np.append(0, corrected[manual_mask]), return_inverse=True)
    lookup = np.where(is_retained, np.cumsum(is_retained) + len(manual_labels) - 1, 0).astype(np.int32)
    labels = lookup[predicted]
    labels[manual_mask] = manual_indices[1:]
    return labels


def apply_volume_corrections(labels: np.ndarray, corrections: np.ndarray) -> None:
    """Merge the array of a `VolumeCorrectionStore` into ([T,] Z, Y, X) `labels` in place."""
    for frame in np.ndindex(labels.shape[:-3]):
        corrected = np.maximum(corrections[frame], 1) - 1
        labels[frame] = merge_corrections(labels[frame], corrected, corrections[frame] > 0)


def apply_corrections(
    labels: np.ndarray, axes: str, corrections: ImageCorrections, channel_indices: Sequence[int] = ()
) -> np.ndarray:
    """Write the corrected 3D cells and planes into `labels` in place, and return it.

    `channel_indices` are the channels that were segmented, the cell channel first.
    """
    cell_channel = channel_indices[0] if channel_indices else 0
    if cell_channel in corrections.volumes:
        apply_volume_corrections(labels, corrections.volumes[cell_channel])
    for (t, z), annotation in sorted(corrections.planes.items()):
        frame = labels[t] if "T" in axes else labels
        plane = frame[z] if "Z" in axes else frame
        if annotation.is_partial:
            compact = np.searchsorted(np.union1d(plane, [0]), plane)
            plane[:] = merge_corrections(compact, annotation.labels, annotation.compute_protected_mask())
        else:
            plane[:] = annotation.labels
        if "Z" in axes:
            _link_to_previous_plane(frame, z)
            if z + 1 < len(frame) and (t, z + 1) not in corrections.planes:
                _link_to_next_plane(frame, z)
    return labels


def _match_labels(plane: np.ndarray, neighbor: np.ndarray) -> dict[int, int]:
    """For each label of `plane` that continues in `neighbor`, its label there."""
    overlap = compute_overlap(plane, neighbor)
    pairs = overlap.solve_assignment()
    pairs = pairs[overlap.iou[pairs] >= MIN_LINK_IOU]
    plane_labels = overlap.first_labels[overlap.first_indices[pairs]].tolist()
    return dict(zip(plane_labels, overlap.second_labels[overlap.second_indices[pairs]].tolist(), strict=True))


def _link_to_previous_plane(volume: np.ndarray, z: int) -> None:
    """Give each cell of plane `z` the label that it has in plane `z - 1`, or else an unused one."""
    matches = _match_labels(volume[z], volume[z - 1]) if z else {}
    highest_label = int(max(volume[:z].max(initial=0), volume[z + 1 :].max(initial=0)))
    unmatched = np.setdiff1d(volume[z], [0, *matches]).tolist()
    new_labels = {label: highest_label + index for index, label in enumerate(unmatched, start=1)}
    _relabel_plane(volume[z], matches | new_labels)


def _link_to_next_plane(volume: np.ndarray, z: int) -> None:
    """Join each cell that ends in plane `z` to the cell that begins over it in plane `z + 1`."""
    lower_labels = {label for plane in volume[: z + 1] for label in np.unique(plane).tolist()}
    upper_labels = {label for plane in volume[z + 1 :] for label in np.unique(plane).tolist()}
    joins = {
        lower: upper
        for lower, upper in _match_labels(volume[z], volume[z + 1]).items()
        if lower not in upper_labels and upper not in lower_labels
    }
    for plane in volume[: z + 1] if joins else ():
        _relabel_plane(plane, joins)


def _relabel_plane(plane: np.ndarray, new_labels: dict[int, int]) -> None:
    old_labels, indices = np.unique(plane, return_inverse=True)
    lookup = np.array([new_labels.get(label, label) for label in old_labels.tolist()])
    plane[:] = lookup[indices].reshape(plane.shape)
