"""The cryptographic primitives of a secure sum: key derivation, masks, and secret sharing."""

from collections.abc import Sequence

import numpy as np
from Crypto.Protocol.SecretSharing import Shamir
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from napari_fedcell.federation.protocol.secure_messages import KEY_BYTES

CHUNK_BYTES = 1 << 17  # fits the CPU cache

Vector = Sequence[np.ndarray]
"""One-dimensional arrays of unsigned integers. Each is summed modulo the range of its data type."""


def derive_key(secret: bytes, purpose: str) -> bytes:
    info = f"napari-fedcell secure sum: {purpose}".encode()
    return HKDF(hashes.SHA256(), KEY_BYTES, salt=None, info=info).derive(secret)


def derive_mask_key(seed: bytes) -> X25519PrivateKey:
    """The key is derived from a seed, so that one field element shares it."""
    return X25519PrivateKey.from_private_bytes(derive_key(seed, "mask key"))


def compute_shared_secret(private_key: X25519PrivateKey, peer_key: bytes) -> bytes:
    """Raises ValueError if `peer_key` has a low order."""
    return private_key.exchange(X25519PublicKey.from_public_bytes(peer_key))


def apply_mask(vector: Vector, secret: bytes, operation: np.ufunc) -> None:
    """Add or subtract, in place, the ChaCha20 key stream that `secret` determines."""
    # The nonce is constant, because each secret masks one vector only.
    stream = Cipher(algorithms.ChaCha20(derive_key(secret, "mask"), bytes(16)), mode=None).encryptor()
    zeros = memoryview(bytes(CHUNK_BYTES))
    buffer = bytearray(CHUNK_BYTES)
    for array in vector:
        mask = np.frombuffer(buffer, array.dtype)
        for start in range(0, len(array), len(mask)):
            chunk = array[start : start + len(mask)]
            stream.update_into(zeros[: chunk.nbytes], buffer)
            operation(chunk, mask[: len(chunk)], out=chunk)


def split_secret(secret: bytes, holders: Sequence[int], threshold: int) -> dict[int, bytes]:
    """Return a Shamir share for each of `holders`."""
    shares = Shamir.split(threshold, len(holders), secret, ssss=False)
    return {holder: share for holder, (_, share) in zip(holders, shares, strict=True)}


def recover_secret(shares: dict[int, bytes], holders: Sequence[int], threshold: int) -> bytes:
    """The inverse of `split_secret`. Raises ValueError if `shares` has fewer than `threshold` entries."""
    points = [(x, shares[holder]) for x, holder in enumerate(holders, 1) if holder in shares]
    if len(points) < threshold:
        raise ValueError(f"a mask has {len(points)} of the {threshold} shares that its removal needs")
    return Shamir.combine(points[:threshold], ssss=False)
