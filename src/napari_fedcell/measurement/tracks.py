"""The track columns of the table of cells, and the table with a row for each track."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from napari_fedcell.image.image import Pixels
from napari_fedcell.measurement.morphology import filter_border_cells
from napari_fedcell.measurement.shapes import get_spacing
from napari_fedcell.utils.text import format_count, format_name_list

TRACK_KEYS = ["image", "track_id"]
TRACK_MEASURES = (
    *("mean_speed", "drift_corrected_speed", "displacement"),
    *("path_length", "straightness", "lifetime"),
)
DEFAULT_TRACK_MEASURE = "mean_speed"
_DRIFT_SPEED_RATIO = 0.8
TRACKING_METHODS_TEXT = (
    "Cells were tracked by their overlap, distance and shape, allowing for drift, gaps and divisions, and "
    "masks that were missing, split or merged for a short time were repaired and left out of the shape "
    "statistics. A track ended at a division. "
    "Its mean speed is the length of its centroid's path in the image divided by its lifetime, and its "
    "straightness is its displacement divided by that length."
)


@dataclass(frozen=True, eq=False)
class TrackedLabels:
    """A tracked time-lapse.

    Attributes
    ----------
    labels
        The repaired masks, whose values are track ids.
    nodes
        A row for each cell in each frame: `frame`, `track_id`, `parent_track_id` (0 for none), `label` (in
        the original masks; 0 for a cell that they lack), `repaired`, and the centroid (`z`,) `y`, `x` in
        pixels.
    drift
        (T, 2) for (Y, X), or (T, 3): the cumulative motion in pixels that all cells share.
    notes
        Sentences for the user.
    """

    labels: Pixels
    nodes: pd.DataFrame
    drift: np.ndarray
    notes: list[str]

    def add_track_columns(
        self, cells: pd.DataFrame, pixel_size: Mapping[str, float], frame_interval: float | None
    ) -> pd.DataFrame:
        """Extend the measurements of `labels`. Positions are in the table's `unit`."""
        columns = [*cells, "track_id", "parent_track_id", "repaired"]
        cells = cells.rename(columns={"label": "track_id"}).merge(self.nodes, on=["frame", "track_id"])
        frames = cells["frame"].to_numpy()
        added = {"time": frames * (frame_interval or 1.0), "time_unit": "s" if frame_interval else "frame"}
        for axis, spacing, drift in zip(
            "xyz", get_spacing(pixel_size)[::-1], self.drift.T[::-1], strict=False
        ):
            added[f"position_{axis}"] = cells[axis] * spacing
            added[f"drift_{axis}"] = drift[frames] * spacing
        return cells[columns].assign(**added)


def select_tracked_cells(cells: pd.DataFrame) -> pd.DataFrame:
    """The rows that have a track, in the order of their frames."""
    tracked = cells[cells["track_id"].notna()].astype({"track_id": int, "parent_track_id": int})
    return tracked.sort_values("frame", kind="stable")


def measure_tracks(cells: pd.DataFrame, include_border: bool = False) -> pd.DataFrame:
    """A row for each track of `cells`; docs/reference/measurements.md lists the columns."""
    image_order = {name: index for index, name in enumerate(cells["image"].unique())}
    cells = select_tracked_cells(cells)
    positions = _get_coordinates(cells, "position")
    groups = cells.assign(
        step=_compute_step_lengths(cells, positions),
        corrected_step=_compute_step_lengths(cells, positions - _get_coordinates(cells, "drift")),
        distance=_compute_norms(positions - _group_by_track(cells, positions).transform("first")),
        spindle_index=filter_border_cells(cells, include_border)["spindle_index"],
        repaired=cells["repaired"].astype(bool),
    ).groupby(TRACK_KEYS)
    lifetime = groups["time"].last() - groups["time"].first()
    displacement = groups["distance"].last()
    path_length = groups["step"].sum().where(displacement.notna())
    columns = {
        "parent_track_id": groups["parent_track_id"].first(),
        "start_frame": groups["frame"].first(),
        "end_frame": groups["frame"].last(),
        "frames": groups.size(),
        "repaired_frames": groups["repaired"].sum(),
        "lifetime": lifetime,
        "mean_speed": path_length / lifetime,
        "drift_corrected_speed": groups["corrected_step"].sum(min_count=1) / lifetime,
        "displacement": displacement,
        "path_length": path_length,
        "straightness": (displacement / path_length).clip(upper=1),  # rounding can exceed 1
        "mean_spindle_index": groups["spindle_index"].mean(),
        "unit": groups["unit"].first(),
        "time_unit": groups["time_unit"].first(),
    }
    tracks = _add_lineage_columns(pd.DataFrame(columns).reset_index())
    return tracks.sort_values(
        "image", key=lambda names: names.map(image_order), kind="stable", ignore_index=True
    )


def describe_tracks(tracks: pd.DataFrame) -> str:
    text = (
        f"{format_count(len(tracks), 'track')} with {format_count(int(tracks['divides'].sum()), 'division')} "
        f"and {format_count(int(tracks['repaired_frames'].sum()), 'repaired mask')}."
    )
    speeds = tracks.groupby("image", sort=False)[["mean_speed", "drift_corrected_speed"]].mean()
    is_drifting = speeds["drift_corrected_speed"] < _DRIFT_SPEED_RATIO * speeds["mean_speed"]
    if names := speeds.index[is_drifting].tolist():
        text += (
            f" In {format_name_list(names)}, much of the motion is common to all cells. "
            "If that is the stage's drift, use drift_corrected_speed."
        )
    return text


def _get_coordinates(cells: pd.DataFrame, prefix: str) -> pd.DataFrame:
    """The columns x, y and z. z is 0 for a plane, and NaN for a volume whose spacing is unknown."""
    coordinates = pd.DataFrame({axis: cells.get(f"{prefix}_{axis}", 0.0) for axis in "xyz"})
    if "centroid_z" in cells:
        coordinates.loc[cells["centroid_z"].isna(), "z"] = 0
    return coordinates


def _group_by_track(cells: pd.DataFrame, values: pd.DataFrame) -> "pd.api.typing.DataFrameGroupBy":
    return values.groupby([cells[key] for key in TRACK_KEYS])


def _compute_step_lengths(cells: pd.DataFrame, positions: pd.DataFrame) -> np.ndarray:
    return _compute_norms(_group_by_track(cells, positions).diff())


def _compute_norms(vectors: pd.DataFrame) -> np.ndarray:
    return np.linalg.norm(vectors.to_numpy(float), axis=1)


def _add_lineage_columns(tracks: pd.DataFrame) -> pd.DataFrame:
    ancestry: dict[tuple[str, int], tuple[int, int]] = {}
    for track in tracks.sort_values("start_frame").itertuples():
        lineage_id, generation = ancestry.get((track.image, track.parent_track_id), (track.track_id, -1))
        ancestry[track.image, track.track_id] = (lineage_id, generation + 1)
    keys = list(zip(tracks["image"], tracks["track_id"], strict=True))
    parents = set(zip(tracks["image"], tracks["parent_track_id"], strict=True))
    return tracks.assign(
        lineage_id=[ancestry[key][0] for key in keys],
        generation=[ancestry[key][1] for key in keys],
        divides=[key in parents for key in keys],
    )
