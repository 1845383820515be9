"""Updates as integer vectors whose modular sum gives the aggregate.

Each client multiplies by its weight before it rounds. The sum is then a weighted mean, which needs no more
bits for 200 clients than for 3. Sensitivities span too many orders of magnitude for 16 bits, so a first,
small sum gives each row a common scale.
"""

import numpy as np

from napari_fedcell.federation.privacy.masking import Vector
from napari_fedcell.federation.protocol.codec import create_upload_codec
from napari_fedcell.federation.protocol.plan import FederationPlan
from napari_fedcell.federation.protocol.secure_messages import KeysRequest, Summand
from napari_fedcell.federation.protocol.updates import (
    SENSITIVITY_GROUP_SIZE,
    VALUES_PER_ROW,
    ModelUpdate,
    iter_row_blocks,
)
from napari_fedcell.models.model import Weights

GROUPS_PER_ROW = VALUES_PER_ROW // SENSITIVITY_GROUP_SIZE
ROW_SCALE_UNIT = 2.0**-31  # sensitivities are at most 1
STATISTIC_UNIT = 2.0**-32
MIN_RELATIVE_SENSITIVITY = 2.0**-8
"""Of the row's scale. Below it, dividing by the summed sensitivity would amplify the rounding error."""
RANGE_FRACTION = 0.99  # allows for `MIN_RELATIVE_SENSITIVITY` and for float32 errors


class FixedPointCodec:
    """Converts between a `ModelUpdate` and the vector that `request` asks for.

    A vector of `Summand.UPDATE` has a check word, running statistics, deltas and sensitivities. One of
    `Summand.ROW_SCALES` has a check word and the row scales. The check word is 0 unless masks remain.
    """

    def __init__(self, plan: FederationPlan, weights: Weights, request: KeysRequest) -> None:
        self._request = request
        self._upload_codec = create_upload_codec(plan, weights)
        self._segments = list_segments(plan, weights, request.summand)
        client_weights = np.ones(len(request.client_keys))
        if request.sample_counts:
            client_weights = plan.strategy.compute_client_weights(np.array(request.sample_counts))
        self.client_weights = client_weights / client_weights.sum()
        self._max_delta = max(request.max_delta, 1e-20)
        # Each client's rounding can add up to 2.
        max_integer = np.iinfo(self._segments[-1][0]).max // 2
        self._max_code = RANGE_FRACTION * max_integer - 2 * len(client_weights)

    def create_vector(self) -> Vector:
        return [np.zeros(count, dtype) for dtype, count in self._segments]

    def parse_vector(self, content: bytes) -> Vector:
        """Return read-only views of `content`. Raises ValueError if its length is wrong."""
        offsets = np.cumsum([0, *(dtype.itemsize * count for dtype, count in self._segments)])
        if len(content) != offsets[-1]:
            raise ValueError(f"{len(content):,} bytes instead of the expected {offsets[-1]:,}")
        return [
            np.frombuffer(content, dtype, count, offset)
            for (dtype, count), offset in zip(self._segments, offsets[:-1], strict=True)
        ]

    def encode_update(self, update: ModelUpdate, client: int, seed: int) -> Vector:
        """Rounding is stochastic, so unbiased. It depends on `seed` alone, so a retry gives the same sum."""
        vector = self.create_vector()
        weight = float(self.client_weights[client])
        if self._request.summand == Summand.ROW_SCALES:
            row_maxima = update.decode_sensitivities(slice(None)).max(1)
            vector[1][:] = np.ceil(row_maxima * (weight / ROW_SCALE_UNIT))
            return vector
        _, statistics, deltas, sensitivities = vector
        if len(statistics):
            statistics.view(np.int64)[:] = np.rint(update.statistics.astype(float) * weight / STATISTIC_UNIT)
        deltas = _view_as_signed(deltas).reshape(-1, VALUES_PER_ROW)
        sensitivities = sensitivities.reshape(-1, GROUPS_PER_ROW)
        rng = np.random.default_rng(seed)
        for rows in iter_row_blocks(len(deltas)):
            values = update.decode_deltas(rows)
            if self._upload_codec.has_sensitivities:
                codes = self._encode_sensitivities(update, rows, weight)
                sensitivities[rows] = codes
                values *= (codes / (2 * self._max_delta)).repeat(SENSITIVITY_GROUP_SIZE, 1)
            else:
                values *= weight * self._max_code / self._max_delta
            values += rng.random(values.shape, np.float32)
            deltas[rows] = np.floor(values, out=values)
        return vector

    def decode_sum(self, vector: Vector, clients: set[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return the deltas and statistics of the aggregate of `clients`. Frozen statistics are empty."""
        _, statistics, codes, sensitivities = vector
        total_weight = float(self.client_weights[sorted(clients)].sum())
        deltas = _view_as_signed(codes).astype(np.float32)
        if self._upload_codec.has_sensitivities:
            groups = deltas.reshape(-1, SENSITIVITY_GROUP_SIZE)
            groups *= (2 * self._max_delta / sensitivities.clip(1).astype(np.float32))[:, None]
        else:
            deltas *= self._max_delta / (self._max_code * total_weight)
        mean_statistics = statistics.view(np.int64) * (STATISTIC_UNIT / total_weight)
        return deltas.reshape(-1, VALUES_PER_ROW), mean_statistics.astype(np.float32)

    def _encode_sensitivities(self, update: ModelUpdate, rows: slice, weight: float) -> np.ndarray:
        row_scales = np.frombuffer(self._request.row_scales, "<u4")[rows].clip(1).astype(np.float32)
        relative = update.decode_sensitivities(rows) / (row_scales[:, None] * ROW_SCALE_UNIT)
        fractions = (weight * relative.clip(MIN_RELATIVE_SENSITIVITY)).clip(max=1)
        return np.ceil(2 * self._max_code * fractions)


def list_segments(plan: FederationPlan, weights: Weights, summand: Summand) -> list[tuple[np.dtype, int]]:
    """The data type and length of each array of a vector."""
    codec = create_upload_codec(plan, weights)
    row_count = codec.layout.row_count
    check_word = (np.dtype("<u8"), 1)
    if summand == Summand.ROW_SCALES:
        return [check_word, (np.dtype("<u4"), row_count)]
    statistic_count = 0 if plan.create_train_settings().freeze_statistics else codec.layout.statistic_count
    dtype = np.dtype("<u2" if plan.encoding == "int8" else "<u4")
    return [
        check_word,
        (np.dtype("<u8"), statistic_count),
        (dtype, row_count * VALUES_PER_ROW),
        (dtype, row_count * GROUPS_PER_ROW if codec.has_sensitivities else 0),
    ]


def _view_as_signed(array: np.ndarray) -> np.ndarray:
    return array.view(f"<i{array.itemsize}")
