"""Optimiser states as safetensors files that carry a checksum."""

import hashlib
import json

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

HEADER_LENGTH_BYTES = 8
FORMAT_VERSION = "1"


def serialise_state(arrays: dict[str, np.ndarray], model_digest: str = "") -> bytes:
    """The checksum covers `model_digest`, so the state of another round is detected too."""
    metadata = {"format_version": FORMAT_VERSION, "sha256": _compute_checksum(arrays, model_digest)}
    return safetensors.numpy.save(arrays, metadata)


def deserialise_state(content: bytes, model_digest: str = "") -> dict[str, np.ndarray]:
    """Raises ValueError if `content` is not what `serialise_state` returned for `model_digest`."""
    try:
        arrays = safetensors.numpy.load(content)
    except SafetensorError as error:
        raise ValueError("it is not a safetensors file") from error
    metadata = _read_metadata(content)
    if (version := metadata.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise ValueError(f"it has format version {version}, which needs a newer napari-fedcell")
    if checksum := metadata.get("sha256"):
        if checksum != _compute_checksum(arrays, model_digest):
            raise ValueError("its contents do not match its SHA-256 checksum")
    elif arrays:  # release 0.1.0 stored no checksum
        _validate_values(list(arrays.values()))
    return arrays


def _validate_values(arrays: list[np.ndarray]) -> None:
    if not all(np.isfinite(array).all() for array in arrays):
        raise ValueError("it contains NaN or infinity")
    if not max(arrays, key=np.size).any():
        raise ValueError("its values are zeroed")


def _read_metadata(content: bytes) -> dict[str, str]:
    """safetensors returns metadata only for a path, not for bytes."""
    header_end = HEADER_LENGTH_BYTES + int.from_bytes(content[:HEADER_LENGTH_BYTES], "little")
    return json.loads(content[HEADER_LENGTH_BYTES:header_end]).get("__metadata__") or {}


def _compute_checksum(arrays: dict[str, np.ndarray], model_digest: str) -> str:
    checksum = hashlib.sha256(model_digest.encode())
    for name, array in sorted(arrays.items()):
        checksum.update(ascii((name, array.dtype.str, array.shape)).encode())
        checksum.update(array.tobytes())
    return checksum.hexdigest()
