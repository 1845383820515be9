"""Choosing the inference runtime for a model and a device."""

import shutil
import sys
from contextlib import suppress

from napari_fedcell.models.model import Model
from napari_fedcell.segmentation.backends.base import InferenceBackend


def select_backend(model: Model, device: str) -> InferenceBackend:
    """OpenVINO on a CPU if the architecture has a graph for it, and PyTorch otherwise."""
    if model.info.get_architecture().has_openvino_graph and not _is_gpu_selected(device):
        with suppress(ImportError):  # OpenVINO has no wheel for some platforms
            from napari_fedcell.segmentation.backends.openvino_backend import OpenVinoBackend

            return OpenVinoBackend(model)
    from napari_fedcell.segmentation.backends.torch_backend import TorchBackend

    return TorchBackend(model, device)


def _is_gpu_selected(device: str) -> bool:
    # Importing PyTorch takes seconds, so it is queried only where a GPU driver may exist.
    if device == "cpu" or (device == "auto" and sys.platform != "darwin" and not shutil.which("nvidia-smi")):
        return False
    try:
        from napari_fedcell.models.devices import select_device
    except OSError:  # on Windows, PyTorch's libraries may not load after Qt's
        if device != "auto":
            raise
        return False
    return select_device(device).type != "cpu"
