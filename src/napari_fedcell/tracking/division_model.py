"""Which cells divide, and where their daughters lie with which size and shape."""

from dataclasses import dataclass

import numpy as np

from napari_fedcell.tracking.cells import Cells, compute_squared_norms, encode_orientations
from napari_fedcell.tracking.distributions import StudentT, create_student_t, fit_coefficients, fit_mean
from napari_fedcell.tracking.link_model import LinkModel

_ALIGNMENT_BIN_COUNT = 4
_MIN_SCALE = 0.06


@dataclass(frozen=True)
class DivisionFeatures:
    steps: np.ndarray
    """From the parent to the daughters' common centroid."""
    scalars: np.ndarray
    """Logarithms of the parent's size, and of the daughters' relative total size, ratio and distance."""
    distances: np.ndarray
    alignments: np.ndarray
    """The angle between the parent's major axis and the daughters' offset, in equally probable bins."""
    shape_predictors: np.ndarray
    """The parent's shape, and the orientation of the daughters' offset."""
    mean_shapes: np.ndarray
    shape_difference_squares: np.ndarray


def measure_divisions(
    cells: Cells, parents: np.ndarray, first: np.ndarray, second: np.ndarray
) -> DivisionFeatures:
    sizes = cells.sizes[first] + cells.sizes[second]
    offsets = cells.centroids[second] - cells.centroids[first]
    centroids = cells.centroids[first] + offsets * (cells.sizes[second] / sizes)[:, None]
    distances = np.maximum(np.sqrt(compute_squared_norms(offsets)), 1)
    directions = offsets / distances[:, None]
    cosines = np.minimum(np.abs(np.einsum("ij,ij->i", directions, cells.major_axes[parents])), 1)
    quantiles = np.arccos(cosines) * 2 / np.pi if cells.ndim == 2 else 1 - cosines
    scalars = [
        cells.log_sizes[parents],
        np.log(sizes) - cells.log_sizes[parents],
        cells.log_sizes[first] - cells.log_sizes[second],
        np.log(distances / cells.major_radii[parents]),
    ]
    return DivisionFeatures(
        centroids - cells.centroids[parents],
        np.array(scalars),
        distances,
        np.minimum(quantiles * _ALIGNMENT_BIN_COUNT, _ALIGNMENT_BIN_COUNT - 1).astype(int),
        np.array([cells.shapes[parents], encode_orientations(directions)]),
        (cells.shapes[first] + cells.shapes[second]) / 2,
        compute_squared_norms(cells.shapes[first] - cells.shapes[second]),
    )


@dataclass(frozen=True)
class DivisionModel:
    """The joint density of a dividing cell's size and of its two daughters."""

    step: StudentT
    means: np.ndarray
    scalars: tuple[StudentT, ...]
    alignment_probabilities: np.ndarray
    shape_coefficients: np.ndarray
    shape: StudentT

    def compute_log_densities(self, divisions: DivisionFeatures, velocities: np.ndarray) -> np.ndarray:
        ndim = velocities.shape[1]
        densities = self.step.compute_log_densities(compute_squared_norms(divisions.steps - velocities)[None])
        for distribution, values, mean in zip(self.scalars, divisions.scalars, self.means, strict=True):
            densities += distribution.compute_log_densities((values[None] - mean) ** 2)
        densities += self.shape.compute_log_densities(
            _compute_shape_squares(divisions, self.shape_coefficients)
        )
        densities += np.log(_ALIGNMENT_BIN_COUNT * self.alignment_probabilities)[divisions.alignments]
        # From polar coordinates of the offset, on half a sphere since the daughters have no order.
        return densities - ndim * np.log(divisions.distances) - np.log((ndim - 1) * np.pi)

    def fit_divisions(
        self, divisions: DivisionFeatures, velocities: np.ndarray, weights: np.ndarray
    ) -> "DivisionModel":
        """The posterior estimate, with this model as the prior."""
        means = np.array(
            [
                fit_mean(values, weights, mean)
                for values, mean in zip(divisions.scalars, self.means, strict=True)
            ]
        )
        means[2] = 0  # the daughters have no order
        scalars = tuple(
            distribution.fit_scales((values[None] - mean) ** 2, weights, _MIN_SCALE)
            for distribution, values, mean in zip(self.scalars, divisions.scalars, means, strict=True)
        )
        counts = np.bincount(divisions.alignments, weights, _ALIGNMENT_BIN_COUNT)
        counts = counts + (4 + counts.sum() / 20) * self.alignment_probabilities
        shape_residuals = divisions.mean_shapes - np.tensordot(
            self.shape_coefficients, divisions.shape_predictors, 1
        )
        coefficients = self.shape_coefficients + fit_coefficients(
            divisions.shape_predictors, shape_residuals, weights, 2
        )
        step_squares = compute_squared_norms(divisions.steps - velocities)[None]
        return DivisionModel(
            self.step.fit_scales(step_squares, weights, self.step.scales[0] / 2),
            means,
            scalars,
            counts / counts.sum(),
            coefficients,
            self.shape.fit_scales(_compute_shape_squares(divisions, coefficients), weights, _MIN_SCALE),
        )


def create_division_prior(
    links: LinkModel, mean_log_size: float, log_size_scale: float, *, is_rod: bool
) -> DivisionModel:
    """Daughters of similar size that share the parent's area. Those of a rod lie along its major axis."""
    ndim = int(links.step.dimensions.sum())
    return DivisionModel(
        create_student_t((np.hypot(links.step.scales.max(), 0.25 * links.radius), ndim)),
        np.array([mean_log_size + 0.1, links.growth, 0, 0.3]),
        tuple(create_student_t((scale, 1)) for scale in (log_size_scale, 0.2, 0.2, 0.3)),
        np.array([0.6, 0.2, 0.1, 0.1]) if is_rod else np.full(_ALIGNMENT_BIN_COUNT, 1 / _ALIGNMENT_BIN_COUNT),
        np.array([0.5, 0.2 * is_rod]),
        create_student_t((0.3, 3 * ndim - 4), (0.35, 3 * ndim - 4)),
    )


def _compute_shape_squares(divisions: DivisionFeatures, coefficients: np.ndarray) -> np.ndarray:
    residuals = divisions.mean_shapes - np.tensordot(coefficients, divisions.shape_predictors, 1)
    return np.array([compute_squared_norms(residuals), divisions.shape_difference_squares])
