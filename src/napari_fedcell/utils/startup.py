"""Shortening the start and the exit of this package's own processes. Never apply it to a user's process."""

import atexit
import gc
import importlib
import sys
from collections.abc import Iterable


def freeze_imported_objects() -> None:
    """Exclude the objects that imports create from garbage collection, including that at exit.

    Otherwise, each full collection traverses all of PyTorch again, which takes seconds in total.
    """
    module_count = len(sys.modules)

    def freeze_after_import(phase: str, info: dict[str, int]) -> None:
        nonlocal module_count
        if phase == "stop" and info["generation"] > 0 and len(sys.modules) != module_count:
            module_count = len(sys.modules)
            gc.freeze()

    gc.callbacks.append(freeze_after_import)
    atexit.register(gc.freeze)


def import_without(module: str, optional_packages: Iterable[str]) -> None:
    """Import `module` as if `optional_packages` were not installed. They can be imported afterwards."""
    hidden_names = set(optional_packages) - set(sys.modules)
    sys.modules.update(dict.fromkeys(hidden_names))  # type: ignore[arg-type]
    try:
        importlib.import_module(module)
    finally:
        for name in hidden_names:
            del sys.modules[name]
