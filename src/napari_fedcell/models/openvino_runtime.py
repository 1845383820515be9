"""OpenVINO without its telemetry: graph constants and compilation. Import OpenVINO through this module."""

import functools
import os
import sys
import threading
from collections.abc import Callable

import numpy as np

# OpenVINO reports its own import to Intel, unless it finds its telemetry package missing.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino  # noqa: E402
from openvino import Node  # noqa: E402
from openvino import opset13 as opset  # noqa: E402


def create_constant(values: object) -> Node:
    return opset.constant(np.asarray(values, np.float32))


def create_channel_constant(values: np.ndarray) -> Node:
    """A (C,) vector, shaped to broadcast over (N, C, Y, X)."""
    return create_constant(values[None, :, None, None])


def create_int8_kernel(integers: np.ndarray, scales: np.ndarray) -> Node:
    """The pattern by which OpenVINO recognises quantised weights."""
    kernel = opset.convert(opset.constant(integers.astype(np.int8)), np.float32)
    return opset.multiply(kernel, create_constant(scales))


@functools.cache
def _get_core() -> openvino.Core:
    return openvino.Core()


def has_bfloat16() -> bool:
    return "BF16" in _get_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def compile_graph(
    image: Node, outputs: list[Node], *, use_bfloat16: bool
) -> Callable[[np.ndarray], list[np.ndarray]]:
    """A thread-safe function from one tile (C, Y, X) to the values of `outputs`."""
    # Pinned threads would compete for one core when a lab trains and segments at once.
    options = {"INFERENCE_PRECISION_HINT": "bf16" if use_bfloat16 else "f32", "ENABLE_CPU_PINNING": False}
    if thread_count := os.environ.get("OMP_NUM_THREADS"):  # a lab's limit, which PyTorch reads itself
        options["INFERENCE_NUM_THREADS"] = thread_count
    compiled = _get_core().compile_model(openvino.Model(outputs, [image]), "CPU", options)
    request = compiled.create_infer_request()
    lock = threading.Lock()

    def run_tile(tile: np.ndarray) -> list[np.ndarray]:
        with lock:
            return list(request.infer(tile[None], share_inputs=True).values())

    return run_tile
