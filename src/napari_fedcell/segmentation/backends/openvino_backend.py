"""Segmenting on a CPU, in the lowest precision that each image allows."""

import logging
import platform
from collections.abc import Callable
from functools import cached_property

import numpy as np
import safetensors.numpy

from napari_fedcell.models.architectures.base import INPUT_CHANNELS, ActivationStatistics
from napari_fedcell.models.model import Model
from napari_fedcell.models.openvino_runtime import compile_graph, has_bfloat16, opset
from napari_fedcell.segmentation.backends.base import InferenceFunction
from napari_fedcell.segmentation.masks import FlowIntegrator, integrate_flows
from napari_fedcell.utils.cache import get_or_compute

MAX_RELATIVE_ERROR = 0.06
INPUT_SHAPE = [1, INPUT_CHANNELS, -1, -1]

logger = logging.getLogger(__name__)


class OpenVinoBackend:
    pixels_per_batch = 0

    def __init__(self, model: Model) -> None:
        self._model = model
        self._architecture = model.info.get_architecture()
        self._use_bfloat16 = has_bfloat16()
        self.flow_integrator: FlowIntegrator = integrate_flows

    def select_network(
        self, get_sample: Callable[[], np.ndarray] | None = None, pixel_count: int = 0
    ) -> InferenceFunction:
        """The int8 network, if it reproduces the floating-point output on a sample of this image."""
        is_x86 = platform.machine().lower() in ("x86_64", "amd64")
        if (
            get_sample
            and is_x86
            and pixel_count >= self._architecture.get_min_int8_pixel_count(self._model.info)
        ):
            tiles = get_sample()
            if _is_accurate(self._int8_network(tiles), self._float_network(tiles)):
                return self._int8_network
            logger.info("int8 exceeds the relative error %g on this image; using floats", MAX_RELATIVE_ERROR)
        return self._float_network

    @cached_property
    def _float_network(self) -> InferenceFunction:
        """bfloat16, if the processor has it and it is accurate for this model; otherwise float32."""
        float32_network = compile_network(self._model, use_bfloat16=False)
        if self._use_bfloat16:
            bfloat16_network = compile_network(self._model, use_bfloat16=True)
            tiles = self._architecture.create_calibration_tiles(64)[:2]
            if _is_accurate(bfloat16_network(tiles), float32_network(tiles)):
                return bfloat16_network
        return float32_network

    @cached_property
    def _int8_network(self) -> InferenceFunction:
        key = (self._model.digest, self._use_bfloat16)
        statistics = safetensors.numpy.load(get_or_compute("activations", key, self._measure_activations))
        return compile_network(self._model, use_bfloat16=self._use_bfloat16, statistics=statistics)

    def _measure_activations(self) -> bytes:
        """Calibrate on fixed tiles, so that labels never depend on which images came before."""
        image = opset.parameter(INPUT_SHAPE, np.float32)
        inputs = self._architecture.build_openvino_graph(self._model, image, {}).quantisable_inputs
        reductions = (opset.reduce_min, opset.reduce_max, opset.reduce_mean)
        outputs = [
            opset.concat([reduce(node, [2, 3]) for reduce in reductions], 0) for node in inputs.values()
        ]
        run_tile = compile_graph(image, outputs, use_bfloat16=self._use_bfloat16)
        by_tile = map(run_tile, self._architecture.create_calibration_tiles(96))
        statistics = {}
        for name, values in zip(inputs, zip(*by_tile, strict=True), strict=True):
            minima, maxima, means = np.stack(values, 1)
            statistics[name] = np.stack([minima.min(0), maxima.max(0), means.mean(0)])
        return safetensors.numpy.save(statistics)


def compile_network(
    model: Model, *, use_bfloat16: bool, statistics: ActivationStatistics | None = None
) -> InferenceFunction:
    """The network for inputs of any size: in float32 or bfloat16, and with `statistics` in int8."""
    image = opset.parameter(INPUT_SHAPE, np.float32)
    graph = model.info.get_architecture().build_openvino_graph(model, image, statistics or {})
    run_tile = compile_graph(image, [graph.output], use_bfloat16=use_bfloat16)
    return lambda tiles: np.concatenate([run_tile(tile)[0] for tile in tiles])


def _is_accurate(approximate: np.ndarray, reference: np.ndarray) -> bool:
    return bool(np.linalg.norm(approximate - reference) <= MAX_RELATIVE_ERROR * np.linalg.norm(reference))
