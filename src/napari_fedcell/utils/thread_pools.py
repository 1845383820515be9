"""Limiting native thread pools, and keeping them from spin-waiting.

Beside another busy process, a worker that spins takes the core from the thread that it waits for.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def limit_threads(thread_count: int | None) -> Iterator[None]:
    """Limit PyTorch, and the OpenVINO graphs that are compiled in this context. None sets no limit."""
    import torch

    if thread_count is None:
        yield
        return
    previous_count = torch.get_num_threads()
    previous_variable = os.environ.get("OMP_NUM_THREADS")
    torch.set_num_threads(thread_count)
    os.environ["OMP_NUM_THREADS"] = str(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)
        if previous_variable is None:
            del os.environ["OMP_NUM_THREADS"]
        else:
            os.environ["OMP_NUM_THREADS"] = previous_variable


def disable_spin_waiting() -> None:
    """Configure this process and its children. A variable that the user has set has priority."""
    is_user_configured = "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # the minimum: 2**4 cycles
    if not is_user_configured and sys.platform == "linux":
        _throttle_loaded_libgomp()


def _throttle_loaded_libgomp() -> None:
    """libgomp reads its environment only when it is loaded, as by an earlier `import torch`.

    It spins 100 instead of 300,000 times while it has more threads than CPUs (see GOMP_SPINCOUNT in its
    manual), so a pool of sleeping threads has the effect of the passive policy.
    """
    torch_extension = sys.modules.get("torch._C")
    if torch_extension is None:
        return
    library = ctypes.CDLL(torch_extension.__file__)  # symbol lookup includes its dependencies
    if not hasattr(library, "GOMP_parallel"):
        return

    def hold_idle_pool() -> None:
        library.GOMP_parallel(library.omp_get_thread_num, None, (os.cpu_count() or 1) + 1, 0)
        threading.Event().wait()  # the pool ends with the thread that created it

    threading.Thread(target=hold_idle_pool, name="idle-openmp-pool", daemon=True).start()
