"""Small time-lapses whose tracks are known."""

import numpy as np

from napari_fedcell.io.masks import write_masks

FRAME_COUNT = 6


def draw_moving_cells(step=3, *, has_division=False):
    """(T, Y, X) labels, numbered anew in each frame, of squares that are centred on y = 15, 45 and 75.

    The first starts at x = 15 and moves `step` pixels to the right in each frame. The second starts at
    x = 70, and moves as far to the left. The third rests at x = 45, and may divide along x in frame 3.
    """
    labels = np.zeros((FRAME_COUNT, 90, 90), np.uint16)
    for frame, plane in enumerate(labels):
        values = np.roll([1, 2, 3, 4], frame)
        plane[8:23, 8 + step * frame : 23 + step * frame] = values[0]
        plane[38:53, 63 - step * frame : 78 - step * frame] = values[1]
        if has_division and frame >= 3:
            plane[70:81, 36 - frame : 47 - frame] = values[2]
            plane[70:81, 44 + frame : 55 + frame] = values[3]
        else:
            plane[68:83, 38:53] = values[2]
    return labels


def write_time_lapse(path, labels, frame_interval=60):
    """Write masks with pixels of 0.5 µm."""
    write_masks(path, labels, axes="TYX", pixel_size={"Y": 0.5, "X": 0.5}, frame_interval=frame_interval)
    return path
