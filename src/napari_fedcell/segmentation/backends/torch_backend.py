"""Segmenting with PyTorch: on CUDA and MPS, and anywhere for architectures without an OpenVINO graph."""

from collections.abc import Callable

import numpy as np
import torch
from torch.nn import functional

from napari_fedcell.models.devices import create_autocast_context, reduce_batch_size, select_device
from napari_fedcell.models.model import Model
from napari_fedcell.segmentation.backends.base import InferenceFunction
from napari_fedcell.segmentation.masks import FLOW_SCALE, FlowIntegrator, integrate_flows


class TorchBackend:
    def __init__(self, model: Model, device: str) -> None:
        self.device = select_device(device)
        self.pixels_per_batch = 0 if self.device.type == "cpu" else 4_000_000
        self.flow_integrator: FlowIntegrator = (
            self.integrate_flows_on_device if self.device.type == "cuda" else integrate_flows
        )
        self._micro_batch_size = 64
        self._architecture = model.info.get_architecture()
        self._network = self._architecture.load_network(model).eval()
        self._network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def select_network(
        self, get_sample: Callable[[], np.ndarray] | None = None, pixel_count: int = 0
    ) -> InferenceFunction:
        return self._run_batch

    def _run_batch(self, tiles: np.ndarray) -> np.ndarray:
        while True:
            size = min(self._micro_batch_size, len(tiles))
            try:
                starts = range(0, len(tiles), size)
                return np.concatenate([self._run_micro_batch(tiles[i : i + size]) for i in starts])
            except RuntimeError as error:
                self._micro_batch_size = reduce_batch_size(size, error)

    def _run_micro_batch(self, tiles: np.ndarray) -> np.ndarray:
        inputs = torch.from_numpy(tiles).to(self.device, memory_format=torch.channels_last)
        with torch.inference_mode(), create_autocast_context(self.device):
            outputs = self._architecture.run_network(self._network, inputs)
            return outputs.float().contiguous().numpy(force=True)

    def integrate_flows_on_device(self, field: np.ndarray, inside: np.ndarray, doublings: int) -> np.ndarray:
        """`masks.integrate_flows` as whole-image operations, if the GPU has the memory for them."""
        try:
            return self._compose_flow_map(field, inside, doublings)
        except torch.OutOfMemoryError:
            return integrate_flows(field, inside, doublings)

    def _compose_flow_map(self, field: np.ndarray, inside: np.ndarray, doublings: int) -> np.ndarray:
        mask = torch.from_numpy(inside).to(self.device)
        steps = torch.from_numpy(field[:2]).to(self.device) * mask / FLOW_SCALE
        axes = [torch.arange(length, device=self.device) for length in inside.shape]
        last = steps.new_tensor(inside.shape)[:, None, None] - 1
        ends = (torch.stack(torch.meshgrid(*axes, indexing="ij")) + steps).clamp(min=0).minimum(last)
        for _ in range(doublings):
            grid = (2 * ends / last.clamp(min=1) - 1).flip(0).permute(1, 2, 0)
            sampled = functional.grid_sample(
                ends[None], grid[None], padding_mode="border", align_corners=True
            )
            ends = sampled[0]
        return ends[:, mask].T.numpy(force=True)
