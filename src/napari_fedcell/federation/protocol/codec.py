"""The wire format of a `ModelUpdate`."""

from dataclasses import dataclass

import numpy as np

from napari_fedcell.federation.protocol.plan import FederationPlan
from napari_fedcell.federation.protocol.updates import (
    VALUES_PER_ROW,
    ModelUpdate,
    ParameterLayout,
    UpdateEncoding,
)
from napari_fedcell.models.model import Weights


@dataclass(frozen=True)
class UpdateCodec:
    """Converts updates of one network to bytes and back, unmasked.

    The bytes have no header. They are the arrays `statistics`, `scales`, `codes` and `sensitivity_codes` of
    the `ModelUpdate`, concatenated in C order.

    Parameters
    ----------
    layout : ParameterLayout
        The network's layout, which determines every array's shape.
    encoding : {"int8", "float32"}
        The data type of `codes`.
    has_sensitivities : bool
        Whether `sensitivity_codes` is included.
    """

    layout: ParameterLayout
    encoding: UpdateEncoding
    has_sensitivities: bool = False

    @property
    def encoded_size(self) -> int:
        """The size of every encoded update, in bytes."""
        return self.layout.get_encoded_size(self.encoding, self.has_sensitivities)

    def encode_update(self, update: ModelUpdate) -> bytes:
        """Return `update` as `encoded_size` bytes."""
        arrays = (update.statistics, update.scales, update.codes, update.sensitivity_codes)
        return b"".join(array.data for array in arrays)

    def decode_update(self, content: bytes) -> ModelUpdate:
        """Return an update whose arrays are read-only views of `content`.

        Raises
        ------
        ValueError
            If the length of `content` is not `encoded_size`.
        """
        if len(content) != self.encoded_size:
            raise ValueError(f"{len(content):,} bytes instead of the expected {self.encoded_size:,}")
        row_count = self.layout.row_count
        floats = np.frombuffer(content, np.float32, self.layout.statistic_count + row_count)
        statistics, scales = np.split(floats, [self.layout.statistic_count])
        codes = np.frombuffer(content, self.encoding, row_count * VALUES_PER_ROW, floats.nbytes)
        sensitivity_codes = np.frombuffer(content, np.uint8, offset=floats.nbytes + codes.nbytes)
        return ModelUpdate(
            statistics,
            scales[:, None],
            codes.reshape(row_count, VALUES_PER_ROW),
            sensitivity_codes.reshape(row_count, -1),
        )


def create_upload_codec(plan: FederationPlan, weights: Weights) -> UpdateCodec:
    """The codec of a client's update to the server."""
    return UpdateCodec(ParameterLayout(weights), plan.encoding, plan.strategy.needs_sensitivity)


def create_broadcast_codec(plan: FederationPlan, weights: Weights) -> UpdateCodec:
    """The codec of the server's step to the clients."""
    return UpdateCodec(ParameterLayout(weights), plan.encoding)
