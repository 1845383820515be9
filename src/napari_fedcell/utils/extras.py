"""Detecting optional dependencies and a display."""

import importlib
import os
import sys
from importlib.util import find_spec
from types import ModuleType

from napari_fedcell.errors import FedcellError

LAST_SUPPORTED_PYTHON = {"pylibCZIrw": (3, 13)}
"""The packages that an environment marker in pyproject.toml omits on later versions."""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or raise an error that names its extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        if package in LAST_SUPPORTED_PYTHON and sys.version_info[:2] > LAST_SUPPORTED_PYTHON[package]:
            version = ".".join(map(str, LAST_SUPPORTED_PYTHON[package]))
            raise FedcellError(
                f"{purpose} needs {package}, which has no wheel for Python versions after {version}. "
                f"Install napari-fedcell[{extra}] in a Python {version} environment."
            ) from error
        raise FedcellError(
            f"{purpose} needs the '{extra}' extra ({error}). {format_install_command(extra)}"
        ) from error


def format_install_command(extra: str) -> str:
    """pip resolves the extras of an installed package from its metadata, whatever its source was."""
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    return f'Run: {python} -m pip install "napari-fedcell[{extra}]"'


def has_research_tasks() -> bool:
    """Whether to show lesions and grading to this user."""
    return any(map(find_spec, ("monai", "openslide")))


def has_display() -> bool:
    if os.environ.get("QT_QPA_PLATFORM") in ("offscreen", "minimal"):
        return False
    if sys.platform in ("win32", "darwin"):
        return "SSH_CONNECTION" not in os.environ
    return bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))
