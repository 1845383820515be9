"""Which processor PyTorch computes on, and in what precision."""

import torch

from napari_fedcell.errors import FedcellError


def select_device(name: str) -> torch.device:
    """The named device, or for `auto` the fastest that is present."""
    availability = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(device_type for device_type, is_available in availability.items() if is_available)
    if not availability[name]:
        raise FedcellError(
            f"PyTorch finds no '{name}' device on this computer. Use the device 'auto' or 'cpu'."
        )
    return torch.device(name)


def create_autocast_context(device: torch.device) -> torch.autocast:
    """bfloat16 where the hardware computes in it; emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.autocast("cuda", torch.bfloat16, torch.cuda.is_bf16_supported(including_emulation=False))
    return torch.autocast(
        "cpu", torch.bfloat16, device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    )


def reduce_batch_size(size: int, error: RuntimeError) -> int:
    """The batch size to try after a device ran out of memory. Any other error is raised again."""
    if "out of memory" not in str(error):  # MPS has no error class of its own for this
        raise error
    if size == 1:
        raise FedcellError("The GPU has too little free memory. Use the device 'cpu'.") from error
    return size // 2
