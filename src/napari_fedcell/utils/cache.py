"""A disk cache of results that are slow to compute. Its directory may be deleted at any time."""

import hashlib
from collections.abc import Callable
from contextlib import suppress

from napari_fedcell import __version__
from napari_fedcell.errors import FedcellError
from napari_fedcell.utils.storage import get_data_directory, write_bytes

MAX_CACHE_ENTRIES = 8
DIGEST_SIZE_BYTES = 32  # an entry starts with the SHA-256 of its content, and is recomputed if they differ


def get_or_compute(namespace: str, key: object, compute: Callable[[], bytes]) -> bytes:
    """Return the cached result for `key` and this package version, or compute and cache it."""
    key_digest = hashlib.sha256(repr((__version__, key)).encode()).hexdigest()
    path = get_data_directory() / "cache" / namespace / key_digest
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[DIGEST_SIZE_BYTES:]).digest() == stored[:DIGEST_SIZE_BYTES]:
            return stored[DIGEST_SIZE_BYTES:]
    content = compute()
    with suppress(OSError, FedcellError):  # a full or read-only disk only costs time
        write_bytes(path, hashlib.sha256(content).digest() + content)
        entries = sorted(path.parent.iterdir(), key=lambda entry: entry.stat().st_mtime)
        for expired_entry in entries[:-MAX_CACHE_ENTRIES]:
            expired_entry.unlink()
    return content
