"""Cells as moments, from which the union of two cells or a cell between two frames follows without pixels."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class Cells:
    """Parallel arrays with a row for each cell. The unit of length is the shortest side of a voxel."""

    frames: np.ndarray
    sizes: np.ndarray
    """Areas in 2D, volumes in 3D."""
    centroids: np.ndarray
    covariances: np.ndarray
    is_truncated: np.ndarray
    """Whether the cell touches the border of the image."""

    def __len__(self) -> int:
        return len(self.frames)

    @property
    def ndim(self) -> int:
        return self.centroids.shape[1]

    @cached_property
    def log_sizes(self) -> np.ndarray:
        return np.log(self.sizes)

    @cached_property
    def radii(self) -> np.ndarray:
        return compute_equivalent_radii(self.sizes, self.ndim)

    @cached_property
    def _eigensystem(self) -> tuple[np.ndarray, np.ndarray]:
        if self.ndim == 3:
            return np.linalg.eigh(self.covariances)
        # The closed form takes a tenth of LAPACK's time.
        (yy, yx), (_, xx) = np.moveaxis(self.covariances, 0, -1)
        half_difference = np.hypot((yy - xx) / 2, yx)
        values = np.column_stack([(yy + xx) / 2 - half_difference, (yy + xx) / 2 + half_difference])
        angles = np.arctan2(2 * yx, yy - xx) / 2
        sines = np.sin(angles)
        cosines = np.cos(angles)
        return values, np.column_stack([-sines, cosines, cosines, sines]).reshape(-1, 2, 2)

    @cached_property
    def major_axes(self) -> np.ndarray:
        return np.ascontiguousarray(self._eigensystem[1][:, :, -1])

    @cached_property
    def major_radii(self) -> np.ndarray:
        return 2 * np.sqrt(self._eigensystem[0][:, -1])

    @cached_property
    def shapes(self) -> np.ndarray:
        """Vectors whose direction is the cell's orientation, and whose norm in 2D is log(length / width)."""
        values, vectors = self._eigensystem
        shapes = np.zeros((len(self), 3 * self.ndim - 4))
        for axis in range(self.ndim):
            shapes += np.log(values[:, axis, None]) / 2 * encode_orientations(vectors[:, :, axis])
        return shapes

    @cached_property
    def elongations(self) -> np.ndarray:
        return np.sqrt(compute_squared_norms(self.shapes))

    def select_rows(self, rows: np.ndarray | slice) -> "Cells":
        return Cells(*(getattr(self, field.name)[rows] for field in fields(self)))


def compute_equivalent_radii(sizes: np.ndarray, ndim: int) -> np.ndarray:
    """The radius of the disc or ball of each size."""
    return (sizes / (np.pi if ndim == 2 else 4 / 3 * np.pi)) ** (1 / ndim)


def compute_squared_norms(vectors: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i->...", vectors, vectors)


def encode_orientations(directions: np.ndarray) -> np.ndarray:
    """The traceless outer product of each unit vector, as a vector that is equal for opposite directions."""
    y = directions[:, -2]
    x = directions[:, -1]
    components = [y * y - x * x, 2 * y * x]
    if directions.shape[1] == 3:
        z = directions[:, 0]
        components += [2 * z * y, 2 * z * x, (3 * z * z - 1) / np.sqrt(3)]
    return np.column_stack(components)


def concatenate_cells(tables: Sequence[Cells]) -> Cells:
    return Cells(
        *(np.concatenate([getattr(table, field.name) for table in tables]) for field in fields(Cells))
    )


def unite_cells(first: Cells, second: Cells) -> Cells:
    """The moments that each pair of cells would have under one label."""
    sizes = first.sizes + second.sizes
    weights = (second.sizes / sizes)[:, None, None]
    offsets = second.centroids - first.centroids
    covariances = (1 - weights) * first.covariances + weights * second.covariances
    covariances += weights * (1 - weights) * offsets[:, :, None] * offsets[:, None, :]
    centroids = first.centroids + weights[:, 0] * offsets
    return Cells(first.frames, sizes, centroids, covariances, first.is_truncated | second.is_truncated)


def interpolate_cells(first: Cells, second: Cells, fraction: float) -> Cells:
    """The cells at `fraction` of the time from each first detection to the second."""

    def interpolate_values(start: np.ndarray, stop: np.ndarray) -> np.ndarray:
        return start + fraction * (stop - start)

    return Cells(
        np.round(interpolate_values(first.frames, second.frames)).astype(int),
        interpolate_values(first.sizes, second.sizes),
        interpolate_values(first.centroids, second.centroids),
        interpolate_values(first.covariances, second.covariances),
        first.is_truncated | second.is_truncated,
    )
