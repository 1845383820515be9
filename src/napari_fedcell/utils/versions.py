"""The versions of the software behind a result."""

import platform
from contextlib import suppress
from importlib import metadata

from napari_fedcell import __version__

REPORTED_PACKAGES = ("numpy", "openvino", "torch", "cellpose")


def get_installed_versions(*extra_packages: str) -> dict[str, str]:
    versions = {"napari-fedcell": __version__, "python": platform.python_version()}
    for package in (*REPORTED_PACKAGES, *extra_packages):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
