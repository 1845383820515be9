"""The ConvNeXt U-Net as an `Architecture`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from napari_fedcell.errors import InvalidContentError
from napari_fedcell.models.architectures.base import ActivationStatistics, Architecture, OpenVinoGraph
from napari_fedcell.models.architectures.convnext_unet.layout import (
    OUTPUT_CHANNELS,
    SHAPES_DIGEST,
    compute_shapes_digest,
)

if TYPE_CHECKING:
    from openvino import Node
    from torch import nn

    from napari_fedcell.models.model import Model, ModelInfo

CALIBRATION_TILE_COUNT = 40


class ConvNextArchitecture(Architecture):
    name = "convnext-unet"
    description = "a flow-predicting ConvNeXt U-Net"
    output_channel_count = OUTPUT_CHANNELS
    size_multiple = 16
    has_openvino_graph = True

    def build_network(self, info: ModelInfo) -> nn.Module:
        from napari_fedcell.models.architectures.convnext_unet.torch_network import ConvNextUNet

        return ConvNextUNet()

    def validate_weights(self, model: Model, source: object) -> None:
        if compute_shapes_digest(model.weights) != SHAPES_DIGEST:
            raise InvalidContentError(f"{source} is not a '{self.name}' model: its layers differ.")

    def get_learning_rate_factor(self, parameter_name: str) -> float:
        # On a CPU, the gradients of the depthwise kernels would take 30% of a step.
        if "conv_dw" in parameter_name or parameter_name.startswith(("stem", "stages.0")):
            return 0.0
        return 0.15 if parameter_name.startswith("stages") else 0.5

    def is_trained_privately(self, parameter_name: str) -> bool:
        """The decoder's biases and normalisation, on whose gradients different images agree best."""
        is_in_decoder = parameter_name.startswith(("bottleneck", "decoder", "head"))
        return is_in_decoder and ("norm" in parameter_name or parameter_name.endswith(".bias"))

    def build_openvino_graph(
        self, model: Model, image: Node, statistics: ActivationStatistics
    ) -> OpenVinoGraph:
        from napari_fedcell.models.architectures.convnext_unet.openvino_graph import GraphBuilder

        return GraphBuilder(model.weights, statistics).build_graph(image)

    def create_calibration_tiles(self, size: int) -> np.ndarray:
        """Blobs and monolayers of several sizes, as bright, dark, haloed and relief objects, with noise."""
        import cv2

        rng = np.random.default_rng(0)

        def blur_image(image: np.ndarray, sigma: float) -> np.ndarray:
            return cv2.GaussianBlur(image.astype(np.float32), (0, 0), sigma)

        def draw_noise(min_sigma: float, max_sigma: float) -> np.ndarray:
            field = blur_image(rng.standard_normal((size, size)), rng.uniform(min_sigma, max_sigma))
            return field / field.std()

        tiles = np.zeros((CALIBRATION_TILE_COUNT, 2, size, size), np.float32)
        for index, tile in enumerate(tiles):
            field = draw_noise(2.5, 8)
            threshold = rng.uniform(-0.3, 1)
            mask = field > threshold if index % 4 else np.abs(field) > rng.uniform(0.1, 0.4)
            body = blur_image(mask, rng.uniform(0.6, 2)) * (1 + rng.uniform(0, 0.4) * draw_noise(1, 8))
            contrasts = (body, -body, blur_image(mask, 3) - body, np.gradient(body, axis=index % 2), -body)
            image = contrasts[index % len(contrasts)]
            image = image / image.std() + rng.uniform(0, 0.8) ** 2 * draw_noise(0.3, 1.2)
            low, high = np.percentile(image, (1, 99))
            tile[0] = (image - low) / (high - low) * rng.uniform(0.8, 1.6)
            if index % 3 == 0:
                tile[1] = blur_image(field > threshold + 0.7, 1)
        tiles[:, :, :8] = tiles[:, :, :, -8:] = 0
        return tiles

    def get_min_int8_pixel_count(self, info: ModelInfo) -> float:
        return 150_000
