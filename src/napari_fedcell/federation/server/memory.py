"""Preventing heap growth in a long-running server."""

import ctypes
import sys
from contextlib import suppress

M_MMAP_THRESHOLD = -3


def set_mmap_threshold() -> None:
    """Make glibc return freed updates to the system, since they would fragment its per-thread arenas."""
    if sys.platform == "linux":
        with suppress(AttributeError):  # another C library
            ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**19)
