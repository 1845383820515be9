"""Cellpose 3's U-Net as an `Architecture`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from napari_fedcell.errors import InvalidContentError
from napari_fedcell.models.architectures.base import ActivationStatistics, Architecture, OpenVinoGraph
from napari_fedcell.models.architectures.cellpose_unet.layout import STANDARD_WIDTHS, get_weight_shapes

if TYPE_CHECKING:
    from openvino import Node
    from torch import nn

    from napari_fedcell.models.model import Model, ModelInfo

MAX_WIDTH = 512


class CellposeUNet(Architecture):
    name = "cellpose-unet"
    description = "a Cellpose residual U-Net"
    has_openvino_graph = True

    def build_network(self, info: ModelInfo) -> nn.Module:
        from napari_fedcell.models.architectures.cellpose_unet.torch_network import UNet

        return UNet(info.widths)

    def validate_weights(self, model: Model, source: object) -> None:
        shapes = {name: array.shape for name, array in model.weights.items()}
        if len(model.info.widths) != len(STANDARD_WIDTHS) or shapes != get_weight_shapes(model.info.widths):
            raise InvalidContentError(
                f"{source} is not a two-channel Cellpose U-Net for 2D segmentation: its layers differ."
            )

    def is_size_supported(self, info: ModelInfo) -> bool:
        return len(info.widths) == len(STANDARD_WIDTHS) and max(info.widths) <= MAX_WIDTH

    def estimate_activation_size(self, info: ModelInfo, crop_size: int) -> int:
        return info.widths[0] * crop_size**2

    def is_cellpose3_compatible(self, info: ModelInfo) -> bool:
        return all(width <= limit for width, limit in zip(info.widths, STANDARD_WIDTHS, strict=True))

    def is_cellpose3_checkpoint(self, info: ModelInfo) -> bool:
        return [step.kind for step in info.lineage] == ["imported"]

    def build_openvino_graph(
        self, model: Model, image: Node, statistics: ActivationStatistics
    ) -> OpenVinoGraph:
        from napari_fedcell.models.architectures.cellpose_unet.openvino_graph import build_graph

        return build_graph(model.weights, model.info.widths, image, statistics)

    def create_calibration_tiles(self, size: int) -> np.ndarray:
        """Bright, dark and haloed blobs, with and without nuclei."""
        import cv2

        rng = np.random.default_rng(0)

        def draw_noise(sigma: float) -> np.ndarray:
            field = cv2.GaussianBlur(rng.standard_normal((size, size), np.float32), (0, 0), sigma)
            return field / field.std()

        tiles = np.zeros((6, 2, size, size), np.float32)
        for index, tile in enumerate(tiles):
            field = draw_noise(5 + index // 3 * 2)
            blobs = cv2.GaussianBlur((field > 0.4).astype(np.float32), (0, 0), 1)
            body = blobs * (1 + 0.2 * draw_noise(1.5))
            halo = cv2.GaussianBlur(blobs, (0, 0), 3) - body
            tile[0] = (1.3 * body, 1 - body, 0.5 + 1.5 * halo)[index % 3] + 0.04 * draw_noise(0.5)
            tile[1] = (field > 1.1) * (index // 3)
        tiles[:, :, :4] = tiles[:, :, :, :4] = 0
        return tiles

    def get_min_int8_pixel_count(self, info: ModelInfo) -> float:
        return 50_000 * (STANDARD_WIDTHS[0] / info.widths[0]) ** 2
