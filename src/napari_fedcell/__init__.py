"""Segment cells, measure their shape, and train a shared model while the images stay in the lab."""

import logging
import os
from typing import TYPE_CHECKING, Any

from napari_fedcell.utils.thread_pools import disable_spin_waiting

if TYPE_CHECKING:
    from napari_fedcell.api import compare, evaluate, load_model, measure, segment, track, train
    from napari_fedcell.errors import FedcellError

__all__ = ["FedcellError", "compare", "evaluate", "load_model", "measure", "segment", "track", "train"]
__version__ = "0.2.0"

# Flower and Hugging Face's client read these when they are imported, and child processes inherit them.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

logging.getLogger(__name__).addHandler(logging.NullHandler())
disable_spin_waiting()  # before NumPy and PyTorch are loaded


def __getattr__(name: str) -> Any:
    """Import the API at first use, so that napari and `fedcell --help` start without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from napari_fedcell import api

    return getattr(api, name)
