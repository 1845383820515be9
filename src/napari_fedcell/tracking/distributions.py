"""Heavy-tailed distributions and rates, fitted to weighted samples with a prior for short sequences."""

import math
from dataclasses import dataclass, replace

import numpy as np

PRIOR_SAMPLE_COUNT = 4
_DEGREES_OF_FREEDOM = 3
_RATE_PRIOR_SAMPLE_COUNT = 30
_MIN_RATE = 1e-4


@dataclass(frozen=True)
class StudentT:
    """A centred multivariate t distribution. Group `i` has `dimensions[i]` components of scale `scales[i]`.

    Samples are given as `squares`, with a row for each group that holds its squared norms.
    """

    scales: np.ndarray
    dimensions: np.ndarray

    def compute_squared_distances(self, squares: np.ndarray) -> np.ndarray:
        return self.scales**-2.0 @ squares

    def compute_log_densities(self, squares: np.ndarray) -> np.ndarray:
        dimension = self.dimensions.sum()
        exponent = (_DEGREES_OF_FREEDOM + dimension) / 2
        constant = math.lgamma(exponent) - math.lgamma(_DEGREES_OF_FREEDOM / 2)
        constant -= dimension / 2 * math.log(_DEGREES_OF_FREEDOM * math.pi) + self.dimensions @ np.log(
            self.scales
        )
        return constant - exponent * np.log1p(self.compute_squared_distances(squares) / _DEGREES_OF_FREEDOM)

    def fit_scales(self, squares: np.ndarray, weights: np.ndarray, min_scale: float) -> "StudentT":
        """The posterior estimate, with this distribution as the prior."""
        fitted = self
        prior_sums = PRIOR_SAMPLE_COUNT * self.scales**2
        for _ in range(6):
            distances = fitted.compute_squared_distances(squares)
            robust_weights = (
                weights * (_DEGREES_OF_FREEDOM + self.dimensions.sum()) / (_DEGREES_OF_FREEDOM + distances)
            )
            sums = squares @ robust_weights / self.dimensions + prior_sums
            scales = np.sqrt(sums / (robust_weights.sum() + PRIOR_SAMPLE_COUNT))
            fitted = replace(self, scales=np.maximum(scales, min_scale))
        return fitted


def create_student_t(*groups: tuple[float, int]) -> StudentT:
    """A distribution from the (scale, dimension) of each group."""
    scales, dimensions = np.array(groups, float).T
    return StudentT(scales, dimensions)


def fit_mean(values: np.ndarray, weights: np.ndarray, prior: float) -> float:
    return float((values @ weights + PRIOR_SAMPLE_COUNT * prior) / (weights.sum() + PRIOR_SAMPLE_COUNT))


def fit_coefficients(
    predictors: np.ndarray, values: np.ndarray, weights: np.ndarray, penalty: float
) -> np.ndarray:
    """Ridge regression of the vectors `values` on the vectors in each `predictors[i]`."""
    weighted = (predictors * weights[:, None]).reshape(len(predictors), -1)
    gram = weighted @ predictors.reshape(len(predictors), -1).T
    return np.linalg.solve(gram + penalty * np.eye(len(gram)), weighted @ values.ravel())


def fit_log_rate(event_count: float, trial_count: float, prior: float) -> float:
    rate = (event_count + _RATE_PRIOR_SAMPLE_COUNT * prior) / (trial_count + _RATE_PRIOR_SAMPLE_COUNT)
    return math.log(max(rate, _MIN_RATE))
