"""How far a cell moves between frames, and how much its size, elongation and orientation change."""

from dataclasses import dataclass

import numpy as np

from napari_fedcell.tracking.cells import Cells, compute_squared_norms
from napari_fedcell.tracking.distributions import StudentT, create_student_t, fit_mean

_MIN_STEP_SCALE_RADII = 0.06
_MIN_MORPHOLOGY_SCALE = 0.03
_GAP_STEP_EXPONENT = 1.5  # between diffusion and straight motion


@dataclass(frozen=True)
class LinkFeatures:
    """The differences between pairs of cells."""

    gaps: np.ndarray
    """The difference of the frames, which is 1 unless the cell was missed."""
    steps: np.ndarray
    axes: np.ndarray
    size_changes: np.ndarray
    shape_squares: np.ndarray
    """The squared change of the elongation, and the rest of the shape's change, which is rotation."""
    is_truncated: np.ndarray
    min_radii: np.ndarray


def measure_links(
    sources: Cells, source_rows: np.ndarray, targets: Cells, target_rows: np.ndarray
) -> LinkFeatures:
    elongation_squares = (targets.elongations[target_rows] - sources.elongations[source_rows]) ** 2
    shape_squares = compute_squared_norms(
        targets.shapes.take(target_rows, 0) - sources.shapes.take(source_rows, 0)
    )
    return LinkFeatures(
        targets.frames[target_rows] - sources.frames[source_rows],
        targets.centroids.take(target_rows, 0) - sources.centroids.take(source_rows, 0),
        sources.major_axes.take(source_rows, 0),
        targets.log_sizes[target_rows] - sources.log_sizes[source_rows],
        np.array([elongation_squares, shape_squares - elongation_squares]),
        sources.is_truncated[source_rows] | targets.is_truncated[target_rows],
        np.minimum(sources.radii[source_rows], targets.radii[target_rows]),
    )


@dataclass(frozen=True)
class LinkModel:
    """The density of a cell's next detection. `velocities` has each link's expected step for one frame."""

    radius: float
    """Of a typical cell."""
    step: StudentT
    """Along the cell's major axis, and across it."""
    growth: float
    morphology: StudentT
    truncated_morphology: StudentT
    """The border of the image changes the size and shape of the cells that cross it."""

    def compute_log_densities(self, links: LinkFeatures, velocities: np.ndarray) -> np.ndarray:
        variances = self._compute_morphology_variances(links)
        squares = _compute_morphology_squares(links, self.growth) / variances
        densities = self.morphology.compute_log_densities(squares)
        densities[links.is_truncated] = self.truncated_morphology.compute_log_densities(
            squares[:, links.is_truncated]
        )
        densities += self.step.compute_log_densities(compute_step_squares(links, velocities))
        densities -= self.morphology.dimensions.sum() / 2 * np.log(variances)
        return densities - _GAP_STEP_EXPONENT * self.step.dimensions.sum() / 2 * np.log(
            np.maximum(links.gaps, 1)
        )

    def fit_links(self, links: LinkFeatures, velocities: np.ndarray, weights: np.ndarray) -> "LinkModel":
        """The posterior estimate, with this model as the prior."""
        interior_weights = weights * ~links.is_truncated
        growth = fit_mean(np.clip(links.size_changes, -0.5, 0.5), interior_weights, self.growth)
        squares = _compute_morphology_squares(links, growth) / self._compute_morphology_variances(links)
        return LinkModel(
            self.radius,
            self.step.fit_scales(
                compute_step_squares(links, velocities), weights, _MIN_STEP_SCALE_RADII * self.radius
            ),
            growth,
            self.morphology.fit_scales(squares, interior_weights, _MIN_MORPHOLOGY_SCALE),
            self.truncated_morphology.fit_scales(
                squares[:, links.is_truncated], weights[links.is_truncated], _MIN_MORPHOLOGY_SCALE
            ),
        )

    def _compute_morphology_variances(self, links: LinkFeatures) -> np.ndarray:
        """The factor on the variance. The less of a cell is inside the field, the more that part changes."""
        border_factors = np.where(links.is_truncated, np.maximum(self.radius / links.min_radii, 1) ** 2, 1)
        return border_factors * np.maximum(links.gaps, 1)


def create_link_prior(ndim: int, radius: float, step_scale: float) -> LinkModel:
    return LinkModel(
        radius,
        create_student_t((step_scale, 1), (step_scale, ndim - 1)),
        0,
        create_student_t((0.12, 1), (0.15, 1), (0.2, 3 * ndim - 5)),
        create_student_t((0.3, 1), (0.25, 1), (0.25, 3 * ndim - 5)),
    )


def compute_step_squares(links: LinkFeatures, velocities: np.ndarray) -> np.ndarray:
    residuals = links.steps - velocities * links.gaps[:, None]
    along = np.einsum("ij,ij->i", residuals, links.axes) ** 2
    return (
        np.array([along, compute_squared_norms(residuals) - along])
        / np.maximum(links.gaps, 1) ** _GAP_STEP_EXPONENT
    )


def _compute_morphology_squares(links: LinkFeatures, growth: float) -> np.ndarray:
    return np.vstack([(links.size_changes - growth * links.gaps) ** 2, links.shape_squares])
