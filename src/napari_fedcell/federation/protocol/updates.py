"""A model update: the parameters' deltas as one table, quantised by row.

Both directions carry deltas and not weights, because deltas tolerate 8-bit quantisation.
The server applies exactly the bytes that it sends, so every client rebuilds the global model bit for bit.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np
from pydantic import Field

from napari_fedcell.models.model import Weights, is_running_statistic
from napari_fedcell.utils.storage import Settings

UpdateEncoding = Literal["int8", "float32"]
VALUES_PER_ROW = 256  # values with a common scale
ROWS_PER_BLOCK = 256  # a block fits the CPU cache
SENSITIVITY_GROUP_SIZE = 8  # values with a common sensitivity
SENSITIVITY_CODEBOOK = np.exp2(-np.arange(256, dtype=np.float32) / 8)  # indexed by code
FLOAT32_BYTES = 4


class ParameterLayout:
    """Maps named weights to a parameter table (rows, `VALUES_PER_ROW`) and a vector of running statistics."""

    def __init__(self, weights: Weights) -> None:
        shapes = {name: weights[name].shape for name in sorted(weights)}
        self._parameters = {name: shape for name, shape in shapes.items() if not is_running_statistic(name)}
        self._statistics = {name: shape for name, shape in shapes.items() if is_running_statistic(name)}
        self.row_count = math.ceil(sum(map(math.prod, self._parameters.values())) / VALUES_PER_ROW)
        self.statistic_count = sum(map(math.prod, self._statistics.values()))

    def flatten_parameters(self, weights: Weights) -> np.ndarray:
        vector = _concatenate_weights(weights, self._parameters, self.row_count * VALUES_PER_ROW)
        return vector.reshape(self.row_count, VALUES_PER_ROW)

    def flatten_statistics(self, weights: Weights) -> np.ndarray:
        return _concatenate_weights(weights, self._statistics, self.statistic_count)

    def unflatten_weights(self, parameters: np.ndarray, statistics: np.ndarray) -> Weights:
        views = _split_vector(parameters.ravel(), self._parameters)
        views |= _split_vector(statistics, self._statistics)
        return dict(sorted(views.items()))

    def has_negative_variance(self, statistics: np.ndarray) -> bool:
        views = _split_vector(statistics, self._statistics)
        return any((view < 0).any() for name, view in views.items() if name.endswith(".running_var"))

    def get_encoded_size(self, encoding: UpdateEncoding, has_sensitivities: bool = False) -> int:
        row_bytes = FLOAT32_BYTES + VALUES_PER_ROW * np.dtype(encoding).itemsize
        if has_sensitivities:
            row_bytes += VALUES_PER_ROW // SENSITIVITY_GROUP_SIZE
        return FLOAT32_BYTES * self.statistic_count + self.row_count * row_bytes


def _split_vector(vector: np.ndarray, shapes: dict[str, tuple[int, ...]]) -> Weights:
    views = {}
    start = 0
    for name, shape in shapes.items():
        end = start + math.prod(shape)
        views[name] = vector[start:end].reshape(shape)
        start = end
    return views


def _concatenate_weights(weights: Weights, shapes: dict[str, tuple[int, ...]], size: int) -> np.ndarray:
    vector = np.zeros(size, np.float32)
    for name, view in _split_vector(vector, shapes).items():
        view[...] = weights[name]
    return vector


def iter_row_blocks(row_count: int) -> Iterator[slice]:
    return (slice(start, start + ROWS_PER_BLOCK) for start in range(0, row_count, ROWS_PER_BLOCK))


class UpdateSummary(Settings):
    """The scalars by which an update is screened. Under secure aggregation, the server sees no others."""

    norm: float = Field(ge=0)
    """Before clipping."""
    max_delta: float = Field(ge=0)
    """The largest absolute delta, after clipping."""
    squared_gradient_norm: float = Field(ge=0)
    has_negative_variance: bool


@dataclass(frozen=True, eq=False)
class ModelUpdate:
    """The parameter deltas, `codes * scales`, and the new running statistics.

    Attributes
    ----------
    statistics : ndarray of float32, shape (statistics,)
        Absolute values, not deltas.
    scales : ndarray of float32, shape (rows, 1)
    codes : ndarray of int8 or float32, shape (rows, 256)
    sensitivity_codes : ndarray of uint8, shape (rows, 32), or empty
        The RMS gradient of each group of 8 parameters, as an index into `SENSITIVITY_CODEBOOK`.
    """

    statistics: np.ndarray
    scales: np.ndarray
    codes: np.ndarray
    sensitivity_codes: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint8))

    @classmethod
    def from_deltas(cls, deltas: np.ndarray, statistics: np.ndarray, encoding: UpdateEncoding) -> Self:
        scales = np.ones((len(deltas), 1), np.float32)
        if encoding == "float32":
            return cls(statistics, scales, deltas)
        codes = np.empty(deltas.shape, np.int8)
        with np.errstate(invalid="ignore"):  # a NaN propagates to its row's scale, where it is detected
            for rows in iter_row_blocks(len(deltas)):
                scales[rows] = np.abs(deltas[rows]).max(1, keepdims=True) / 127
                codes[rows] = np.rint(deltas[rows] / np.maximum(scales[rows], 1e-30))
        return cls(statistics, scales, codes)

    @classmethod
    def from_weights(cls, before: Weights, after: Weights, encoding: UpdateEncoding) -> Self:
        layout = ParameterLayout(before)
        deltas = layout.flatten_parameters(after)
        deltas -= layout.flatten_parameters(before)
        return cls.from_deltas(deltas, layout.flatten_statistics(after), encoding)

    def attach_sensitivities(self, weights: Weights, squared_gradients: Weights) -> Self:
        squares = {name: squared_gradients.get(name, np.zeros(())) for name in weights}
        table = ParameterLayout(weights).flatten_parameters(squares)
        group_means = table.reshape(len(self.codes), -1, SENSITIVITY_GROUP_SIZE).mean(2)
        codes = np.rint(-4 * np.log2(group_means.clip(SENSITIVITY_CODEBOOK[-1] ** 2, 1))).astype(np.uint8)
        return replace(self, sensitivity_codes=codes)

    def decode_sensitivities(self, rows: slice) -> np.ndarray:
        return SENSITIVITY_CODEBOOK[self.sensitivity_codes[rows]]

    def decode_deltas(self, rows: slice) -> np.ndarray:
        return self.codes[rows] * self.scales[rows]

    def compute_norm(self) -> float:
        """The L2 norm of the deltas; not finite if any delta is not."""
        with np.errstate(all="ignore"):
            blocks = (self.decode_deltas(rows).ravel() for rows in iter_row_blocks(len(self.codes)))
            return math.sqrt(sum(float(block @ block) for block in blocks))

    def compute_max_delta(self) -> float:
        return float((np.abs(self.codes).max(1, keepdims=True) * np.abs(self.scales)).max())

    def clip_and_summarise(self, layout: ParameterLayout, max_rms_delta: float) -> tuple[Self, UpdateSummary]:
        """Limit the RMS of the deltas to `max_rms_delta`. Raises ValueError for NaN or infinity."""
        norm = self.compute_norm()
        if not (math.isfinite(norm) and np.isfinite(self.statistics).all()):
            raise ValueError("it contains NaN or infinity")
        max_norm = max_rms_delta * math.sqrt(self.codes.size)
        update = replace(self, scales=self.scales * (max_norm / norm)) if norm > max_norm else self
        squared_sensitivities = np.square(self.decode_sensitivities(slice(None)))
        return update, UpdateSummary(
            norm=norm,
            max_delta=update.compute_max_delta(),
            squared_gradient_norm=SENSITIVITY_GROUP_SIZE * float(squared_sensitivities.sum()),
            has_negative_variance=layout.has_negative_variance(self.statistics),
        )

    def apply_to_weights(self, weights: Weights) -> Weights:
        layout = ParameterLayout(weights)
        parameters = layout.flatten_parameters(weights)
        for rows in iter_row_blocks(layout.row_count):
            parameters[rows] += self.decode_deltas(rows)
        return layout.unflatten_weights(parameters, self.statistics.copy())
